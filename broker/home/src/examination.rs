//! One broker's share of a diagnosis, while its parts add to it.

use spanmq_api::{
    Pattern,
    internal::v1::{Examined, TriedSelector},
    v1::{Cause, Finding},
};

use crate::policy::Policy;

const MAX_FINDINGS: usize = 50;
const RECENT_MS: u64 = 1_000;
const MAX_TRIED: usize = 10_000;

pub struct Examination<'a> {
    pub now: u64,
    policy: &'a Policy,
    /// The destinations that are asked about. Unset for all.
    pub filter: Option<&'a Pattern>,
    found: Examined,
}

impl<'a> Examination<'a> {
    pub fn new(policy: &'a Policy, filter: Option<&'a Pattern>, now: u64) -> Self {
        Self { now, policy, filter, found: Examined::default() }
    }

    pub fn broker(&self) -> &'a str {
        self.policy.name(self.policy.me)
    }

    pub fn covers(&self, pattern: &Pattern) -> bool {
        let is_asked = |filter: &Pattern| filter.partition().is_none() || filter == pattern;
        self.filter.is_none_or(|filter| filter.overlaps(pattern) && is_asked(filter))
    }

    /// Whether this broker may have to store what is asked about.
    pub fn concerns_this_home(&self) -> bool {
        self.policy.outbox_bytes.is_some() || self.policy.may_be_home(self.policy.me, self.filter)
    }

    pub fn count_consumers(&mut self, consumers: u64) {
        self.found.consumers += consumers;
    }

    pub fn find(&mut self, cause: Cause, about: Option<&Pattern>, problem: String, fix: &str) {
        self.add(finding(cause, self.broker(), about, problem, fix));
    }

    pub fn add(&mut self, found: Finding) {
        let findings = &mut self.found.findings;
        let Some(found) = join_with(findings, found) else { return };
        findings.insert(findings.partition_point(|it| it.cause <= found.cause), found);
        self.found.omitted += thin_out(findings, MAX_FINDINGS);
    }

    /// Whether a consumer that last settled or pulled at this time is at work, however busy.
    pub fn is_recent(&self, time_ms: u64) -> bool {
        self.now < time_ms + RECENT_MS
    }

    /// Notes a live interest whose selector has matched nothing, perhaps for want of publications.
    pub fn suspect_selector(&mut self, interest: u64, pattern: &Pattern, selector: &str) {
        if self.found.unmatched.len() < MAX_FINDINGS {
            let broker = self.broker();
            let problem = format!(
                "the selector {selector:?} of a subscriber to {pattern} on broker {broker} has \
                 matched nothing that was published"
            );
            let fix = "check the headers' names and types: a text never equals a number";
            let found = finding(Cause::SelectorMatchesNothing, broker, Some(pattern), problem, fix);
            self.found.unmatched.insert(interest, found);
        }
    }

    pub fn finish(self, tried: impl Iterator<Item = TriedSelector>) -> Examined {
        Examined { tried: tried.take(MAX_TRIED).collect(), ..self.found }
    }
}

/// Cuts findings that are sorted by cause down to `most`, and returns how many it has left out. The
/// commonest causes make room, so that many findings of one kind hide none of another.
pub fn thin_out(findings: &mut Vec<Finding>, most: usize) -> u64 {
    let excess = findings.len().saturating_sub(most);
    if excess > 0 {
        // Each finding's place among those of its cause, and then among all.
        let causes = findings.chunk_by(|a, b| a.cause == b.cause);
        let ranks = Vec::from_iter(causes.flat_map(|same| 0..same.len()).zip(0_usize..));
        let first_left_out = *ranks.clone().select_nth_unstable(most).1;
        let mut ranks = ranks.into_iter();
        findings.retain(|_| ranks.next().is_some_and(|rank| rank < first_left_out));
    }
    excess as u64
}

/// Adds a finding about partitions to one with the same cause and queue, or else gives it back.
pub fn join_with(findings: &mut [Finding], new: Finding) -> Option<Finding> {
    let is_same = |it: &&mut Finding| {
        !it.partitions.is_empty() && (it.cause, &it.destination) == (new.cause, &new.destination)
    };
    let same = findings.iter_mut().filter(|_| !new.partitions.is_empty()).find(is_same);
    let Some(same) = same else { return Some(new) };
    same.partitions.extend(new.partitions);
    same.depth = same.depth.saturating_add(new.depth);
    None
}

pub fn finding(
    cause: Cause,
    broker: &str,
    about: Option<&Pattern>,
    problem: String,
    fix: &str,
) -> Finding {
    let destination = about.map(|it| it.whole().to_string()).unwrap_or_default();
    let partitions = about.and_then(Pattern::partition).iter().map(|it| it.index).collect();
    let (cause, broker, fix) = (cause.into(), broker.into(), fix.into());
    Finding { cause, broker, destination, problem, fix, partitions, ..Finding::default() }
}
