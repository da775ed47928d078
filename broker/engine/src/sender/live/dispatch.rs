//! Puts a batch that has been fanned out into the buffers of the subscribers that want it, and
//! drops the messages that come out of order.

use std::{collections::BTreeMap, rc::Rc};

use spanmq_api::{
    Destination,
    internal::v1::{Ids, Publication},
    live::LiveBatch,
    publication,
    v1::GapReason,
};
use spanmq_home::{Counted, trace_step::TraceStep};
use xxhash_rust::xxh3::xxh3_64;

use super::{interest::Selection, subscriptions::Subscriptions};
use crate::{io::ClientId, network::Network, plan::BrokerId, recent::Recent, telemetry::Telemetry};

/// How many series have their order checked.
const ORDERED_SERIES: usize = 65_536;

/// The reason and the detail of a gap that goes before a batch.
type Gap = Option<(GapReason, &'static str)>;

/// A member's number, and which messages of a batch it wants. Unset for all of them.
type Wanted = (u64, Option<Rc<[bool]>>);

/// For each recent series, its next number and the broker that it last came from. In a network
/// with sites a series goes with a hash of its topic, or a leaf could make another topic's late.
#[derive(Default)]
pub struct SeriesOrder(Recent<(u64, u64), (u64, BrokerId), ORDERED_SERIES>);

impl SeriesOrder {
    /// Cuts off the messages that come after later ones, and says whether subscribers need a gap.
    pub fn check(
        &mut self,
        (network, telemetry): (&Network, &mut Telemetry),
        from: BrokerId,
        destination: &Destination,
        batch: &mut Publication,
    ) -> Gap {
        let has_sites = network.wiring().policy().has_sites();
        let topic = if has_sites { xxh3_64(destination.as_bytes()) } else { 0 };
        let (expected, source) = self.0.touch(&(batch.series, topic));
        // A series has holes where nobody here wanted it, so only one at a move is a sign of loss.
        let has_moved = *source != from && *expected > 0;
        let has_overtaken = has_moved && batch.first_sequence > *expected;
        let ids = publication::ids(batch);
        let late = publication::skip_late(batch, *expected);
        if batch.count > 0 {
            (*expected, *source) = (publication::end(batch).max(*expected), from);
        }
        // A home that has restarted fans out resent replies again, and those are only repeats.
        if late > 0 && (has_moved || destination.reply_address().is_none()) {
            let ids = Ids { count: late, ..ids };
            telemetry.record(Counted::Duplicate, TraceStep::Late, ids, destination);
            return Some((GapReason::Late, "messages came after later ones"));
        }
        has_overtaken.then_some((GapReason::Network, "a producer or its home changed brokers"))
    }
}

/// Buffers a batch for each stream that wants some of it, behind the gap if there is one.
pub fn dispatch(
    table: &mut Subscriptions,
    (network, telemetry): (&Network, &mut Telemetry),
    destination: &Destination,
    whole: &Publication,
    gap: Gap,
) {
    let (now, slow_after_ms) =
        (network.now(), network.wiring().policy().slow_after_ms(destination));
    let batch = |publication, members| {
        let destination = destination.clone();
        LiveBatch { destination, publication, members, slow_after_ms, reply_source: None }
    };
    let is_retained = network.wiring().policy().retention.of(destination).is_some();
    let mut merged = BTreeMap::<ClientId, Vec<Wanted>>::new();
    table.interests.for_each_match(destination, whole, |Selection { mask, parts }, clients| {
        for client in clients {
            let member = table.members.by_id.get_mut(client);
            if let Some(member) = member.filter(|it| it.is_subscribed) {
                member.count(parts.iter().map(|part| u64::from(part.count)).sum(), slow_after_ms);
                for ids in parts.iter().map(publication::ids) {
                    telemetry.trace.note_member(ids, (member.place.0, *client), &member.info);
                }
                merged.entry(member.place.0).or_default().push((member.place.1, mask.clone()));
            } else if let Some(own) = table.streams.get_mut(client).filter(|it| it.is_subscribed) {
                if is_retained && own.reader.is_some() {
                    // It reads these from their home.
                    continue;
                }
                gap.into_iter().for_each(|(reason, detail)| own.buffer.push_gap(reason, detail));
                for part in parts.iter().filter(|part| part.count > 0) {
                    own.buffer.push(batch(part.clone(), Vec::new()), now);
                }
                table.dirty.insert(*client);
            }
        }
    });
    for (stream, members) in merged {
        let Some((buffer, _)) = table.buffer_of(stream) else { continue };
        if let Some((reason, detail)) = gap {
            buffer.push_gap_for(&Vec::from_iter(members.iter().map(|it| it.0)), reason, detail);
        }
        let parts = split_by_members(whole, &members).into_iter().filter(|(it, _)| it.count > 0);
        parts.for_each(|(part, members)| buffer.push(batch(part, members), now));
    }
}

/// Buffers each message for the next subscriber of an interest that has a share.
pub fn share_out(table: &mut Subscriptions, network: &Network, interest: u64, whole: Publication) {
    let destination = publication::destination(&whole);
    let Some(destination) = destination.filter(|it| table.interests.matches(interest, it)) else {
        return;
    };
    let slow_after_ms = network.wiring().policy().slow_after_ms(&destination);
    for mut rest in table.interests.select(interest, &whole) {
        while rest.count > 0 {
            let (publication, destination) =
                (publication::split_to(&mut rest, 1), destination.clone());
            let Some(client) = table.interests.take_turn(interest) else { return };
            table.members.by_id.entry(client).and_modify(|member| member.count(1, slow_after_ms));
            if let Some((buffer, member)) = table.buffer_of(client) {
                let (members, reply_source) = (Vec::from_iter(member), None);
                let batch =
                    LiveBatch { destination, publication, members, slow_after_ms, reply_source };
                buffer.push(batch, network.now());
            }
        }
    }
}

/// Cuts a batch for a merged stream wherever the members that want it change.
fn split_by_members(whole: &Publication, members: &[Wanted]) -> Vec<(Publication, Vec<u64>)> {
    let wanting = |index: usize| -> Vec<u64> {
        let wants =
            |(_, mask): &&Wanted| mask.as_ref().is_none_or(|it| it.get(index) == Some(&true));
        members.iter().filter(wants).map(|(number, _)| *number).collect()
    };
    let Some(mask) = members.iter().find_map(|(_, mask)| mask.as_ref()) else {
        return vec![(whole.clone(), wanting(0))];
    };
    let keys: Vec<_> = (0..mask.len()).map(wanting).collect();
    let parts = publication::runs(whole, &keys).filter(|(members, _)| !members.is_empty());
    parts.map(|(members, part)| (part, members.clone())).collect()
}
