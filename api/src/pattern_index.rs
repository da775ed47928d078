//! Finds every pattern that matches a destination, in one walk.

use std::{
    collections::BTreeSet,
    iter::{self, Chain, Once},
};

use foldhash::HashMap;

use crate::{Destination, Kind, Pattern};

/// A trie of patterns by word, each holding a set of values.
#[derive(Clone, Debug, Default)]
pub struct PatternIndex<T> {
    children: HashMap<Box<str>, Self>,
    values: BTreeSet<T>,
}

impl<T: Ord + Default> PatternIndex<T> {
    pub fn insert(&mut self, pattern: &Pattern, value: T) {
        let path = path(pattern.kind(), pattern.words());
        path.fold(self, |node, word| node.children.entry(word.into()).or_default())
            .values
            .insert(value);
    }

    pub fn remove(&mut self, pattern: &Pattern, value: &T) {
        self.remove_at(path(pattern.kind(), pattern.words()), value);
    }

    fn remove_at<'a>(&mut self, mut words: impl Iterator<Item = &'a str>, value: &T) {
        let Some(word) = words.next() else {
            self.values.remove(value);
            return;
        };
        let Some(child) = self.children.get_mut(word) else { return };
        child.remove_at(words, value);
        if child.is_empty() {
            self.children.remove(word);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.children.is_empty()
    }

    /// Every pattern that matches all that a name or a pattern does, though it be private.
    pub fn for_each_cover<'a>(
        &self,
        kind: Kind,
        words: impl Iterator<Item = &'a str> + Clone,
        mut visit: impl FnMut(&T),
    ) {
        self.walk(path(kind, words), &mut visit);
    }

    /// The patterns of those who may be sent a destination's messages.
    pub fn for_each_match(&self, destination: &Destination, mut visit: impl FnMut(&T)) {
        let mut words = path(destination.kind(), destination.name().split('.'));
        if !destination.is_private() {
            return self.walk(words, &mut visit);
        }
        let exact = words.try_fold(self, |node, word| node.children.get(word));
        exact.into_iter().flat_map(|node| &node.values).for_each(visit);
    }

    fn walk<'a>(
        &self,
        mut words: impl Iterator<Item = &'a str> + Clone,
        visit: &mut impl FnMut(&T),
    ) {
        let Some(word) = words.next() else { return self.values.iter().for_each(visit) };
        if let Some(rest) = self.children.get(">") {
            rest.values.iter().for_each(&mut *visit);
        }
        let keys = match word {
            ">" => &[][..],
            "*" => &["*"],
            _ => &[word, "*"],
        };
        for child in keys.iter().filter_map(|key| self.children.get(*key)) {
            child.walk(words.clone(), visit);
        }
    }
}

/// Numbers patterns by their order.
impl<'a> FromIterator<&'a Pattern> for PatternIndex<usize> {
    fn from_iter<I: IntoIterator<Item = &'a Pattern>>(patterns: I) -> Self {
        let mut index = Self::default();
        patterns.into_iter().zip(0..).for_each(|(pattern, number)| index.insert(pattern, number));
        index
    }
}

fn path<'a, W: Iterator<Item = &'a str>>(kind: Kind, words: W) -> Chain<Once<&'a str>, W> {
    iter::once(if kind == Kind::Queue { "queue" } else { "topic" }).chain(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_name(rng: &mut fastrand::Rng, words: &[&str]) -> String {
        let words: Vec<_> = (0..rng.usize(1..4)).map(|_| words[rng.usize(..words.len())]).collect();
        format!("{}:{}", if rng.bool() { "queue" } else { "topic" }, words.join("."))
    }

    #[test]
    fn it_agrees_with_matching_one_by_one_and_leaves_nothing_behind() {
        let mut rng = fastrand::Rng::with_seed(1);
        let patterns: Vec<Pattern> = (0..300)
            .filter_map(|_| random_name(&mut rng, &["a", "b", "*", ">"]).parse().ok())
            .collect();
        let mut index = PatternIndex::from_iter(&patterns);
        for _ in 0..200 {
            let destination = random_name(&mut rng, &["a", "b", "c"]).parse().unwrap();
            let mut found = Vec::new();
            index.for_each_match(&destination, |n| found.push(*n));
            found.sort();
            let wanted = (0..patterns.len()).filter(|n| patterns[*n].matches(&destination));
            assert_eq!(found, wanted.collect::<Vec<_>>(), "{destination}");
        }
        for narrow in &patterns {
            let mut found = Vec::new();
            index.for_each_cover(narrow.kind(), narrow.words(), |n| found.push(*n));
            found.sort();
            let wanted = (0..patterns.len()).filter(|n| patterns[*n].covers(narrow));
            assert_eq!(found, wanted.collect::<Vec<_>>(), "{narrow}");
        }
        patterns.iter().enumerate().for_each(|(n, pattern)| index.remove(pattern, &n));
        assert!(index.is_empty());
    }
}
