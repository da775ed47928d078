//! The Ledger: runs this broker's home, which keeps each stored message with the number of
//! consumers yet to confirm it. It restarts from the log.

use std::sync::Arc;

use spanmq_api::{
    Destination,
    internal::v1::{
        Deliver, Lane, Publication, ToHome, ToRelay, envelope::Body, to_home::Request,
        to_relay::Answer,
    },
    packed,
    v1::DeliveryBatch,
};

use crate::{
    core::{BrokerId, Fatal, context::Context, network::Cargo, stats::Count, supervision::Start},
    home::{self, Counted, Home, Policy},
    store::{Disk, FileLog, Finished, Job, StoreError},
};

/// A broker's disk, as it outlives each run of the Ledger.
pub struct Store {
    disk: Arc<dyn Disk>,
    new_store_id: u64,
    /// For the Ledger's first run.
    recovered: Option<Home<FileLog>>,
    is_writing: bool,
    /// The broker must stop.
    failure: Option<StoreError>,
}

impl Store {
    /// Replays the log, which takes a while. An empty disk gets the random `new_store_id`.
    pub fn open(
        disk: Arc<dyn Disk>,
        new_store_id: u64,
        policy: Policy,
    ) -> Result<Self, StoreError> {
        let store = Self { disk, new_store_id, recovered: None, is_writing: false, failure: None };
        Ok(Self { recovered: Some(store.recover(policy)?), ..store })
    }

    fn recover(&self, policy: Policy) -> Result<Home<FileLog>, StoreError> {
        Home::recover(FileLog::open(self.disk.clone(), self.new_store_id)?, policy)
    }

    /// A failed write stops the broker, even if the Ledger that began it has been restarted.
    pub fn end_write(&mut self, finished: Finished) -> Result<Finished, StoreError> {
        self.is_writing = false;
        finished.checked()
    }

    pub fn check(&mut self) -> Result<(), Fatal> {
        self.failure.take().map_or(Ok(()), |error| Err(error.into()))
    }

    pub fn is_writing(&self) -> bool {
        self.is_writing
    }
}

pub struct Ledger {
    /// There is none while a write of the last run is under way, or after the store has failed.
    home: Option<Home<FileLog>>,
    has_shut_down: bool,
}

impl Start for Ledger {
    fn start(cx: &mut Context) -> Self {
        let mut ledger = Self { home: cx.store.recovered.take(), has_shut_down: false };
        ledger.recover(cx);
        cx.network.stats().forget_inflight();
        ledger
    }
}

impl Ledger {
    /// Says whether it did.
    fn recover(&mut self, cx: &mut Context) -> bool {
        if self.home.is_some() || cx.store.is_writing || cx.store.failure.is_some() {
            return false;
        }
        match cx.store.recover(cx.policy()) {
            Ok(home) => self.home = Some(home),
            Err(error) => cx.store.failure = Some(error),
        }
        self.home.is_some()
    }

    fn run(
        &mut self,
        cx: &mut Context,
        work: impl FnOnce(&mut Home<FileLog>, &mut Context) -> Result<(), StoreError>,
    ) {
        if let Some(Err(error)) = self.home.as_mut().map(|home| work(home, cx)) {
            (self.home, cx.store.failure) = (None, Some(error));
        }
    }

    /// As [`Self::run`], until it has shut down and only the log may move.
    fn serve(
        &mut self,
        cx: &mut Context,
        work: impl FnOnce(&mut Home<FileLog>, &mut Context) -> Result<(), StoreError>,
    ) {
        if !self.has_shut_down {
            self.run(cx, work);
        }
    }

    pub fn replan(&mut self, cx: &mut Context) {
        self.serve(cx, |home, cx| {
            home.set_policy(cx.policy());
            Ok(())
        });
    }

    pub fn opened(&mut self, cx: &mut Context, broker: BrokerId) {
        self.serve(cx, |home, _| {
            home.opened(broker);
            Ok(())
        });
    }

    pub fn closed(&mut self, cx: &mut Context, broker: BrokerId) {
        self.serve(cx, |home, cx| {
            home.closed(broker, cx.now());
            Ok(())
        });
    }

    pub fn received(&mut self, cx: &mut Context, from: BrokerId, body: Body) {
        if let Body::ToHome(ToHome { request: Some(Request::Transaction(commit)), .. }) = &body {
            for cargo in
                commit.batches.iter().filter_map(|batch| cargo(std::slice::from_ref(batch)))
            {
                cx.network.stats().add(&cargo.destination, Count::Enqueued, cargo.messages);
            }
        }
        self.serve(cx, |home, cx| home.handle(from, body, cx.now()));
    }

    pub fn pump(&mut self, cx: &mut Context) {
        if self.recover(cx) {
            // All that came while there was no home was dropped, and must be declared again.
            cx.reincarnate();
            return;
        }
        self.serve(cx, |home, cx| home.flush(cx.now(), &mut Output(cx)));
    }

    pub fn take_job(&mut self, cx: &mut Context) -> Option<Job> {
        let job = self.home.as_mut()?.log_mut().take_job(cx.now())?;
        cx.store.is_writing = true;
        Some(job)
    }

    pub fn written(&mut self, cx: &mut Context, finished: Finished) {
        self.run(cx, |home, _| home.log_mut().finish(finished));
    }

    pub fn shut_down(&mut self, cx: &mut Context) {
        self.serve(cx, |home, _| {
            home.shut_down();
            Ok(())
        });
        self.has_shut_down = true;
    }

    pub fn next_deadline(&self) -> Option<u64> {
        let home = self.home.as_ref().filter(|_| !self.has_shut_down)?;
        home.next_deadline().into_iter().chain(home.log().next_deadline()).min()
    }
}

/// What batches for one destination count as.
fn cargo(batches: &[DeliveryBatch]) -> Option<Cargo> {
    let count = |batch: &DeliveryBatch| match batch.tokens {
        Some(tokens) => tokens.count,
        None => packed::items(&batch.packed).count() as u32,
    };
    Some(Cargo::new(batches.first()?.destination.parse().ok()?, batches.iter().map(count).sum()))
}

struct Output<'a>(&'a mut Context);

impl home::Output for Output<'_> {
    fn send(&mut self, peer: BrokerId, body: Body) {
        let mut send = |body, cargo| self.0.network.multicast(&[peer], Lane::Homes, body, cargo);
        match &body {
            Body::ToRelay(ToRelay { handle, answer: Some(Answer::Deliver(deliver)) }) => {
                // A packet names one destination, for the counters along its way.
                for batches in deliver.batches.chunk_by(|a, b| a.destination == b.destination) {
                    let answer = Some(Answer::Deliver(Deliver { batches: batches.to_vec() }));
                    let relayed =
                        cargo(batches).map(|cargo| Cargo { departure: Count::Relayed, ..cargo });
                    send(Body::ToRelay(ToRelay { handle: *handle, answer }), relayed);
                }
            }
            Body::ToHome(ToHome { request: Some(Request::Forward(forward)), .. }) => {
                let cargo = cargo(forward.batch.as_slice());
                send(body, cargo);
            }
            _ => send(body, None),
        }
    }

    fn has_room(&self, peer: BrokerId) -> bool {
        self.0.network.has_room(peer, Lane::Homes)
    }

    fn may_fan_out(&mut self, topic: &Destination) -> bool {
        self.0.fan_out.may_send(&self.0.network, topic)
    }

    fn fan_out(&mut self, topic: &Destination, publication: Publication) {
        self.0.fan_out.send(&mut self.0.network, topic, publication);
    }

    fn count(&mut self, destination: &Destination, what: Counted, messages: u64) {
        let count = match what {
            // Counted as it came in, from its producer or a bridge.
            Counted::Stored => return,
            Counted::Duplicate => Count::Duplicate,
            Counted::Dispatched => Count::Dispatched,
            Counted::Acknowledged => Count::Acknowledged,
            Counted::Returned => Count::Returned,
        };
        self.0.network.stats().add(destination, count, messages);
    }
}
