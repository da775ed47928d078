//! What the page asks for. Most answers are the JSON of the commands of the same names.

use std::{sync::Arc, time::Duration};

use anyhow::{anyhow, bail};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    routing::post,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};
use spanmq_api::v1::{BrowseQueueRequest, Subscribe, TopologyRequest};
use spanmq_client::{
    Affected, Choice, Client, Queue, Start,
    internal::{ask, from_status},
};
use tokio::{sync::watch, time::sleep};

use super::browse;
use crate::{
    commands::{clients, doctor, queue, stats, topology, trace},
    flags::{self, set},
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
    Read {
        name: String,
        from: String,
        selector: String,
        cursor: Option<String>,
    },
    /// The bound is that of the listing that the person was asked about. Without one, all goes.
    Purge {
        #[serde(flatten)]
        target: Target,
        bound: Option<String>,
    },
    Redrive {
        #[serde(flatten)]
        target: Target,
        most: u64,
    },
    Remove {
        #[serde(flatten)]
        target: Target,
        choice: Chosen,
    },
    Move {
        #[serde(flatten)]
        target: Target,
        choice: Chosen,
        to: String,
    },
    Release {
        #[serde(flatten)]
        target: Target,
        id: Option<String>,
    },
    Pause(Target),
    Resume(Target),
    Rewind {
        #[serde(flatten)]
        target: Target,
        to: String,
    },
}

#[derive(Deserialize)]
struct Target {
    name: String,
    durable: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Chosen {
    Id(String),
    Selector(String),
}

impl Chosen {
    fn choice(&self) -> Choice<'_> {
        match self {
            Self::Id(id) => Choice::Id(id),
            Self::Selector(selector) => Choice::Selector(selector),
        }
    }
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
                browse::stored(client, request).await?
            }
            Call::Read { name, from, selector, cursor } => {
                let subscribe = Subscribe {
                    destination: name,
                    selector,
                    start: Some(start(&from)?.into()),
                    cursor: BASE64_STANDARD.decode(cursor.unwrap_or_default())?.into(),
                    ..Default::default()
                };
                browse::retained(client, subscribe).await?
            }
            Call::Purge { target, bound: Some(bound) } => {
                json!({"purged": queue(target).purge_listed(&bound).await?})
            }
            Call::Purge { target, bound: None } => json!({"purged": queue(target).purge().await?}),
            Call::Redrive { target, most } => {
                queue::redrive_json(&queue(target).redrive_with_outcomes("", Some(most)).await?)
            }
            Call::Remove { target, choice } => {
                outcome("removed", queue(target).remove(choice.choice()).await?)
            }
            Call::Move { target, choice, to } => {
                outcome("moved", queue(target).move_to(&to, choice.choice()).await?)
            }
            Call::Release { target, id } => {
                outcome("released", queue(target).release(id.as_deref()).await?)
            }
            Call::Pause(target) => queue(target).pause().await?.into(),
            Call::Resume(target) => queue(target).resume().await?.into(),
            Call::Rewind { target, to } => {
                queue::retained::rewind_json(queue(target).rewind(start(&to)?).await?)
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

fn outcome(verb: &str, done: Affected) -> Value {
    queue::edit::outcome_json(verb, done.count, &done.kept)
}

fn start(text: &str) -> anyhow::Result<Start> {
    flags::start(text).map_err(|why| anyhow!("{text:?} is no place to start: {why}"))
}
