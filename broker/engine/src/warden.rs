//! Whose each open stream or call is, and what the plan lets that account do.

use foldhash::HashMap;
use spanmq_api::{
    Error, Pattern, Reason,
    checks::check_label,
    v1::{BrowseQueueRequest, RedriveQueueRequest},
};
use spanmq_home::access::{Account, Grants};

use super::{ClientId, Effect, Wiring, context::Context};
use crate::relay::Call;

#[derive(Default)]
pub struct Warden {
    /// Looked up once for each stream and plan.
    grants: HashMap<ClientId, Grants>,
    /// As the shell has counted them.
    pub refused: u64,
}

impl Warden {
    pub fn admit(&mut self, wiring: &Wiring, client: ClientId, account: Account) {
        self.grants.extend(wiring.access().map(|access| (client, access.grants_of(account))));
    }

    pub fn forget(&mut self, client: ClientId) {
        self.grants.remove(&client);
    }

    pub fn replan(&mut self, wiring: &Wiring) {
        let Some(access) = wiring.access() else { return self.grants.clear() };
        self.grants.values_mut().for_each(|it| *it = access.grants_of(it.account.clone()));
    }
}

impl Context {
    /// `None` in a network that lets anybody do anything.
    pub fn grants(&self, client: ClientId) -> Result<Option<&Grants>, Error> {
        let too_early = || Error::new(Reason::Unavailable, "the network now asks for tokens");
        match self.wiring().access() {
            None => Ok(None),
            Some(_) => self.warden.grants.get(&client).map(Some).ok_or_else(too_early),
        }
    }

    /// Has a refusal of access logged and counted.
    pub fn note(&mut self, error: &Error) {
        if error.reason() == Reason::PermissionDenied {
            self.effects.push(Effect::Denied(error.clone()));
        }
    }

    /// Why a subscription that was let in must end now.
    pub fn revocation(&self, client: ClientId, pattern: &Pattern) -> Option<Error> {
        self.grants(client).and_then(|it| it.map_or(Ok(()), |it| it.check_consume(pattern))).err()
    }

    /// The guard has checked this too, but the request may come long after its headers.
    pub fn check_admin(&self, client: ClientId) -> Result<(), Error> {
        self.grants(client)?.map_or(Ok(()), Grants::check_admin)
    }

    /// Checks as much of a call as can be told here, and returns the account for its home to
    /// check the rest by: only that knows a token's queue, and whether a commit is a repeat.
    pub fn check_call(&self, client: ClientId, call: &mut Call) -> Result<String, Error> {
        let Some(grants) = self.grants(client)? else { return Ok(String::new()) };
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
