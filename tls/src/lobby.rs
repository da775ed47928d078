//! Bounds the connections that have yet to show who they are.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

const STAY: Duration = Duration::from_secs(10);

/// When it is full the oldest must leave, so those who stall keep nobody else out. Clones share it.
#[derive(Clone)]
pub struct Lobby {
    seats: usize,
    guests: Arc<Mutex<Guests>>,
}

#[derive(Default)]
struct Guests {
    arrivals: u64,
    /// Dropping one sends its guest away.
    seated: BTreeMap<u64, oneshot::Sender<()>>,
}

struct Seat {
    lobby: Lobby,
    number: u64,
}

impl Lobby {
    pub fn new(seats: usize) -> Self {
        Self { seats, guests: Arc::default() }
    }

    fn guests(&self) -> MutexGuard<'_, Guests> {
        self.guests.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a seat at once. The result ends when the guest must leave, and holds the seat until
    /// then or until it is dropped.
    pub fn enter(&self) -> impl Future<Output = ()> + Send + use<> {
        let ((usher, sent_away), mut guests) = (oneshot::channel(), self.guests());
        if guests.seated.len() >= self.seats {
            guests.seated.pop_first();
        }
        guests.arrivals += 1;
        let (number, deadline) = (guests.arrivals, Instant::now() + STAY);
        guests.seated.insert(number, usher);
        let seat = Seat { lobby: self.clone(), number };
        async move {
            let _ = timeout_at(deadline, sent_away).await;
            drop(seat);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.lobby.guests().seated.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_oldest_makes_room_and_one_who_has_left_takes_none() {
        let lobby = Lobby::new(2);
        let mut first = lobby.enter().boxed();
        drop(lobby.enter());
        let second = lobby.enter();
        assert_eq!((&mut first).now_or_never(), None);
        let third = lobby.enter();
        assert_eq!(first.now_or_never(), Some(()));
        assert_eq!([second, third].map(FutureExt::now_or_never), [None, None]);
    }
}
