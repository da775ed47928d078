//! An ordered list of rules, of which the first that matches a destination gives its value.

use crate::{Destination, Pattern, pattern_index::PatternIndex};

#[derive(Clone, Debug, Default)]
pub struct RuleTable<T> {
    rules: Vec<(Pattern, T)>,
    index: PatternIndex<usize>,
    default: T,
}

/// A rule's place, what it is taken to match, and its value.
pub type Entry<'a, T> = (usize, Pattern, &'a T);

impl<T> RuleTable<T> {
    pub fn new(rules: Vec<(Pattern, T)>, default: T) -> Self {
        Self { index: rules.iter().map(|(pattern, _)| pattern).collect(), rules, default }
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub fn get(&self, destination: &Destination) -> &T {
        let (mut first, words) = (usize::MAX, destination.name().split('.'));
        self.index.for_each_cover(destination.kind(), words, |rule| first = first.min(*rule));
        self.rules.get(first).map_or(&self.default, |(_, value)| value)
    }

    /// Whether a rule before this one takes all of `pattern`.
    fn shadows(&self, index: usize, pattern: &Pattern) -> bool {
        self.rules.iter().take(index).any(|(wide, _)| wide.covers(pattern))
    }

    /// Each rule, and then the default as rules.
    pub fn entries(&self) -> Vec<Entry<'_, T>> {
        let rest = ["queue:>", "topic:>"].into_iter().flat_map(str::parse);
        let own = self.rules.iter().map(|(pattern, value)| (pattern.clone(), value));
        let all = own.chain(rest.map(|all| (all, &self.default)));
        all.enumerate().map(|(index, (pattern, value))| (index, pattern, value)).collect()
    }

    /// The entries that decide for something that `pattern` matches, cut down to that. There may
    /// be one too many, where only several rules together hide another.
    pub fn entries_within(&self, pattern: &Pattern) -> Vec<Entry<'_, T>> {
        let last = self.rules.iter().position(|(wide, _)| wide.covers(pattern));
        let rest = last.map_or((self.rules.len(), &self.default), |at| (at, &self.rules[at].1));
        let parts = self.rules.iter().enumerate().take(rest.0).filter_map(|(at, (part, value))| {
            let both = part.intersection(pattern).filter(|both| !self.shadows(at, both))?;
            Some((at, both, value))
        });
        parts.chain([(rest.0, pattern.clone(), rest.1)]).collect()
    }

    /// What gets another value in `next`, of some of this table's entries, with both values. Here
    /// too there may be one too many.
    pub fn changes<'a>(
        &self,
        entries: Vec<Entry<'a, T>>,
        next: &'a Self,
    ) -> Vec<(Pattern, &'a T, &'a T)>
    where
        T: PartialEq,
    {
        let (mut changes, after) = (Vec::new(), next.entries());
        for (old_index, old, before) in entries {
            for (new_index, new, after) in after.iter().filter(|it| it.2 != before) {
                if let Some(both) = old.intersection(new)
                    && !self.shadows(old_index, &both)
                    && !next.shadows(*new_index, &both)
                {
                    changes.push((both, before, *after));
                }
            }
        }
        changes
    }
}
