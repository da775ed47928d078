//! A wider window for the few connections that send in bulk on a few streams. With the usual one
//! they stop and start for each batch, which takes a fifth more CPU.

use std::time::Duration;

use spanmq_api::budget::{Budget, Holder, Reservation};
use tokio::time::Instant;

use crate::port::quota::{Quota, Share};

const WINDOW_BYTES: u32 = 2 << 20;
/// Each stream that is held back keeps a window of unread bytes.
const MOST_STREAMS: usize = 4;
/// For each so much of the budget, one connection may be wide.
const BUDGET_PER_WIDE_BYTES: usize = 128 << 20;
/// Twice the largest frame.
const BUFFER_BYTES: usize = 2 << 20;
/// A connection sends in bulk while this much comes within that time.
const BULK: (usize, Duration) = (4 << 20, Duration::from_millis(500));

pub struct Widening<'a> {
    wide: &'a Quota,
    budget: &'a Budget,
    held: Option<(Share, Reservation)>,
    /// How much had been read at the last look, and when that was.
    looked: (usize, Instant),
    is_bulk: bool,
}

impl<'a> Widening<'a> {
    pub fn new(wide: &'a Quota, budget: &'a Budget) -> Self {
        Self { wide, budget, held: None, looked: (0, Instant::now()), is_bulk: false }
    }

    /// `set` is given the wide window, or none for the usual one, and says whether it has set it.
    pub fn review(
        &mut self,
        read_bytes: usize,
        streams: usize,
        set: impl FnOnce(Option<u32>) -> bool,
    ) {
        let is_due = read_bytes.wrapping_sub(self.looked.0) >= BULK.0;
        if is_due {
            self.is_bulk =
                self.looked.1.elapsed() <= BULK.1 && !self.budget.is_pressed(Holder::Unread);
            self.looked = (read_bytes, Instant::now());
        }
        match (self.held.is_some(), self.is_bulk && streams <= MOST_STREAMS) {
            (true, false) => drop(self.held.take_if(|_| set(None))),
            (false, true) if is_due => {
                let share = self.wide.take(1, self.budget.limit() / BUDGET_PER_WIDE_BYTES);
                let share = share.filter(|_| set(Some(WINDOW_BYTES)));
                self.held =
                    share.map(|it| (it, self.budget.charge(Holder::Clients, None, BUFFER_BYTES)));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use spanmq_api::budget::Kind;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_fast_connection_with_few_streams_is_wide_and_only_while_there_is_room() {
        let (wide, budget) = (Quota::default(), Budget::new(Kind::Broker, BUDGET_PER_WIDE_BYTES));
        let [mut first, mut second] = [(); 2].map(|()| Widening::new(&wide, &budget));
        let review = |it: &mut Widening, bulks: usize, streams| {
            let mut asked = None;
            it.review(bulks * BULK.0, streams, |window| asked.replace(window).is_none());
            asked
        };
        assert_eq!(review(&mut first, 0, 1), None);
        assert_eq!(review(&mut first, 1, 1), Some(Some(WINDOW_BYTES)));
        assert_eq!(review(&mut second, 1, 1), None);
        assert_eq!(review(&mut first, 1, MOST_STREAMS + 1), Some(None));
        assert_eq!(review(&mut second, 2, 1), Some(Some(WINDOW_BYTES)));
        tokio::time::advance(2 * BULK.1).await;
        assert_eq!(review(&mut second, 3, 1), Some(None));
        assert_eq!(budget.held(Holder::Clients), 0);
    }
}
