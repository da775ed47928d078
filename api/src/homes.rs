//! Which broker is the home of each destination and partition, and what a change of that takes.

use std::collections::BTreeSet;

use crate::{
    Destination, Kind, Pattern,
    internal::v1::{Handover, Holdings, HomeMap, HomeRule, PartitionRule, Plan, Rule},
    limits::MAX_PARTITIONS,
    rule_table::{Entry, RuleTable},
};

/// The home of a name that nothing is stored under: a partitioned queue's own, or that of a
/// partition from another count. Brokers count from 1.
pub const NO_HOME: u32 = 0;

/// A [`HomeMap`] with its patterns read. A rule with a bad one is left out.
#[derive(Clone, Debug, Default)]
pub struct Homes {
    /// The homes that partitions take in turn. All else has the first.
    homes: RuleTable<Vec<u32>>,
    pub counts: Counts,
    former: Vec<(Pattern, u32)>,
}

/// How many partitions each queue has. A plain one has 1.
#[derive(Clone, Debug)]
pub struct Counts(RuleTable<u32>);

/// Where the destinations of one pattern are before a change of homes, and after it.
#[derive(Debug)]
pub struct Spread {
    pub from: BTreeSet<u32>,
    pub to: BTreeSet<u32>,
    pub handovers: Vec<Handover>,
}

impl Rule {
    pub fn all_homes(&self) -> impl Iterator<Item = u32> {
        self.home.into_iter().chain(self.homes.iter().copied())
    }
}

impl Plan {
    /// The counts of partitions that the manifest asks for.
    pub fn wanted_partitions(&self) -> Vec<PartitionRule> {
        let wanted = |rule: &Rule| {
            Some(PartitionRule { count: rule.partitions?, pattern: rule.pattern.clone() })
        };
        self.rules.iter().filter_map(wanted).collect()
    }
}

impl HomeMap {
    /// The homes that are in force under `plan`.
    pub fn of(plan: &Plan) -> Self {
        let rules = plan.rules.iter().filter_map(|rule| {
            let home = rule.home?;
            Some(HomeRule { pattern: rule.pattern.clone(), home, homes: rule.homes.clone() })
        });
        let partitioning = plan.partitioning.clone();
        Self { rules: rules.collect(), default_home: plan.default_home, partitioning }
    }

    pub fn brokers(&self) -> BTreeSet<u32> {
        let ruled = self.rules.iter().flat_map(|rule| rule.homes.iter().chain([&rule.home]));
        ruled.copied().chain([self.default_home]).collect()
    }

    pub fn partition_rules(&self) -> &[PartitionRule] {
        self.partitioning.as_ref().map_or(&[], |it| &it.rules)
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

fn read(rules: &[PartitionRule]) -> Vec<(Pattern, u32)> {
    let read = |it: &PartitionRule| {
        let pattern = it.pattern.parse().ok().filter(|it: &Pattern| it.kind() == Kind::Queue)?;
        Some((pattern, it.count.clamp(1, MAX_PARTITIONS)))
    };
    rules.iter().filter_map(read).collect()
}

impl Default for Counts {
    fn default() -> Self {
        Self::new(&[])
    }
}

impl Counts {
    pub fn new(rules: &[PartitionRule]) -> Self {
        Self(RuleTable::new(read(rules), 1))
    }

    pub fn of(&self, queue: &Destination) -> u32 {
        if self.0.is_empty() || queue.is_temporary() { 1 } else { *self.0.get(queue) }
    }

    /// The highest count of all that a pattern matches.
    fn most_within(&self, pattern: &Pattern) -> u32 {
        if self.0.is_empty() {
            return 1;
        }
        self.0.entries_within(pattern).into_iter().map(|(.., count)| *count).max().unwrap_or(1)
    }

    /// Patterns that cover every queue to which `next` gives another count.
    pub fn differences(&self, next: &Self) -> Vec<Pattern> {
        self.0.changes(self.0.entries(), &next.0).into_iter().map(|(pattern, ..)| pattern).collect()
    }
}

fn in_turn(homes: &[u32], index: u32) -> u32 {
    (index as usize).checked_rem(homes.len()).map_or(NO_HOME, |at| homes[at])
}

fn between(from: &BTreeSet<u32>, to: &BTreeSet<u32>) -> Vec<(u32, u32)> {
    from.iter().flat_map(|source| to.iter().map(|target| (*source, *target))).collect()
}

fn handovers(pairs: impl IntoIterator<Item = (u32, u32)>) -> Vec<Handover> {
    let pairs = BTreeSet::from_iter(pairs).into_iter().filter(|(source, target)| source != target);
    pairs.map(|(source, target)| Handover { source, target }).collect()
}

impl Homes {
    pub fn new(map: Option<&HomeMap>) -> Self {
        let Some(map) = map else { return Self::default() };
        let rules = map.rules.iter().filter_map(|it| {
            let homes = if it.homes.is_empty() { vec![it.home] } else { it.homes.clone() };
            Some((it.pattern.parse().ok()?, homes))
        });
        Self {
            homes: RuleTable::new(rules.collect(), vec![map.default_home]),
            counts: Counts::new(map.partition_rules()),
            former: map.partitioning.as_ref().map(|it| read(&it.former)).unwrap_or_default(),
        }
    }

    /// Whether messages are stored under this name: it is a plain destination's, or a partition's
    /// under the count that is in force.
    pub fn is_current(&self, destination: &Destination) -> bool {
        destination.partition().map_or(1, |it| it.count) == self.counts.of(destination)
    }

    /// [`NO_HOME`] unless the name is current.
    pub fn home_of(&self, destination: &Destination) -> u32 {
        let index = destination.partition().map_or(0, |it| it.index);
        if self.is_current(destination) {
            in_turn(self.homes.get(destination), index)
        } else {
            NO_HOME
        }
    }

    /// The names that a destination's messages are stored under, each with its home.
    pub fn parts_of(&self, destination: &Destination) -> Vec<(Destination, u32)> {
        let (count, homes) = (self.counts.of(destination), self.homes.get(destination));
        (0..count).map(|at| (destination.with_partition(at, count), in_turn(homes, at))).collect()
    }

    /// The other counts that a queue may have had. Any queue may have been plain.
    pub fn former_counts(&self, queue: &Destination) -> BTreeSet<u32> {
        let (now, ruled) = (self.counts.of(queue), self.former.iter());
        let ruled = ruled.filter(|(pattern, _)| pattern.matches(queue)).map(|(_, count)| *count);
        ruled.chain([1]).filter(|count| *count != now).collect()
    }

    /// The homes of all that a pattern matches. It may have one too many, where only several rules
    /// together hide another.
    pub fn homes_of(&self, pattern: &Pattern) -> BTreeSet<u32> {
        let first =
            |homes: &[u32], count: u32| Vec::from_iter((0..count).map(|at| in_turn(homes, at)));
        match pattern.literal() {
            Some(one) if one.partition().is_some() => {
                Some(self.home_of(one)).into_iter().filter(|home| *home != NO_HOME).collect()
            }
            Some(one) => first(self.homes.get(one), self.counts.of(one)).into_iter().collect(),
            None => (self.homes.entries_within(pattern).into_iter())
                .flat_map(|(_, part, homes)| first(homes, self.counts.most_within(&part)))
                .collect(),
        }
    }

    /// For a queue, the pattern is a name that messages are stored under. If `next` changes its
    /// count, it goes nowhere, and the new partitions wait for word from each of its old homes.
    pub fn spread(&self, next: &Self, pattern: &Pattern) -> Spread {
        let (mut from, mut to) = (self.homes_of(pattern), next.homes_of(pattern));
        if let Some(one) = pattern.literal() {
            if !next.is_current(one) {
                to.clear();
            } else if !self.is_current(one) {
                from = self.homes_of(&pattern.whole());
            }
        }
        let is_plain = pattern.literal().is_some() || from.len() == 1 && to.len() == 1;
        let pairs = match is_plain {
            true => between(&from, &to),
            false => self.pairs(self.homes.entries_within(pattern), next),
        };
        Spread { from, to, handovers: handovers(pairs) }
    }

    /// Who gives destinations to whom, on the way to `next`. It may have a pair too many, where
    /// only several rules together hide another. Where a count changes, each old home gives each
    /// new one its resend records.
    pub fn handovers(&self, next: &Self) -> Vec<Handover> {
        let mut pairs = self.pairs(self.homes.entries(), next);
        for pattern in self.counts.differences(&next.counts) {
            pairs.extend(between(&self.homes_of(&pattern), &next.homes_of(&pattern)));
        }
        handovers(pairs)
    }

    fn pairs(&self, entries: Vec<Entry<Vec<u32>>>, next: &Self) -> Vec<(u32, u32)> {
        let mut pairs = Vec::new();
        for (pattern, old, new) in self.homes.changes(entries, &next.homes) {
            let indexes = 0..self.counts.most_within(&pattern);
            pairs.extend(indexes.map(|at| (in_turn(old, at), in_turn(new, at))));
        }
        pairs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn homes(rules: &[(&str, u32)], default_home: u32) -> Homes {
        let rules = rules.iter().map(|(pattern, home)| (pattern.parse().unwrap(), vec![*home]));
        Homes { homes: RuleTable::new(rules.collect(), vec![default_home]), ..Homes::default() }
    }

    fn partitioned(count: u32, homes: &[u32]) -> Homes {
        let pattern = "queue:a.>";
        Homes {
            homes: RuleTable::new(vec![(pattern.parse().unwrap(), homes.into())], vec![9]),
            counts: Counts::new(&[PartitionRule { pattern: pattern.into(), count }]),
            former: Vec::new(),
        }
    }

    #[test]
    fn partitions_take_their_homes_in_turn_and_only_those_that_change_are_handed_over() {
        let (before, queue) = (partitioned(4, &[1, 2, 3]), "queue:a.b".parse().unwrap());
        assert!(before.parts_of(&queue).iter().map(|it| it.1).eq([1, 2, 3, 1]));
        assert_eq!(
            [&queue, &queue.with_partition(0, 2)].map(|it| before.home_of(it)),
            [NO_HOME; 2]
        );
        assert_eq!(pairs(&before, &partitioned(4, &[1, 4, 3])), [(2, 4)]);
        assert_eq!(pairs(&before, &partitioned(4, &[1, 2, 3, 4, 5])), [(1, 4)]);
        assert_eq!(pairs(&before, &partitioned(1, &[1, 2, 3])), [(2, 1), (3, 1)]);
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
                (pattern, (seed / (at + 2) % 4) as u32)
            };
            let rules = [1, 9, 81].map(rule);
            homes(&rules.each_ref().map(|(pattern, home)| (&**pattern, *home)), seed as u32 % 3)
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
