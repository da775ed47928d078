//! Which links are down, as brokers tell each other hop by hop, and the tree that follows.
//!
//! Each broker numbers its own state, and renews it while any of its links is not up. A state
//! expires, so what a dead broker last said does not last.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    internal::{
        LinkHealth,
        v1::{Link, LinkNews, LinkState, PlannedLinks},
    },
    limits::MAX_BROKERS,
};

use crate::plan::BrokerId;

/// A state lasts this many of the periods at which it is renewed.
const PERIODS_OF_LIFE: u64 = 5;
/// Taken off a state's life at each hop, or two brokers could pass it to and fro for ever.
const HOP_MS: u64 = 20;
/// A link that fails again within this time is held down when it is back, for longer each time.
const FLAP_MS: u64 = 120_000;
const HOLD_DOWNS_MS: [u64; 6] = [0, 4_000, 8_000, 16_000, 32_000, 64_000];

/// One of this broker's own links.
#[derive(Default)]
struct OwnLink {
    /// While it is up: the epoch of the links that the other end has last named, if it has.
    up: Option<Option<u64>>,
    /// When it last failed, and how many failures came shortly before that one.
    failure: Option<(u64, usize)>,
    trusted_at: u64,
    /// The other end is to be told all that is known here.
    is_owed_all: bool,
}

#[derive(Default)]
pub struct LinkStates {
    me: BrokerId,
    /// The newest that any broker has told of, which may be newer than this one's plan.
    links: PlannedLinks,
    own: BTreeMap<BrokerId, OwnLink>,
    /// Each broker's latest state, this one's too, and when it expires.
    states: BTreeMap<BrokerId, (LinkState, u64)>,
    /// The brokers whose states the neighbours have yet to be told.
    fresh: BTreeSet<BrokerId>,
    /// As in this broker's state.
    silent: Vec<BrokerId>,
    /// Counts this broker's states.
    number: u64,
    renew_at: u64,
    /// The tree may have changed.
    is_dirty: bool,
    has_news: bool,
}

fn troubles(state: &LinkState) -> [&[BrokerId]; 3] {
    [&state.down, &state.recovering, &state.silent]
}

impl LinkStates {
    pub fn new(me: BrokerId) -> Self {
        Self { me, ..Self::default() }
    }

    /// The other ends of this broker's links.
    pub fn peers(&self) -> impl Iterator<Item = BrokerId> {
        self.links.all().filter_map(|link| link.peer_of(self.me))
    }

    /// Routes by these links, unless newer ones are known.
    pub fn follow(&mut self, links: PlannedLinks) {
        if links.epoch >= self.links.epoch {
            self.links = links;
            self.own.values_mut().for_each(|link| link.is_owed_all = true);
        }
        self.is_dirty = true;
    }

    pub fn set_bridge(&mut self, peer: BrokerId, up: bool, now: u64) {
        let link = self.own.entry(peer).or_default();
        if up && link.up.is_none() {
            link.trusted_at = now + link.failure.map_or(0, |(_, before)| HOLD_DOWNS_MS[before]);
        } else if !up && link.up.is_some() {
            let recent = link.failure.filter(|(at, _)| now < at + FLAP_MS);
            let before = recent.map_or(0, |(_, before)| (before + 1).min(HOLD_DOWNS_MS.len() - 1));
            link.failure = Some((now, before));
        }
        (link.up, link.is_owed_all, self.is_dirty) = (up.then_some(None), true, true);
    }

    pub fn set_silent(&mut self, neighbours: Vec<BrokerId>) {
        self.is_dirty |= neighbours != self.silent;
        self.silent = neighbours;
    }

    /// The brokers beyond a link of `tree` whose nearer end has lost the other. Each says whether
    /// that one is silent, as against the link being down. This broker's own links do not count.
    pub fn parted(&self, tree: &[Link]) -> BTreeMap<BrokerId, bool> {
        let mut neighbours = BTreeMap::<_, Vec<_>>::new();
        for link in tree {
            neighbours.entry(link.from).or_default().push(link.to);
            neighbours.entry(link.to).or_default().push(link.from);
        }
        let (mut parted, mut frontier) = (BTreeMap::new(), vec![(self.me, None)]);
        while let Some((near, verdict)) = frontier.pop() {
            let state = self.states.get(&near).filter(|_| near != self.me).map(|it| &it.0);
            let silent = state.iter().flat_map(|it| &it.silent).map(|far| (*far, true));
            let down = state.iter().flat_map(|it| &it.down).map(|far| (*far, false));
            let lost: BTreeMap<_, _> = silent.chain(down).collect();
            for far in neighbours.remove(&near).unwrap_or_default() {
                if neighbours.contains_key(&far) {
                    let verdict = verdict.or(lost.get(&far).copied());
                    parted.extend(verdict.map(|was_silent| (far, was_silent)));
                    frontier.push((far, verdict));
                }
            }
        }
        parted
    }

    pub fn receive(&mut self, from: BrokerId, news: LinkNews, now: u64) {
        if let Some(links) = news.links.filter(|links| links.epoch > self.links.epoch) {
            self.follow(links);
        }
        if let Some(OwnLink { up: Some(epoch), is_owed_all, .. }) = self.own.get_mut(&from) {
            *is_owed_all |= epoch.replace(news.epoch).is_none() && news.epoch < self.links.epoch;
            self.has_news |= *is_owed_all;
        }
        for state in news.states.into_iter().filter(|state| state.broker != self.me) {
            let order = |it: &LinkState| (it.incarnation, it.number);
            let is_new = match self.states.get(&state.broker) {
                Some((held, _)) => order(held) < order(&state),
                None => self.states.len() < 2 * MAX_BROKERS,
            };
            if is_new && state.expires_in_ms > HOP_MS {
                let expires_at = now.saturating_add(state.expires_in_ms - HOP_MS);
                self.is_dirty |= self.differs(&state);
                self.fresh.insert(state.broker);
                self.states.insert(state.broker, (state, expires_at));
            }
        }
        self.has_news |= !self.fresh.is_empty();
    }

    fn differs(&self, state: &LinkState) -> bool {
        let held = self.states.get(&state.broker);
        held.map_or([&[][..]; 3], |(held, _)| troubles(held)) != troubles(state)
    }

    /// Brings this broker's own state up to date, and gives the tree if that may have changed.
    pub fn update(&mut self, incarnation: u64, now: u64, period_ms: u64) -> Option<Vec<Link>> {
        let is_due = now >= self.renew_at;
        if !is_due && !self.is_dirty {
            return None;
        }
        if is_due {
            self.renew_at = now + period_ms;
            self.own.values_mut().for_each(|link| link.is_owed_all = true);
            let expired = self.states.extract_if(.., |_, (_, expires_at)| *expires_at <= now);
            self.is_dirty |= expired.count() > 0;
        }
        let silent = self.silent.clone();
        let mut state = LinkState { broker: self.me, incarnation, silent, ..LinkState::default() };
        // Of a broker's only link, the other end says all that matters.
        let has_choice = self.peers().nth(1).is_some();
        for peer in self.peers().filter(|_| has_choice) {
            match self.own.get(&peer).filter(|link| link.up.is_some()) {
                None => state.down.push(peer),
                Some(link) if now < link.trusted_at => state.recovering.push(peer),
                Some(_) => {}
            }
        }
        let has_changed = self.differs(&state);
        if has_changed || is_due && troubles(&state).iter().any(|it| !it.is_empty()) {
            self.number += 1;
            let state = LinkState { number: self.number, ..state };
            self.states.insert(self.me, (state, now + PERIODS_OF_LIFE * period_ms));
            self.fresh.insert(self.me);
        }
        self.has_news = true;
        (std::mem::take(&mut self.is_dirty) || has_changed).then(|| self.tree())
    }

    fn tree(&self) -> Vec<Link> {
        let says = |end, peer| match self.states.get(&end) {
            Some((state, _)) if state.down.contains(&peer) => LinkHealth::Down,
            Some((state, _)) if state.recovering.contains(&peer) => LinkHealth::Recovering,
            _ => LinkHealth::Up,
        };
        self.links.tree(|link| says(link.from, link.to).max(says(link.to, link.from)))
    }

    /// Gives each neighbour what it has yet to be told. News that is lost is made up for by the
    /// next period's, which has everything.
    pub fn tell(&mut self, now: u64, mut send: impl FnMut(BrokerId, LinkNews)) {
        if !std::mem::take(&mut self.has_news) {
            return;
        }
        let fresh = std::mem::take(&mut self.fresh);
        let aged = |(state, expires_at): &(LinkState, u64)| LinkState {
            expires_in_ms: expires_at.saturating_sub(now),
            ..state.clone()
        };
        for (peer, link) in &mut self.own {
            let Some(their_epoch) = link.up else { continue };
            let mut news = LinkNews { epoch: self.links.epoch, ..LinkNews::default() };
            if std::mem::take(&mut link.is_owed_all) {
                news.states = self.states.values().map(aged).collect();
                let lags = their_epoch.is_some_and(|epoch| epoch < self.links.epoch);
                news.links = lags.then(|| self.links.clone());
            } else if fresh.is_empty() {
                continue;
            } else {
                news.states = fresh.iter().filter_map(|it| self.states.get(it)).map(aged).collect();
            }
            send(*peer, news);
        }
    }
}
