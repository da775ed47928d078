//! Finds the brokers that have lost the rest of the network, by whom each says that it reaches.

use spanmq_api::internal::v1::{HomeMap, Plan};

use crate::observed::Observed;

/// The brokers that do not reach some other broker which would serve clients better.
///
/// The better one reaches more homes, or else the default home, or else more brokers. So while a
/// lone hub is dead, no spoke is cut off: its clients would gain nothing at another. It is also in
/// the same site, since clients can go to no other.
pub fn find<'a>(plan: &'a Plan, observed: &Observed) -> Vec<&'a str> {
    let homes = HomeMap::of(plan).brokers();
    // One that stores and forwards has clients of its own, and takes no others.
    let open = plan.brokers.iter().filter(|it| it.store_and_forward.is_none() && !it.leaving);
    let scored = open.filter_map(|broker| {
        let lost = &observed.brokers.get(&broker.name)?.unreachable;
        let lost_homes = lost.iter().filter(|id| homes.contains(id)).count();
        Some((broker, lost, (lost_homes, lost.contains(&plan.default_home), lost.len())))
    });
    // One that names nobody has lost nobody, or has yet to start.
    let scored: Vec<_> = scored.filter(|(_, lost, _)| !lost.is_empty()).collect();
    let worse = scored.iter().filter(|(broker, lost, losses)| {
        let near = scored.iter().filter(|(other, ..)| other.site == broker.site);
        let best = near.min_by_key(|(.., losses)| *losses);
        best.is_some_and(|(best, _, fewest)| fewest < losses && lost.contains(&best.id))
    });
    worse.map(|(broker, ..)| broker.name.as_str()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        manifest::Network,
        observed::{ReplicaReport, unreplicated},
        planner::{History, decide},
    };

    /// With the brokers in these parts, as in `"ab cd"`. One that is in none is dead.
    fn cut_off(other_homes: &str, parts: &str) -> String {
        cut_off_among(["a", "b", "c", "d"].map(|name| json!({"name": name})), other_homes, parts)
    }

    fn cut_off_among(brokers: [Value; 4], other_homes: &str, parts: &str) -> String {
        let rules = Vec::from_iter(
            other_homes.chars().map(|it| json!({"match": format!("queue:{it}"), "home": it})),
        );
        let spec = json!({"brokers": brokers, "defaultHome": "a", "destinations": rules});
        let network = Network::check("shop", "demo", &spec).unwrap();
        let plan = decide(&network, &History::default(), |_, _| Default::default()).0;
        let mut observed = Observed::default();
        for (part, name) in parts.split(' ').flat_map(|part| part.chars().map(move |it| (part, it)))
        {
            let lost = plan.brokers.iter().filter(|it| !part.contains(&it.name)).map(|it| it.id);
            let report = ReplicaReport {
                state: unreplicated(),
                unreachable: lost.collect(),
                ..Default::default()
            };
            observed.record(&name.to_string(), report);
        }
        find(&plan, &observed).concat()
    }

    #[test]
    fn only_a_broker_of_the_same_site_can_be_better_off() {
        let brokers = || {
            let [c, d] = ["c", "d"].map(|name| json!({"name": name, "site": "us"}));
            [json!({"name": "a", "expose": {}}), json!({"name": "b"}), c, d]
        };
        assert_eq!(cut_off_among(brokers(), "cd", "ab cd"), "");
        assert_eq!(cut_off_among(brokers(), "", "ab cd"), "");
        assert_eq!(cut_off_among(brokers(), "", "abc d"), "d");
    }

    #[test]
    fn a_broker_is_cut_off_only_if_another_is_better_off() {
        assert_eq!(cut_off("", "abcd"), "");
        assert_eq!(cut_off("", "abc d"), "d");
        assert_eq!(cut_off("", "a bcd"), "bcd");
        assert_eq!(cut_off("bc", "a bcd"), "a");
        assert_eq!(cut_off("", "abc"), "");
        assert_eq!(cut_off("", "b c d"), "");
        assert_eq!(cut_off("", "bc d"), "d");
    }
}
