//! Access checks: the account of each open stream or call, and what the plan lets it do.

use std::sync::Arc;

use foldhash::HashMap;
use spanmq_api::{Error, Pattern, Reason, internal::v1::EditAction, v1::TraceResponse};
use spanmq_home::access::{Access, Account, Grants};

use crate::{
    io::{ClientId, Question},
    plan::Wiring,
    relay::Call,
};

#[derive(Default)]
pub struct ClientGrants {
    /// The plan's rules. Unset if anybody may do anything.
    access: Option<Arc<Access>>,
    /// Looked up once for each stream and plan.
    by_client: HashMap<ClientId, Grants>,
}

impl ClientGrants {
    pub fn insert(&mut self, client: ClientId, account: Account) {
        self.by_client.extend(self.access.as_ref().map(|it| (client, it.grants_of(account))));
    }

    pub fn remove(&mut self, client: ClientId) {
        self.by_client.remove(&client);
    }

    pub fn replan(&mut self, wiring: &Wiring) {
        self.access.clone_from(&wiring.policy().access);
        let Some(access) = &self.access else { return self.by_client.clear() };
        self.by_client.values_mut().for_each(|it| *it = access.grants_of(it.account.clone()));
    }

    /// A client's grants, or `None` if anybody may do anything. It is an error for a client that
    /// came before the plan asked for tokens.
    pub fn of(&self, client: ClientId) -> Result<Option<&Grants>, Error> {
        let too_early = || Error::new(Reason::Unavailable, "the network now asks for tokens");
        self.access.as_ref().map(|_| self.by_client.get(&client).ok_or_else(too_early)).transpose()
    }

    /// Why a subscription that was let in must end, if it has lost its grant.
    pub fn revocation(&self, client: ClientId, pattern: &Pattern) -> Option<Error> {
        self.of(client).and_then(|it| it.map_or(Ok(()), |it| it.check_consume(pattern))).err()
    }

    /// The port's guard has checked this too, but the request may come long after its headers.
    /// Returns the account.
    pub fn check_question(&self, client: ClientId, question: &Question) -> Result<String, Error> {
        let Some(grants) = self.of(client)? else { return Ok(String::new()) };
        match question {
            Question::Trace(_) => grants.check_manages_any()?,
            Question::Topology(_) => grants.check_observes()?,
            Question::Diagnose(case) if case.filter.is_none() => grants.check_observes()?,
            _ => grants.check_admin()?,
        }
        Ok(grants.account.to_string())
    }

    /// A team may trace a message that has been in one of its own destinations.
    pub fn check_trace(&self, client: ClientId, trace: &TraceResponse) -> Result<(), Error> {
        let Some(grants) = self.of(client)?.filter(|_| !trace.hops.is_empty()) else {
            return Ok(());
        };
        let mut places = trace.hops.iter().filter_map(|hop| hop.destination.parse().ok());
        if grants.check_admin().is_ok() || places.any(|place| grants.manages(&place, "")) {
            return Ok(());
        }
        let message = format!(
            "no rule in spec.access lets {} manage where that message went",
            grants.account
        );
        Err(Error::new(Reason::PermissionDenied, message))
    }

    /// Checks as much of a call as can be told here, and returns the account for its home to
    /// check the rest by: only that knows a token's queue, and whether a commit is a repeat.
    pub fn check_call(&self, client: ClientId, call: &mut Call) -> Result<String, Error> {
        let Some(grants) = self.of(client)? else { return Ok(String::new()) };
        match call {
            Call::Receive(it) => {
                grants.subscription(&mut it.destination, &mut it.durable)?;
            }
            Call::BrowseQueue(it) => grants.check_browse(&it.destination.parse()?, &it.durable)?,
            Call::RewindSubscription(it) => {
                grants.check_browse(&it.destination.parse()?, &it.durable)?
            }
            Call::RedriveQueue(it) => {
                grants.check_redrive(&it.destination.parse()?, &it.durable)?
            }
            Call::PurgeQueue(it) => grants.check_purge(&it.destination.parse()?, &it.durable)?,
            // A move shows the messages to the consumers of another queue, as a redrive does.
            Call::Edit(it) if it.action() == EditAction::Move => {
                grants.check_redrive(&it.destination.parse()?, &it.durable)?;
                grants.check_move_to(&it.to.parse()?)?;
            }
            Call::Edit(it) => grants.check_purge(&it.destination.parse()?, &it.durable)?,
            Call::SetPaused(it) => grants.check_purge(&it.destination.parse()?, &it.durable)?,
            Call::ListQueues(it) if it.own_durable.is_empty() => grants.check_manages_any()?,
            Call::ListQueues(it) => grants.own_durable(&mut it.own_durable)?,
            // Each may touch any queue or durable subscription.
            Call::BackUp(_) => grants.check_admin().and_then(|()| grants.check_consumes_all())?,
            Call::Restore(_) => grants.check_admin().and_then(|()| grants.check_publishes_all())?,
            Call::Ack(_) | Call::Nack(_) | Call::Extend(_) | Call::Commit(_) => {}
            Call::DeleteQueue(it) => grants.check_delete(&it.destination.parse()?, &it.durable)?,
        }
        Ok(grants.account.to_string())
    }
}
