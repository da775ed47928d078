//! One broker's share of a diagnosis, while its parts add to it.

use spanmq_api::{
    Pattern,
    internal::v1::{Examined, TriedSelector},
    v1::{Cause, Finding},
};

use crate::core::Wiring;

const MAX_FINDINGS: usize = 50;
const MAX_TRIED: usize = 10_000;

pub struct Examination<'a> {
    pub now: u64,
    wiring: &'a Wiring,
    filter: Option<&'a Pattern>,
    found: Examined,
}

impl<'a> Examination<'a> {
    pub fn new(wiring: &'a Wiring, filter: Option<&'a Pattern>, now: u64) -> Self {
        Self { now, wiring, filter, found: Examined::default() }
    }

    pub fn filter(&self) -> Option<&'a Pattern> {
        self.filter
    }

    pub fn broker(&self) -> &'a str {
        self.wiring.my_name()
    }

    pub fn covers(&self, pattern: &Pattern) -> bool {
        self.filter.is_none_or(|filter| filter.overlaps(pattern))
    }

    /// Whether this broker may have to store what is asked about.
    pub fn concerns_this_home(&self) -> bool {
        self.wiring.stores_and_forwards() || self.wiring.may_be_home(self.wiring.me(), self.filter)
    }

    pub fn count_consumers(&mut self, consumers: u64) {
        self.found.consumers += consumers;
    }

    pub fn find(&mut self, cause: Cause, about: Option<&Pattern>, problem: String, fix: &str) {
        match self.found.findings.len() {
            MAX_FINDINGS => self.found.omitted += 1,
            _ => self.found.findings.push(finding(cause, self.broker(), about, problem, fix)),
        }
    }

    /// For a live interest whose selector has matched nothing, perhaps for want of publications.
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

pub fn finding(
    cause: Cause,
    broker: &str,
    about: Option<&Pattern>,
    problem: String,
    fix: &str,
) -> Finding {
    let destination = about.map(ToString::to_string).unwrap_or_default();
    Finding { cause: cause.into(), broker: broker.into(), destination, problem, fix: fix.into() }
}
