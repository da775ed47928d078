//! What the list of clients says about one stream.

use spanmq_api::{
    Error, Pattern, check_label, check_length, timestamp,
    v1::{Client, Subscribe},
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{context::Context, io::ClientId, network::Network};

/// What a client is told when `spanmq clients quit` names it.
pub const QUIT_BY_ADMIN: &str = "an administrator disconnected this client";

pub fn new(cx: &Context, client: ClientId, address: String) -> Client {
    let (id, broker) = (id(&cx.network, client), cx.wiring().my_name().to_owned());
    Client { id, broker, address, connected_at: Some(timestamp(cx.wall_ms())), ..Client::default() }
}

/// The ID that people see. It is hashed with the incarnation, so that a stale one never names a
/// later client.
pub fn id(network: &Network, client: ClientId) -> String {
    let hash = xxh3_64_with_seed(&client.to_le_bytes(), network.incarnation());
    format!("{}-{:012x}", network.wiring().my_name(), hash >> 16)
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
        grants.subscription(&mut to.destination, &mut to.durable, &mut to.consumer_id)?;
    }
    let pattern: Pattern = to.destination.parse()?;
    check_length("name", &to.name)?;
    check_length("pod", &to.pod)?;
    check_label("consumer_id", &to.consumer_id)?;
    let (name, pod, destination) = (to.name.clone(), to.pod.clone(), pattern.to_string());
    Ok((Client { name, pod, destination, ..new(cx, client, address) }, pattern))
}
