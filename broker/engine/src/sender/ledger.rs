//! The Ledger: runs this broker's home, which keeps each stored message with the number of
//! consumers yet to confirm it. It restarts from the log.

use spanmq_api::{
    Destination, Error,
    internal::v1::{
        Deliver, Holdings, Ids, Lane, Publication, ToHome, ToRelay, envelope::Body,
        to_home::Request, to_relay::Answer,
    },
    packed,
    v1::{Cause, DeliveryBatch},
};
use spanmq_home as home;
use spanmq_home::{Counted, Home, QueueGauges, examination::Examination, trace_step::TraceStep};
use spanmq_store::{Finished, Job, StoreError};

use super::{lost, store::note_progress};
use crate::{
    BrokerId, context::Context, fan_out::Ending, network::Cargo, stats::Count, supervision::Start,
};

/// How often to look whether a home that was restarted is back.
const RECOVERY_LOOK_MS: u64 = 100;

pub struct Ledger {
    /// There is none while a write of the last run is under way, or after the store has failed.
    home: Option<Home>,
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
        if ledger.is_lost {
            cx.fan_out.announcer.distrust_log();
        }
        cx.network.stats_mut().forget_inflight();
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
        work: impl FnOnce(&mut Home, &mut Context) -> Result<(), StoreError>,
    ) {
        if let Some(Err(error)) = self.home.as_mut().map(|home| work(home, cx)) {
            (self.home, cx.store.failure) = (None, Some(error.into()));
        }
    }

    /// As [`Self::run`], until it has shut down and only the log may move.
    fn serve(
        &mut self,
        cx: &mut Context,
        work: impl FnOnce(&mut Home, &mut Context) -> Result<(), StoreError>,
    ) {
        if !self.has_shut_down {
            self.home.iter_mut().for_each(|home| home.set_clock_step(cx.network.clock_step()));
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
            cx.fan_out.announcer.distrust_log();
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

    pub fn examine(&self, exam: &mut Examination) {
        match &self.home {
            Some(_) if self.is_lost && exam.concerns_this_home() => {
                let name = exam.broker();
                let problem = format!(
                    "broker {name} came back with an empty or an older store, and serves none of \
                     its queues and topics"
                );
                let fix = format!("bring its volume back, or run `spanmq forget {name}`");
                exam.find(Cause::StoreLost, None, problem, &fix);
            }
            Some(home) if !self.is_lost => home.examine(exam),
            _ => {}
        }
    }

    pub fn gauges(&self) -> QueueGauges {
        self.home.as_ref().filter(|_| !self.is_lost).map(Home::gauges).unwrap_or_default()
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
                cx.network.stats_mut().add(&cargo.destination, Count::Enqueued, cargo.messages());
                for ids in cargo.ids {
                    cx.network.trail_mut().note(TraceStep::Published, ids, &cargo.destination);
                }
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
        self.report_informed(cx);
        let is_closed = cx.wiring().is_closed() && !cx.has_producers;
        if cx.fan_out.announcer.is_sweep_due(cx.now(), is_closed) {
            self.sweep_topics(cx, if is_closed { Ending::Closed } else { Ending::No });
        }
    }

    /// Lets the fan-outs go that were waiting for the log. A lost store logs nothing.
    fn report_informed(&self, cx: &mut Context) {
        if self.is_lost {
            let informed = cx.fan_out.announcer.informed().to_vec();
            cx.fan_out.committed(&cx.network, &informed);
        } else if let Some(informed) = self.home.as_ref().and_then(Home::committed_informed) {
            cx.fan_out.committed(&cx.network, informed);
        }
    }

    fn sweep_topics(&self, cx: &mut Context, ending: Ending) {
        if let Some(home) = self.home.as_ref().filter(|_| cx.fan_out.may_sweep()) {
            cx.fan_out.announcer.sweep(&mut cx.network, home.pending_topics(), ending);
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
        self.report_informed(cx);
    }

    pub fn shut_down(&mut self, cx: &mut Context) {
        self.serve(cx, |home, _| {
            home.shut_down();
            Ok(())
        });
        self.has_shut_down = true;
        self.sweep_topics(cx, Ending::Stopping);
    }

    pub fn next_deadline(&self) -> Option<u64> {
        let home = self.home.as_ref().filter(|_| !self.has_shut_down)?;
        let serving = home.next_deadline().filter(|_| !self.is_lost);
        [serving, home.log().next_deadline(), self.survey_due].into_iter().flatten().min()
    }
}

/// What batches for one destination count as.
fn cargo(batches: &[DeliveryBatch]) -> Option<Cargo> {
    let ids = |batch: &DeliveryBatch| Ids {
        series: batch.series,
        first: batch.first_sequence,
        count: batch
            .tokens
            .map_or_else(|| packed::items(&batch.packed).count() as u32, |it| it.count),
    };
    Some(Cargo::new(batches.first()?.destination.parse().ok()?, batches.iter().map(ids).collect()))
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
        self.0.fan_out.may_send(&mut self.0.network, topic)
    }

    fn expect_fan_out(&mut self, topic: &Destination) {
        self.0.fan_out.announcer.expect(&mut self.0.network, topic);
    }

    fn informed(&self) -> Option<&[BrokerId]> {
        Some(self.0.fan_out.announcer.informed())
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
        self.0.network.stats_mut().add(destination, count, messages);
    }

    fn trace(&mut self, destination: &Destination, step: TraceStep, ids: Ids) {
        self.0.network.trail_mut().note(step, ids, destination);
    }
}
