//! Checks what a producer sent, and packs or cuts it into batches of a handy size.

use bytes::{Bytes, BytesMut};
use spanmq_api::{
    Destination, Error, Kind,
    checks::{check_transient, invalid},
    packed,
    v1::{Batch, Message, Properties},
};
use spanmq_home::access::{Grants, Screened};

/// A batch ends at the first message that takes it past this. A home reads a whole one back, even
/// for one message.
const BATCH_BYTES: usize = 64 << 10;
/// The same for messages that no home stores, if they are few enough: a selector may cut a batch
/// into single messages, which must not fill a subscriber's buffer by their overhead alone.
const LIVE_BATCH_BYTES: usize = 248 << 10;
const LIVE_BATCH_MESSAGES: u32 = 2_048;

/// Checked messages for one destination, in one mode.
pub struct CheckedBatch {
    pub destination: Destination,
    pub transient: bool,
    /// The first message's number and the producer's floor. Unset if the broker is to number them.
    pub numbers: Option<(u64, u64)>,
    pub count: u32,
    pub packed: Bytes,
    /// Some of its messages may have their sender's own ID.
    pub has_sender_ids: bool,
    /// Set if its producer may not publish it.
    pub denial: Option<Error>,
}

impl CheckedBatch {
    pub fn empty(destination: Destination, transient: bool) -> Self {
        let (numbers, count, packed, has_sender_ids, denial) = Default::default();
        Self { destination, transient, numbers, count, packed, has_sender_ids, denial }
    }

    /// Makes a batch of the first `count` messages, whose bytes have been taken off as `packed`.
    fn take_front(&mut self, count: u32, packed: Bytes, denial: Option<Error>) -> Self {
        let front = Self { destination: self.destination.clone(), count, packed, denial, ..*self };
        self.count -= count;
        self.numbers = self.numbers.map(|(first, floor)| (first + u64::from(count), floor));
        front
    }

    /// Takes off the front some messages that are all allowed or all denied. If the producer has
    /// numbered them, what follows a denied message is denied with it, as it would be by a home.
    pub fn split_by(&mut self, grants: &Grants) -> Self {
        let (denial, count) = match grants.check_publish(&self.destination) {
            Err(error) => (error, self.count),
            Ok(()) => match grants.screen(&self.destination, &mut self.packed) {
                Screened { count: 0, refusal: Some(error), .. } => {
                    (error, if self.numbers.is_some() { self.count } else { 1 })
                }
                Screened { count, packed, .. } => return self.take_front(count, packed, None),
            },
        };
        let packed = packed::split_to(&mut self.packed, count as usize);
        self.take_front(count, packed, Some(denial))
    }
}

/// Packs the single messages that a plain stub sends.
#[derive(Default)]
pub struct Packer {
    batches: Vec<CheckedBatch>,
    /// The messages of the last batch, while it can still grow.
    buffer: BytesMut,
}

impl Packer {
    pub fn push(&mut self, message: Message, max_body_bytes: usize) -> Result<(), Error> {
        let Message { destination: name, body, headers, transient, options } = message;
        let last = self.batches.last().filter(|_| self.buffer.len() < BATCH_BYTES);
        let last = last.filter(|it| it.transient == transient && it.destination.as_str() == name);
        let known = last.map(|it| Ok(it.destination.clone()));
        let destination = known.unwrap_or_else(|| Destination::for_publishing(&name))?;
        let properties = Properties { headers, options };
        packed::check_body(body.len(), max_body_bytes)?;
        packed::check_properties(&properties)?;
        if transient {
            check_transient(&destination, &properties)?;
        }
        if last.is_none() {
            self.seal();
            self.batches.push(CheckedBatch::empty(destination, transient));
        }
        packed::push(&mut self.buffer, &properties, &body);
        if let Some(batch) = self.batches.last_mut() {
            batch.count += 1;
            batch.has_sender_ids |= packed::has_sender_id(&properties);
        }
        Ok(())
    }

    fn seal(&mut self) {
        if let Some(batch) = self.batches.last_mut() {
            // Room to grow would be kept for as long as the batch, and nobody counts it.
            batch.packed = Vec::from(std::mem::take(&mut self.buffer)).into_boxed_slice().into();
        }
    }

    pub fn finish(mut self) -> Vec<CheckedBatch> {
        self.seal();
        self.batches
    }
}

/// Checks a numbered batch, and cuts it, without copying, if it is large.
pub fn split(batch: Batch, max_body_bytes: usize) -> Result<Vec<CheckedBatch>, Error> {
    let Batch { destination, transient, first_sequence: first, floor, packed } = batch;
    let destination = Destination::for_publishing(&destination)?;
    let mut has_sender_ids = false;
    let count = packed::check_and_inspect(&packed, max_body_bytes, |properties| {
        has_sender_ids |= packed::has_sender_id(properties);
    })?;
    for item in packed::items(&packed).filter(|item| transient && !item.properties.is_empty()) {
        check_transient(&destination, &item.decode_properties()?)?;
    }
    if first == 0 || first > u64::MAX / 2 || floor > first {
        let message = format!(
            "a batch for {destination} has first_sequence {first} and floor {floor}; \
             numbers count from 1, and none is below the floor"
        );
        return Err(invalid(message));
    }
    let is_large = transient && destination.kind() == Kind::Topic && count <= LIVE_BATCH_MESSAGES;
    let batch_bytes = if is_large { LIVE_BATCH_BYTES } else { BATCH_BYTES };
    let (mut batches, numbers) = (Vec::new(), Some((first, floor)));
    let mut rest = CheckedBatch {
        destination,
        transient,
        numbers,
        count,
        packed,
        has_sender_ids,
        denial: None,
    };
    while rest.packed.len() > batch_bytes * 3 / 2 {
        let (mut count, mut bytes, mut items) = (0, 0, packed::items(&rest.packed));
        while bytes < batch_bytes
            && let Some(item) = items.next()
        {
            (count, bytes) = (count + 1, bytes + item.packed_len);
        }
        let packed = rest.packed.split_to(bytes);
        batches.push(rest.take_front(count, packed, None));
    }
    batches.extend((rest.count > 0).then_some(rest));
    Ok(batches)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How a batch of 248 KiB is cut.
    fn counts(destination: &str, transient: bool, body_bytes: usize) -> Vec<u32> {
        let mut packed = BytesMut::new();
        while packed.len() < LIVE_BATCH_BYTES {
            packed::push(&mut packed, &Properties::default(), &vec![0; body_bytes]);
        }
        let (destination, packed) = (destination.into(), packed.freeze());
        let batch = Batch { destination, transient, first_sequence: 1, floor: 1, packed };
        split(batch, body_bytes).unwrap().iter().map(|batch| batch.count).collect()
    }

    #[test]
    fn a_full_batch_is_cut_for_a_home_or_if_its_messages_are_tiny() {
        assert_eq!(counts("topic:t", true, 1021), [248]);
        assert_eq!(counts("topic:t", false, 1021), [64, 64, 64, 56]);
        assert_eq!(counts("queue:q", true, 1021), [64, 64, 64, 56]);
        assert_eq!(counts("topic:t", true, 30), [2048, 2048, 2048, 1792]);
    }
}
