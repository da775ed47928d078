//! The first frame of a bridge, and who may open one.

use spanmq_api::internal::v1::Greeting;

use crate::plan::{BrokerId, Wiring};

/// The bridge protocols that this build speaks.
const OLDEST_PROTOCOL: u32 = 1;
const NEWEST_PROTOCOL: u32 = 1;

pub fn greet(wiring: &Wiring, incarnation: u64, peer: BrokerId) -> Greeting {
    Greeting {
        oldest_protocol: OLDEST_PROTOCOL,
        newest_protocol: NEWEST_PROTOCOL,
        network: wiring.plan().network.clone(),
        broker: wiring.me(),
        peer,
        incarnation,
        epoch: wiring.plan().epoch,
    }
}

/// Whether a bridge with the sender of `theirs` may stand, or why not.
pub fn check(wiring: &Wiring, theirs: &Greeting, dialled_here: bool) -> Result<(), String> {
    let (plan, me) = (wiring.plan(), wiring.me());
    let (oldest, newest) = (theirs.oldest_protocol, theirs.newest_protocol);
    let (mine, name) = (wiring.my_name(), wiring.name(theirs.broker));
    if oldest > NEWEST_PROTOCOL || newest < OLDEST_PROTOCOL {
        return Err(format!(
            "broker {name} speaks bridge protocols {oldest} to {newest}, \
             and broker {mine} speaks {OLDEST_PROTOCOL} to {NEWEST_PROTOCOL}"
        ));
    }
    if theirs.network != plan.network || theirs.peer != me || theirs.broker == me {
        return Err(format!("this is broker {mine} of {}, not the one expected", plan.network));
    }
    let (from, to) = if dialled_here { (me, theirs.broker) } else { (theirs.broker, me) };
    let policy = wiring.policy();
    if policy.shuts_out(from, to) {
        return Err(format!("the site of broker {name} or of {mine} has been removed"));
    }
    // A dialler with a newer plan knows better, unless it may be of another site.
    let is_beside = match wiring.contains(theirs.broker) {
        true => policy.site_of(theirs.broker) == policy.site(),
        false => !policy.has_sites() && !policy.has_ever_had(theirs.broker),
    };
    let newer = is_beside && !dialled_here && theirs.epoch > plan.epoch;
    if !newer && !wiring.dials(from, to) {
        return Err(format!("epoch {} has no such bridge between {name} and {mine}", plan.epoch));
    }
    Ok(())
}

/// A new dial replaces the pair's bridge, unless it comes from an older incarnation.
pub fn check_replacement(standing: Option<&Greeting>, new: &Greeting) -> Result<(), String> {
    match standing {
        Some(standing) if standing.incarnation > new.incarnation => {
            Err("a newer incarnation of that broker holds the bridge".into())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::testing::plan;

    fn wiring(name: &str) -> Wiring {
        Wiring::new(plan(5, &[(1, 2), (3, 2)]), name).unwrap()
    }

    #[test]
    fn a_greeting_of_the_first_protocol_is_accepted() {
        let stored = b"\x08\x01\x10\x01\x1a\x07sim/net\x20\x01\x28\x02\x30\x07\x38\x05";
        let greeting = Greeting::decode(&stored[..]).unwrap();
        assert_eq!((greeting.broker, greeting.incarnation, greeting.epoch), (1, 7, 5));
        assert_eq!(check(&wiring("b2"), &greeting, false), Ok(()));
    }

    #[test]
    fn the_next_release_is_accepted_and_one_that_is_too_old_is_named() {
        let speaking = |oldest_protocol, newest_protocol| {
            let theirs =
                Greeting { oldest_protocol, newest_protocol, ..greet(&wiring("b1"), 1, 2) };
            check(&wiring("b2"), &theirs, false)
        };
        assert_eq!(speaking(NEWEST_PROTOCOL, NEWEST_PROTOCOL + 1), Ok(()));
        assert!(
            speaking(0, 0).unwrap_err().starts_with("broker b1 speaks bridge protocols 0 to 0")
        );
    }

    #[test]
    fn a_stranger_is_refused_with_the_cause() {
        let good = greet(&wiring("b1"), 1, 2);
        let refusal = |greeting| check(&wiring("b2"), &greeting, false).unwrap_err();
        let future = Greeting { oldest_protocol: 8, newest_protocol: 9, ..good.clone() };
        assert!(refusal(future).contains("broker b1 speaks bridge protocols 8 to 9"));
        assert!(refusal(Greeting { network: "x/y".into(), ..good.clone() }).contains("sim/net"));
        assert!(refusal(Greeting { peer: 3, ..good }).contains("this is broker b2"));
    }

    #[test]
    fn only_an_older_incarnation_cannot_replace_a_bridge() {
        let standing = greet(&wiring("b1"), 5, 2);
        let replaces = |n| check_replacement(Some(&standing), &greet(&wiring("b1"), n, 2)).is_ok();
        assert_eq!([4, 5, 6].map(replaces), [false, true, true]);
    }

    #[test]
    fn an_unplanned_bridge_needs_a_newer_epoch() {
        let unplanned = greet(&wiring("b1"), 1, 3);
        assert!(check(&wiring("b3"), &unplanned, false).is_err());
        assert_eq!(check(&wiring("b3"), &Greeting { epoch: 6, ..unplanned }, false), Ok(()));
    }
}
