//! The Ledger: runs this broker's home, which keeps each stored message with the number of
//! consumers yet to confirm it. It restarts from the log.

mod lost;
mod output;
mod store;

use spanmq_api::{
    Error, Pattern,
    internal::v1::{Holdings, Lane, ToHome, envelope::Body, to_home::Request},
    v1::Cause,
};
use spanmq_home::{Counted, Home, QueueGauges, examination::Examination, trace_step::TraceStep};
use spanmq_store::Finished;

pub use self::{output::HomeOutput, store::Store};
use crate::{
    client_info,
    fan_out::Ending,
    plan::{BrokerId, Wiring},
    supervision::reincarnate,
    telemetry::ids_of,
};

/// How often to look whether a home that was restarted is back.
const RECOVERY_LOOK_MS: u64 = 100;

pub struct Ledger {
    pub store: Store,
    /// The home is used no more, and only its log still commits.
    has_shut_down: bool,
    /// The store is emptier or older than the plan remembers, so the home is kept out of use.
    pub is_lost: bool,
    /// What the home holds, for the operator to plan moves and removals by.
    pub holdings: Option<Holdings>,
    /// When to ask the home for `holdings` again.
    holdings_due: Option<u64>,
}

impl Ledger {
    pub fn new(out: &mut HomeOutput, store: Store) -> Self {
        let (has_shut_down, is_lost, holdings, holdings_due) = Default::default();
        let mut ledger = Self { store, has_shut_down, is_lost, holdings, holdings_due };
        ledger.start(out);
        ledger
    }

    /// Readies the home, which is replayed first if it has been dropped.
    pub fn start(&mut self, out: &mut HomeOutput) {
        (self.has_shut_down, self.holdings, self.holdings_due) = (false, None, Some(0));
        self.is_lost = lost::is_lost(out.network.wiring(), self.store.id());
        self.store.recover(out.network.wiring().policy());
        if self.is_lost {
            out.fan_out.announcer.distrust_log();
        }
        out.telemetry.stats.forget_inflight();
    }

    /// The home with its clock set, unless it has shut down.
    fn running(&mut self, out: &HomeOutput) -> Option<&mut Home> {
        let home = self.store.home.as_mut().filter(|_| !self.has_shut_down)?;
        home.set_clock_step(out.clock_step);
        home.set_farthest_ms(out.network.farthest_ms());
        home.set_budget(out.network.budget());
        Some(home)
    }

    /// The home, unless its store is lost.
    fn trusted(&self) -> Option<&Home> {
        self.store.home.as_ref().filter(|_| !self.is_lost)
    }

    pub fn replan(&mut self, out: &mut HomeOutput) {
        if let Some(home) = self.running(out) {
            home.set_policy(out.network.wiring().policy().clone());
        }
        (self.holdings, self.holdings_due) = (None, Some(out.network.now()));
        let is_lost = lost::is_lost(out.network.wiring(), self.store.id());
        if !std::mem::replace(&mut self.is_lost, is_lost) && is_lost {
            // The home served under an older plan. Its consumers declare again, and are refused.
            out.fan_out.announcer.distrust_log();
            reincarnate(out.network, out.fan_out);
        }
    }

    fn refresh_holdings(&mut self, now: u64) {
        let home = self.trusted();
        let may_change = !self.is_lost && home.is_none_or(|home| !home.is_at_rest());
        let due = may_change.then(|| now + home.map_or(RECOVERY_LOOK_MS, Home::scan_pause_ms));
        (self.holdings, self.holdings_due) = (home.and_then(Home::holdings), due);
    }

    /// Why the home does not serve, if its store is lost.
    pub fn loss(&self, wiring: &Wiring) -> Option<Error> {
        self.is_lost.then(|| lost::error(wiring.my_name()))
    }

    pub fn is_disk_full(&self) -> bool {
        self.trusted().is_some_and(Home::is_disk_full)
    }

    /// Finds what keeps the store as a whole from serving.
    pub fn examine_store(&self, exam: &mut Examination) {
        let (name, matters) = (exam.broker(), exam.concerns_this_home());
        if matters && self.is_lost && self.store.home.is_some() {
            let fix = format!("bring its volume back, or run `spanmq forget {name}`");
            exam.find(Cause::StoreLost, None, lost::problem(name), &fix);
        } else if matters && self.is_disk_full() {
            let problem = format!("the disk of broker {name} is full, so it refuses messages");
            let fix = "consume or purge its queues, or raise template.storage.size";
            exam.find(Cause::DiskFull, None, problem, fix);
        }
    }

    pub fn examine(&self, exam: &mut Examination) {
        self.examine_store(exam);
        self.trusted().into_iter().for_each(|home| home.examine(exam));
    }

    /// The messages and the bytes that the home retains.
    pub fn retained(&self, filter: Option<&Pattern>) -> (u64, u64) {
        self.trusted().map(|home| home.retained(filter)).unwrap_or_default()
    }

    pub fn gauges(&self) -> QueueGauges {
        self.trusted().map(Home::gauges).unwrap_or_default()
    }

    pub fn opened(&mut self, out: &HomeOutput, broker: BrokerId) {
        self.running(out).into_iter().for_each(|home| home.opened(broker));
    }

    pub fn closed(&mut self, out: &HomeOutput, broker: BrokerId) {
        self.running(out).into_iter().for_each(|home| home.closed(broker, out.network.now()));
    }

    pub fn received(&mut self, out: &mut HomeOutput, from: BrokerId, body: Body) {
        if self.is_lost {
            if let Some(answer) = lost::refuse(out.network.wiring().my_name(), body) {
                out.network.send(from, Lane::Homes, answer);
            }
            return;
        }
        // A commit's messages pass no Receiver, so they are counted here.
        if let Body::ToHome(ToHome { request: Some(Request::Transaction(commit)), .. }) = &body {
            for batch in &commit.batches {
                let Ok(to) = batch.destination.parse() else { continue };
                if let Some(info) = &commit.client {
                    out.telemetry.trace.note_producer(ids_of(batch), client_info::key(info), info);
                }
                out.telemetry.record(Counted::Enqueued, TraceStep::Published, ids_of(batch), &to);
                out.telemetry.trace.note_sender_ids(ids_of(batch), &batch.packed);
            }
        }
        let result = self.running(out).map(|home| home.handle(from, body, out.network.now()));
        self.store.fail_on(result);
    }

    /// Has the home do all that is due.
    pub fn pump(&mut self, out: &mut HomeOutput, has_producers: bool) {
        let now = out.network.now();
        if self.store.recover(out.network.wiring().policy()) {
            // All that came while there was no home was dropped, and must be declared again.
            return reincarnate(out.network, out.fan_out);
        }
        if !self.is_lost
            && let Some(home) = self.running(out)
        {
            home.set_has_producers(has_producers);
            let result = home.flush(now, out);
            self.store.fail_on(Some(result));
        }
        if self.holdings_due.is_some_and(|due| due <= now) {
            self.refresh_holdings(now);
        }
        self.report_informed(out);
        let is_closed = out.network.wiring().is_closed() && !has_producers;
        if out.fan_out.announcer.is_sweep_due(now, is_closed) {
            self.sweep_topics(out, if is_closed { Ending::Closed } else { Ending::No });
        }
    }

    /// Lets the fan-outs go that were waiting for the log. A lost store logs nothing.
    fn report_informed(&self, out: &mut HomeOutput) {
        if self.is_lost {
            let informed = out.fan_out.announcer.informed().to_vec();
            out.fan_out.committed(out.network, &informed);
        } else if let Some(informed) = self.trusted().and_then(Home::committed_informed) {
            out.fan_out.committed(out.network, informed);
        }
    }

    /// Takes topics off the announcer's list, but for those that the home has yet to fan out to.
    fn sweep_topics(&self, out: &mut HomeOutput, ending: Ending) {
        if let Some(home) = self.store.home.as_ref().filter(|_| out.fan_out.may_sweep()) {
            out.fan_out.announcer.sweep(out.network, home.pending_topics(), ending);
        }
    }

    pub fn written(&mut self, out: &mut HomeOutput, finished: Finished) {
        self.store.commit(finished);
        self.report_informed(out);
    }

    pub fn shut_down(&mut self, out: &mut HomeOutput) {
        self.running(out).into_iter().for_each(Home::shut_down);
        self.has_shut_down = true;
        self.sweep_topics(out, Ending::Stopping);
    }

    pub fn next_deadline(&self) -> Option<u64> {
        let home = self.store.home.as_ref().filter(|_| !self.has_shut_down)?;
        let serving = home.next_deadline().filter(|_| !self.is_lost);
        [serving, home.log().next_deadline(), self.holdings_due].into_iter().flatten().min()
    }
}
