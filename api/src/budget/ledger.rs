//! The sums behind a budget, and the rules for who gets room.

use std::collections::{VecDeque, hash_map::Entry};

use foldhash::HashMap;
use futures::channel::oneshot;

use super::holder::{Holder, Kind, Usage, User};

/// The percentage of a budget that the program and all that lasts may have together.
const LASTING_PERCENT: usize = 75;
/// Each of those may have this much whatever the others have, so that a backlog can be drained.
const LEAST_PERCENT: usize = 6;
/// Past this percentage nothing that lasts is let in, whoever has it.
const FULL_PERCENT: usize = 90;
const HOLDERS: usize = Holder::ALL.len();

/// Hands a waiter its reservation, of type `R`.
type Grant<R> = oneshot::Sender<R>;

pub struct Ledger<R> {
    pub kind: Kind,
    pub limit: usize,
    pub resident: usize,
    pub refusals: u64,
    pools: [Pool<R>; HOLDERS],
    /// How many wait, in all pools.
    waiting: usize,
    /// Unset while no pool has a queue, not even one of those that have given up.
    has_queues: bool,
    /// They wait until deliveries are pressed.
    watchers: Vec<oneshot::Sender<()>>,
}

/// What one holder has.
struct Pool<R> {
    bytes: usize,
    by_user: HashMap<User, usize>,
    queues: HashMap<User, VecDeque<(usize, Grant<R>)>>,
    /// The users that wait, the longest first.
    turns: VecDeque<User>,
    /// The bytes and the allowance at which none of them could be served. Unset if one may be.
    stuck_at: Option<(usize, usize)>,
}

impl<R> Default for Pool<R> {
    fn default() -> Self {
        let (bytes, by_user, queues, turns, stuck_at) = Default::default();
        Self { bytes, by_user, queues, turns, stuck_at }
    }
}

impl<R> Pool<R> {
    /// Users that hold something share the first half of the allowance, and each may have as much
    /// as is left of it. The second half is for those that hold nothing, and there a request takes
    /// at most half of what is left. So whatever is stuck leaves room for what is smaller.
    fn fits(&self, user: User, bytes: usize, allowance: usize) -> bool {
        match self.by_user.get(&user) {
            Some(held) => self.bytes + held + bytes <= allowance / 2,
            None => self.bytes <= allowance / 2 || self.bytes + 2 * bytes <= allowance,
        }
    }

    fn resize(&mut self, user: Option<User>, before: usize, after: usize) {
        self.bytes = self.bytes - before + after;
        let Some(user) = user else { return };
        match self.by_user.entry(user) {
            Entry::Occupied(held) if *held.get() + after == before => _ = held.remove(),
            Entry::Occupied(mut held) => *held.get_mut() = held.get() + after - before,
            Entry::Vacant(none) => _ = (after > 0).then(|| none.insert(after)),
        }
        if after < before && self.queues.contains_key(&user) {
            self.stuck_at = None;
        }
    }
}

impl<R> Ledger<R> {
    pub fn new(kind: Kind, limit: usize) -> Self {
        let (resident, refusals, pools, waiting, has_queues, watchers) = Default::default();
        Self { kind, limit, resident, refusals, pools, waiting, has_queues, watchers }
    }

    pub fn held(&self, holder: Holder) -> usize {
        self.pools[holder as usize].bytes
    }

    fn sum(&self, holders: usize) -> usize {
        self.kind.base_bytes() + self.pools[..holders].iter().map(|it| it.bytes).sum::<usize>()
    }

    pub fn allowance(&self, holder: Holder) -> usize {
        let ((percent, most), lasting) = (holder.share(), self.sum(Holder::LASTING));
        if (holder as usize) < Holder::LASTING {
            // Strangers have what the others cannot, and take nothing from them.
            if holder == Holder::Strangers {
                return self.limit / 100 * percent;
            }
            let others = lasting - self.held(holder) - self.held(Holder::Strangers);
            let left = (self.limit / 100 * LASTING_PERCENT).saturating_sub(others);
            return left.clamp(self.limit / 100 * LEAST_PERCENT, self.limit / 100 * percent);
        }
        (self.limit.saturating_sub(lasting).max(self.limit / 8) / 100 * percent).min(most)
    }

    pub fn room(&self, holder: Holder) -> usize {
        self.allowance(holder).saturating_sub(self.held(holder))
    }

    pub fn is_pressed(&self, holder: Holder) -> bool {
        self.held(holder) > self.allowance(holder) / 2
    }

    pub fn has_waiters(&self, holder: Holder) -> bool {
        !self.pools[holder as usize].queues.is_empty()
    }

    pub fn is_starving(&self, holder: Holder) -> bool {
        let pool = &self.pools[holder as usize];
        pool.queues.keys().any(|user| !pool.by_user.contains_key(user))
    }

    /// Whether there is room for something that cannot wait. A few clients always get in, so that
    /// somebody can drain a broker that is full.
    pub fn admits(&self, holder: Holder, bytes: usize) -> bool {
        let total = self.sum(HOLDERS).max(self.resident);
        let is_few = holder == Holder::Clients
            && self.held(holder) + bytes <= self.limit / 100 * LEAST_PERCENT;
        is_few || bytes <= self.room(holder) && total + bytes <= self.limit / 100 * FULL_PERCENT
    }

    pub fn resize(&mut self, holder: Holder, user: Option<User>, before: usize, after: usize) {
        self.pools[holder as usize].resize(user, before, after);
        if !self.watchers.is_empty() && self.is_pressed(Holder::Deliveries) {
            self.watchers.clear();
        }
    }

    /// `None` if deliveries are pressed already. Otherwise it ends when they are.
    pub fn watch(&mut self) -> Option<oneshot::Receiver<()>> {
        if self.is_pressed(Holder::Deliveries) {
            return None;
        }
        if self.watchers.len() == self.watchers.capacity() {
            self.watchers.retain(|watcher| !watcher.is_canceled());
            self.watchers.reserve(self.watchers.len());
        }
        let (watcher, pressed) = oneshot::channel();
        self.watchers.push(watcher);
        Some(pressed)
    }

    /// Counts the bytes if they need not wait.
    pub fn take(&mut self, holder: Holder, user: User, bytes: usize) -> bool {
        let pool = &self.pools[holder as usize];
        let fits =
            !pool.queues.contains_key(&user) && pool.fits(user, bytes, self.allowance(holder));
        if fits {
            self.resize(holder, Some(user), 0, bytes);
        }
        fits
    }

    pub fn enqueue(&mut self, holder: Holder, user: User, bytes: usize, grant: Grant<R>) {
        let pool = &mut self.pools[holder as usize];
        let queue = pool.queues.entry(user).or_default();
        if queue.is_empty() {
            pool.turns.push_back(user);
            pool.stuck_at = None;
        }
        queue.push_back((bytes, grant));
        (self.waiting, self.has_queues) = (self.waiting + 1, true);
    }

    /// Drops those at either end of a user's queue that have given up.
    pub fn forget_cancelled(&mut self, holder: Holder, user: User) {
        let pool = &mut self.pools[holder as usize];
        let Some(queue) = pool.queues.get_mut(&user) else { return };
        let before = queue.len();
        while queue.pop_back_if(|(_, grant)| grant.is_canceled()).is_some() {}
        while queue.pop_front_if(|(_, grant)| grant.is_canceled()).is_some() {}
        if queue.len() < before {
            (self.waiting, pool.stuck_at) = (self.waiting + queue.len() - before, None);
        }
    }

    /// Counts the bytes of those that need wait no longer, and gives them.
    pub fn take_grants(&mut self) -> Vec<(Holder, User, usize, Grant<R>)> {
        let mut grants = Vec::new();
        if !std::mem::take(&mut self.has_queues) {
            return grants;
        }
        for holder in Holder::ALL {
            if self.has_waiters(holder) {
                self.serve(holder, &mut grants);
                self.has_queues |= self.has_waiters(holder);
            }
        }
        grants
    }

    /// Gives each user a turn, and another to each that it serves.
    fn serve(&mut self, holder: Holder, grants: &mut Vec<(Holder, User, usize, Grant<R>)>) {
        let allowance = self.allowance(holder);
        let pool = &mut self.pools[holder as usize];
        if pool.stuck_at.is_some_and(|(bytes, then)| pool.bytes >= bytes && allowance <= then) {
            return;
        }
        let mut turns = std::mem::take(&mut pool.turns);
        while let Some(user) = turns.pop_front() {
            let first = pool.queues.get(&user).and_then(VecDeque::front);
            if first
                .is_some_and(|(bytes, it)| !it.is_canceled() && !pool.fits(user, *bytes, allowance))
            {
                pool.turns.push_back(user);
            } else if let Some((bytes, grant)) =
                pool.queues.get_mut(&user).and_then(VecDeque::pop_front)
            {
                pool.resize(Some(user), 0, bytes);
                self.waiting -= 1;
                grants.push((holder, user, bytes, grant));
                turns.push_back(user);
            } else {
                pool.queues.remove(&user);
            }
        }
        pool.stuck_at = Some((pool.bytes, allowance));
    }

    pub fn usage(&self) -> Usage {
        let Self { limit, resident, waiting, refusals, .. } = *self;
        let is_used = |holder: &Holder| {
            use Holder::{Clients, Deliveries, Publishing, Requests, Strangers, Unread};
            self.kind == Kind::Broker
                || [Clients, Strangers, Unread, Publishing, Requests, Deliveries].contains(holder)
        };
        let holders = Holder::ALL.into_iter().filter(is_used);
        let holders = holders.map(|it| (it, self.held(it), self.allowance(it))).collect();
        Usage { limit, resident, holders, waiting, refusals }
    }
}
