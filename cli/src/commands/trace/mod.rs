//! `spanmq trace`.

pub mod time;
mod tree;

use serde_json::{Value, json};
use spanmq_api::{
    parse_message_id,
    v1::{Hop, TraceRequest, TraceResponse},
};
use spanmq_client::{Client, Error, internal::ask};

use self::time::{rfc_3339, unix_ms};
use crate::{admin, connect::Connection, failure::Failure, output::note};

#[derive(clap::Args)]
pub struct Args {
    /// A message's ID, as `spanmq pub` and `spanmq sub -o json` print it
    id: String,
    #[command(flatten)]
    connection: Connection,
}

pub async fn json(client: &Client, id: &str) -> Result<Value, Error> {
    Ok(to_json(id, &fetch(client, id).await?))
}

async fn fetch(client: &Client, id: &str) -> Result<TraceResponse, Error> {
    ask(client, async |mut admin| admin.trace(TraceRequest { id: id.into() }).await).await
}

pub async fn run(Args { id, connection }: Args) -> Result<(), Failure> {
    parse_message_id(&id)?;
    let path = fetch(&admin::connect(&connection).await?, &id).await?;
    admin::print(connection.output, &to_json(&id, &path), |out| {
        tree::draw(&id, &path.hops).iter().for_each(|line| out.line(line.as_bytes()));
    })
    .await?;
    match shortfall(&id, &path) {
        Some(why) if path.hops.is_empty() => return Err(Failure::Failed(why)),
        Some(why) => note(format_args!("spanmq: {why}")),
        None => {}
    }
    Ok(())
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
        "event": hop.event,
        "peer": admin::or_null(&hop.peer),
        "time": hop.time.map(rfc_3339),
        "destination": admin::or_null(&hop.destination),
        "consumer": admin::or_null(&hop.consumer),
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
