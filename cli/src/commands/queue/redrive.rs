//! `spanmq queue redrive`, of one queue or of every dead-letter queue that a pattern matches.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use spanmq_api::{Kind, Pattern, counted};
use spanmq_client::{Client, Error, Kept, Redrive};

use super::{
    edit::{check_none_kept, outcome_json, print_kept},
    target::{Selection, messages},
};
use crate::{
    admin,
    failure::Failure,
    output::{Format, Stdout, progress::with_spinner},
};

pub fn redrive_json(done: &Redrive) -> Value {
    outcome_json("redriven", done.redriven, &done.kept)
}

fn print(out: &mut Stdout, name: &str, done: &Redrive) {
    out.line(format!("sent {} back from {name}", messages(done.redriven)).as_bytes());
    print_kept(out, &done.kept);
}

/// Fails if any dead letter that was chosen stays.
pub async fn run(client: &Client, selection: Selection, format: Format) -> Result<(), Failure> {
    let Selection { target, selector, count } = selection;
    let (pattern, limit) = (target.destination.parse::<Pattern>()?, count.map(u64::from));
    if pattern.kind() == Kind::Queue && pattern.literal().is_none() {
        let redriving = Redrives::run(client, &target.destination, &selector, limit);
        return with_spinner("redriving", redriving).await?.report(&pattern, format).await;
    }
    let queue = target.queue(client);
    let done = with_spinner("redriving", queue.redrive_with_outcomes(&selector, limit)).await?;
    admin::print(format, &redrive_json(&done), |out| print(out, &target.name(), &done)).await?;
    check_none_kept(&done.kept, "sent back")
}

/// What came of the redrive of each dead-letter queue that a pattern matches.
pub struct Redrives {
    queues: Vec<(String, Result<Redrive, Error>)>,
    /// Brokers whose queues could not be listed.
    unreachable: Vec<String>,
}

impl Redrives {
    /// One queue's failure does not stop the others. The limit is over all of them.
    pub async fn run(
        client: &Client,
        pattern: &str,
        selector: &str,
        mut limit: Option<u64>,
    ) -> Result<Self, Error> {
        let listed = client.queues(pattern).await?;
        let rows = listed.queues.into_iter().filter(|it| it.durable.is_none());
        let rows = rows.filter(|it| it.depth > 0 && it.takes_dead_letters != Some(false));
        let mut queues = Vec::new();
        for name in BTreeSet::from_iter(rows.map(|it| it.name)) {
            if limit == Some(0) {
                break;
            }
            let done = client.queue(&name).redrive_with_outcomes(selector, limit).await;
            // One that has failed may have used up any part of the limit.
            limit =
                limit.map(|left| done.as_ref().map_or(0, |it| left.saturating_sub(it.redriven)));
            queues.push((name, done));
        }
        Ok(Self { queues, unreachable: [listed.unreachable, listed.lost].concat() })
    }

    fn done(&self) -> impl Iterator<Item = &Redrive> {
        self.queues.iter().filter_map(|(_, done)| done.as_ref().ok())
    }

    fn kept(&self) -> Vec<Kept> {
        self.done().flat_map(|it| it.kept.clone()).collect()
    }

    pub fn json(&self) -> Value {
        let one = |(name, done): &(String, Result<Redrive, Error>)| {
            let mut json = match done {
                Ok(done) => redrive_json(done),
                Err(error) => {
                    json!({"reason": error.reason().as_str(), "message": error.message()})
                }
            };
            json["name"] = name.as_str().into();
            json
        };
        let redriven = self.done().map(|it| it.redriven).sum();
        let mut json = outcome_json("redriven", redriven, &self.kept());
        json["queues"] = self.queues.iter().map(one).collect();
        admin::partial(json, self.unreachable.clone(), 0)
    }

    async fn report(&self, pattern: &Pattern, format: Format) -> Result<(), Failure> {
        admin::print(format, &self.json(), |out| {
            for (name, done) in &self.queues {
                match done {
                    Ok(done) => print(out, name, done),
                    Err(error) => out
                        .line(format!("{name}: {error} ({})", error.reason().as_str()).as_bytes()),
                }
            }
            if self.queues.is_empty() {
                out.line(format!("found no dead letters in {pattern}").as_bytes());
            }
        })
        .await?;
        match (self.queues.len() - self.done().count()) as u64 {
            0 if self.unreachable.is_empty() => check_none_kept(&self.kept(), "sent back"),
            0 => Err(Failure::failed("the queues of those brokers were not redriven")),
            failed => {
                Err(Failure::failed(format!("the redrive of {} failed", counted(failed, "queue"))))
            }
        }
    }
}
