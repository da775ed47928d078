//! What a leaf may fan out, and subscribe to. Neither names an account, so both are held to the
//! grants of all its accounts together.

use spanmq_api::{
    Destination, Error, Pattern, ReplyAddress,
    internal::v1::{InterestChange, InterestState, InterestUpdate, Publication},
};
use spanmq_home::access::Account;

use super::{
    publishing::{check_messages, is_counted},
    verdict::{Sender, Verdict},
};
use crate::fan_out::is_granted;

pub fn check_publication(
    Sender { leaf, .. }: Sender,
    it: Option<&Publication>,
) -> Result<(), Error> {
    let Some(it) = it else { return Ok(()) };
    let to = Destination::from_bytes(&it.destination)?;
    leaf.require(is_counted(&it.packed, it.first_sequence, it.count), || {
        "miscount a batch".into()
    })?;
    if leaf.is_home_of(&to) {
        return Ok(());
    }
    leaf.require(leaf.may_publish(&to), || format!("publish to {to}"))?;
    check_messages(leaf, &to, &it.packed)
}

/// Removes the interests that are forged. One that only lacks a grant is counted here, and the
/// fan-out keeps it idle for a plan that has the grant.
pub fn judge_interests(by: Sender, update: &mut InterestUpdate) -> Verdict {
    let (Sender { leaf, broker, .. }, mut verdict) = (by, Verdict::Take);
    for change in &mut update.changes {
        let Ok(pattern) = change.pattern.parse::<Pattern>() else { continue };
        if !names_its_owner(by, change, &pattern) {
            change.set_state(InterestState::Removed);
        } else if is_granted(leaf.policy, broker, &pattern, &change.account) {
            continue;
        }
        verdict = Verdict::TakeAmended(leaf.refusal(format_args!("subscribe to {pattern}")));
    }
    verdict
}

fn names_its_owner(Sender { leaf, .. }: Sender, change: &InterestChange, of: &Pattern) -> bool {
    let owner = Account::new(&change.account);
    match of.reply_address().and_then(Destination::reply_address) {
        _ if leaf.policy.access.is_none() => true,
        // Only one who knows the address can make this site's hash of it.
        Some(ReplyAddress::Sealed { .. }) if change.is_blinded => !leaf.policy.site().is_empty(),
        Some(ReplyAddress::Sealed { id, seal }) => owner.is_some_and(|it| it.seal(id) == seal),
        Some(ReplyAddress::Bare { .. }) => false,
        None => change.share == 0 || owner.is_some(),
    }
}
