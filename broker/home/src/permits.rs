//! What only a home can check of a caller's grants: whose queue a token is from.

use spanmq_api::{Error, Reason, v1::TokenRange};

use super::Home;
use crate::access::{Account, Grants};

impl Home {
    /// `None` in a network that lets anybody do anything.
    pub(super) fn grants_of(&self, account: &str) -> Result<Option<Grants>, Error> {
        let Some(access) = &self.policy.access else { return Ok(None) };
        let account = Account::new(account);
        let account = account.ok_or_else(|| self.unavailable("now asks who is calling"))?;
        Ok(Some(access.grants_of(account)))
    }

    /// Tokens can be guessed, so holding one proves nothing.
    pub(super) fn check_may_settle(
        &self,
        grants: Option<&Grants>,
        ranges: &[TokenRange],
    ) -> Result<(), Error> {
        let Some(grants) = grants else { return Ok(()) };
        let mut queues: Vec<_> = ranges.iter().filter_map(|it| self.queue_of(it)).collect();
        queues.dedup();
        let mut queues = queues.iter().map(|id| &self.state.queues[id]);
        if queues.all(|queue| grants.may_settle(&queue.pattern, &queue.created.durable)) {
            return Ok(());
        }
        let message = format!(
            "a token is from a queue or subscription that {} may not consume",
            grants.account
        );
        Err(Error::new(Reason::PermissionDenied, message))
    }
}
