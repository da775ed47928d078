//! Access checks: the account of each open stream or call, and what the plan lets it do.

use std::sync::Arc;

use foldhash::HashMap;
use spanmq_api::{
    Error, Pattern, Reason,
    checks::check_label,
    v1::{BrowseQueueRequest, RedriveQueueRequest},
};
use spanmq_home::access::{Access, Account, Grants};

use crate::{io::ClientId, plan::Wiring, relay::Call};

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
    pub fn check_admin(&self, client: ClientId) -> Result<(), Error> {
        self.of(client)?.map_or(Ok(()), Grants::check_admin)
    }

    /// Checks as much of a call as can be told here, and returns the account for its home to
    /// check the rest by: only that knows a token's queue, and whether a commit is a repeat.
    pub fn check_call(&self, client: ClientId, call: &mut Call) -> Result<String, Error> {
        let Some(grants) = self.of(client)? else { return Ok(String::new()) };
        match call {
            Call::Receive(it) => {
                grants.subscription(&mut it.destination, &mut it.durable, &mut it.consumer_id)?;
            }
            Call::Commit(commit) => {
                check_label("commit ID", &commit.id)?;
                grants.own_id(&mut commit.id);
            }
            Call::BrowseQueue(BrowseQueueRequest { destination, .. })
            | Call::RedriveQueue(RedriveQueueRequest { destination, .. }) => {
                grants.check_admin()?;
                grants.check_consume(&destination.parse()?)?;
            }
            // Each may touch any queue or durable subscription.
            Call::BackUp(_) => grants.check_admin().and_then(|()| grants.check_consumes_all())?,
            Call::Restore(_) => grants.check_admin().and_then(|()| grants.check_publishes_all())?,
            Call::Ack(_) | Call::Nack(_) | Call::Extend(_) => {}
            Call::ListQueues(_) | Call::PurgeQueue(_) | Call::DeleteQueue(_) => {
                grants.check_admin()?
            }
        }
        Ok(grants.account.to_string())
    }
}
