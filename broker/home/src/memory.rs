//! A home's part of its broker's memory budget.

use spanmq_api::budget::{Budget, Holder, Reservation};

/// What a home holds, in the order of [`Memory::count`].
const HOLDERS: [Holder; 4] = [Holder::Queues, Holder::Repeats, Holder::Storing, Holder::Cache];

/// The allowances are those of the last flush.
pub struct Memory {
    pub budget: Budget,
    held: [Reservation; HOLDERS.len()],
    /// For each of these: messages that wait for room, for the log, and for their fan-out. The log
    /// needs twice its own, as its buffer grows and its replicas get their copies.
    pub storing_bytes: usize,
    pub cache_bytes: usize,
    pub has_room_for_queues: bool,
    pub has_room_for_repeats: bool,
}

impl Memory {
    pub fn new(budget: &Budget) -> Self {
        let held = HOLDERS.map(|holder| budget.charge(holder, None, 0));
        let (storing_bytes, cache_bytes, has_room_for_queues, has_room_for_repeats) =
            Default::default();
        let budget = budget.clone();
        let mut memory = Self {
            budget,
            held,
            storing_bytes,
            cache_bytes,
            has_room_for_queues,
            has_room_for_repeats,
        };
        memory.count([0; HOLDERS.len()]);
        memory
    }

    /// Takes the bytes of queues, of what is remembered to know a repeat, of messages that are
    /// being stored, and of the cache.
    pub fn count(&mut self, bytes: [usize; HOLDERS.len()]) {
        self.held.iter_mut().zip(bytes).for_each(|(held, bytes)| held.resize(bytes));
        let ([queues, repeats, storing, cache], is_at_limit) = self.budget.allowances(HOLDERS);
        (self.has_room_for_queues, self.has_room_for_repeats) =
            (bytes[0] < queues && !is_at_limit, bytes[1] < repeats);
        (self.storing_bytes, self.cache_bytes) = (storing / 4, cache);
    }
}

impl Default for Memory {
    fn default() -> Self {
        Self::new(&Budget::default())
    }
}
