//! What the page asks for. Most answers are the JSON of the commands of the same names.

use std::{num::NonZeroU64, sync::Arc, time::Duration};

use anyhow::{bail, ensure};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    routing::post,
};
use serde::Deserialize;
use serde_json::{Value, json};
use spanmq_api::v1::{BrowseQueueRequest, TopologyRequest};
use spanmq_client::{
    Client, Queue,
    internal::{ask, from_status},
};
use tokio::{sync::watch, time::sleep};

use super::browse;
use crate::{
    commands::{clients, doctor, queue, stats, topology, trace},
    flags::set,
};

const MAX_REQUEST_BYTES: usize = 16 << 10;
/// How long another broker may take to stand in for one that has failed, before the page is told.
const FAILOVER_GRACE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
#[serde(tag = "call", rename_all = "lowercase")]
enum Call {
    Topology,
    Stats,
    Queues,
    Clients,
    Doctor,
    Trace {
        id: String,
    },
    Quit {
        id: String,
    },
    Browse {
        #[serde(flatten)]
        target: Target,
        selector: String,
        cursor: Option<String>,
    },
    Purge(Bounded),
    Redrive(Bounded),
}

#[derive(Deserialize)]
struct Target {
    name: String,
    durable: Option<String>,
}

/// An action on a queue, for no more messages than the person was asked about.
#[derive(Deserialize)]
struct Bounded {
    #[serde(flatten)]
    target: Target,
    most: NonZeroU64,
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
    async fn answer(&self, call: Call) -> anyhow::Result<Value> {
        let client = &self.client;
        let queue = |Target { name, durable }| set(client.queue(name), durable, Queue::durable);
        Ok(match call {
            Call::Topology => self.topology().await?,
            Call::Stats => stats::json(client, "").await?,
            Call::Queues => queue::json(client, "").await?,
            Call::Clients => clients::json(client).await?,
            Call::Doctor => doctor::json(client, "").await?,
            Call::Trace { id } => trace::json(client, &id).await?,
            Call::Quit { id } => clients::quit(client, &id).await?,
            Call::Browse { target, selector, cursor } => {
                let request = BrowseQueueRequest {
                    destination: target.name,
                    durable: target.durable.unwrap_or_default(),
                    selector,
                    cursor: cursor.map_or(Ok(0), |it| it.parse())?,
                    ..Default::default()
                };
                browse::page(client, request).await?
            }
            Call::Purge(Bounded { target, most }) => {
                let listed = client.queues(&target.name).await?.queues;
                let parts = listed
                    .iter()
                    .filter(|it| it.name == target.name && it.durable == target.durable);
                let depth: u64 = parts.map(|it| it.depth).sum();
                ensure!(depth <= most.get(), "it has {depth} messages by now, so none was dropped");
                json!({"purged": queue(target).purge().await?})
            }
            Call::Redrive(Bounded { target, most }) => {
                let queue = queue(target);
                queue::redrive_json(&queue.redrive_with_outcomes("", Some(most.get())).await?)
            }
        })
    }

    /// The page knows by this call whether the broker lives. So it fails soon after an attempt has,
    /// where the others go on trying for the client's whole timeout.
    async fn topology(&self) -> anyhow::Result<Value> {
        let (failure, mut failures) = watch::channel(String::new());
        let asking = ask(&self.client, async |mut admin| {
            let answer = admin.topology(TopologyRequest {}).await;
            answer.inspect_err(|it| drop(failure.send_replace(from_status(it.clone()).to_string())))
        });
        let giving_up = async {
            let _ = failures.changed().await;
            sleep(FAILOVER_GRACE).await;
        };
        let mut json = tokio::select! {
            answer = asking => topology::to_json(answer?),
            () = giving_up => bail!("cannot reach {}: {}", self.label, *failure.borrow()),
        };
        json["label"] = self.label.as_str().into();
        Ok(json)
    }
}
