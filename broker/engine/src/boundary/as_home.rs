//! What a leaf may say as a home. The relay checks that an answer is from the broker that it asked.

use spanmq_api::{
    Destination, Error, Lease, Pattern,
    internal::v1::{
        Appended, Handover, HomeNews, ToRelay, Transfer, Transferred, envelope::Body,
        to_relay::Answer,
    },
    v1::DeliveryBatch,
};

use super::{
    publishing::is_counted,
    verdict::{Sender, Verdict},
};
use crate::receiver::Receiver;

/// A confirm from anybody else would lose the messages. What a former home says late is no loss,
/// since they have been sent again.
pub fn check_confirm(by: Sender, receiver: &Receiver, it: &Appended) -> Result<(), Error> {
    let Some(to) = receiver.destination_of(it.series) else { return Ok(()) };
    let is_home = by.leaf.is_home_of(&to.with_partition(it.partition, it.partitions));
    by.leaf.require(is_home, || format!("answer for {to}, whose home it is not"))
}

/// A forged token would have its consumer acknowledge another home's message.
pub fn judge_answer(Sender { leaf, .. }: Sender, it: &ToRelay) -> Verdict {
    let is_own = |batch: &DeliveryBatch| {
        batch.destination.parse().is_ok_and(|from| leaf.is_home_within(&from))
            && batch.tokens.is_none_or(|tokens| {
                leaf.has(Lease(tokens.lease).home())
                    && is_counted(
                        &batch.packed,
                        tokens.first_offset.max(batch.first_sequence),
                        tokens.count,
                    )
            })
    };
    let is_allowed = match &it.answer {
        Some(Answer::Deliver(it)) => it.batches.iter().all(is_own),
        Some(Answer::Browsed(it)) => it.batches.iter().all(is_own),
        Some(Answer::Read(it)) => it.items.iter().all(|item| match &item.batch {
            Some(batch) => {
                is_own(batch) && is_counted(&batch.packed, batch.first_sequence, item.count)
            }
            None => item.count == 0,
        }),
        _ => true,
    };
    match is_allowed {
        true => Verdict::Take,
        false => Verdict::Reset(leaf.refusal("deliver what it is not the home of")),
    }
}

/// A source hands over only what it was the home of, and a closing broker only its records.
pub fn judge_transfer(by: Sender, it: &Transfer) -> Verdict {
    let (leaf, policy) = (by.leaf, by.leaf.policy);
    let handover = Handover { source: by.broker, target: policy.me };
    let mut changes = policy.next.iter().chain([&policy.homes]).map(|change| &change.said);
    let is_planned =
        changes.any(|said| said.generation == it.generation && said.handovers.contains(&handover));
    let is_empty = it.created.is_empty() && it.messages.is_empty() && it.states.is_empty();
    let had = |name: Result<Pattern, Error>| name.is_ok_and(|it| leaf.is_home_within(&it));
    let is_allowed = match it.generation {
        0 => is_empty && policy.is_closing_at_site(by.broker),
        // The home tells a source that asks again after the move that all is done.
        _ if !is_planned => is_empty,
        _ => {
            it.created.iter().all(|queue| had(queue.pattern.parse()))
                && it
                    .messages
                    .iter()
                    .all(|it| had(Destination::from_bytes(&it.destination).map(Into::into)))
        }
    };
    if is_allowed {
        return Verdict::Take;
    }
    let error = leaf.refusal("hand over what the plan does not move from it");
    let obstacle = Some(if by.is_ahead { String::new() } else { error.message().into() });
    let answer =
        Transferred { session: it.session, obstacle, keeps_pauses: true, ..Default::default() };
    Verdict::Answer(error, Body::Transferred(answer).into())
}

/// For news of a change of homes that is known here.
pub fn judge_news(by: Sender, news: &mut HomeNews) -> Verdict {
    if news.adopted.is_empty() || by.leaf.is_any_home() {
        return Verdict::Take;
    }
    news.adopted.clear();
    Verdict::TakeAmended(by.leaf.refusal("settle other homes' tokens"))
}
