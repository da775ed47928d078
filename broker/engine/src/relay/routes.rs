//! Which home a request is for. A token names the home that gave it, which may since have handed
//! its queue on.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Error, Lease, Pattern, Reason,
    checks::stored_name,
    internal::v1::{HomeNews, Transaction, to_home::Request},
    partitions,
    v1::{Settle, TokenRange},
};
use spanmq_home::{leaf::Leaf, policy::Policy};

use super::io::Result;

/// Stands for a home that is not known yet. No channel to it ever opens.
const UNKNOWN: u32 = 0;

pub struct Routes {
    pub policy: Policy,
    /// The brokers whose channels are open. This one's own counts as open from the start.
    pub open_peers: BTreeSet<u32>,
    /// For tokens that a home has adopted in a move: from their origin to the move's generation and
    /// that home.
    adopted: BTreeMap<u64, (u64, u32)>,
    /// The origins that each home has said that it has handed on.
    handed_on: BTreeMap<u32, BTreeSet<u64>>,
    /// The generation for which each home has told of all that it has adopted.
    complete: BTreeMap<u32, u64>,
    /// The homes that are of the first release, by their latest news.
    outdated: BTreeSet<u32>,
}

impl Routes {
    pub fn new(policy: Policy) -> Self {
        let (adopted, handed_on, complete, outdated) = Default::default();
        Self { open_peers: [policy.me].into(), policy, adopted, handed_on, complete, outdated }
    }

    pub fn take_news(&mut self, from: u32, news: &HomeNews) {
        let generation = news.change.as_ref().map_or(0, |change| change.generation);
        self.adopted.retain(|_, (_, home)| *home != from);
        for origin in &news.adopted {
            let claim = self.adopted.entry(*origin).or_insert((generation, from));
            if claim.0 <= generation {
                *claim = (generation, from);
            }
        }
        self.handed_on.insert(from, news.handed_on.iter().copied().collect());
        match news.takes_edits {
            true => self.outdated.remove(&from),
            false => self.outdated.insert(from),
        };
        if news.settled {
            self.complete.insert(from, generation);
        }
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.adopted.retain(|_, (_, home)| policy.contains(*home));
        self.handed_on.retain(|home, _| policy.contains(*home));
        self.complete.retain(|home, _| policy.contains(*home));
        self.policy = policy;
    }

    pub fn out_of_reach(&self, home: u32) -> Error {
        let message = format!("broker {}, the home, is out of reach", self.policy.name(home));
        Error::new(Reason::Unavailable, message)
    }

    /// Refuses a request that a home would ignore, or ignore a part of.
    pub fn check_understood(&self, home: u32, request: &Request) -> Result {
        let is_new =
            matches!(request, Request::Edit(_) | Request::SetPaused(_) | Request::Rewind(_))
                || matches!(request, Request::Purge(it) if !it.bound.is_empty());
        if is_new && self.outdated.contains(&home) {
            let name = self.policy.name(home);
            let message = format!("broker {name}, the home, is too old for this; upgrade it");
            return Err(Error::new(Reason::Unsupported, message));
        }
        Ok(())
    }

    pub fn home_of_token(&self, range: &TokenRange) -> Result<u32> {
        let (lease, policy) = (Lease(range.lease), &self.policy);
        if let Some((_, home)) = self.adopted.get(&lease.origin())
            && Leaf::other(policy, *home).is_none_or(|leaf| self.may_adopt(leaf, lease))
        {
            return Ok(*home);
        }
        if policy.contains(lease.home()) {
            return Ok(lease.home());
        }
        if !policy.has_ever_had(lease.home()) {
            let message = "a token is not from any broker of this network";
            return Err(Error::new(Reason::InvalidToken, message));
        }
        // If no home has taken it over, any can say that it is stale.
        let has_told = |home| self.complete.get(&home) >= Some(&policy.generation());
        Ok(if policy.all_homes().into_iter().all(has_told) { policy.me } else { UNKNOWN })
    }

    /// A leaf's word that it has a token's queue now counts only if the token's home agrees.
    fn may_adopt(&self, leaf: Leaf, lease: Lease) -> bool {
        let first = lease.home();
        leaf.has(first)
            || !self.policy.contains(first)
            || self.policy.forgotten.contains(&first)
            || self.handed_on.get(&first).is_some_and(|it| it.contains(&lease.origin()))
    }

    /// Finds the homes of a commit's tokens, and returns the broker that is to decide it.
    fn route_commit(&self, it: &mut Transaction, account: &str) -> Result<u32> {
        let homes = it.acknowledged.iter().map(|range| self.home_of_token(range));
        it.homes = homes.collect::<Result<_>>()?;
        let first = match (it.homes.first(), it.batches.first()) {
            (Some(home), _) => *home,
            (None, Some(batch)) => {
                let to = batch.destination.parse()?;
                let count = self.policy.partitions(&to);
                self.policy.home_of(&partitions::of_first(&batch.packed, &to, count, it.spread))
            }
            (None, None) => self.policy.me,
        };
        let stand_in = Leaf::of(&self.policy, first).and_then(|at| self.stand_in(at, it, account));
        it.coordinator = stand_in.unwrap_or(0);
        let home = stand_in.unwrap_or(first);
        if it.homes.iter().all(|it| *it == home) {
            it.homes.clear();
        }
        Ok(home)
    }

    /// Outside itself, a leaf cannot act for an account that is not its own. Such a commit is
    /// decided by the default home, or if that is a leaf too, by the first cluster's oldest broker.
    fn stand_in(&self, leaf: Leaf, it: &Transaction, account: &str) -> Option<u32> {
        let policy = &self.policy;
        let names = it.batches.iter().flat_map(|batch| batch.destination.parse());
        let targets = names.flat_map(|to| policy.parts_of(&to)).map(|(_, home)| home);
        if leaf.has_account(account)
            || it.homes.iter().copied().chain(targets).all(|it| leaf.has(it))
        {
            return None;
        }
        let default = policy.homes.said.to.as_ref().map(|it| it.default_home);
        let is_first = |it: &u32| policy.site_of(*it).is_empty() && !policy.forgotten.contains(it);
        default.filter(|it| Leaf::of(policy, *it).is_none()).or(policy.brokers().find(is_first))
    }

    /// For a call that began when all that its pattern matches had one home.
    fn home_of_all(&self, pattern: &Pattern) -> Result<u32> {
        let message = || format!("the homes of {pattern} have just changed");
        let home =
            self.policy.only_home_of(pattern).filter(|_| !self.policy.is_partitioned(pattern));
        home.ok_or_else(|| Error::new(Reason::Unavailable, message()))
    }

    /// The request for each home that must have a part of it.
    pub fn route(&self, mut request: Request, account: &str) -> Result<Vec<(u32, Request)>> {
        let home_of = |destination: &str, durable: &str| {
            self.home_of_all(&stored_name(destination, durable)?)
        };
        if let Request::Transaction(it) = &mut request {
            return Ok(vec![(self.route_commit(it, account)?, request)]);
        }
        let home = match &request {
            Request::Settle(settle) => {
                let mut by_home = BTreeMap::<_, Vec<_>>::new();
                for range in &settle.ranges {
                    by_home.entry(self.home_of_token(range)?).or_default().push(*range);
                }
                let Settle { action, resent, hold, .. } = *settle;
                let part = |ranges| {
                    Request::Settle(Settle { action, ranges, resent, hold, ..Settle::default() })
                };
                return Ok(by_home.into_iter().map(|(home, it)| (home, part(it))).collect());
            }
            Request::Browse(it) => home_of(&it.destination, &it.durable)?,
            Request::Purge(it) => home_of(&it.destination, &it.durable)?,
            Request::Redrive(it) => home_of(&it.destination, &it.durable)?,
            Request::Edit(it) => home_of(&it.destination, &it.durable)?,
            Request::SetPaused(it) => home_of(&it.destination, &it.durable)?,
            Request::Delete(it) => home_of(&it.destination, &it.durable)?,
            Request::Restore(it) => {
                let created = it.part.as_ref().and_then(|part| part.created.as_ref());
                let pattern: Pattern = created.map_or("", |it| &it.pattern).parse()?;
                self.home_of_all(&pattern.whole())?
            }
            Request::BackUp(it) => {
                let broker = self.policy.brokers().find(|id| self.policy.name(*id) == it.broker);
                let unknown =
                    || Error::new(Reason::NotFound, format!("there is no broker {:?}", it.broker));
                broker.ok_or_else(unknown)?
            }
            _ => self.policy.me,
        };
        self.check_understood(home, &request)?;
        Ok(vec![(home, request)])
    }
}
