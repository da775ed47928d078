//! `spanmq clients` and `spanmq clients quit`.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use spanmq_api::v1::{self, ListClientsRequest, QuitClientRequest};
use spanmq_client::{Client, Error, internal::ask};

use crate::{admin, connect::Connection, failure::Failure, output::note};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Disconnect a producer or consumer for good
    Quit {
        /// As `spanmq clients` lists it
        id: String,
    },
}

pub async fn json(client: &Client) -> Result<Value, Error> {
    let (mut producers, mut consumers, mut unreachable) = (Vec::new(), Vec::new(), BTreeSet::new());
    let mut request = ListClientsRequest::default();
    let omitted = loop {
        let page = ask(client, async |mut admin| admin.list_clients(request.clone()).await).await?;
        producers.extend(page.producers);
        consumers.extend(page.consumers);
        unreachable.extend(page.unreachable);
        if page.next_page_token.is_empty() {
            break page.omitted;
        }
        request.page_token = page.next_page_token;
    };
    let objects =
        |role, list: Vec<_>| list.iter().map(|it| client_json(role, it)).collect::<Value>();
    let json = json!({
        "producers": objects("producer", producers),
        "consumers": objects("consumer", consumers),
    });
    Ok(admin::partial(json, unreachable.into_iter().collect(), omitted))
}

pub async fn quit(client: &Client, id: &str) -> Result<Value, Error> {
    let request = || QuitClientRequest { id: id.to_owned() };
    ask(client, async |mut admin| admin.quit_client(request()).await).await?;
    Ok(json!({"id": id}))
}

pub async fn run(Args { action, connection }: Args) -> Result<(), Failure> {
    let client = admin::connect(&connection).await?;
    if let Some(Action::Quit { id }) = action {
        let done = quit(&client, &id).await?;
        return admin::print(connection.output, &done, |_| note(format_args!("disconnected {id}")))
            .await;
    }
    let listed = json(&client).await?;
    admin::print(connection.output, &listed, |out| {
        let keys = [
            "id",
            "role",
            "broker",
            "protocol",
            "clientId",
            "name",
            "pod",
            "address",
            "destination",
            "messages",
        ];
        let all = ["producers", "consumers"].map(|role| admin::items(&listed[role])).concat();
        out.table(admin::rows(&keys, &all));
    })
    .await
}

fn client_json(role: &str, client: &v1::Client) -> Value {
    json!({
        "id": client.id,
        "role": role,
        "broker": client.broker,
        // A broker of the first release has no other, and does not say.
        "protocol": if client.protocol.is_empty() { "gRPC" } else { &client.protocol },
        "clientId": client.client_id,
        "name": client.name,
        "pod": client.pod,
        "address": client.address,
        "destination": client.destination,
        "messages": client.messages,
        // A protobuf timestamp displays as RFC 3339.
        "connectedAt": client.connected_at.map(|time| time.to_string()),
    })
}
