//! `spanmq clients` and `spanmq clients quit`.

use serde_json::{Value, json};
use spanmq_api::v1::{Client, ListClientsRequest, QuitClientRequest};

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

pub async fn run(args: Args) -> Result<(), Failure> {
    match args.action {
        None => list(&args.connection).await,
        Some(Action::Quit { id }) => quit(&args.connection, &id).await,
    }
}

async fn list(connection: &Connection) -> Result<(), Failure> {
    let clients = admin::ask(connection, |mut admin| async move {
        admin.list_clients(ListClientsRequest {}).await
    })
    .await?;
    let objects = |role, list: &[Client]| list.iter().map(|c| client_json(role, c)).collect();
    let producers: Vec<_> = objects("producer", &clients.producers);
    let consumers: Vec<_> = objects("consumer", &clients.consumers);
    let mut json = json!({"producers": producers, "consumers": consumers});
    if clients.omitted > 0 {
        note(format_args!("spanmq: {} more clients are not listed", clients.omitted));
        json["omitted"] = clients.omitted.into();
    }
    admin::print(connection.output, &clients.unreachable, json, |out| {
        let keys = ["id", "role", "broker", "name", "pod", "address", "destination", "messages"];
        out.table(admin::rows(&keys, &[producers, consumers].concat()));
    })
    .await
}

async fn quit(connection: &Connection, id: &str) -> Result<(), Failure> {
    admin::ask(connection, |mut admin| async move {
        admin.quit_client(QuitClientRequest { id: id.to_owned() }).await
    })
    .await?;
    admin::print(connection.output, &[], json!({"id": id}), |_| {
        note(format_args!("disconnected {id}"));
    })
    .await
}

fn client_json(role: &str, client: &Client) -> Value {
    json!({
        "id": client.id,
        "role": role,
        "broker": client.broker,
        "name": client.name,
        "pod": client.pod,
        "address": client.address,
        "destination": client.destination,
        "messages": client.messages,
        // A protobuf timestamp displays as RFC 3339.
        "connectedAt": client.connected_at.map(|time| time.to_string()),
    })
}
