//! Which broker is the home of each destination, and what a change of that takes.

use std::collections::BTreeSet;

use crate::{
    Destination, Pattern,
    internal::v1::{Handover, Holdings, HomeMap, HomeRule, Plan},
    pattern_index::PatternIndex,
};

/// A [`HomeMap`] with its patterns read. A rule with a bad one is left out.
#[derive(Clone, Debug, Default)]
pub struct Homes {
    rules: Vec<(Pattern, u32)>,
    index: PatternIndex<usize>,
    default_home: u32,
}

/// Where the destinations of one pattern are before a change of homes, and after it.
#[derive(Debug)]
pub struct Spread {
    pub from: BTreeSet<u32>,
    pub to: BTreeSet<u32>,
    pub handovers: Vec<Handover>,
}

impl HomeMap {
    /// The homes that are in force under `plan`.
    pub fn of(plan: &Plan) -> Self {
        let rules = (plan.rules.iter())
            .filter_map(|rule| Some(HomeRule { pattern: rule.pattern.clone(), home: rule.home? }));
        Self { rules: rules.collect(), default_home: plan.default_home }
    }

    pub fn brokers(&self) -> BTreeSet<u32> {
        self.rules.iter().map(|rule| rule.home).chain([self.default_home]).collect()
    }
}

impl Holdings {
    /// What is left is news when it changes.
    pub fn without_progress(mut self) -> Self {
        self.outbox_bytes = 0;
        self.departing.iter_mut().for_each(|it| (it.bytes, it.bytes_left) = (0, 0));
        self
    }
}

impl Homes {
    pub fn new(map: Option<&HomeMap>) -> Self {
        let Some(map) = map else { return Self::default() };
        let rules = map.rules.iter().filter_map(|it| Some((it.pattern.parse().ok()?, it.home)));
        Self::of(rules.collect(), map.default_home)
    }

    fn of(rules: Vec<(Pattern, u32)>, default_home: u32) -> Self {
        Self { index: rules.iter().map(|(pattern, _)| pattern).collect(), rules, default_home }
    }

    pub fn home_of(&self, destination: &Destination) -> u32 {
        let (mut first, words) = (usize::MAX, destination.name().split('.'));
        self.index.for_each_cover(destination.kind(), words, |rule| first = first.min(*rule));
        self.rules.get(first).map_or(self.default_home, |(_, home)| *home)
    }

    /// The homes of all that a pattern matches. It may have one too many, where only several rules
    /// together hide another.
    pub fn homes_of(&self, pattern: &Pattern) -> BTreeSet<u32> {
        match pattern.literal() {
            Some(destination) => [self.home_of(destination)].into(),
            None => self.entries_within(pattern).into_iter().map(|(.., home)| home).collect(),
        }
    }

    pub fn spread(&self, next: &Self, pattern: &Pattern) -> Spread {
        let (from, to) = (self.homes_of(pattern), next.homes_of(pattern));
        let handovers = match (Vec::from_iter(&from).as_slice(), Vec::from_iter(&to).as_slice()) {
            (&[&source], &[&target]) => {
                Vec::from_iter((source != target).then_some(Handover { source, target }))
            }
            _ => self.handovers_of(self.entries_within(pattern), next),
        };
        Spread { from, to, handovers }
    }

    /// Whether a rule before this one takes all of `pattern`.
    fn shadows(&self, index: usize, pattern: &Pattern) -> bool {
        self.rules.iter().take(index).any(|(wide, _)| wide.covers(pattern))
    }

    /// Each rule with its place, and then the default as rules.
    fn entries(&self) -> Vec<(usize, Pattern, u32)> {
        let rest = ["queue:>", "topic:>"].into_iter().flat_map(str::parse);
        let all = self.rules.iter().cloned().chain(rest.map(|all| (all, self.default_home)));
        all.enumerate().map(|(index, (pattern, home))| (index, pattern, home)).collect()
    }

    /// The entries that decide for something that `pattern` matches, cut down to that.
    fn entries_within(&self, pattern: &Pattern) -> Vec<(usize, Pattern, u32)> {
        let last = self.rules.iter().position(|(wide, _)| wide.covers(pattern));
        let rest = last.map_or((self.rules.len(), self.default_home), |at| (at, self.rules[at].1));
        let parts = self.rules.iter().enumerate().take(rest.0).filter_map(|(at, (part, home))| {
            let both = part.intersection(pattern).filter(|both| !self.shadows(at, both))?;
            Some((at, both, *home))
        });
        parts.chain([(rest.0, pattern.clone(), rest.1)]).collect()
    }

    /// Who gives destinations to whom, on the way to `next`. It may have a pair too many, where
    /// only several rules together hide another.
    pub fn handovers(&self, next: &Self) -> Vec<Handover> {
        self.handovers_of(self.entries(), next)
    }

    fn handovers_of(&self, entries: Vec<(usize, Pattern, u32)>, next: &Self) -> Vec<Handover> {
        let (mut pairs, after) = (BTreeSet::new(), next.entries());
        for (old_index, old, source) in entries {
            for (new_index, new, target) in after.iter().filter(|it| it.2 != source) {
                if !pairs.contains(&(source, *target))
                    && let Some(both) = old.intersection(new)
                    && !self.shadows(old_index, &both)
                    && !next.shadows(*new_index, &both)
                {
                    pairs.insert((source, *target));
                }
            }
        }
        pairs.into_iter().map(|(source, target)| Handover { source, target }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn homes(rules: &[(&str, u32)], default_home: u32) -> Homes {
        let rules = rules.iter().map(|(pattern, home)| (pattern.parse().unwrap(), *home));
        Homes::of(rules.collect(), default_home)
    }

    fn pairs(from: &Homes, to: &Homes) -> Vec<(u32, u32)> {
        from.handovers(to).iter().map(|it| (it.source, it.target)).collect()
    }

    #[test]
    fn only_brokers_whose_destinations_change_hands_take_part() {
        let before = homes(&[("queue:a.>", 2), ("topic:*.b", 3)], 1);
        assert_eq!(pairs(&before, &before), []);
        assert_eq!(pairs(&before, &homes(&[("queue:a.>", 4), ("topic:*.b", 3)], 1)), [(2, 4)]);
        assert_eq!(pairs(&before, &homes(&[("queue:a.>", 2), ("topic:*.b", 3)], 4)), [(1, 4)]);
        let carved = homes(&[("topic:x.*", 2), ("queue:a.>", 2), ("topic:*.b", 3)], 1);
        assert_eq!(pairs(&before, &carved), [(1, 2), (3, 2)]);
    }

    #[test]
    fn a_pattern_has_one_home_if_earlier_rules_take_all_that_it_shares_with_another() {
        let map = homes(&[("topic:a.b", 1), ("topic:*.b", 2)], 1);
        assert_eq!(map.homes_of(&"topic:a.*".parse().unwrap()), [1].into());
        assert_eq!(map.homes_of(&"topic:c.*".parse().unwrap()), [1, 2].into());
    }

    #[test]
    fn every_destination_that_changes_hands_has_its_handover() {
        let patterns = ["a", "*", ">", "a.*", "*.b", "a.>", "b.a.>", "*.*.b", "a.b"];
        let names = ["a", "b", "a.a", "a.b", "b.a", "b.b", "a.a.b", "b.a.b", "b.a.a", "c.c.c.c"];
        let map = |seed: usize| {
            let rule = |at: usize| {
                let pattern = format!("queue:{}", patterns[seed / at % patterns.len()]);
                (pattern.parse().unwrap(), (seed / (at + 2) % 4) as u32)
            };
            Homes::of([1, 9, 81].map(rule).into(), seed as u32 % 3)
        };
        for seed in 0..3_000 {
            let (from, to) = (map(seed), map(seed * 7_919 + 13));
            let found = pairs(&from, &to);
            for name in names.map(|name| format!("queue:{name}").parse().unwrap()) {
                let pair = (from.home_of(&name), to.home_of(&name));
                assert!(pair.0 == pair.1 || found.contains(&pair), "{name}: {from:?} to {to:?}");
                let pattern = format!("queue:{}", patterns[seed % 7]).parse::<Pattern>().unwrap();
                if pattern.matches(&name) {
                    let spread = from.spread(&to, &pattern);
                    let handover = Handover { source: pair.0, target: pair.1 };
                    assert!(spread.from.contains(&pair.0) && spread.to.contains(&pair.1));
                    assert!(pair.0 == pair.1 || spread.handovers.contains(&handover), "{spread:?}");
                }
            }
        }
    }
}
