//! What the plan lets a leaf do: a site that is trusted only with its own accounts and homes.

use spanmq_api::{
    Destination, Error, Pattern,
    internal::{Homes, v1::HomeMap},
    split_owner,
};

use crate::{
    access::{Account, Grants, denied},
    policy::Policy,
};

/// Starts the name of the queue for what a site has confirmed, and may no longer publish.
const BARRED_QUEUE: &str = "queue:dlq.site.";

pub fn barred_queue(site: &str) -> Option<Destination> {
    format!("{BARRED_QUEUE}{site}").parse().ok()
}

#[derive(Clone, Copy)]
pub struct Leaf<'a> {
    pub policy: &'a Policy,
    pub site: &'a str,
}

impl<'a> Leaf<'a> {
    /// A broker's site, if that is a leaf.
    pub fn of(policy: &'a Policy, broker: u32) -> Option<Self> {
        Some(Self { policy, site: policy.leaf_site_of(broker)? })
    }

    /// The same, unless it is this broker's own site, whose brokers trust each other.
    pub fn other(policy: &'a Policy, broker: u32) -> Option<Self> {
        Self::of(policy, broker).filter(|leaf| leaf.site != policy.site())
    }

    pub fn has(&self, broker: u32) -> bool {
        self.policy.site_of(broker) == self.site
    }

    /// The error for something that it may not do.
    pub fn refusal(&self, what: impl std::fmt::Display) -> Error {
        denied(format!("site {} is a leaf, and may not {what}", self.site))
    }

    pub fn require(&self, allows: bool, what: impl FnOnce() -> String) -> Result<(), Error> {
        if allows { Ok(()) } else { Err(self.refusal(what())) }
    }

    /// The grants of one of its accounts, or `None` if anybody may do anything.
    pub fn grants_of(&self, account: &str) -> Result<Option<Grants>, Error> {
        let Some(access) = &self.policy.access else { return Ok(None) };
        let own = Account::new(account).ok_or_else(|| self.refusal("act with no account"))?;
        self.require(access.is_at(&own, self.site), || format!("act for {own}"))?;
        Ok(Some(access.grants_of(own)))
    }

    pub fn has_account(&self, account: &str) -> bool {
        let access = self.policy.access.as_ref();
        access.is_none_or(|it| Account::new(account).is_some_and(|own| it.is_at(&own, self.site)))
    }

    /// Whether any of its accounts may.
    pub fn may_publish(&self, to: &Destination) -> bool {
        self.policy.access.as_ref().is_none_or(|it| it.lets_site_publish(self.site, to))
    }

    /// The same for consuming, with a durable name as it is stored.
    pub fn may_consume(&self, from: &Pattern, durable: &str) -> bool {
        let is_own = || split_owner(durable).is_some_and(|(owner, _)| self.has_account(owner));
        self.policy.access.as_ref().is_none_or(|access| {
            access.lets_site_consume(self.site, from) && (durable.is_empty() || is_own())
        })
    }

    /// The homes in force, and those on the other side of a move that is under way.
    fn homes(&self) -> impl Iterator<Item = &Homes> {
        let Policy { homes, next, .. } = self.policy;
        let from = homes.said.from.as_ref().map(|_| &homes.from);
        [Some(&homes.to), from, next.as_ref().map(|it| &it.to)].into_iter().flatten()
    }

    /// For a name that messages are stored under, such as one partition's.
    pub fn is_home_of(&self, destination: &Destination) -> bool {
        self.homes().any(|homes| self.has(homes.home_of(destination)))
    }

    /// Whether it is the home of some of what a pattern matches, or of any partition of a queue.
    pub fn is_home_within(&self, pattern: &Pattern) -> bool {
        self.homes().flat_map(|homes| homes.homes_of(&pattern.whole())).any(|home| self.has(home))
    }

    pub fn is_any_home(&self) -> bool {
        let Policy { homes, next, .. } = self.policy;
        let maps = next.iter().chain([homes]).flat_map(|it| [&it.said.from, &it.said.to]);
        maps.flatten().flat_map(HomeMap::brokers).any(|home| self.has(home))
    }

    /// Whether any account's messages may come from it to a destination. It is that one's home, or
    /// has its dead letters to send back, or passes on what it has barred another leaf from.
    pub fn keeps(&self, to: &Destination) -> bool {
        let has = |it: Destination| self.is_home_within(&it.into());
        has(to.clone())
            || self.policy.dead_letter(to).is_some_and(has)
            || to.as_str().starts_with(BARRED_QUEUE) && self.is_any_home()
    }

    /// Whether its outbox is heard for a destination.
    pub fn check_forwards(&self, to: &Destination) -> Result<(), Error> {
        self.require(self.may_publish(to) || self.keeps(to), || {
            format!("send messages to {to}: no rule in spec.access lets its accounts publish there")
        })
    }
}
