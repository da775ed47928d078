//! What a leaf may have a home store: its producers' messages, and those of its outbox.

use spanmq_api::{
    Destination, Error,
    internal::v1::{Append, Appended, Forward, Forwarded, envelope::Body, to_home::Request},
    limits::MAX_BODY_BYTES,
    packed,
    v1::Properties,
};
use spanmq_home::{
    access::{Account, digest, series_made_by},
    leaf::Leaf,
    origin_of_letter, to_home,
};

use super::verdict::{Sender, Verdict};
use crate::receiver::series_of_producer;

/// A responder would publish there with its own grants.
fn may_ask_reply_at(leaf: Leaf, reply_to: &str) -> bool {
    reply_to.is_empty() || reply_to.parse().is_ok_and(|it| leaf.may_publish(&it))
}

/// Whether a batch has as many messages as it says, and numbers for them. What takes it trusts that.
pub fn is_counted(packed: &[u8], first: u64, count: u32) -> bool {
    first.checked_add(count.into()).is_some() && packed::items(packed).count() == count as usize
}

/// Checks messages as a producer's broker would have.
pub fn check_messages(leaf: Leaf, to: &Destination, packed: &[u8]) -> Result<(), Error> {
    let (is_reply, mut is_allowed) = (to.is_private(), true);
    // The limit in the leaf's plan may be another.
    packed::check_and_inspect(packed, MAX_BODY_BYTES, |properties| {
        is_allowed &= properties.options.as_ref().is_none_or(|options| {
            may_ask_reply_at(leaf, &options.reply_to) && !(is_reply && options.delay.is_some())
        });
    })?;
    leaf.require(is_allowed, || format!("give a message to {to} that reply_to or delay"))
}

/// A home that took numbers in another's series would drop that one's messages as resends.
fn is_own_series(by: Sender, append: &Append, to: &Destination) -> bool {
    let Some(publication) = &append.publication else { return false };
    let numbered = |id: &str| series_of_producer(id, &to.whole(), publication.transient);
    publication.series
        == match (append.producer_id.as_str(), Account::new(&append.account)) {
            ("", _) => series_made_by(by.broker, append.seed),
            (id, Some(account)) => numbered(&account.seal(id)),
            (id, None) => numbered(id),
        }
}

pub fn judge_append(by: Sender, append: &mut Append) -> Verdict {
    let (leaf, publication) = (by.leaf, append.publication.clone().unwrap_or_default());
    let to = Destination::from_bytes(&publication.destination).ok();
    let Some(to) = to.filter(|to| is_own_series(by, append, to)) else {
        return Verdict::Drop(leaf.refusal("publish in another's series"));
    };
    let later = |error| {
        let (partition, partitions) = to.partition().map_or((0, 0), |it| (it.index, it.count));
        let (series, attempt) = (publication.series, append.attempt);
        let retry =
            Appended { series, attempt, partition, partitions, retry: true, ..Default::default() };
        Verdict::Answer(error, Body::Appended(retry).into())
    };
    // A user that the site has lost is about to lose its connection there.
    let grants = match leaf.grants_of(&append.account) {
        Ok(grants) => grants,
        Err(error) => return later(error),
    };
    let checked = grants.map_or(Ok(()), |it| it.check_publish(&to.whole()));
    match checked.and_then(|()| check_messages(leaf, &to, &publication.packed)) {
        Ok(()) => Verdict::Take,
        Err(error) if by.is_ahead => later(error),
        // The home refuses it, in its place among the series' confirms.
        Err(error) => {
            append.denial = error.message().into();
            Verdict::TakeAmended(error)
        }
    }
}

/// An outbox has confirmed its messages, so those that the leaf may not publish are set aside.
pub fn judge_forward(by: Sender, series: u64, forward: &mut Forward) -> Verdict {
    let leaf = by.leaf;
    if series != series_made_by(by.broker, forward.seed) {
        return Verdict::Drop(leaf.refusal("forward in another's series"));
    }
    forward.barred_site.clear();
    let Some(batch) = &forward.batch else { return Verdict::Take };
    let Ok(to) = batch.destination.parse::<Destination>() else { return Verdict::Take };
    let (may_publish, mut verdict) = (leaf.may_publish(&to), Verdict::Take);
    let is_allowed = |item: packed::Item| match item.properties {
        [] => may_publish,
        _ => item.decode_properties().is_ok_and(|it| may_forward(leaf, (&to, may_publish), &it)),
    };
    if !packed::items(&batch.packed).all(is_allowed) && !leaf.keeps(&to) {
        let error = leaf.refusal(format_args!("forward these messages to {}", to.whole()));
        if by.is_ahead {
            let later = Forwarded { retry: true, ..Forwarded::default() };
            return Verdict::Answer(error, to_home(series, Request::Forwarded(later)).into());
        }
        (forward.barred_site, verdict) = (leaf.site.into(), Verdict::TakeAmended(error));
    }
    // A dead letter has its producer's account. It must not use that one's quota or idempotency keys.
    if !leaf.has_account(&forward.account) && !leaf.is_home_within(&to.into()) {
        forward.account = format!("{}/other/{:032x}", leaf.site, digest(&[&forward.account]));
    }
    verdict
}

/// A redrive sends a dead letter to where its headers say, so the leaf must be trusted with that.
fn may_forward(leaf: Leaf, (to, may_publish): (&Destination, bool), it: &Properties) -> bool {
    let is_allowed = origin_of_letter(it).map_or(may_publish, |origin| {
        let from = origin.destination;
        (leaf.may_publish(&from) && !from.is_private() || leaf.keeps(&from))
            && (may_publish || leaf.policy.dead_letter(&from) == Some(to.whole()))
    });
    // A home's messages are any account's.
    let reply_to = it.options.as_ref().map_or("", |options| &options.reply_to);
    is_allowed && (may_ask_reply_at(leaf, reply_to) || leaf.is_any_home())
}
