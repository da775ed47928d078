//! Checks a commit and packs it for its home.

use std::collections::{BTreeMap, BTreeSet};

use bytes::BytesMut;
use spanmq_api::{
    Destination, Error, Reason,
    checks::{check_client, check_label, check_length, invalid},
    internal::v1::{Committed, Transaction, to_relay::Answer},
    limits::{MAX_FRAME_BYTES, MAX_RESEND_MS, MAX_TRANSACTION_BYTES, MAX_TRANSACTION_OPERATIONS},
    message_id, packed, parse_tokens,
    v1::{Client, CommitRequest, CommitResponse, DeliveryBatch, Properties},
};
use spanmq_home::{
    access::{Account, series_of},
    commit_digest,
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::{io::Result, shared::Shared};
use crate::recent::Recent;

/// For the envelope, and the home of each token.
const ENVELOPE_BYTES: usize = (1 << 10) + 3 * MAX_TRANSACTION_OPERATIONS;

/// How many commit IDs a relay remembers, at least.
const REMEMBERED_COMMITS: usize = 65_536;

/// The commits that were decided through this broker, each with its digest and the time at which it
/// is forgotten. A home knows only its own commits, so this is how it learns that an ID was used at
/// another. The relay itself refuses nothing: the request may be a repeat that only its home knows.
#[derive(Default)]
pub struct UsedIds(Recent<u128, (u64, u64), REMEMBERED_COMMITS>);

impl UsedIds {
    /// Remembers the ID if the home now remembers it, which it does for a failure too.
    pub fn note(&mut self, sent: &Transaction, answer: &Answer, now_ms: u64) {
        let undecided = [Reason::Unavailable, Reason::StoreLost, Reason::CommitConflict];
        let is_decided = match answer {
            Answer::Refusal(refusal) => !undecided.iter().any(|it| refusal.reason == it.as_str()),
            other => matches!(other, Answer::Committed(_)),
        };
        if is_decided && !sent.is_id_taken {
            let used = (commit_digest(sent), now_ms + MAX_RESEND_MS);
            *self.0.touch(&xxh3_128(sent.id.as_bytes())) = used;
        }
    }

    fn is_taken(&self, id: &str, digest: u64, now_ms: u64) -> bool {
        let used = self.0.get(&xxh3_128(id.as_bytes()));
        used.is_some_and(|&(first, until_ms)| first != digest && now_ms < until_ms)
    }
}

fn too_large(what: &str, limit: usize) -> Error {
    Error::new(Reason::TransactionTooLarge, format!("a commit has at most {limit} {what}"))
}

/// Passes on which messages were duplicates. The home counts them by destination, and the client in
/// its own order.
pub fn mark_duplicates(response: &mut CommitResponse, sent: &Transaction, answer: &Committed) {
    let bits =
        answer.duplicates.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
    let messages = sent.batches.iter().flat_map(|batch| {
        packed::items(&batch.packed).zip(batch.first_sequence..).map(|(_, n)| (batch.series, n))
    });
    let duplicates = bits.zip(messages).filter(|(is_set, _)| *is_set);
    let ids: BTreeSet<_> = duplicates.map(|(_, (series, n))| message_id(series, n)).collect();
    response.duplicates = response.ids.iter().map(|id| ids.contains(id)).collect();
}

/// The transaction to send to a commit's home, and the response if that succeeds. A repeat gets the
/// same message IDs.
pub fn prepare(
    cx: &mut Shared,
    used_ids: &UsedIds,
    request: CommitRequest,
    account: &str,
) -> Result<(Transaction, CommitResponse)> {
    check_label("commit ID", &request.id)?;
    check_length("spread_key", &request.spread_key)?;
    check_client(&request.protocol, &request.client_id)?;
    if request.tokens.len() + request.messages.len() > MAX_TRANSACTION_OPERATIONS {
        return Err(too_large("operations", MAX_TRANSACTION_OPERATIONS));
    }
    let is_at_site = !cx.routes.policy.site().is_empty();
    let given_id = if is_at_site { request.id.clone() } else { String::new() };
    let id = match Account::new(account) {
        _ if request.id.is_empty() => cx.made_up_name(),
        Some(account) => account.seal(&request.id),
        None => request.id,
    };
    let acknowledged = parse_tokens(&request.tokens)?;
    acknowledged.iter().try_for_each(|range| cx.routes.home_of_token(range).map(drop))?;

    let (mut batches, mut places, mut bytes) =
        (BTreeMap::<_, (u64, BytesMut)>::new(), Vec::new(), 0);
    for message in request.messages {
        let destination = Destination::for_publishing(&message.destination)?;
        if message.transient {
            return Err(invalid("a commit's messages cannot be transient"));
        }
        let properties = Properties { headers: message.headers, options: message.options };
        packed::check_properties(&properties)?;
        packed::check_body(message.body.len(), cx.routes.policy.max_body_bytes)?;
        bytes += prost::Message::encoded_len(&properties) + message.body.len();
        if bytes > MAX_TRANSACTION_BYTES {
            return Err(too_large("bytes", MAX_TRANSACTION_BYTES));
        }
        let (count, buffer) = batches.entry(destination.clone()).or_default();
        *count += 1;
        places.push((destination, *count));
        packed::push(buffer, &properties, &message.body);
    }
    let destinations: Vec<_> = batches.keys().cloned().collect();
    let batches = batches.into_iter().map(|(destination, (_, packed))| DeliveryBatch {
        destination: destination.to_string(),
        first_sequence: 1,
        packed: packed.freeze(),
        published_at_ms: cx.out.wall_ms(),
        ..DeliveryBatch::default()
    });
    let (batches, wants_duplicates) = (batches.collect(), true);
    let spread = xxh3_64(request.spread_key.as_bytes());
    let client =
        Client { protocol: request.protocol, client_id: request.client_id, ..Client::default() };
    let mut transaction = Transaction {
        batches,
        id,
        given_id,
        acknowledged,
        wants_duplicates,
        spread,
        client: (!client.client_id.is_empty()).then(|| client.into()),
        ..Transaction::default()
    };
    let digest = commit_digest(&transaction);
    transaction.is_id_taken = used_ids.is_taken(&transaction.id, digest, cx.now_ms);
    // With the digest, two requests never give a message the same ID, whatever they are called.
    let source = format!("{}/{digest:x}", transaction.id);
    let series: BTreeMap<_, _> =
        destinations.iter().map(|to| (to, series_of(to, "commit", &source))).collect();
    for (batch, series) in transaction.batches.iter_mut().zip(series.values()) {
        batch.series = *series;
    }
    let ids: Vec<_> = places.iter().map(|(to, number)| message_id(series[to], *number)).collect();
    // Names and framing count too, or the channel would reset at every resend of it.
    if prost::Message::encoded_len(&transaction) + ENVELOPE_BYTES > MAX_FRAME_BYTES {
        return Err(too_large("bytes", MAX_TRANSACTION_BYTES));
    }
    Ok((transaction, CommitResponse { duplicates: vec![false; ids.len()], ids }))
}
