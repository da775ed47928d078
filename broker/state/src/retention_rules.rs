//! Which topics retain messages, and within which limits.

use spanmq_api::{
    Destination, Error, Kind, Pattern, Reason,
    internal::{
        PatternIndex,
        v1::{Retain, Rule},
    },
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A topic that keeps only its last value holds the others for this long, so that a reader which is
/// a little behind misses none.
pub const RECENT: Retain = Retain { max_age_ms: Some(60_000), max_bytes: Some(64 << 20) };

/// A rule that has `retain` or `keepLast`.
#[derive(Debug)]
pub struct RetentionRule {
    pub pattern: Pattern,
    pub retain: Option<Retain>,
    keep_last: Option<bool>,
}

/// In the manifest's order.
#[derive(Debug, Default)]
pub struct RetentionRules {
    rules: Vec<RetentionRule>,
    index: PatternIndex<usize>,
}

/// What the rules say of one topic that retains messages.
#[derive(Clone, Copy)]
pub struct TopicRetention<'a> {
    /// The pattern of the store that takes them.
    pub store: &'a Pattern,
    pub keeps_last: bool,
}

/// Replies and temporary topics are their owners' alone, and each would leave a value behind.
pub fn is_exempt(topic: &Destination) -> bool {
    topic.kind() == Kind::Queue || topic.is_temporary() || topic.reply_address().is_some()
}

impl RetentionRules {
    pub fn new<'a>(all: impl Iterator<Item = (&'a Pattern, &'a Rule)>) -> Self {
        let own = all.filter(|(_, rule)| rule.retain.is_some() || rule.keep_last.is_some());
        let rules = Vec::from_iter(own.map(|(pattern, &Rule { retain, keep_last, .. })| {
            RetentionRule { pattern: pattern.clone(), retain, keep_last }
        }));
        Self { index: rules.iter().map(|rule| &rule.pattern).collect(), rules }
    }

    /// `None` if it retains nothing.
    pub fn of(&self, topic: &Destination) -> Option<TopicRetention<'_>> {
        if self.rules.is_empty() || is_exempt(topic) {
            return None;
        }
        let (mut retain, mut keep_last) = (usize::MAX, usize::MAX);
        self.index.for_each_cover(Kind::Topic, topic.name().split('.'), |&at| {
            retain = retain.min(self.rules[at].retain.map_or(usize::MAX, |_| at));
            keep_last = keep_last.min(self.rules[at].keep_last.map_or(usize::MAX, |_| at));
        });
        let keep_last = self.rules.get(keep_last).filter(|rule| rule.keep_last == Some(true));
        let store = &self.rules.get(retain).or(keep_last)?.pattern;
        Some(TopicRetention { store, keeps_last: keep_last.is_some() })
    }

    /// The rules that may apply to something that a pattern matches.
    fn overlapping(&self, pattern: &Pattern) -> impl Iterator<Item = &RetentionRule> {
        let is_exempt = pattern.is_temporary() || pattern.literal().is_some_and(is_exempt);
        self.rules.iter().filter(move |rule| !is_exempt && rule.pattern.overlaps(pattern))
    }

    /// Whether some of the topics that a pattern matches keep their last value, and whether all do.
    pub fn keeps_last(&self, pattern: &Pattern) -> (bool, bool) {
        let (mut some, mut all) = (false, true);
        for rule in self.overlapping(pattern) {
            let Some(keeps) = rule.keep_last else { continue };
            (some, all) = (some || keeps, all && keeps);
            if rule.pattern.covers(pattern) {
                return (some, all);
            }
        }
        (some, false)
    }

    pub fn retains_any(&self, pattern: &Pattern) -> bool {
        self.overlapping(pattern).any(|rule| rule.retain.is_some()) || self.keeps_last(pattern).0
    }

    pub fn retains_all(&self, pattern: &Pattern) -> bool {
        let covers = |rule: &RetentionRule| rule.retain.is_some() && rule.pattern.covers(pattern);
        self.overlapping(pattern).any(covers) || self.keeps_last(pattern).1
    }

    /// Refuses a start among topics that retain nothing.
    pub fn check(&self, pattern: &Pattern) -> Result<(), Error> {
        let why = match pattern.kind() {
            _ if self.retains_any(pattern) => return Ok(()),
            Kind::Queue => "only topics do, with `retain` or `keepLast`",
            Kind::Topic => "set `retain` or `keepLast` in a rule for it, in spec.destinations",
        };
        Err(Error::new(Reason::NotRetained, format!("{pattern} retains nothing: {why}")))
    }

    /// The rule whose `retain` limits a store. A store outlives an edit of its rule's pattern.
    pub fn limiting(&self, store: &Pattern) -> Option<&RetentionRule> {
        let retaining = || self.overlapping(store).filter(|rule| rule.retain.is_some());
        let has_own_rule = self.rules.iter().any(|rule| rule.pattern == *store);
        (retaining().find(|rule| rule.pattern == *store))
            .or_else(|| retaining().find(|rule| rule.pattern.covers(store)))
            .or_else(|| retaining().next().filter(|_| !has_own_rule))
    }

    /// A hash of which topics of a pattern retain messages, and which keep their last.
    pub fn digest(&self, pattern: &Pattern) -> u64 {
        self.overlapping(pattern).fold(0, |hash, rule| {
            let text = format!("{} {} {:?}", rule.pattern, rule.retain.is_some(), rule.keep_last);
            xxh3_64_with_seed(text.as_bytes(), hash)
        })
    }
}
