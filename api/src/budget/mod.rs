//! A process's one memory budget. Whatever holds bytes for a client or a peer has a
//! [`Reservation`] for them, and whatever takes on work asks here first.

mod holder;
mod ledger;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures::channel::oneshot;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

pub use self::holder::{Holder, Kind, Usage, User};
use self::ledger::Ledger;
use crate::{Destination, Error, byte_size, unavailable};

/// The budget of a process that has no memory limit, and the limit that the operator gives a broker.
pub const DEFAULT_BUDGET_BYTES: usize = 1 << 30;

/// Messages count toward their destination, so that one that is stuck holds back only its own.
pub fn user_of(destination: &Destination) -> User {
    user_named(destination.as_str())
}

/// The same for a name or a pattern as a client has written it.
pub fn user_named(name: &str) -> User {
    xxh3_64(name.as_bytes())
}

/// A user that holds nothing yet.
pub fn new_user() -> User {
    static USERS: AtomicU64 = AtomicU64::new(0);
    USERS.fetch_add(1, Relaxed)
}

/// Clones share one budget.
#[derive(Clone)]
pub struct Budget(Arc<Mutex<Ledger<Reservation>>>);

/// Bytes that count against the budget until this is dropped.
pub struct Reservation {
    budget: Budget,
    holder: Holder,
    user: Option<User>,
    bytes: usize,
}

/// A value, with the reservation for what it takes.
pub struct Reserved<T> {
    pub value: T,
    pub memory: Reservation,
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(Kind::Broker, DEFAULT_BUDGET_BYTES)
    }
}

impl Budget {
    pub fn new(kind: Kind, limit: usize) -> Self {
        Self(Arc::new(Mutex::new(Ledger::new(kind, limit))))
    }

    /// Whether the other is a clone of this.
    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn limit(&self) -> usize {
        self.0.lock().limit
    }

    pub fn set_limit(&self, limit: usize) {
        self.change(|ledger| ledger.limit = limit);
    }

    /// Takes the system's word for the process's size, which has all that nobody has counted.
    pub fn set_resident(&self, bytes: usize) {
        self.0.lock().resident = bytes;
    }

    /// The largest request or response that there is room for.
    pub fn largest_message(&self) -> usize {
        let ledger = self.0.lock();
        ledger.kind.largest_message(ledger.limit)
    }

    pub fn held(&self, holder: Holder) -> usize {
        self.0.lock().held(holder)
    }

    /// How much a holder may have now. It shrinks as clients and queues take more.
    pub fn allowance(&self, holder: Holder) -> usize {
        self.0.lock().allowance(holder)
    }

    /// Also says whether the process is nearly at its limit, whoever has the memory.
    pub fn allowances<const N: usize>(&self, holders: [Holder; N]) -> ([usize; N], bool) {
        let ledger = self.0.lock();
        (holders.map(|holder| ledger.allowance(holder)), ledger.resident > ledger.limit / 20 * 19)
    }

    /// What is left of a holder's allowance.
    pub fn room(&self, holder: Holder) -> usize {
        self.0.lock().room(holder)
    }

    /// Whether a holder has over half of its allowance, so that it should let go of what it can.
    pub fn is_pressed(&self, holder: Holder) -> bool {
        self.0.lock().is_pressed(holder)
    }

    /// Waits until [`Self::is_pressed`] is true of deliveries.
    pub async fn deliveries_pressed(&self) {
        let pressed = self.0.lock().watch();
        if let Some(pressed) = pressed {
            let _ = pressed.await;
        }
    }

    /// Whether anything waits for a holder's room, or would have to.
    pub fn is_short(&self, holder: Holder) -> bool {
        let ledger = self.0.lock();
        ledger.room(holder) == 0 || ledger.has_waiters(holder)
    }

    /// Whether a user that holds nothing waits for a holder's room, and so waits for others.
    pub fn is_starving(&self, holder: Holder) -> bool {
        self.0.lock().is_starving(holder)
    }

    /// Counts bytes that are there already, whether or not there is room.
    pub fn charge(&self, holder: Holder, user: Option<User>, bytes: usize) -> Reservation {
        let mut reservation = Reservation { budget: self.clone(), holder, user, bytes: 0 };
        reservation.resize(bytes);
        reservation
    }

    /// Reserves at once, or says that there is no room for `what`.
    pub fn admit(&self, holder: Holder, bytes: usize, what: &str) -> Result<Reservation, Error> {
        let mut reservation = self.charge(holder, None, 0);
        reservation.try_resize(bytes, what).map(|()| reservation)
    }

    /// Waits for room. Those who hold the most wait longest, and each user is served in order.
    pub async fn reserve(&self, holder: Holder, user: User, bytes: usize) -> Reservation {
        let (grant, granted) = {
            let mut ledger = self.0.lock();
            if ledger.take(holder, user, bytes) {
                return Reservation { budget: self.clone(), holder, user: Some(user), bytes };
            }
            oneshot::channel()
        };
        self.change(|ledger| ledger.enqueue(holder, user, bytes, grant));
        // One that gives up must not leave those behind it waiting.
        let mut waiting = Waiting { granted, budget: self, holder, user };
        (&mut waiting.granted).await.unwrap_or_else(|_| self.charge(holder, Some(user), bytes))
    }

    /// The error for something that there is no room for.
    pub fn refusal(&self, what: &str) -> Error {
        self.0.lock().refusals += 1;
        unavailable(format!("there is no room for {what}: {}", self.describe()))
    }

    /// As in "the broker's memory budget is 256 MiB".
    pub fn describe(&self) -> String {
        let ledger = self.0.lock();
        format!("the {}'s memory budget is {}", ledger.kind.name(), byte_size(ledger.limit as u64))
    }

    pub fn usage(&self) -> Usage {
        self.0.lock().usage()
    }

    /// Changes the ledger, and then serves those who have waited for that.
    fn change(&self, change: impl FnOnce(&mut Ledger<Reservation>)) {
        let mut ledger = self.0.lock();
        change(&mut ledger);
        let grants = ledger.take_grants();
        // A grant that comes too late is dropped, which takes the lock again.
        drop(ledger);
        for (holder, user, bytes, grant) in grants {
            let _ =
                grant.send(Reservation { budget: self.clone(), holder, user: Some(user), bytes });
        }
    }
}

struct Waiting<'a> {
    granted: oneshot::Receiver<Reservation>,
    budget: &'a Budget,
    holder: Holder,
    user: User,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.granted.close();
        self.budget.change(|ledger| ledger.forget_cancelled(self.holder, self.user));
    }
}

impl<T> Reserved<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Reserved<U> {
        Reserved { value: change(self.value), memory: self.memory }
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether or not there is room.
    #[inline]
    pub fn resize(&mut self, bytes: usize) {
        if bytes != self.bytes {
            let before = std::mem::replace(&mut self.bytes, bytes);
            self.budget.change(|ledger| ledger.resize(self.holder, self.user, before, bytes));
        }
    }

    /// Changes nothing if there is no room for `what`.
    pub fn try_resize(&mut self, bytes: usize, what: &str) -> Result<(), Error> {
        let more = bytes.saturating_sub(self.bytes);
        if more > 0 && !self.budget.0.lock().admits(self.holder, more) {
            return Err(self.budget.refusal(what));
        }
        self.resize(bytes);
        Ok(())
    }

    /// Has the reservation last for as long as any part of these bytes does.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Reserved { value: bytes, memory: self })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

impl AsRef<[u8]> for Reserved<Bytes> {
    fn as_ref(&self) -> &[u8] {
        &self.value
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes for {}", self.bytes, self.holder.name())
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a budget of {} bytes", self.limit())
    }
}
