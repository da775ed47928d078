//! How many connections a port has room for. Each is a stranger until it has made a call that is
//! let in. Strangers have room of their own, where the oldest gives way to the newest, so they can
//! keep nobody out. One that has been found to be a client, and has no room, stays among them until
//! it has read its refusal.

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
/// And a client for which there is no room, so that it learns why, however busy it is.
const TIME_TO_READ_REFUSAL: Duration = Duration::from_secs(10);

pub struct Admission {
    budget: Budget,
    connection_bytes: usize,
    sockets: Quota,
    /// By when each must give way and its number, with what evicts it.
    strangers: Mutex<BTreeMap<(Instant, u64), CancellationToken>>,
    stranger_left: Notify,
}

/// One connection's place, among the strangers or the clients.
pub struct Seat {
    admission: Arc<Admission>,
    came_at: Instant,
    number: u64,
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
            if timeout_at(oldest.0, self.stranger_left.notified()).await.is_err() {
                self.strangers.lock().remove(&oldest).iter().for_each(CancellationToken::cancel);
            }
        }
        let (came_at, evicted) = (Instant::now(), CancellationToken::new());
        self.strangers.lock().insert((came_at + TIME_TO_CALL, number), evicted.clone());
        let memory = self.budget.charge(Holder::Strangers, None, self.connection_bytes);
        Seat { admission: self.clone(), came_at, number, evicted, held: Mutex::new((memory, None)) }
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
        self.take_room(sockets, more_bytes).inspect_err(|_| {
            let mut strangers = self.admission.strangers.lock();
            if let Some(evicted) = strangers.remove(&self.key(TIME_TO_CALL)) {
                strangers.insert(self.key(TIME_TO_READ_REFUSAL), evicted);
            }
        })
    }

    /// For a client whose connection takes only this much, beside TLS.
    pub fn shrink_to(&self, bytes: usize) {
        self.held.lock().0.resize(self.admission.connection_bytes - CONNECTION_BYTES + bytes);
    }

    fn key(&self, time: Duration) -> (Instant, u64) {
        (self.came_at + time, self.number)
    }

    fn take_room(&self, sockets: usize, more_bytes: usize) -> Result<(), Error> {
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
        let mut strangers = self.admission.strangers.lock();
        let mut keys = [TIME_TO_CALL, TIME_TO_READ_REFUSAL].map(|time| self.key(time)).into_iter();
        if keys.any(|key| strangers.remove(&key).is_some()) {
            self.admission.stranger_left.notify_one();
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.leave_strangers();
    }
}
