//! What an import has moved and what it has left, over all of its connections.

use std::collections::{BTreeMap, HashSet};

use serde_json::json;
use spanmq_api::counted;
use spanmq_openwire::activemq::Handle;

use super::journal::{Digest, digest_of};
use crate::{
    admin,
    failure::Failure,
    output::{Format, note},
};

#[derive(Default)]
pub struct Tally(BTreeMap<String, QueueTally>);

#[derive(Default)]
pub struct QueueTally {
    pub moved: u64,
    /// They were here already, and have only been acknowledged.
    pub skipped: u64,
    pub refused: HashSet<Digest>,
    /// Why other messages than the refused ones stay.
    pub problem: Option<String>,
}

impl Tally {
    pub fn of(&mut self, queue: &str) -> &mut QueueTally {
        self.0.entry(queue.into()).or_default()
    }

    /// Names a message that stays, once.
    pub fn refuse(&mut self, handle: &Handle, why: &str) {
        let (queue, id) = (handle.queue(), handle.jms_message_id());
        let refused = &mut self.of(queue).refused;
        if !refused.insert(digest_of(handle)) {
            return;
        }
        note(format_args!("spanmq: {queue}: {id} stays at ActiveMQ: {why}"));
        if refused.len() == 1 {
            note(format_args!(
                "spanmq: {queue}: if such messages fill its memoryLimit, ActiveMQ hides the rest \
                 of it until they are gone"
            ));
        }
    }

    /// Says why a queue's messages stay, unless that is known.
    pub fn leave(&mut self, queue: &str, why: String) {
        let problem = &mut self.of(queue).problem;
        if problem.as_ref() != Some(&why) {
            note(format_args!("spanmq: {queue}: messages stay at ActiveMQ: {why}"));
        }
        *problem = Some(why);
    }

    /// ActiveMQ makes a queue for whoever reads it, so a mistyped name looks like an empty queue.
    pub fn name_if_empty(&self, queue: &str) {
        let is_empty = |it: &QueueTally| {
            it.moved + it.skipped == 0 && it.refused.is_empty() && it.problem.is_none()
        };
        if self.0.get(queue).is_none_or(is_empty) {
            note(format_args!("spanmq: {queue}: it had no messages; is that its name?"));
        }
    }

    pub fn is_complete(&self) -> bool {
        self.0.values().all(|queue| queue.refused.is_empty() && queue.problem.is_none())
    }

    pub async fn print(&self, format: Format) -> Result<(), Failure> {
        let sum = |count: fn(&QueueTally) -> u64| self.0.values().map(count).sum::<u64>();
        let (moved, skipped) = (sum(|it| it.moved), sum(|it| it.skipped));
        let queues = Vec::from_iter(self.0.iter().map(|(name, it)| {
            let QueueTally { moved, skipped, refused, problem } = it;
            json!({"name": name, "moved": moved, "skipped": skipped, "refused": refused.len(), "problem": problem})
        }));
        let sources = counted(sum(|it| (it.moved > 0).into()), "queue");
        let mut line = format!("moved {} from {sources}", counted(moved, "message"));
        if skipped > 0 {
            line += &format!("; {skipped} had been moved already");
        }
        let json = json!({"moved": moved, "skipped": skipped, "queues": queues});
        admin::print(format, &json, |out| out.line(line.as_bytes())).await?;
        note(
            "spanmq: durable subscriptions, and scheduled messages that are not yet due, are in no \
             queue; any that ActiveMQ has stay there",
        );
        Ok(())
    }
}
