//! Gathers the destination rules of all files, and orders them.
//!
//! ActiveMQ takes all of a destination's settings from its narrowest entry. A manifest takes each
//! from the first rule that has it. So narrow rules go first, and spell out what they must not inherit.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use spanmq_api::{Kind, Pattern};
use spanmq_control::manifest::Network;

use super::xml::Place;

/// Past this, no manifest would take them, and ordering them would be slow.
const MAX_PATTERNS: usize = 2_048;
/// What ActiveMQ does where a `policyEntry` is silent. A rule cannot say "no limit".
const DEFAULTS: [(&str, &str); 4] = [
    ("maxBytes", "1Pi"),
    ("whenFull", "Block"),
    ("whenExpired", "DeadLetter"),
    ("deadLetter", SHARED_DEAD_LETTERS),
];
pub const SHARED_DEAD_LETTERS: &str = "queue:ActiveMQ.DLQ";

/// A field of a rule, and where it comes from.
pub type Field<'a> = (&'static str, Value, Place<'a>);

/// ActiveMQ looks a destination up in each of these by itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Map {
    Policy,
    Redelivery,
}

/// How an entry comes to a pattern. An earlier one here replaces a later one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    Named,
    /// As `a.>` does to `a`.
    Implied,
    Default,
}

#[derive(Default)]
pub struct Rules<'a>(BTreeMap<Pattern, BTreeMap<Map, (Claim, Vec<Field<'a>>)>>);

impl<'a> Rules<'a> {
    pub fn add(&mut self, pattern: &Pattern, map: Map, claim: Claim, fields: &[Field<'a>]) {
        let maps = self.0.entry(pattern.clone()).or_default();
        let (held_by, held) = maps.entry(map).or_insert((claim, Vec::new()));
        if claim < *held_by {
            (*held_by, *held) = (claim, Vec::new());
        }
        for field @ (key, value, place) in fields.iter().filter(|_| claim == *held_by) {
            let spec = json!({"brokers": [{"name": "a"}], "destinations": [{"match": pattern.as_str(), *key: value}]});
            match (held.iter().find(|it| it.0 == *key), Network::check("default", "a", &spec)) {
                (_, Err(problem)) => {
                    let problem = problem.to_string();
                    let why = problem.trim_start_matches("spec.destinations[0].");
                    place.note(format_args!("this is not carried over: {why}"));
                }
                (None, _) => held.push(field.clone()),
                (Some((_, first, at)), _) if first != value => place.note(format_args!(
                    "this {key} of {pattern} is not carried over: {at} gives it another"
                )),
                _ => {}
            }
        }
    }

    pub fn into_list(mut self) -> Vec<Value> {
        for kind in [Kind::Queue, Kind::Topic] {
            self.add(&everything(kind), Map::Policy, Claim::Default, &[]);
        }
        let mut patterns = Vec::from_iter(self.0.keys().take(MAX_PATTERNS));
        let covering =
            |narrow| self.0.keys().take(MAX_PATTERNS).filter(|it| it.covers(narrow)).count();
        patterns.sort_by_cached_key(|it| (it.kind() == Kind::Topic, usize::MAX - covering(it)));
        if self.0.len() > MAX_PATTERNS {
            return patterns.iter().map(|pattern| json!({"match": pattern.as_str()})).collect();
        }
        let rule = |(at, pattern): (usize, &&Pattern)| {
            let (mut rule, maps) = (json!({"match": pattern.as_str()}), &self.0[*pattern]);
            for (key, value, _) in maps.values().flat_map(|(_, fields)| fields) {
                rule[key] = value.clone();
            }
            let later = patterns[at + 1..].iter().filter(|it| it.overlaps(pattern));
            let inherited = later.flat_map(|it| self.0[*it].get(&Map::Policy)).flat_map(|it| &it.1);
            let inherited = Vec::from_iter(inherited);
            for (key, default) in DEFAULTS.iter().filter(|_| maps.contains_key(&Map::Policy)) {
                let is_needed = inherited.iter().any(|it| it.0 == *key && it.1 != *default)
                    || *key == "deadLetter" && **pattern == everything(pattern.kind());
                if is_needed && rule.get(key).is_none() {
                    rule[key] = (*default).into();
                }
            }
            let inherits_last = inherited.iter().any(|it| it.0 == "keepLast" && it.1 == true);
            if inherits_last && maps.contains_key(&Map::Policy) && rule.get("keepLast").is_none() {
                rule["keepLast"] = false.into();
            }
            rule.as_object().is_some_and(|fields| fields.len() > 1).then_some(rule)
        };
        patterns.iter().enumerate().filter_map(rule).collect()
    }
}

pub fn prefix(kind: Kind) -> &'static str {
    if kind == Kind::Queue { "queue" } else { "topic" }
}

pub fn everything(kind: Kind) -> Pattern {
    format!("{}:>", prefix(kind)).parse().expect("it is a pattern")
}
