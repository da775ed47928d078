//! Checks what a producer sent and cuts it into packed chunks.

use bytes::{Bytes, BytesMut};
use spanmq_api::{
    Destination, Error, Kind,
    checks::{check_transient, invalid},
    packed,
    v1::{Batch, Message, Properties},
};
use spanmq_home::access::{Grants, Screened};

/// A chunk ends at the first message that takes it past this. A home reads a whole one back, even
/// for one message.
const CHUNK_BYTES: usize = 64 << 10;
/// For messages that no home stores, if they are few enough: a selector may cut a chunk into single
/// messages, which must not fill a subscriber's buffer by their overhead alone.
const LIVE_CHUNK_BYTES: usize = 248 << 10;
const LIVE_CHUNK_MESSAGES: u32 = 2_048;

/// Checked messages for one destination, in one mode.
pub struct Run {
    pub destination: Destination,
    pub transient: bool,
    pub count: u32,
    pub packed: Bytes,
    /// Set if its producer may not publish it.
    pub denial: Option<Error>,
}

impl Run {
    /// Takes off the front some messages that are all allowed or all denied. What follows a
    /// denied message is denied with it if it is `numbered`, as it would be by a home.
    pub fn split_by(&mut self, grants: &Grants, numbered: bool) -> Self {
        let destination = self.destination.clone();
        let (denial, count) = match grants.check_publish(&destination) {
            Err(error) => (error, self.count),
            Ok(()) => match grants.screen(&destination, &mut self.packed) {
                Screened { count: 0, refusal: Some(error), .. } => {
                    (error, if numbered { self.count } else { 1 })
                }
                Screened { count, packed, .. } => {
                    self.count -= count;
                    return Self { destination, count, packed, denial: None, ..*self };
                }
            },
        };
        self.count -= count;
        let packed = packed::split_to(&mut self.packed, count as usize);
        Self { destination, count, packed, denial: Some(denial), ..*self }
    }
}

/// Packs a stub's messages, up to the first bad one.
pub fn pack(messages: Vec<Message>, max_body_bytes: usize) -> (Vec<Run>, Result<(), Error>) {
    let mut packer = Packer::default();
    let result = messages.into_iter().try_for_each(|message| packer.push(message, max_body_bytes));
    packer.seal();
    (packer.runs, result)
}

#[derive(Default)]
struct Packer {
    runs: Vec<Run>,
    /// The messages of the last run, while it can still grow.
    buffer: BytesMut,
}

impl Packer {
    fn push(&mut self, message: Message, max_body_bytes: usize) -> Result<(), Error> {
        let Message { destination: name, body, headers, transient, options } = message;
        let last = self.runs.last().filter(|_| self.buffer.len() < CHUNK_BYTES);
        let last =
            last.filter(|run| run.transient == transient && run.destination.as_str() == name);
        let destination = last.map_or_else(
            || Destination::for_publishing(&name),
            |run| Ok(run.destination.clone()),
        )?;
        let properties = Properties { headers, options };
        packed::check_body(body.len(), max_body_bytes)?;
        packed::check_properties(&properties)?;
        if transient {
            check_transient(&destination, &properties)?;
        }
        if last.is_none() {
            self.seal();
            self.runs.push(Run {
                destination,
                transient,
                count: 0,
                packed: Bytes::new(),
                denial: None,
            });
        }
        packed::push(&mut self.buffer, &properties, &body);
        if let Some(run) = self.runs.last_mut() {
            run.count += 1;
        }
        Ok(())
    }

    fn seal(&mut self) {
        if let Some(run) = self.runs.last_mut() {
            run.packed = self.buffer.split().freeze();
        }
    }
}

/// Checks a numbered batch, and cuts it, without copying, if it is large.
pub fn split(batch: Batch, max_body_bytes: usize) -> Result<Vec<Run>, Error> {
    let (destination, transient) =
        (Destination::for_publishing(&batch.destination)?, batch.transient);
    let mut left = packed::check(&batch.packed, max_body_bytes)?;
    for item in packed::items(&batch.packed).filter(|item| transient && !item.properties.is_empty())
    {
        check_transient(&destination, &item.decode_properties()?)?;
    }
    let (first, floor) = (batch.first_sequence, batch.floor);
    if first == 0 || first > u64::MAX / 2 || floor > first {
        let message = format!(
            "a batch for {destination} has first_sequence {first} and floor {floor}; \
             numbers count from 1, and none is below the floor"
        );
        return Err(invalid(message));
    }
    let is_live = transient && destination.kind() == Kind::Topic;
    let is_large = is_live && left <= LIVE_CHUNK_MESSAGES;
    let chunk_bytes = if is_large { LIVE_CHUNK_BYTES } else { CHUNK_BYTES };
    let (mut runs, mut rest) = (Vec::new(), batch.packed);
    while left > 0 {
        let (mut count, mut bytes) = (left, rest.len());
        if bytes > chunk_bytes * 3 / 2 {
            (count, bytes) = (0, 0);
            let mut items = packed::items(&rest);
            while bytes < chunk_bytes
                && let Some(item) = items.next()
            {
                (count, bytes) = (count + 1, bytes + item.packed_len);
            }
        }
        left -= count;
        runs.push(Run {
            destination: destination.clone(),
            transient,
            count,
            packed: rest.split_to(bytes),
            denial: None,
        });
    }
    Ok(runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How a batch of 248 KiB is cut.
    fn counts(destination: &str, transient: bool, body_bytes: usize) -> Vec<u32> {
        let mut packed = BytesMut::new();
        while packed.len() < LIVE_CHUNK_BYTES {
            packed::push(&mut packed, &Properties::default(), &vec![0; body_bytes]);
        }
        let (destination, packed) = (destination.into(), packed.freeze());
        let batch = Batch { destination, transient, first_sequence: 1, floor: 1, packed };
        split(batch, body_bytes).unwrap().iter().map(|run| run.count).collect()
    }

    #[test]
    fn a_full_batch_is_cut_for_a_home_or_if_its_messages_are_tiny() {
        assert_eq!(counts("topic:t", true, 1021), [248]);
        assert_eq!(counts("topic:t", false, 1021), [64, 64, 64, 56]);
        assert_eq!(counts("queue:q", true, 1021), [64, 64, 64, 56]);
        assert_eq!(counts("topic:t", true, 30), [2048, 2048, 2048, 1792]);
    }
}
