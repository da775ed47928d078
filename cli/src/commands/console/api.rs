//! What the page asks for. The answers are the JSON of the commands of the same names.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    routing::post,
};
use serde::Deserialize;
use serde_json::{Value, json};
use spanmq_client::{Client, Error, Queue};

use crate::{
    commands::{clients, doctor, queue, stats, topology, trace},
    flags::set,
    output::delivery::delivery_json,
};

const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_BROWSED: usize = 50;
const MAX_BODY_SHOWN_BYTES: usize = 2_048;

#[derive(Deserialize)]
#[serde(tag = "call", rename_all = "lowercase")]
enum Call {
    Topology,
    Stats,
    Queues,
    Clients,
    Doctor,
    Trace { id: String },
    Quit { id: String },
    Browse(Target),
    Purge(Target),
    Redrive(Target),
}

#[derive(Deserialize)]
struct Target {
    name: String,
    durable: Option<String>,
}

struct Console {
    client: Client,
    label: String,
}

pub fn router(client: Client, label: &str) -> Router {
    let answer = async |State(console): State<Arc<Console>>, Json(call): Json<Call>| {
        console.answer(call).await.map(Json).map_err(|it| (StatusCode::BAD_GATEWAY, it.to_string()))
    };
    Router::new()
        .route("/api", post(answer))
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
        .with_state(Console { client, label: label.into() }.into())
}

impl Console {
    async fn answer(&self, call: Call) -> Result<Value, Error> {
        let client = &self.client;
        let queue = |Target { name, durable }| set(client.queue(name), durable, Queue::durable);
        match call {
            Call::Topology => {
                let mut topology = topology::json(client).await?;
                topology["label"] = self.label.as_str().into();
                Ok(topology)
            }
            Call::Stats => stats::json(client, "").await,
            Call::Queues => queue::json(client, "").await,
            Call::Clients => clients::json(client).await,
            Call::Doctor => doctor::json(client, "").await,
            Call::Trace { id } => trace::json(client, &id).await,
            Call::Quit { id } => clients::quit(client, &id).await,
            Call::Browse(target) => browse(queue(target)).await,
            Call::Purge(target) => Ok(json!({"purged": queue(target).purge().await?})),
            Call::Redrive(target) => {
                Ok(queue::redrive_json(&queue(target).redrive_with_outcomes("", None).await?))
            }
        }
    }
}

/// The oldest messages, with their bodies cut short.
async fn browse(queue: Queue) -> Result<Value, Error> {
    let (mut browser, mut messages) = (queue.browse(""), Vec::new());
    while messages.len() < MAX_BROWSED
        && let Some(message) = browser.next().await?
    {
        let mut json = delivery_json(&message);
        for key in ["body", "bodyBase64"] {
            if let Some(Value::String(body)) = json.get_mut(key) {
                body.truncate(body.floor_char_boundary(MAX_BODY_SHOWN_BYTES));
            }
        }
        json["bodyBytes"] = message.body().len().into();
        messages.push(json);
    }
    Ok(json!({"messages": messages}))
}
