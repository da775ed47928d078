//! What this broker's subscribers want, counted by pattern and announced in versions.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Candidate, Destination, Error, Pattern, Reason, Selector,
    internal::v1::{
        InterestChange, InterestState, InterestUpdate, Lane, Publication, Replay, envelope::Body,
    },
    publication,
};

use crate::{BrokerId, ClientId, network::Network, pattern_index::PatternIndex};

/// Different pairs of pattern and selector on one broker. Every other broker holds a copy of each.
pub const MAX_INTERESTS: usize = 200_000;
/// Keeps a whole declaration well under what a lane may hold.
const MAX_SELECTORS_BYTES: usize = 32 << 20;
const CHANGES_PER_UPDATE: usize = 1_000;

struct Entry {
    pattern: Pattern,
    selector: Selector,
    /// The version that first announced it.
    version: u64,
    subscribers: BTreeSet<ClientId>,
    /// How many of them are holding producers back.
    pausing: usize,
    has_matched: bool,
    /// Set for a reply address. Such an entry has one subscriber, and is in neither index.
    replay: Replay,
}

pub struct Interest {
    entries: BTreeMap<u64, Entry>,
    ids: BTreeMap<(Pattern, String), u64>,
    selectors_bytes: usize,
    index: PatternIndex<u64>,
    next_id: u64,
    version: u64,
    /// Entries that changed since the last announcement.
    changed: BTreeSet<u64>,
    /// Only additions need a new version, and an answer.
    has_added: bool,
}

impl Default for Interest {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            ids: BTreeMap::new(),
            selectors_bytes: 0,
            index: PatternIndex::default(),
            next_id: 0,
            version: 1,
            changed: BTreeSet::new(),
            has_added: false,
        }
    }
}

impl Interest {
    /// Returns the entry's ID, and the version that a broker must take to serve it.
    pub fn add(
        &mut self,
        pattern: &Pattern,
        selector: Selector,
        client: ClientId,
        replay: Replay,
    ) -> Result<(u64, u64), Error> {
        let key = (pattern.clone(), selector.to_string());
        let id = self.ids.get(&key).copied().unwrap_or(self.next_id);
        if id == self.next_id {
            if self.entries.len() == MAX_INTERESTS
                || self.selectors_bytes + key.1.len() > MAX_SELECTORS_BYTES
            {
                let message = format!(
                    "this broker is at its limit of {MAX_INTERESTS} different subscriptions, \
                     or {MAX_SELECTORS_BYTES} bytes of selectors"
                );
                return Err(Error::new(Reason::LimitReached, message));
            }
            self.next_id += 1;
            self.selectors_bytes += key.1.len();
            if replay == Replay::None {
                self.ids.insert(key, id);
                self.index.insert(pattern, id);
            }
            self.changed.insert(id);
            self.has_added = true;
        }
        let entry = self.entries.entry(id).or_insert_with(|| Entry {
            pattern: pattern.clone(),
            selector,
            version: self.version + 1,
            subscribers: BTreeSet::new(),
            pausing: 0,
            has_matched: false,
            replay,
        });
        entry.subscribers.insert(client);
        Ok((id, entry.version))
    }

    pub fn remove(&mut self, id: u64, client: ClientId) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        entry.subscribers.remove(&client);
        if entry.subscribers.is_empty() {
            self.ids.remove(&(entry.pattern.clone(), entry.selector.to_string()));
            self.selectors_bytes -= entry.selector.as_str().len();
            self.index.remove(&entry.pattern, &id);
            self.entries.remove(&id);
            self.changed.insert(id);
        }
    }

    /// One subscriber starts or stops holding producers back.
    pub fn set_pausing(&mut self, id: u64, pausing: bool) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        entry.pausing = if pausing { entry.pausing + 1 } else { entry.pausing - 1 };
        if entry.pausing == usize::from(pausing) {
            self.changed.insert(id);
        }
    }

    /// Visits each selector on a matching pattern, with its subscribers. `visit` says whether the
    /// selector has matched.
    pub fn for_each_match(
        &mut self,
        destination: &Destination,
        mut visit: impl FnMut(&Selector, &BTreeSet<ClientId>) -> bool,
    ) {
        self.index.for_each_match(destination, |id| {
            if let Some(entry) = self.entries.get_mut(id) {
                entry.has_matched |= visit(&entry.selector, &entry.subscribers);
            }
        });
    }

    /// The runs of a publication that an entry's selector lets through.
    pub fn select(&mut self, id: u64, whole: Publication) -> Vec<Publication> {
        let Some(entry) = self.entries.get_mut(&id) else { return Vec::new() };
        if entry.selector.as_str().is_empty() {
            return vec![whole];
        }
        let properties = publication::properties(&whole);
        let matches = |(index, it)| entry.selector.matches(Candidate::of(&whole, index, it));
        let wanted: Vec<_> = properties.iter().enumerate().map(matches).collect();
        entry.has_matched |= wanted.contains(&true);
        publication::runs(&whole, &wanted)
            .filter_map(|(wanted, run)| wanted.then_some(run))
            .collect()
    }

    /// The entries from version `since` on that overlap these topics, or any if they are unknown.
    pub fn overlapping(&self, topics: Option<&BTreeSet<Pattern>>, since: u64) -> BTreeSet<u64> {
        let (mut ids, mut wide) = (BTreeSet::new(), Vec::new());
        for pattern in topics.into_iter().flatten() {
            match pattern.literal() {
                Some(topic) => self.index.for_each_match(topic, |id| _ = ids.insert(*id)),
                None => wide.push(pattern),
            }
        }
        if topics.is_none() || !wide.is_empty() {
            let overlaps = |entry: &Entry| wide.iter().any(|it| it.overlaps(&entry.pattern));
            let found = self.entries.iter().filter(|(_, it)| topics.is_none() || overlaps(it));
            ids.extend(found.map(|(id, _)| id));
        }
        ids.retain(|id| self.entries[id].version >= since);
        ids
    }

    pub fn subscribers(&self, id: u64) -> impl Iterator<Item = ClientId> {
        self.entries.get(&id).into_iter().flat_map(|entry| entry.subscribers.iter().copied())
    }

    /// The entries whose selectors have let nothing through.
    pub fn unmatched(&self) -> impl Iterator<Item = (u64, &Pattern, &Selector)> {
        let all = self.entries.iter();
        all.filter(|(_, entry)| !entry.has_matched && !entry.selector.as_str().is_empty())
            .map(|(id, entry)| (*id, &entry.pattern, &entry.selector))
    }

    /// How many subscribers want something that `filter` matches.
    pub fn count(&self, filter: &Pattern) -> usize {
        let entries = self.entries.values().filter(|entry| entry.pattern.overlaps(filter));
        entries.map(|entry| entry.subscribers.len()).sum()
    }

    /// Tells every broker what has changed.
    pub fn announce(&mut self, network: &mut Network) {
        if self.changed.is_empty() {
            return;
        }
        let has_added = std::mem::take(&mut self.has_added);
        self.version += u64::from(has_added);
        let brokers: Vec<_> = network.wiring().brokers().collect();
        let changed = std::mem::take(&mut self.changed);
        self.send(network, &brokers, changed.iter(), if has_added { self.version } else { 0 });
    }

    /// Tells one broker everything, on a channel that has just opened.
    pub fn declare(&self, network: &mut Network, broker: BrokerId) {
        self.send(network, &[broker], self.entries.keys(), self.version);
    }

    fn send<'a>(
        &self,
        network: &mut Network,
        brokers: &[BrokerId],
        mut ids: impl ExactSizeIterator<Item = &'a u64>,
        version: u64,
    ) {
        loop {
            let changes =
                ids.by_ref().take(CHANGES_PER_UPDATE).map(|id| self.change(*id)).collect();
            let is_last = ids.len() == 0;
            let update = InterestUpdate { version: if is_last { version } else { 0 }, changes };
            network.multicast(brokers, Lane::Control, Body::InterestUpdate(update), None);
            if is_last {
                return;
            }
        }
    }

    fn change(&self, id: u64) -> InterestChange {
        let mut change = InterestChange { id, ..InterestChange::default() };
        if let Some(entry) = self.entries.get(&id) {
            change.pattern = entry.pattern.to_string();
            change.selector = entry.selector.to_string();
            change.set_replay(entry.replay);
            let is_paused = entry.pausing > 0;
            change.set_state(if is_paused { InterestState::Paused } else { InterestState::Active });
        }
        change
    }
}
