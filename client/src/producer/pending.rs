//! All that a producer has accepted and not yet seen answered. No IO: the time is an argument.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use prost::Message as _;
use spanmq_api::{Destination, packed, v1};
use tokio::time::Instant;

use super::{
    batch::{BATCH_BYTES, Receipt},
    series::{FirstFailure, Load, Series},
};
use crate::{Error, Message};

/// Past this much waiting to be written, a destination takes no more.
const DESTINATION_BUFFER_BYTES: usize = 4 * BATCH_BYTES;
/// The same for all destinations together.
const BUFFER_BYTES: usize = 64 << 20;
/// Idle destinations are forgotten once there are this many.
const IDLE_DESTINATIONS: usize = 1024;
/// The two lengths in front of a packed message take no more than this.
const LENGTH_BYTES: usize = 7;
/// How soon the deadlines are looked at again while they do not count.
const RECHECK: Duration = Duration::from_secs(60);

/// What is held for one destination.
struct DestinationBuffer {
    destination: String,
    /// Persistent, then transient.
    series: [Series; 2],
    /// Whether it is in `Pending::ready`.
    queued: bool,
    /// How much wider its window is, since its home is far.
    extra_window: usize,
}

impl DestinationBuffer {
    fn load(&self) -> Load {
        let [one, other] = [self.series[0].load, self.series[1].load];
        Load { waiting: one.waiting + other.waiting, written: one.written + other.written }
    }
}

#[derive(Default)]
pub(super) struct Pending {
    buffers: Vec<DestinationBuffer>,
    by_name: HashMap<String, usize>,
    /// The buffer of the last message, which spares most messages the hashing.
    last: usize,
    /// Buffers that may have something to write, in turn.
    ready: VecDeque<usize>,
    /// Forgotten buffers used no number above this, so one that comes back can go on from here.
    retired_sequence: u64,
    forget_at: usize,
    batches_written: u64,
    load: Load,
    failure: FirstFailure,
    max_body: usize,
    destination_window: usize,
    stream_window: usize,
    /// The most that any destination's window has been widened by, on this connection.
    extra_window: usize,
    /// Deadlines count only without a connection. They then limit resends, and not the wait.
    waits_while_connected: bool,
    is_connected: bool,
}

impl Pending {
    pub fn new(waits_while_connected: bool) -> Self {
        Self { waits_while_connected, ..Self::default() }
    }

    /// Takes on the limits of a new connection.
    pub fn connect(&mut self, opened: &v1::ProducerOpened, now: Instant) {
        // A home may have forgotten what is overdue, and would store a resend of it again.
        self.expire(now);
        self.is_connected = true;
        let size = |bytes| usize::try_from(bytes).unwrap_or(usize::MAX);
        self.max_body = size(opened.max_body_bytes);
        self.destination_window = size(opened.destination_window_bytes);
        self.stream_window = size(opened.stream_window_bytes);
        self.extra_window = 0;
    }

    /// Takes the credit that comes with a destination's outcomes.
    pub fn widen(&mut self, destination: &str, extra_bytes: u64) {
        let extra_window = extra_bytes.min(BUFFER_BYTES as u64) as usize;
        self.extra_window = self.extra_window.max(extra_window);
        if self.extra_window > 0
            && let Some(&index) = self.by_name.get(destination)
        {
            self.buffers[index].extra_window = extra_window;
        }
    }

    /// Checks and packs a message. `None` means that there is no room for it now.
    pub fn push(
        &mut self,
        message: &Message,
        deadline: impl FnOnce() -> Instant,
    ) -> Result<Option<Receipt>, Error> {
        packed::check_body(message.body.len(), self.max_body)?;
        let mut bytes = message.body.len() + LENGTH_BYTES;
        if let Some(properties) = &message.properties {
            packed::check_properties(properties)?;
            bytes += properties.encoded_len();
        }
        let index = self.buffer_for(&message.destination)?;
        if self.buffers[index].load().waiting >= DESTINATION_BUFFER_BYTES
            || self.load.waiting >= BUFFER_BYTES
        {
            return Ok(None);
        }
        let push = |series: &mut Series, _: &mut _| series.push(message, bytes, deadline);
        Ok(Some(self.change(index, message.transient, push)))
    }

    /// The batches that the windows allow now, up to about one batch's worth of bytes.
    pub fn write(&mut self) -> Vec<v1::Batch> {
        let (mut batches, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES / 2
            && self.load.written <= self.stream_window.saturating_add(self.extra_window)
            && let Some(index) = self.ready.pop_front()
        {
            self.buffers[index].queued = false;
            for transient in [false, true] {
                let buffer = &self.buffers[index];
                let written = buffer.load().written;
                // A batch that is larger than the window goes alone.
                let extra_window = buffer.extra_window.min(self.extra_window);
                let window = self.destination_window.saturating_add(extra_window);
                let fits = |len| written == 0 || written + len <= window;
                if !buffer.series[usize::from(transient)].next_len().is_some_and(fits) {
                    continue;
                }
                self.batches_written += 1;
                let (order, max_body) = (self.batches_written, self.max_body);
                let write =
                    |series: &mut Series, failure: &mut _| series.write(order, max_body, failure);
                if let Some(batch) = self.change(index, transient, write) {
                    let destination = self.buffers[index].destination.clone();
                    bytes += batch.packed.len() + destination.len();
                    batches.push(v1::Batch { destination, transient, ..batch });
                }
            }
        }
        batches
    }

    pub fn answer(&mut self, outcome: &v1::BatchOutcome) {
        if let Some(&index) = self.by_name.get(&outcome.destination) {
            self.change(index, outcome.transient, |series, failure| {
                series.answer(outcome, failure)
            });
        }
    }

    pub fn disconnect(&mut self, cause: &Error) {
        self.is_connected = false;
        self.change_all(|series, transient, failure| series.disconnect(transient, cause, failure));
    }

    /// The broker ended the stream at a batch that it would not take, after answering all before
    /// it and reading none after it. Returns whether there is such a batch.
    pub fn reject_one(&mut self, error: &Error) -> bool {
        let all = self.buffers.iter().flat_map(|buffer| &buffer.series);
        let Some(order) = all.filter_map(Series::first_written).min() else { return false };
        self.change_all(|series, _, failure| {
            if series.first_written() == Some(order) {
                series.reject_first_written(error, failure);
            }
            series.rewind();
        });
        true
    }

    /// Fails all that is left: nothing more will be written.
    pub fn abandon(&mut self, error: &Error) {
        self.disconnect(error);
        self.change_all(|series, _, failure| series.abandon(error, failure));
    }

    /// Fails what is past its deadline, and gives the next deadline.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        let is_waiting = self.waits_while_connected && self.is_connected;
        let mut next = None;
        self.change_all(|series, _, failure| {
            series.seal();
            let due = if is_waiting { Some(now + RECHECK) } else { series.expire(now, failure) };
            next = next.into_iter().chain(due).min();
        });
        next
    }

    /// A receipt for each batch that has no outcome yet.
    pub fn undecided(&self) -> impl Iterator<Item = Receipt> {
        self.buffers.iter().flat_map(|buffer| &buffer.series).flat_map(Series::undecided)
    }

    pub fn take_failure(&mut self) -> Option<Error> {
        self.failure.0.take()
    }

    /// Every change to a series goes through here, which keeps `load` and `ready` true.
    fn change<T>(
        &mut self,
        index: usize,
        transient: bool,
        change: impl FnOnce(&mut Series, &mut FirstFailure) -> T,
    ) -> T {
        let buffer = &mut self.buffers[index];
        let series = &mut buffer.series[usize::from(transient)];
        let before = series.load;
        let result = change(series, &mut self.failure);
        self.load.waiting = self.load.waiting + series.load.waiting - before.waiting;
        self.load.written = self.load.written + series.load.written - before.written;
        if !buffer.queued && buffer.load().waiting > 0 {
            buffer.queued = true;
            self.ready.push_back(index);
        }
        result
    }

    fn change_all(&mut self, mut change: impl FnMut(&mut Series, bool, &mut FirstFailure)) {
        for index in 0..self.buffers.len() {
            for transient in [false, true] {
                if self.buffers[index].series[usize::from(transient)].load != Load::default() {
                    self.change(index, transient, |series, first| change(series, transient, first));
                }
            }
        }
    }

    fn buffer_for(&mut self, name: &str) -> Result<usize, Error> {
        if self.buffers.get(self.last).is_none_or(|buffer| buffer.destination != name) {
            self.last = match self.by_name.get(name) {
                Some(&index) => index,
                None => self.buffer_for_checked(Destination::for_publishing(name)?),
            };
        }
        Ok(self.last)
    }

    /// Both spellings of a name lead here, and share one count.
    fn buffer_for_checked(&mut self, destination: Destination) -> usize {
        if let Some(&index) = self.by_name.get(destination.as_str()) {
            return index;
        }
        if self.buffers.len() >= self.forget_at {
            self.forget_idle();
        }
        let series = [(); 2].map(|()| Series::starting_at(self.retired_sequence + 1));
        self.by_name.insert(destination.to_string(), self.buffers.len());
        self.buffers.push(DestinationBuffer {
            destination: destination.to_string(),
            series,
            queued: false,
            extra_window: 0,
        });
        self.buffers.len() - 1
    }

    fn forget_idle(&mut self) {
        for idle in self.buffers.extract_if(.., |buffer| buffer.load() == Load::default()) {
            for series in idle.series {
                self.retired_sequence = self.retired_sequence.max(series.next_sequence - 1);
            }
        }
        let buffers = self.buffers.iter().enumerate();
        self.by_name =
            buffers.clone().map(|(at, buffer)| (buffer.destination.clone(), at)).collect();
        self.ready = buffers.filter(|(_, buffer)| buffer.queued).map(|(at, _)| at).collect();
        self.forget_at = 2 * self.buffers.len() + IDLE_DESTINATIONS;
    }
}

#[cfg(test)]
#[path = "pending_tests.rs"]
mod tests;
