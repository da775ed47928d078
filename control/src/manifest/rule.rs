//! The rules of `spec.destinations`, and their checks. The fields' doc comments are what
//! `kubectl explain` shows.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use spanmq_api::{Destination, Kind, Pattern, internal::v1 as plan, limits::MAX_PARTITIONS};

use super::{MAX_NAMES_LENGTH, Problem, Quantity, problem::Path};

const DAY_MS: u64 = 24 * 3_600_000;
const MAX_MULTIPLIER: f64 = 100.0;
/// As much of a duration's form as the API server can tell.
const DURATION: &str = r"^(0|([0-9.]+ *[a-zA-Zµ]+ *)+)$";

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a rule with `match`")]
pub struct DestinationRule {
    /// A name or pattern, such as "topic:prices.>". `*` stands for one word and a final `>` for
    /// one or more.
    #[serde(rename = "match")]
    #[schemars(length(max = 263), regex(pattern = "^(queue|topic):"))]
    pub pattern: String,

    /// The broker that stores these destinations' messages. After an edit, they move there.
    #[schemars(length(max = MAX_NAMES_LENGTH))]
    pub home: Option<String>,

    /// Divides each of these queues into this many partitions, by its messages' keys. A queue gets
    /// another count only once it is empty. The default is 1, a plain queue.
    #[schemars(range(min = 1, max = MAX_PARTITIONS))]
    pub partitions: Option<u32>,

    /// In place of `home`: the brokers that store the partitions, in turn. A broker may be listed
    /// more than once. After an edit, the partitions move.
    #[schemars(length(min = 1, max = MAX_PARTITIONS), inner(length(max = MAX_NAMES_LENGTH)))]
    pub homes: Option<Vec<String>>,

    /// The most that each queue or durable subscription holds. Left out, what the disk holds.
    pub max_bytes: Option<Quantity>,

    /// What happens at maxBytes: producers wait (Block, the default), producers are refused
    /// (Refuse), or the oldest messages are dropped (DropOldest).
    pub when_full: Option<WhenFull>,

    /// What becomes of a persistent message whose time to live runs out: it is a dead letter
    /// (DeadLetter, the default), or it is dropped and counted (Drop).
    pub when_expired: Option<WhenExpired>,

    /// How many deliveries of a message may fail before it is a dead letter. The default is 10,
    /// and 0 means no limit.
    #[schemars(range(max = u32::MAX))]
    pub max_deliveries: Option<u32>,

    /// Where dead letters go. "{name}" stands for the name that the message was sent to. The
    /// default is "queue:dlq.{name}".
    #[schemars(length(max = 263), regex(pattern = r"^(queue|topic):([^*>{} ]|\{name\})+$"))]
    pub dead_letter: Option<String>,

    /// How long a message waits after a delivery has failed.
    pub redelivery: Option<Redelivery>,

    /// How long a delivery may be the oldest that its consumer holds before it counts as failed.
    /// A consumer can extend it. The default is 30m.
    #[schemars(length(max = 32), regex(pattern = DURATION))]
    pub ack_timeout: Option<String>,

    /// How long an idempotency key is remembered. The default is 10m.
    #[schemars(length(max = 32), regex(pattern = DURATION))]
    pub dedup_window: Option<String>,

    /// Delete a queue or a durable subscription, with its messages, once it has had no consumer for
    /// this long, such as "7d". Left out, it is kept.
    #[schemars(length(max = 32), regex(pattern = DURATION))]
    pub delete_unused_after: Option<String>,

    /// How long a live subscriber may hold back producers before it is shed with a gap notice,
    /// such as "500ms". The default is 2s.
    #[schemars(length(max = 32), regex(pattern = DURATION))]
    pub slow_after: Option<String>,

    /// Keep the messages of these topics for readers that come later, within an age, a size or
    /// both. Taking this out drops what is retained.
    pub retain: Option<Retain>,

    /// Keep the last message of each of these topics, however old it is. An empty body clears it.
    pub keep_last: Option<bool>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = "a mapping such as {maxAge: 7d}"
)]
pub struct Retain {
    /// A message is let go this long after it was published, such as "7d".
    #[schemars(length(max = 32), regex(pattern = DURATION))]
    pub max_age: Option<String>,

    /// The oldest messages are let go once all the topics of this rule hold this much at one home.
    pub max_bytes: Option<Quantity>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
pub enum WhenFull {
    Block,
    Refuse,
    DropOldest,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
pub enum WhenExpired {
    DeadLetter,
    Drop,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping such as {delay: 1s}")]
pub struct Redelivery {
    /// The wait after the first failure. The default is 1s.
    #[schemars(length(max = 32), regex(pattern = DURATION))]
    pub delay: Option<String>,

    /// Each wait is this many times the one before. The default is 2.
    #[schemars(range(min = 1, max = MAX_MULTIPLIER))]
    pub multiplier: Option<f64>,

    /// The longest wait. The default is 5m.
    #[schemars(length(max = 32), regex(pattern = DURATION))]
    pub max_delay: Option<String>,
}

impl DestinationRule {
    /// Its `home`, or its `homes`.
    pub fn all_homes(&self) -> impl Iterator<Item = &str> {
        self.home.iter().chain(self.homes.iter().flatten()).map(String::as_str)
    }

    fn check_partitions(&self, pattern: &Pattern, at: &Path) -> Result<(), Problem> {
        let homes = self.homes.as_ref().map(|it| it.len().try_into().unwrap_or(u32::MAX));
        for (field, count) in [("partitions", self.partitions), ("homes", homes)] {
            let Some(count) = count else { continue };
            if pattern.kind() != Kind::Queue || pattern.is_temporary() {
                let message = format!(
                    "only a queue that is not temporary has partitions, and this rule is for {pattern}"
                );
                return Err(at.key(field).problem(message));
            }
            if !(1..=MAX_PARTITIONS).contains(&count) {
                let message =
                    format!("there must be from 1 to {MAX_PARTITIONS} {field}, not {count}");
                return Err(at.key(field).problem(message));
            }
        }
        if self.home.is_some() && self.homes.is_some() {
            return Err(at.key("homes").problem("give either home or homes, not both"));
        }
        Ok(())
    }

    /// The rule as it goes into a plan, but for its home, whose ID the planner gives.
    pub(super) fn check(&self, at: &Path) -> Result<plan::Rule, Problem> {
        let pattern = (self.pattern.parse::<Pattern>())
            .and_then(|pattern| pattern.check_new().map(|()| pattern))
            .map_err(|error| at.key("match").problem(error.message()))?;
        let when_full = self.when_full.map(|choice| match choice {
            WhenFull::Block => plan::WhenFull::Block,
            WhenFull::Refuse => plan::WhenFull::Refuse,
            WhenFull::DropOldest => plan::WhenFull::DropOldest,
        });
        if let Some(template) = &self.dead_letter {
            check_dead_letter(template, at.key("deadLetter"))?;
        }
        self.check_partitions(&pattern, at)?;
        let for_topics =
            [("retain", self.retain.is_some()), ("keepLast", self.keep_last.is_some())];
        if let Some((field, _)) = for_topics.iter().find(|it| it.1 && pattern.kind() == Kind::Queue)
        {
            return Err(at
                .key(field)
                .problem("this is for topics; a queue keeps what is not consumed"));
        }
        Ok(plan::Rule {
            pattern: pattern.to_string(),
            retain: self.retain.as_ref().map(|it| it.check(at.key("retain"))).transpose()?,
            keep_last: self.keep_last,
            partitions: self.partitions,
            max_bytes: check_size(self.max_bytes.as_ref(), at.key("maxBytes"))?,
            when_full: when_full.map(Into::into),
            drops_expired: self.when_expired.map(|choice| matches!(choice, WhenExpired::Drop)),
            max_deliveries: self.max_deliveries,
            dead_letter: self.dead_letter.clone(),
            ack_timeout_ms: millis(&self.ack_timeout, (1, 7 * DAY_MS), at.key("ackTimeout"))?,
            dedup_window_ms: millis(&self.dedup_window, (1, 7 * DAY_MS), at.key("dedupWindow"))?,
            delete_unused_after_ms: millis(
                &self.delete_unused_after,
                (60_000, 365 * DAY_MS),
                at.key("deleteUnusedAfter"),
            )?,
            slow_after_ms: millis(&self.slow_after, (1, DAY_MS), at.key("slowAfter"))?,
            ..self.redelivery.clone().unwrap_or_default().check(&at.key("redelivery"))?
        })
    }
}

impl Retain {
    fn check(&self, at: Path) -> Result<plan::Retain, Problem> {
        if self.max_age.is_none() && self.max_bytes.is_none() {
            return Err(at.problem("it needs maxAge, maxBytes or both"));
        }
        Ok(plan::Retain {
            max_age_ms: millis(&self.max_age, (1_000, 36_525 * DAY_MS), at.key("maxAge"))?,
            max_bytes: check_size(self.max_bytes.as_ref(), at.key("maxBytes"))?,
        })
    }
}

impl Redelivery {
    fn check(&self, at: &Path) -> Result<plan::Rule, Problem> {
        let delay = millis(&self.delay, (0, 7 * DAY_MS), at.key("delay"))?;
        let shortest = delay.unwrap_or(0);
        let max_delay = millis(&self.max_delay, (shortest, 7 * DAY_MS), at.key("maxDelay"))?;
        if let Some(times) = self.multiplier.filter(|it| !(1.0..=MAX_MULTIPLIER).contains(it)) {
            let message = format!("{times} is not from 1 to {MAX_MULTIPLIER}");
            return Err(at.key("multiplier").problem(message));
        }
        Ok(plan::Rule {
            redelivery_delay_ms: delay,
            redelivery_multiplier: self.multiplier,
            redelivery_max_delay_ms: max_delay,
            ..plan::Rule::default()
        })
    }
}

fn check_dead_letter(template: &str, at: Path) -> Result<(), Problem> {
    if let Err(error) = Destination::for_publishing(template) {
        return Err(at.problem(error.message()));
    }
    // Otherwise whoever may publish to a topic could have messages put into the queue of the same
    // name.
    if template.ends_with(":{name}") || template.ends_with("://{name}") {
        let message = format!("{template:?} needs a fixed part, as in \"queue:dlq.{{name}}\"");
        return Err(at.problem(message));
    }
    if template.replace("{name}", "").contains(['{', '}']) {
        return Err(at.problem(format!("{template:?} has braces other than {{name}}")));
    }
    Ok(())
}

pub(super) fn check_size(size: Option<&Quantity>, at: Path) -> Result<Option<u64>, Problem> {
    match size {
        Some(size) if size.bytes() == 0 => {
            Err(at.problem(format!("{size} is less than a byte: leave it out for no limit")))
        }
        _ => Ok(size.map(Quantity::bytes)),
    }
}

fn millis(text: &Option<String>, range: (u64, u64), at: Path) -> Result<Option<u64>, Problem> {
    let Some(text) = text else { return Ok(None) };
    let [least, most] = [range.0, range.1].map(Duration::from_millis);
    match humantime::parse_duration(text) {
        Ok(duration) if (least..=most).contains(&duration) => Ok(Some(duration.as_millis() as u64)),
        _ => {
            let [least, most] = [least, most].map(humantime::format_duration);
            Err(at.problem(format!("{text:?} is not a duration from {least} to {most}")))
        }
    }
}
