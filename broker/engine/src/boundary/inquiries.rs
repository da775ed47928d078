//! The admin calls that a leaf may put to all brokers, and how much it is told.

use spanmq_api::{
    Error,
    internal::v1::{Answer, Query, query::Question},
    v1::Hop,
};
use spanmq_home::{access::Account, leaf::Leaf, policy::Policy};

use super::verdict::Sender;
use crate::{doctor, plan::BrokerId};

pub fn check_query(by: Sender, query: &Query) -> Result<(), Error> {
    let Some(grants) = by.leaf.grants_of(&query.account)? else { return Ok(()) };
    match &query.question {
        Some(Question::Trace(_)) => grants.check_manages_any(),
        Some(Question::Topology(_)) => grants.check_observes(),
        Some(Question::Diagnose(it)) if it.destination.is_empty() => grants.check_observes(),
        _ => grants.check_admin(),
    }
}

/// Takes out of this broker's answer what is not for an account at another site that is no admin.
pub fn limit_answer(policy: &Policy, (asker, account): (BrokerId, &str), answer: &mut Answer) {
    let Some(access) = policy.access.as_ref().filter(|_| policy.site_of(asker) != policy.site())
    else {
        return;
    };
    let grants = Account::new(account).map(|it| access.grants_of(it));
    let Some(grants) = grants.filter(|it| !it.is_admin()) else { return };
    doctor::hide_names(answer);
    // Any other broker shows a trace only if the message has been in a destination that it manages.
    if let Some(traced) = answer.traced.as_mut().filter(|_| Leaf::of(policy, asker).is_some()) {
        let is_managed =
            |hop: &Hop| hop.destination.parse().is_ok_and(|it| grants.manages(&it, ""));
        if !traced.hops.iter().any(is_managed) {
            traced.hops.retain(|hop| !hop.peer.is_empty() && hop.destination.is_empty());
        }
    }
}
