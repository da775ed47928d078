//! What one account may do, and what it means by the names that it gives.

use std::sync::Arc;

use spanmq_api::{
    CLAIM, Destination, Error, Kind, Pattern, Reason, ReplyAddress, as_owner,
    checks::{check_label, invalid},
    internal::v1::AccountLimits,
    split_owner,
};

use super::account::Account;

/// What the rules for one name allow.
#[derive(Debug, Default)]
pub struct Grant {
    pub publish: Vec<Pattern>,
    pub consume: Vec<Pattern>,
    pub manage: Vec<Pattern>,
    pub admin: bool,
    pub limits: AccountLimits,
    /// Where a user may log in, beside the first cluster.
    pub sites: Vec<String>,
}

impl Grant {
    /// A rule may have only limits.
    pub fn gives_anything(&self) -> bool {
        self.admin || self.publish.len() + self.consume.len() + self.manage.len() > 0
    }
}

/// What follows [`CLAIM`] in a queue's name.
pub fn claim_in(pattern: &Pattern) -> Option<&str> {
    pattern.literal().filter(|it| it.kind() == Kind::Queue)?.name().strip_prefix(CLAIM)
}

pub fn denied(message: String) -> Error {
    Error::new(Reason::PermissionDenied, message)
}

/// All that one account is allowed. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Grants {
    pub account: Account,
    /// What is granted to the account, to its namespace, and to every site's local account.
    pub(super) given: [Option<Arc<Grant>>; 3],
    pub(super) is_administrator: bool,
    /// A site's local account or its cluster's administrator, who need no rule to see how the
    /// network stands.
    pub(super) is_observer: bool,
}

impl Grants {
    fn any(&self, allows: impl Fn(&Grant) -> bool) -> bool {
        self.given.iter().flatten().any(|grant| allows(grant))
    }

    fn require(&self, allows: bool, what: impl FnOnce() -> String) -> Result<(), Error> {
        let message = || format!("no rule in spec.access lets {} {}", self.account, what());
        if allows { Ok(()) } else { Err(denied(message())) }
    }

    /// Adds the rule that would lift a refusal, for somebody at a site, who has no manifest at hand.
    fn suggest(&self, checked: Result<(), Error>, fields: &str) -> Result<(), Error> {
        let (account, error) = match checked {
            Err(error) if !self.account.site().is_empty() => (&self.account, error),
            other => return other,
        };
        Err(denied(format!(
            "{}; in the first cluster, add to spec.access.rules: {{serviceAccount: {account}, {fields}}}",
            error.message()
        )))
    }

    /// Each limit is that of the account's own rule, or else of its namespace's.
    pub fn limits(&self) -> AccountLimits {
        let first = |of: fn(&AccountLimits) -> Option<u64>| {
            self.given
                .iter()
                .flatten()
                .find_map(|grant| of(&grant.limits))
                .filter(|_| !self.is_administrator)
        };
        AccountLimits {
            connections: first(|it| it.connections),
            stored_bytes: first(|it| it.stored_bytes),
            messages_per_second: first(|it| it.messages_per_second),
        }
    }

    /// An account with no grant at all may not even reply.
    pub fn check_admitted(&self) -> Result<(), Error> {
        let checked = self.require(self.any(Grant::gives_anything), || "use this network".into());
        self.suggest(checked, "publish: [PATTERN], consume: [PATTERN]")
    }

    pub fn check_admin(&self) -> Result<(), Error> {
        self.suggest(self.require(self.is_admin(), || "make Admin calls".into()), "admin: true")
    }

    pub fn is_admin(&self) -> bool {
        self.any(|grant| grant.admin)
    }

    /// For `topology` and `doctor`. Whoever is no admin sees only their own site's destinations.
    pub fn check_observes(&self) -> Result<(), Error> {
        if self.is_observer { Ok(()) } else { self.check_admin() }
    }

    /// For the Admin calls that are about destinations, before it is known which.
    pub fn check_manages_any(&self) -> Result<(), Error> {
        let allows = self.any(|grant| grant.admin || !grant.manage.is_empty());
        let checked = self.require(allows, || "make Admin calls, or manage any destination".into());
        self.suggest(checked, "admin: true")
    }

    /// Whether `manage` covers a queue or a subscription, named as it is stored. Another
    /// namespace's subscription to a team's topic is not that team's.
    pub fn manages(&self, pattern: &Pattern, durable: &str) -> bool {
        let is_own = split_owner(durable).is_none_or(|(owner, _)| {
            owner.rsplit_once('/').map_or(owner, |it| it.0) == self.account.namespace()
        });
        is_own && self.any(|grant| grant.manage.iter().any(|it| it.covers(pattern)))
    }

    pub fn may_list(&self, pattern: &Pattern, durable: &str) -> bool {
        self.any(|grant| grant.admin) || self.manages(pattern, durable)
    }

    pub fn check_purge(&self, pattern: &Pattern, durable: &str) -> Result<(), Error> {
        self.require(self.may_list(pattern, durable), || match durable {
            "" => format!("manage {pattern}"),
            _ => format!("manage the durable subscription {durable:?} to {pattern}"),
        })
    }

    /// To see the messages, an admin needs `consume` too.
    pub fn check_redrive(&self, pattern: &Pattern, durable: &str) -> Result<(), Error> {
        self.check_purge(pattern, durable)?;
        if self.manages(pattern, durable) { Ok(()) } else { self.check_consume(pattern) }
    }

    /// For the queue that messages are moved to. An admin needs `publish` too.
    pub fn check_move_to(&self, to: &Destination) -> Result<(), Error> {
        self.check_purge(&to.clone().into(), "").and_then(|()| self.check_send_back(to))
    }

    /// Whoever may take a queue's messages may also look at them.
    pub fn check_browse(&self, pattern: &Pattern, durable: &str) -> Result<(), Error> {
        if self.may_settle(pattern, durable) {
            Ok(())
        } else {
            self.check_redrive(pattern, durable)
        }
    }

    /// An account may delete its own durable subscriptions, and temporary queues that it may consume.
    pub fn check_delete(&self, pattern: &Pattern, durable: &str) -> Result<(), Error> {
        let is_own =
            (pattern.is_temporary() || !durable.is_empty()) && self.may_settle(pattern, durable);
        if is_own { Ok(()) } else { self.check_admin() }
    }

    /// For a dead letter that is redriven to where it came from.
    pub fn check_send_back(&self, to: &Destination) -> Result<(), Error> {
        if self.manages(&to.clone().into(), "") { Ok(()) } else { self.check_publish(to) }
    }

    pub fn check_publish(&self, to: &Destination) -> Result<(), Error> {
        match to.reply_address() {
            Some(ReplyAddress::Sealed { .. }) => self.check_admitted(),
            Some(ReplyAddress::Bare { .. }) => Err(denied(format!(
                "{to} is a reply address with no owner: publish to the request's reply_to"
            ))),
            None => {
                let allows = self.any(|grant| grant.publish.iter().any(|it| it.matches(to)));
                self.require(allows, || format!("publish to {to}"))
            }
        }
    }

    /// The pattern must be as [`Self::subscription`] leaves it, with a reply address sealed.
    pub fn check_consume(&self, from: &Pattern) -> Result<(), Error> {
        if let Some(claim) = claim_in(from) {
            let (id, seal) = claim.rsplit_once('.').unwrap_or_default();
            self.require(seal == self.account.seal(id), || format!("consume {from}"))?;
            return self.check_admitted();
        }
        match from.literal().and_then(Destination::reply_address) {
            Some(ReplyAddress::Sealed { id, seal }) if seal == self.account.seal(id) => {
                self.check_admitted()
            }
            Some(_) => Err(denied(format!("{from} is not a reply address of {}", self.account))),
            None => {
                let allows = self.any(|grant| grant.consume.iter().any(|it| it.covers(from)));
                let all = if from.literal().is_some() { "" } else { "all of " };
                self.require(allows, || format!("consume {all}{from}"))
            }
        }
    }

    pub fn check_consumes_all(&self) -> Result<(), Error> {
        self.check_all("consume", |grant| &grant.consume)
    }

    pub fn check_publishes_all(&self) -> Result<(), Error> {
        self.check_all("publish to", |grant| &grant.publish)
    }

    fn check_all(&self, verb: &str, of: fn(&Grant) -> &[Pattern]) -> Result<(), Error> {
        ["queue:>", "topic:>"].into_iter().try_for_each(|all| {
            let all: Pattern = all.parse()?;
            let allows = self.any(|grant| of(grant).iter().any(|it| it.covers(&all)));
            self.require(allows, || format!("{verb} all of {all}"))
        })
    }

    /// Whether the account may settle deliveries of a queue or subscription, named as it is stored.
    pub fn may_settle(&self, pattern: &Pattern, durable: &str) -> bool {
        (self.owns(durable) || self.is_administrator) && self.check_consume(pattern).is_ok()
    }

    /// Whether a stored name is the account's, or is empty.
    pub fn owns(&self, stored: &str) -> bool {
        stored.is_empty() || split_owner(stored).is_some_and(|it| it.0 == self.account.as_str())
    }

    /// This account's reply address, if `address` is a bare one.
    pub(super) fn sealed(&self, address: &Destination) -> Option<String> {
        let ReplyAddress::Bare { id } = address.reply_address()? else { return None };
        Some(format!("{address}.{}", self.account.seal(id)))
    }

    /// Makes a producer's ID this account's own.
    pub fn own_id(&self, id: &mut String) {
        if !id.is_empty() {
            *id = self.account.seal(id);
        }
    }

    /// Makes a durable name this account's own.
    pub fn own_durable(&self, durable: &mut String) -> Result<(), Error> {
        if !durable.is_empty() && !self.is_administrator {
            check_label("durable name", durable)?;
            *durable = format!("{}/{durable}", as_owner(self.account.as_str()));
        }
        Ok(())
    }

    /// Checks a subscription, and makes its names this account's own. The administrator gives
    /// durable names as they are stored, and so can reach any.
    pub fn subscription(
        &self,
        destination: &mut String,
        durable: &mut String,
    ) -> Result<(), Error> {
        let mut pattern: Pattern = destination.parse()?;
        if let Some(address) = pattern.literal().filter(|it| it.reply_address().is_some()) {
            if !durable.is_empty() {
                return Err(invalid("a reply address has no durable subscriptions"));
            }
            if let Some(sealed) = self.sealed(address) {
                (pattern, *destination) = (sealed.parse()?, sealed);
            }
        }
        if let Some(id) = claim_in(&pattern) {
            *destination = format!("{pattern}.{}", self.account.seal(id));
            pattern = destination.parse()?;
        }
        self.check_consume(&pattern)?;
        self.own_durable(durable)
    }
}
