//! Gives each message to one of the brokers whose live subscribers share it.

use spanmq_api::{
    Candidate, Destination, Selector,
    internal::v1::{Lane, Publication, SharedTurn, envelope::Body},
    publication,
};

use crate::{
    network::{BatchSummary, Network},
    plan::BrokerId,
    telemetry::Telemetry,
};

/// One broker's interest in a share. All that have the same share have the same selector.
pub struct Sharer<'a> {
    pub share: u64,
    pub broker: BrokerId,
    pub interest: u64,
    pub selector: &'a Selector,
}

/// The turn follows from a message's ID. True if any message has gone out.
pub fn send(
    (network, telemetry): (&mut Network, &mut Telemetry),
    destination: &Destination,
    whole: &Publication,
    mut sharers: Vec<Sharer>,
) -> bool {
    if sharers.is_empty() {
        return false;
    }
    sharers.sort_unstable_by_key(|it| (it.share, it.broker));
    let (properties, mut has_sent) = (publication::properties(whole), false);
    for group in sharers.chunk_by(|a, b| a.share == b.share) {
        let first = whole.series.wrapping_add(whole.first_sequence);
        let turns = Vec::from_iter(properties.iter().enumerate().map(|(index, properties)| {
            let turn = first.wrapping_add(index as u64) % group.len() as u64;
            group[0].selector.matches(Candidate::of(whole, index, properties)).then_some(turn)
        }));
        for (turn, part) in publication::runs(whole, &turns) {
            let Some(to) = turn.map(|turn| &group[turn as usize]) else { continue };
            let summary = BatchSummary::new(destination.clone(), vec![publication::ids(&part)]);
            let body =
                Body::SharedTurn(SharedTurn { interest: to.interest, publication: Some(part) });
            network.multicast(&[to.broker], Lane::Live, body, Some((summary, &mut *telemetry)));
            has_sent = true;
        }
    }
    has_sent
}
