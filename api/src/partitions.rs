//! Which partition of a queue each message belongs in. Resend records and the order of keys rest on
//! this, so it must give the same answer on every broker and in every release.

use bytes::{Bytes, BytesMut};
use prost::Message;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    Destination,
    internal::v1::{Deliver, Ids},
    packed,
    v1::{DeliveryBatch, TokenRange},
};

/// These three are the way to what decides, without the cost of decoding the rest.
#[derive(Message)]
struct Properties {
    #[prost(message, optional, tag = "2")]
    options: Option<Options>,
}

#[derive(Message)]
struct Options {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "5")]
    idempotency_key: String,
    #[prost(message, optional, tag = "8")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = "3")]
    id: String,
}

/// A JMS message ID is its connection's, and then the numbers of a session, a producer and itself.
fn jms_connection(id: &str) -> Option<&str> {
    let mut parts = id.strip_prefix("ID:")?.rsplitn(4, ':');
    let has_numbers = parts.by_ref().take(3).all(|it| it.parse::<i64>().is_ok());
    parts.next().filter(|_| has_numbers)
}

/// A hash of the key, else of the JMS connection, else of the idempotency key. The connection comes
/// before that, since a JMS client that reconnects has another such key on every message.
fn hash_of(properties: &[u8]) -> Option<u64> {
    let options = (!properties.is_empty()).then(|| Properties::decode(properties).ok())??.options?;
    let connection = options.metadata.as_ref().and_then(|it| jms_connection(&it.id));
    let choices = [&*options.key, connection.unwrap_or_default(), &options.idempotency_key];
    choices.into_iter().find(|it| !it.is_empty()).map(|it| xxh3_64(it.as_bytes()))
}

/// The index of each packed message's partition. `spread` stands for their producer.
pub fn assign(
    packed: &[u8],
    queue: &Destination,
    count: u32,
    spread: u64,
) -> impl Iterator<Item = u32> {
    let rest = xxh3_64_with_seed(queue.as_whole().as_bytes(), spread);
    let index = move |hash: u64| (hash % u64::from(count.max(1))) as u32;
    packed::items(packed).map(move |item| index(hash_of(item.properties).unwrap_or(rest)))
}

/// Where the first message of a commit goes. That name's home decides a commit that has no tokens.
pub fn of_first(packed: &[u8], queue: &Destination, count: u32, spread: u64) -> Destination {
    let index = (count > 1).then(|| assign(packed, queue, count, spread).next()).flatten();
    queue.with_partition(index.unwrap_or(0), count)
}

/// One partition's messages, of a batch.
pub struct Share {
    pub index: u32,
    pub packed: Bytes,
    /// Where each of them stood in the batch, from 0.
    pub places: Vec<u32>,
}

/// Sorts messages by the indexes that [`assign`] gave. If all have one, nothing is copied.
pub fn divide(packed: &Bytes, indexes: &[u32]) -> Vec<Share> {
    let Some(&highest) = indexes.iter().max() else { return Vec::new() };
    if indexes.iter().all(|index| *index == highest) {
        let places = (0..indexes.len() as u32).collect();
        return vec![Share { index: highest, packed: packed.clone(), places }];
    }
    let lengths = Vec::from_iter(packed::items(packed).map(|item| item.packed_len));
    let mut sizes = vec![0; highest as usize + 1];
    indexes.iter().zip(&lengths).for_each(|(index, bytes)| sizes[*index as usize] += bytes);
    let empty = |bytes| (BytesMut::with_capacity(bytes), Vec::new());
    let (mut shares, mut rest) = (Vec::from_iter(sizes.into_iter().map(empty)), &packed[..]);
    for ((index, bytes), place) in indexes.iter().zip(lengths).zip(0..) {
        let (buffer, places) = &mut shares[*index as usize];
        buffer.extend_from_slice(rest.split_off(..bytes).unwrap_or_default());
        places.push(place);
    }
    let shares = shares.into_iter().zip(0..).filter(|((_, places), _)| !places.is_empty());
    shares
        .map(|((buffer, places), index)| Share { index, packed: buffer.freeze(), places })
        .collect()
}

/// The `positions` of messages with these ascending numbers. Consecutive ones need none.
pub fn positions(numbers: &[u64]) -> Vec<u32> {
    match numbers {
        [first, .., last] if last - first >= numbers.len() as u64 => {
            numbers.iter().map(|number| (number - first) as u32).collect()
        }
        _ => Vec::new(),
    }
}

impl Deliver {
    /// Each batch with the positions of its messages, if it has any.
    pub fn positioned(&self) -> impl Iterator<Item = (&DeliveryBatch, &[u32])> {
        let mut rest = &self.positions[..];
        self.batches.iter().map(move |batch| {
            let count = batch.tokens.map_or(0, |it| it.count as usize);
            (batch, rest.split_off(..count).unwrap_or_default())
        })
    }

    /// The IDs of a delivery that has positions.
    pub fn positioned_ids(&self) -> impl Iterator<Item = Ids> {
        self.positioned().flat_map(|(batch, positions)| {
            let number = |at: &u32| batch.first_sequence.wrapping_add((*at).into());
            Ids::of(batch.series, positions.iter().map(number))
        })
    }

    /// Cuts the batches where their numbers skip, since a client counts IDs up from a batch's first.
    pub fn make_consecutive(&mut self) {
        if self.positions.is_empty() {
            return;
        }
        let mut batches = Vec::with_capacity(self.positions.len());
        for (batch, positions) in self.positioned() {
            let (mut rest, mut tokens) = (batch.packed.clone(), batch.tokens.unwrap_or_default());
            for run in positions.chunk_by(|a, b| b.wrapping_sub(*a) == 1) {
                let count = run.len() as u32;
                batches.push(DeliveryBatch {
                    destination: batch.destination.clone(),
                    first_sequence: batch.first_sequence.wrapping_add(run[0].into()),
                    packed: packed::split_to(&mut rest, run.len()),
                    tokens: Some(TokenRange { count, ..tokens }),
                    ..*batch
                });
                tokens.first_offset += u64::from(count);
            }
        }
        (self.batches, self.positions) = (batches, Vec::new());
    }
}

/// What a home keeps a series' resend record under. Each partition has a record of its own.
pub fn resend_key(series: u64, index: u32, count: u32) -> u64 {
    match count {
        ..=1 => series,
        _ => xxh3_64([series, index.into(), count.into()].map(u64::to_le_bytes).as_flattened()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1;

    fn index(key: &str, idempotency_key: &str, id: &str, spread: u64) -> u32 {
        let metadata = Some(v1::Metadata { id: id.into(), ..Default::default() }.into());
        let (key, idempotency_key) = (key.into(), idempotency_key.into());
        let options = Some(v1::Options { key, idempotency_key, metadata, ..Default::default() });
        let mut buffer = BytesMut::new();
        packed::push(&mut buffer, &v1::Properties { options, ..Default::default() }, b"");
        assign(&buffer, &"queue:q".parse().unwrap(), 64, spread).next().unwrap()
    }

    #[test]
    fn the_choice_of_a_partition_never_changes() {
        let jms = "ID:host-40000-17-1:1:1:1:1";
        let chosen = [("k", "i", jms), ("", "i", jms), ("", "i", "own"), ("", "", "")];
        assert_eq!(chosen.map(|(key, once, id)| index(key, once, id, 7)), [29, 47, 14, 31]);
        assert_eq!(resend_key(7, 3, 8), 16_217_196_200_081_231_918);
    }

    #[test]
    fn one_jms_connection_has_one_partition_whatever_its_idempotency_keys() {
        let of = |id: &str| index("", id, id, 0);
        assert_eq!(of("ID:host-40000-17-1:1:1:1:1"), of("ID:host-40000-17-1:1:-1:2:99"));
        assert_ne!(of("ID:host-40000-17-1:1:1:1:1"), of("ID:host-40000-17-1:2:1:1:1"));
    }
}
