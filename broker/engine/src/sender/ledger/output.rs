//! Carries out what the home does: sends, fan-outs, counts and steps of the trace.

use spanmq_api::{
    Destination,
    internal::v1::{
        Deliver, Ids, Lane, Publication, ToHome, ToRelay, envelope::Body, to_home::Request,
        to_relay::Answer,
    },
    v1::DeliveryBatch,
};
use spanmq_home::{Counted, Output, clock_step::ClockStep, trace_step::TraceStep};

use crate::{
    fan_out::FanOut,
    network::{BatchSummary, Network},
    plan::BrokerId,
    telemetry::{Telemetry, ids_of},
};

/// All that the Ledger is lent. It has no way to clients.
pub struct HomeOutput<'a> {
    pub network: &'a mut Network,
    pub fan_out: &'a mut FanOut,
    pub telemetry: &'a mut Telemetry,
    pub clock_step: ClockStep,
}

/// Names the messages of batches that have one destination.
fn summarize(batches: &[DeliveryBatch], departure: Counted) -> Option<BatchSummary> {
    let destination = batches.first()?.destination.parse().ok()?;
    Some(BatchSummary { destination, ids: batches.iter().map(ids_of).collect(), departure })
}

impl Output for HomeOutput<'_> {
    fn send(&mut self, peer: BrokerId, body: Body) {
        let Self { network, telemetry, .. } = self;
        let mut send = |body, summary: Option<_>| {
            network.multicast(&[peer], Lane::Homes, body, summary.zip(Some(&mut **telemetry)));
        };
        match &body {
            // One partition has one destination.
            Body::ToRelay(ToRelay { answer: Some(Answer::Deliver(deliver)), .. })
                if !deliver.positions.is_empty() =>
            {
                let ids = deliver.positioned_ids();
                let summary = summarize(&deliver.batches[..1], Counted::Relayed)
                    .map(|it| BatchSummary { ids: ids.collect(), ..it });
                send(body, summary);
            }
            Body::ToRelay(ToRelay {
                answer: Some(Answer::Deliver(Deliver { batches, .. })),
                ..
            }) if batches.iter().all(|it| it.destination == batches[0].destination) => {
                let summary = summarize(batches, Counted::Relayed);
                send(body, summary);
            }
            Body::ToRelay(ToRelay { handle, answer: Some(Answer::Deliver(deliver)) }) => {
                // A packet names one destination, for the counters along its way.
                for batches in deliver.batches.chunk_by(|a, b| a.destination == b.destination) {
                    let part =
                        Deliver { batches: batches.to_vec(), positions: Vec::new(), ..*deliver };
                    let answer = Some(Answer::Deliver(part));
                    let summary = summarize(batches, Counted::Relayed);
                    send(Body::ToRelay(ToRelay { handle: *handle, answer }), summary);
                }
            }
            Body::ToHome(ToHome { request: Some(Request::Forward(forward)), .. }) => {
                let summary = summarize(forward.batch.as_slice(), Counted::Forwarded);
                send(body, summary);
            }
            _ => send(body, None),
        }
    }

    fn has_room(&self, peer: BrokerId) -> bool {
        self.network.has_room(peer, Lane::Homes)
    }

    fn extra_bytes(&self, peer: BrokerId) -> usize {
        self.network.extra_bytes_to(peer)
    }

    fn may_deliver(&self, peer: BrokerId) -> bool {
        self.has_room(peer) && !self.network.is_congested(peer)
    }

    fn may_fan_out(&mut self, topic: &Destination) -> bool {
        self.fan_out.may_send(self.network, topic)
    }

    fn expect_fan_out(&mut self, topic: &Destination) {
        self.fan_out.announcer.announce_logged(self.network, topic);
    }

    fn informed(&self) -> Option<&[BrokerId]> {
        Some(self.fan_out.announcer.informed())
    }

    fn fan_out(&mut self, topic: &Destination, publication: Publication) -> Vec<Ids> {
        self.fan_out.send(self.network, self.telemetry, topic, publication)
    }

    fn count(&mut self, destination: &Destination, what: Counted, messages: u64) {
        // What is stored was counted as it came in, from its producer or a bridge.
        if what != Counted::Stored {
            self.telemetry.stats.add(destination, what, messages);
        }
    }

    fn trace(&mut self, destination: &Destination, step: TraceStep, ids: Ids) {
        self.telemetry.trace.record(step, ids, destination);
    }
}
