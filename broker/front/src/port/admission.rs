//! How many connections a port has room for. Each is a stranger until it has made a call that is
//! let in. Strangers have room of their own, where the oldest gives way to the newest, so they can
//! keep nobody out.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use spanmq_api::{
    Error,
    budget::{Budget, Holder, Reservation},
    unavailable,
};
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::quota::{Quota, Share};

/// What a connection takes, with its buffers.
const CONNECTION_BYTES: usize = 40 << 10;
const TLS_BYTES: usize = 16 << 10;
/// Descriptors that clients never get: a log that cannot open a file stops the broker.
const RESERVED_DESCRIPTORS: usize = 2_048;
/// A stranger keeps its place for this long, so that a burst of clients is only slowed.
const TIME_TO_CALL: Duration = Duration::from_secs(1);

pub struct Admission {
    budget: Budget,
    connection_bytes: usize,
    sockets: Quota,
    /// By when each came and its number, with what evicts it.
    strangers: Mutex<BTreeMap<(Instant, u64), CancellationToken>>,
    stranger_left: Notify,
}

/// One connection's place, among the strangers or the clients.
pub struct Seat {
    admission: Arc<Admission>,
    key: (Instant, u64),
    pub evicted: CancellationToken,
    /// A stranger has no share of the sockets.
    held: Mutex<(Reservation, Option<Share>)>,
}

/// How many sockets clients may have, and how many strangers.
fn socket_limits() -> (usize, usize) {
    let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |it| it as usize);
    let reserved = RESERVED_DESCRIPTORS.min(descriptors / 2).max(descriptors / 8);
    (descriptors - reserved, descriptors / 16)
}

impl Admission {
    pub fn new(budget: Budget, has_tls: bool) -> Arc<Self> {
        let connection_bytes = CONNECTION_BYTES + if has_tls { TLS_BYTES } else { 0 };
        let (sockets, strangers, stranger_left) = Default::default();
        Arc::new(Self { budget, connection_bytes, sockets, strangers, stranger_left })
    }

    /// Finds a place for a new connection. No two have the same `number`.
    pub async fn seat(self: &Arc<Self>, number: u64) -> Seat {
        while let Some(oldest) = self.oldest_if_full() {
            if timeout_at(oldest.0 + TIME_TO_CALL, self.stranger_left.notified()).await.is_err() {
                self.strangers.lock().remove(&oldest).iter().for_each(CancellationToken::cancel);
            }
        }
        let (key, evicted) = ((Instant::now(), number), CancellationToken::new());
        self.strangers.lock().insert(key, evicted.clone());
        let memory = self.budget.charge(Holder::Strangers, None, self.connection_bytes);
        Seat { admission: self.clone(), key, evicted, held: Mutex::new((memory, None)) }
    }

    fn oldest_if_full(&self) -> Option<(Instant, u64)> {
        let most = self.budget.allowance(Holder::Strangers) / self.connection_bytes;
        let strangers = self.strangers.lock();
        strangers.keys().next().copied().filter(|_| strangers.len() >= most.min(socket_limits().1))
    }
}

impl Seat {
    /// Makes a client of a stranger, with this many sockets and this much more memory.
    pub fn admit(&self, sockets: usize, more_bytes: usize) -> Result<(), Error> {
        let (admission, mut held) = (&self.admission, self.held.lock());
        if held.1.is_some() {
            return Ok(());
        }
        let limit = socket_limits().0;
        let share = admission.sockets.take(sockets, limit).ok_or_else(|| {
            unavailable(format!(
                "the broker has its limit of {limit} connections, where a relayed one counts twice"
            ))
        })?;
        let bytes = admission.connection_bytes + more_bytes;
        *held =
            (admission.budget.admit(Holder::Clients, bytes, "another connection")?, Some(share));
        self.leave_strangers();
        Ok(())
    }

    fn leave_strangers(&self) {
        if self.admission.strangers.lock().remove(&self.key).is_some() {
            self.admission.stranger_left.notify_one();
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.leave_strangers();
    }
}
