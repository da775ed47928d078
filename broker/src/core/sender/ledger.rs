//! The Ledger: runs this broker's home, which keeps each stored message with the number of
//! consumers yet to confirm it. It restarts from the log.

use std::sync::Arc;

use spanmq_api::{
    Destination, Error,
    internal::v1::{
        Deliver, Holdings, Lane, OpenStore, Publication, ToHome, ToRelay, envelope::Body,
        to_home::Request, to_relay::Answer,
    },
    packed,
    v1::DeliveryBatch,
};

use super::lost;
use crate::{
    core::{BrokerId, Fatal, context::Context, network::Cargo, stats::Count, supervision::Start},
    home::{self, Counted, Home, Policy},
    store::{Disk, FileLog, Finished, Job, Log, StoreError},
};

/// How often to look whether a home that was restarted is back.
const RECOVERY_LOOK_MS: u64 = 100;

/// A broker's disk, as it outlives each run of the Ledger.
pub struct Store {
    /// A replica has none: its files may lag its group's log, so it cannot start again from them.
    disk: Option<Arc<dyn Disk>>,
    /// Nothing is committed until the first write of this opening is.
    state: OpenStore,
    /// For the Ledger's first run.
    recovered: Option<Home<FileLog>>,
    is_writing: bool,
    /// The broker must stop.
    failure: Option<Fatal>,
}

impl Store {
    /// Replays the log, which takes a while. `opening` is random, and an empty disk gets it as its ID.
    pub fn open(disk: Arc<dyn Disk>, opening: u64, policy: Policy) -> Result<Self, StoreError> {
        let home = Home::recover(FileLog::open(disk.clone(), opening)?, policy)?;
        let (id, found) = (home.log().identity().store_id, home.log().committed_position());
        let state = OpenStore { id, opening, found, ..OpenStore::default() };
        Ok(Self {
            disk: Some(disk),
            state,
            recovered: Some(home),
            is_writing: false,
            failure: None,
        })
    }

    /// For the new leader of a group. `state` names the group, the opening and the tenure.
    pub fn take_over(mut home: Home<FileLog>, state: OpenStore, now: u64) -> Self {
        let state = OpenStore { found: home.log().committed_position(), ..state };
        home.skip_ahead(now);
        Self { disk: None, state, recovered: Some(home), is_writing: false, failure: None }
    }

    pub fn id(&self) -> u64 {
        self.state.id
    }

    /// Makes the first write on this thread, so that the store can be reported before it serves.
    pub fn begin(mut self, now: u64) -> Result<Self, StoreError> {
        if let Some(home) = &mut self.recovered {
            home.skip_ahead(now);
            if let Some(job) = home.log_mut().take_job(now) {
                home.log_mut().finish(job.run())?;
                note_progress(&mut self.state, home.log());
            }
        }
        Ok(self)
    }

    /// `None` while a crash could still undo its ID, or anything that it found.
    pub fn report(&self) -> Option<OpenStore> {
        (self.state.committed > 0).then_some(self.state)
    }

    fn recover(&self, policy: Policy) -> Result<Home<FileLog>, Fatal> {
        let disk = self.disk.clone().ok_or(Fatal::LedgerOfReplica)?;
        Ok(Home::recover(FileLog::open(disk, self.state.opening)?, policy)?)
    }

    /// A failed write stops the broker, even if the Ledger that began it has been restarted.
    pub fn end_write(&mut self, finished: Finished) -> Result<Finished, StoreError> {
        self.is_writing = false;
        finished.checked()
    }

    pub fn check(&mut self) -> Result<(), Fatal> {
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn is_writing(&self) -> bool {
        self.is_writing
    }
}

fn note_progress(state: &mut OpenStore, log: &FileLog) {
    if log.committed() > 0 {
        state.committed = log.committed_position();
    }
}

pub struct Ledger {
    /// There is none while a write of the last run is under way, or after the store has failed.
    home: Option<Home<FileLog>>,
    has_shut_down: bool,
    /// The home is there, and neither hears nor says anything.
    is_lost: bool,
    holdings: Option<Holdings>,
    survey_due: Option<u64>,
}

impl Start for Ledger {
    fn start(cx: &mut Context) -> Self {
        let mut ledger = Self {
            home: cx.store.recovered.take(),
            has_shut_down: false,
            is_lost: lost::is_lost(cx.wiring(), cx.store.state.id),
            holdings: None,
            survey_due: Some(0),
        };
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
            (self.home, cx.store.failure) = (None, Some(error.into()));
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
        (self.holdings, self.survey_due) = (None, Some(cx.now()));
        let is_lost = lost::is_lost(cx.wiring(), cx.store.state.id);
        if !std::mem::replace(&mut self.is_lost, is_lost) && is_lost {
            // It began on its stored plan. Its consumers are declared again, and so refused.
            cx.reincarnate();
        }
    }

    fn survey(&mut self, cx: &Context) {
        let home = self.home.as_ref().filter(|_| !self.is_lost);
        self.holdings = home.and_then(Home::holdings);
        let may_change = !self.is_lost && home.is_none_or(|home| !home.is_at_rest());
        self.survey_due =
            may_change.then(|| cx.now() + home.map_or(RECOVERY_LOOK_MS, Home::scan_pause_ms));
    }

    pub fn holdings(&self) -> Option<&Holdings> {
        self.holdings.as_ref()
    }

    /// Why the home does not serve.
    pub fn loss(&self, cx: &Context) -> Option<Error> {
        self.is_lost.then(|| lost::error(cx.wiring().my_name()))
    }

    /// Says whether there is a loss. The home serves once a plan has recorded the acceptance.
    pub fn accept_loss(&self, cx: &mut Context) -> bool {
        cx.store.state.loss_accepted |= self.is_lost;
        self.is_lost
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
        if self.is_lost {
            if let Some(answer) = lost::refuse(cx.wiring().my_name(), body) {
                cx.network.send(from, Lane::Homes, answer);
            }
            return;
        }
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
        if !self.is_lost {
            self.serve(cx, |home, cx| {
                home.set_has_producers(cx.has_producers);
                home.flush(cx.now(), &mut Output(cx))
            });
        }
        if self.survey_due.is_some_and(|due| due <= cx.now()) {
            self.survey(cx);
        }
    }

    pub fn take_job(&mut self, cx: &mut Context) -> Option<Job> {
        let job = self.home.as_mut()?.log_mut().take_job(cx.now())?;
        cx.store.is_writing = true;
        Some(job)
    }

    pub fn written(&mut self, cx: &mut Context, finished: Finished) {
        self.run(cx, |home, _| home.log_mut().finish(finished));
        self.home.iter().for_each(|home| note_progress(&mut cx.store.state, home.log()));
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
        let serving = home.next_deadline().filter(|_| !self.is_lost);
        [serving, home.log().next_deadline(), self.survey_due].into_iter().flatten().min()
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
