//! What this broker's subscribers want, counted by pattern and announced in versions.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use spanmq_api::{
    Candidate, Destination, Error, Pattern, Reason, Selector,
    internal::PatternIndex,
    internal::v1::{InterestChange, InterestState, InterestUpdate, Publication, Replay},
    publication,
    v1::Properties,
};
use xxhash_rust::xxh3::xxh3_64;

use super::barrier::Barrier;
use crate::{
    fan_out::{MAX_INTERESTS, blinding},
    io::ClientId,
    network::Network,
    plan::BrokerId,
};

/// Keeps a whole declaration well under what a lane may hold.
const MAX_SELECTORS_BYTES: usize = 32 << 20;
const CHANGES_PER_UPDATE: usize = 1_000;

/// The messages of a batch that a selector lets through.
pub struct Selection {
    /// Says of each message whether it is wanted. Unset if there is no selector.
    pub mask: Option<Rc<[bool]>>,
    pub parts: Vec<Publication>,
}

/// One interest: a pattern and a selector, and who has subscribed with them.
struct Entry {
    pattern: Pattern,
    selector: Selector,
    /// The version that first announced it.
    version: u64,
    subscribers: BTreeSet<ClientId>,
    /// Those of them that are holding producers back.
    pausing: BTreeSet<ClientId>,
    has_matched: bool,
    /// Set for a reply address. Such an entry has one subscriber, and is in neither index.
    replay: Replay,
    /// As in `InterestChange`, with the subscriber whose turn it last was.
    share: u64,
    last_served: ClientId,
    /// As `account` in `InterestChange`.
    owner: Box<str>,
}

impl Entry {
    /// `properties` caches those of `whole`, which are decoded only if some selector needs them.
    fn select(&mut self, whole: &Publication, properties: &OnceCell<Vec<Properties>>) -> Selection {
        if self.selector.as_str().is_empty() {
            return Selection { mask: None, parts: vec![whole.clone()] };
        }
        let properties = properties.get_or_init(|| publication::properties(whole));
        let matches = |(index, it)| self.selector.matches(Candidate::of(whole, index, it));
        let mask: Rc<[bool]> = properties.iter().enumerate().map(matches).collect();
        self.has_matched |= mask.contains(&true);
        let parts = publication::runs(whole, &mask).filter_map(|(is, part)| is.then_some(part));
        Selection { parts: parts.collect(), mask: Some(mask) }
    }
}

#[derive(Default)]
pub struct Interests {
    pub barrier: Barrier,
    entries: BTreeMap<u64, Box<Entry>>,
    ids: BTreeMap<(Pattern, String, u64), u64>,
    selectors_bytes: usize,
    index: PatternIndex<u64>,
    next_id: u64,
    /// How many announcements have added entries. The version is one more, as zero stands for none.
    additions: u64,
    /// Entries that changed since the last announcement.
    changed: BTreeSet<u64>,
    /// Only additions need a new version, and an answer.
    has_added: bool,
}

impl Interests {
    /// Adds a subscriber, who then waits at the barrier. Returns its entry's ID, and the version
    /// that a broker must take to serve it.
    pub fn add(
        &mut self,
        pattern: &Pattern,
        (selector, share, owner): (Selector, &str, &str),
        client: ClientId,
        replay: Replay,
    ) -> Result<(u64, u64), Error> {
        let share = match share {
            "" => 0,
            _ => xxh3_64(format!("{pattern}\0{share}\0{selector}").as_bytes()).max(1),
        };
        let key = (pattern.clone(), selector.to_string(), share);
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
        let entry = self.entries.entry(id).or_insert_with(|| {
            Box::new(Entry {
                pattern: pattern.clone(),
                selector,
                version: self.additions + 2,
                subscribers: BTreeSet::new(),
                pausing: BTreeSet::new(),
                has_matched: false,
                replay,
                share,
                last_served: ClientId::MAX,
                owner: owner.into(),
            })
        });
        entry.subscribers.insert(client);
        self.barrier.hold(entry.version, client);
        Ok((id, entry.version))
    }

    pub fn remove(&mut self, id: u64, client: ClientId) {
        self.set_pausing(id, client, false);
        let Some(entry) = self.entries.get_mut(&id) else { return };
        self.barrier.cancel(entry.version, client);
        entry.subscribers.remove(&client);
        if entry.subscribers.is_empty() {
            self.ids.remove(&(entry.pattern.clone(), entry.selector.to_string(), entry.share));
            self.selectors_bytes -= entry.selector.as_str().len();
            self.index.remove(&entry.pattern, &id);
            self.entries.remove(&id);
            self.changed.insert(id);
        }
    }

    /// Says whether a subscriber holds producers back. Its entry is paused while any does.
    pub fn set_pausing(&mut self, id: u64, client: ClientId, is_pausing: bool) {
        let Some(pausing) = self.entries.get_mut(&id).map(|it| &mut it.pausing) else { return };
        let has_changed = if is_pausing { pausing.insert(client) } else { pausing.remove(&client) };
        if has_changed && pausing.len() == usize::from(is_pausing) {
            self.changed.insert(id);
        }
    }

    /// The subscriber of an entry with a share who gets its next message.
    pub fn take_turn(&mut self, id: u64) -> Option<ClientId> {
        let entry = self.entries.get_mut(&id)?;
        let later = entry.subscribers.range(entry.last_served.wrapping_add(1)..);
        let mut round = later.chain(&entry.subscribers).copied();
        entry.last_served = round.find(|client| !self.barrier.holds(entry.version, *client))?;
        Some(entry.last_served)
    }

    /// Visits each entry with no share that the destination matches, with what it selects and its
    /// subscribers.
    pub fn for_each_match(
        &mut self,
        destination: &Destination,
        whole: &Publication,
        mut visit: impl FnMut(Selection, &BTreeSet<ClientId>),
    ) {
        let properties = OnceCell::new();
        self.index.for_each_match(destination, |id| {
            if let Some(entry) = self.entries.get_mut(id).filter(|it| it.share == 0) {
                visit(entry.select(whole, &properties), &entry.subscribers);
            }
        });
    }

    pub fn matches(&self, id: u64, destination: &Destination) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.pattern.matches(destination))
    }

    /// The parts of a batch that one entry's selector lets through.
    pub fn select(&mut self, id: u64, whole: &Publication) -> Vec<Publication> {
        self.entries.get_mut(&id).map_or(Vec::new(), |it| it.select(whole, &OnceCell::new()).parts)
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
        self.additions += u64::from(has_added);
        let brokers: Vec<_> = network.wiring().brokers().collect();
        let changed = Vec::from_iter(std::mem::take(&mut self.changed));
        let version = if has_added { self.additions + 1 } else { 0 };
        self.send(network, &brokers, &changed, version);
    }

    /// Tells one broker everything, on a channel that has just opened.
    pub fn declare(&self, network: &mut Network, broker: BrokerId) {
        let all: Vec<_> = self.entries.keys().copied().collect();
        self.send(network, &[broker], &all, self.additions + 1);
    }

    /// Sends these entries in as many updates as they take. Only the last has the version.
    fn send(&self, network: &mut Network, brokers: &[BrokerId], ids: &[u64], version: u64) {
        let mut parts = ids.chunks(CHANGES_PER_UPDATE);
        let last = parts.next_back().unwrap_or_default();
        for (part, version) in parts.map(|part| (part, 0)).chain([(last, version)]) {
            let changes = part.iter().map(|id| self.change(*id)).collect();
            blinding::send(network, brokers, InterestUpdate { version, changes });
        }
    }

    fn change(&self, id: u64) -> InterestChange {
        let mut change = InterestChange { id, ..InterestChange::default() };
        if let Some(entry) = self.entries.get(&id) {
            change.pattern = entry.pattern.to_string();
            change.selector = entry.selector.to_string();
            (change.share, change.account) = (entry.share, entry.owner.to_string());
            change.set_replay(entry.replay);
            let is_paused = !entry.pausing.is_empty();
            change.set_state(if is_paused { InterestState::Paused } else { InterestState::Active });
        }
        change
    }
}
