//! `spanmq trace`.

pub mod time;
mod tree;

use clap::builder::NonEmptyStringValueParser;
use futures::future::join_all;
use serde_json::{Value, json};
use spanmq_api::{
    packed::bare_id,
    parse_message_id,
    v1::{Hop, TraceRequest, TraceResponse},
};
use spanmq_client::{Client, Error, Reason, internal::ask};

use self::time::{in_ms, rfc_3339, unix_ms};
use crate::{admin, connect::Connection, failure::Failure, output::note};

#[derive(clap::Args)]
pub struct Args {
    /// A message's ID, as `spanmq pub` prints it, or its sender's own, such as a JMSMessageID
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    id: String,
    #[command(flatten)]
    connection: Connection,
}

/// The network's ID of a message, and its path.
type Path = (String, TraceResponse);

pub async fn json(client: &Client, id: &str) -> Result<Value, Error> {
    Ok(all_to_json(id, &find(client, id).await?))
}

async fn fetch(client: &Client, id: &str, sender_id: &str) -> Result<TraceResponse, Error> {
    let request = || TraceRequest { id: id.into(), sender_id: sender_id.into() };
    ask(client, async |mut admin| admin.trace(request()).await).await
}

/// The messages that have this ID, of the network's or of their sender's, oldest first. There is
/// always one, which has no hops if nothing is found.
async fn find(client: &Client, id: &str) -> Result<Vec<Path>, Error> {
    // JMS shows the network's ID for a message that has no other.
    let (bare, mut unknown) = (bare_id(id), None);
    if parse_message_id(bare).is_ok() {
        let path = fetch(client, bare, "").await?;
        if !path.hops.is_empty() {
            return Ok(vec![(bare.into(), path)]);
        }
        unknown = Some(path);
    }
    let named = match (fetch(client, "", id).await, unknown) {
        // A broker of the first release knows only the network's IDs.
        (Err(_), Some(unknown)) => unknown,
        (Ok(named), Some(unknown)) if named.ids.is_empty() => unknown,
        (named, _) => named?,
    };
    let (mut paths, mut denial) = (Vec::new(), None);
    for (id, path) in
        named.ids.iter().zip(join_all(named.ids.iter().map(|id| fetch(client, id, ""))).await)
    {
        match path {
            Ok(path) => paths.extend((!path.hops.is_empty()).then(|| (id.clone(), path))),
            // Another team's message may have the same ID.
            Err(error) if error.reason() == Reason::PermissionDenied => denial = Some(error),
            Err(error) => return Err(error),
        }
    }
    paths.sort_by_key(|(_, path)| path.hops[0].time.map(unix_ms));
    match paths.first_mut() {
        Some((_, first)) => first.omitted = first.omitted.saturating_add(named.omitted),
        None => paths.push((id.into(), denial.map_or(Ok(named), Err)?)),
    }
    Ok(paths)
}

pub async fn run(Args { id, connection }: Args) -> Result<(), Failure> {
    let paths = find(&admin::connect(&connection).await?, &id).await?;
    admin::print(connection.output, &all_to_json(&id, &paths), |out| {
        let lines = paths.iter().flat_map(|(id, path)| tree::draw(id, &path.hops));
        lines.for_each(|line| out.line(line.as_bytes()));
    })
    .await?;
    for (id, path) in &paths {
        match shortfall(id, path) {
            Some(why) if path.hops.is_empty() => return Err(Failure::Failed(why)),
            Some(why) => note(format_args!("spanmq: {why}")),
            None => {}
        }
    }
    Ok(())
}

fn all_to_json(asked: &str, paths: &[Path]) -> Value {
    let mut all = paths.iter().map(|(id, path)| to_json(id, path));
    let mut json = all.next().unwrap_or_default();
    if json["id"] != asked {
        json["senderId"] = asked.into();
    }
    if paths.len() > 1 {
        json["others"] = all.collect();
    }
    json
}

fn to_json(id: &str, path: &TraceResponse) -> Value {
    let mut json = json!({"id": id, "hops": path.hops.iter().map(hop_json).collect::<Value>()});
    if let Some(why) = shortfall(id, path) {
        json["incomplete"] = why.into();
    }
    admin::partial(json, path.unreachable.clone(), path.omitted)
}

fn hop_json(hop: &Hop) -> Value {
    json!({
        "broker": hop.broker,
        "site": admin::or_null(&hop.site),
        "event": hop.event,
        "peer": admin::or_null(&hop.peer),
        "roundTripMs": hop.round_trip.map(in_ms),
        "time": hop.time.map(rfc_3339),
        "destination": admin::or_null(&hop.destination),
        "consumer": admin::or_null(&hop.consumer),
        "protocol": admin::or_null(&hop.protocol),
        "clientId": admin::or_null(&hop.client_id),
        "detail": admin::or_null(&hop.detail),
    })
}

/// Says so if the message is older than a broker remembers.
fn shortfall(id: &str, path: &TraceResponse) -> Option<String> {
    // Once the start is known, a broker that the message was not sent to has nothing to forget.
    let has_start = path.hops.first().is_some_and(|first| first.event == "published");
    let is_on_path =
        |name: &str| path.hops.iter().any(|hop| hop.broker == name || hop.peer == name);
    let memories = path.remembered_since.iter().filter(|(name, _)| !has_start || is_on_path(name));
    let (broker, since) = memories.max_by_key(|(_, since)| unix_ms(**since))?;
    let shortest = format!("broker {broker} remembers only since {}", rfc_3339(*since));
    let Some(first) = path.hops.first() else {
        let asked = if path.unreachable.is_empty() { "" } else { " that answered" };
        return Some(format!(
            "no broker{asked} remembers message {id}: it is too old, or was not published in this \
             network; {shortest}"
        ));
    };
    let lacks_start = !has_start && path.unreachable.is_empty();
    (lacks_start || first.time.is_some_and(|time| unix_ms(time) < unix_ms(*since)))
        .then(|| format!("the message is too old for a whole trace: {shortest}"))
}
