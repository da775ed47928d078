//! Counts each account's connections, for its quota.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use spanmq_api::{Error, Reason};

use super::{ConnectionInfo, quota::Quota};
use crate::backend::Bearer;

#[derive(Default)]
pub struct Accounts(Mutex<HashMap<Arc<str>, Quota>>);

impl Accounts {
    /// A connection counts for each account that has made a call on it, until it closes. So it
    /// counts also toward a limit that is set later.
    pub fn count(&self, connection: &ConnectionInfo, bearer: &Bearer) -> Result<(), Error> {
        let (Bearer { account, .. }, mut counted) = (bearer, connection.accounts.lock());
        if counted.iter().any(|(known, _)| known == account) {
            return Ok(());
        }
        let (mut quotas, limit) = (self.0.lock(), bearer.max_connections.unwrap_or(usize::MAX));
        if quotas.len() == quotas.capacity() {
            quotas.retain(|_, quota| quota.used() > 0);
        }
        let share = quotas.entry(account.clone()).or_default().take(1, limit).ok_or_else(|| {
            let message = format!(
                "{account} has as many connections to this broker as spec.access allows: \
                 limits.connections is {limit}"
            );
            Error::new(Reason::LimitReached, message)
        })?;
        counted.push((account.clone(), share));
        Ok(())
    }
}
