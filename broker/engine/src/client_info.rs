//! What the list of clients says about one stream.

use std::{cmp::Reverse, collections::BTreeMap};

use spanmq_api::{
    Error, Pattern, check_label, check_length,
    checks::check_client,
    timestamp,
    v1::{Client, ClientCounters, CommitRequest, Subscribe},
};
use spanmq_home::access::Account;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    context::{Context, Credit},
    io::ClientId,
    network::Network,
    wills,
};

/// What a client is told when `spanmq clients quit` names it.
pub const QUIT_BY_ADMIN: &str = "an administrator disconnected this client";

/// How many clients `spanmq stats` names.
const MAX_BUSIEST: usize = 20;

pub fn new(cx: &Context, client: ClientId, address: String) -> Client {
    let (id, broker) = (id(&cx.network, client), cx.wiring().my_name().to_owned());
    let (connected_at, protocol) = (Some(timestamp(cx.wall_ms())), "gRPC".into());
    Client { id, broker, address, connected_at, protocol, ..Client::default() }
}

/// Takes what a stream says of the client that it speaks for.
pub fn describe(info: &mut Client, protocol: &str, client_id: &str) {
    if !protocol.is_empty() {
        info.protocol = protocol.into();
    }
    info.client_id = client_id.into();
}

/// Stands for a client's protocol and client ID. No stream has such a number.
pub fn key(info: &Client) -> ClientId {
    xxh3_64_with_seed(info.client_id.as_bytes(), xxh3_64(info.protocol.as_bytes())) | 1 << 63
}

/// `None` if the commit publishes nothing, or names no client.
pub fn credit_of(commit: &CommitRequest, account: Option<&Account>) -> Option<Credit> {
    let last = commit.messages.last().filter(|_| !commit.client_id.is_empty())?;
    let (destination, messages) = (last.destination.clone(), commit.messages.len() as u64);
    let mut client = Client { destination, messages, protocol: "gRPC".into(), ..Client::default() };
    describe(&mut client, &commit.protocol, &commit.client_id);
    Some(Credit { client, account: account.cloned() })
}

/// The ID that people see. It is hashed with the incarnation, so that a stale one never names a
/// later client.
pub fn id(network: &Network, client: ClientId) -> String {
    let hash = xxh3_64_with_seed(&client.to_le_bytes(), network.incarnation());
    // Each unary call has one, and padding through `format!` is slow.
    let (name, digits) =
        (network.wiring().my_name(), (4..16).rev().map(|at| (hash >> (4 * at)) as u32 & 15));
    let mut id = String::with_capacity(name.len() + 13);
    id.extend(name.chars().chain(['-']).chain(digits.filter_map(|it| char::from_digit(it, 16))));
    id
}

/// Checks what a consumer says of itself, and that the account of its `stream` may subscribe.
/// `client` is the stream itself, unless the consumer is a member of a merged stream.
pub fn of_consumer(
    cx: &Context,
    (stream, client): (ClientId, ClientId),
    address: String,
    to: &mut Subscribe,
) -> Result<(Client, Pattern), Error> {
    if let Some(grants) = cx.grants.of(stream)? {
        grants.subscription(&mut to.destination, &mut to.durable)?;
        grants.own_durable(&mut to.share)?;
    }
    if let Some(session) = &mut to.session {
        wills::check(cx, stream, session.terms.as_ref())?;
        session.account =
            cx.grants.of(stream)?.map(|it| it.account.to_string()).unwrap_or_default();
    }
    let pattern: Pattern = to.destination.parse()?;
    check_length("name", &to.name)?;
    check_length("pod", &to.pod)?;
    check_client(&to.protocol, &to.client_id)?;
    check_label("consumer_id", &to.consumer_id)?;
    let (name, pod, destination) = (to.name.clone(), to.pod.clone(), pattern.to_string());
    let mut info = Client { name, pod, destination, ..new(cx, client, address) };
    describe(&mut info, &to.protocol, &to.client_id);
    to.listed_as.clone_from(&info.id);
    Ok((info, pattern))
}

/// Adds up the streams of each client that has a client ID.
pub fn counters<'a>(
    producers: impl Iterator<Item = &'a Client>,
    consumers: impl Iterator<Item = &'a Client>,
    filter: Option<&Pattern>,
) -> Vec<ClientCounters> {
    let streams =
        producers.map(|it| (it, it.messages, 0)).chain(consumers.map(|it| (it, 0, it.messages)));
    let mut sums = BTreeMap::<_, (u64, u64)>::new();
    for (it, published, delivered) in streams.filter(|(it, ..)| !it.client_id.is_empty()) {
        if filter.is_none_or(|filter| it.destination.parse().is_ok_and(|to| filter.overlaps(&to))) {
            let sum = sums.entry((&it.protocol, &it.client_id, &it.broker)).or_default();
            *sum = (sum.0 + published, sum.1 + delivered);
        }
    }
    let row = |((protocol, client_id, broker), (published, delivered))| ClientCounters {
        protocol: String::clone(protocol),
        client_id: String::clone(client_id),
        broker: String::clone(broker),
        published,
        delivered,
    };
    sums.into_iter().map(row).collect()
}

/// Puts the busiest first, and returns how many it has left out.
pub fn keep_busiest(clients: &mut Vec<ClientCounters>) -> u64 {
    clients.sort_by_key(|it| Reverse(it.published.saturating_add(it.delivered)));
    clients.drain(clients.len().min(MAX_BUSIEST)..).count() as u64
}
