//! The root of the supervision tree. It owns the plan and the channels, and hands each input to
//! the part that it is for.

use spanmq_api::{
    Error,
    budget::Budget,
    internal::v1::{Answer, Lane, Packet, Query, Report, envelope::Body, query::Question},
    timestamp,
};
use spanmq_home::{Home, clock_step::ClockStep};
use spanmq_store::{Job, ReadJob};

use crate::{
    admin::{
        queries::AdminQueries,
        status::{Gauges, Status},
    },
    boundary::{self, Boundary},
    context::Context,
    eviction::Eviction,
    fan_out::{Announcer, FanOut},
    io::{Actor, ClientId, Effect, Failure, Fatal, Input},
    network::{Event, Network, QueueCaps},
    plan::{BrokerId, Wiring},
    receiver::{self, Receiver},
    sender::{HomeOutput, Ledger, Sender, Store},
    supervision::Child,
    telemetry::Telemetry,
    trace::TraceLog,
};

/// How often timers are looked at while anything waits on one.
const TICK_MS: u64 = 20;

/// One broker, with no IO.
///
/// Give it all the inputs that are waiting with [`Self::handle`], call [`Self::poll`], then carry
/// out its packets, effects and job. Poll again by [`Self::next_deadline`]. After an `Err` it has
/// given up, and the process should exit.
pub struct Supervisor {
    pub(crate) cx: Context,
    pub(crate) fan_out: FanOut,
    pub(crate) receiver: Child<Receiver>,
    pub(crate) sender: Child<Sender>,
    queries: AdminQueries,
    eviction: Eviction,
    boundary: Boundary,
    ticked_at: u64,
    is_stopping: bool,
    /// Which of the broker's replicas runs it.
    replica: u32,
    /// The voters that have caught up with that one.
    in_step: Vec<u32>,
    started_at: u64,
}

impl Supervisor {
    /// `first_life` is true when no earlier incarnation of this broker is known.
    pub fn new(wiring: Wiring, store: Store, incarnation: u64, first_life: bool, now: u64) -> Self {
        let informed = store.home.as_ref().map(Home::informed).unwrap_or_default();
        let mut fan_out = FanOut::new(Announcer::new(informed, first_life));
        let mut cx = Context {
            credits: Vec::new(),
            network: Network::new(wiring, incarnation, now),
            effects: Default::default(),
            grants: Default::default(),
            throttle: Default::default(),
            telemetry: Telemetry { stats: Default::default(), trace: TraceLog::new(now) },
            clock_step: ClockStep::default(),
        };
        cx.grants.replan(cx.network.wiring());
        Self {
            receiver: Child::new(Actor::Receiver, Receiver::default()),
            sender: Child::new(Actor::Sender, Sender::new(&mut cx, &mut fan_out, store)),
            cx,
            fan_out,
            queries: AdminQueries::default(),
            eviction: Eviction::default(),
            boundary: Boundary::default(),
            ticked_at: 0,
            is_stopping: false,
            replica: 0,
            in_step: Vec::new(),
            started_at: now,
        }
    }

    /// Says which replica runs it, and how many steps it keeps for `spanmq trace`.
    pub fn configured(mut self, replica: u32, trace_steps: usize) -> Self {
        (self.replica, self.cx.telemetry.trace.capacity) = (replica, trace_steps);
        self
    }

    /// Has it keep to its process's budget, and not to one of its own.
    pub fn within(mut self, budget: Budget) -> Self {
        self.cx.network.set_budget(budget);
        self
    }

    // This and `poll` stay functions, so that bench/instructions.py can count within them.
    #[inline(never)]
    pub fn handle(&mut self, input: Input, now: u64) -> Result<(), Fatal> {
        self.set_time(now);
        let Self { cx, fan_out, receiver, sender, queries, eviction, .. } = self;
        if !eviction.admit(cx.network.wiring(), &mut cx.effects, &input) {
            return Ok(());
        }
        match input {
            Input::Plan(mut wiring) => {
                wiring.learn(&cx.wiring().policy().homes.said);
                queries.replan(&wiring);
                self.rewire(*wiring)?;
                let Context { network, effects, .. } = &mut self.cx;
                for input in self.eviction.begin(network.wiring(), effects, now) {
                    self.handle(input, now)?;
                }
            }
            Input::Bridge { peer, up } => cx.network.set_bridge(peer, up),
            Input::RoundTrip { peer, us } => cx.network.set_round_trip(peer, us),
            Input::Packets { bridge, packets } => {
                for mut packet in packets {
                    // A packet may reset a channel, so the events from before it go first.
                    self.take_events()?;
                    if boundary::admit_packet(&mut self.cx, bridge, &mut packet) {
                        self.cx.network.receive(&mut self.cx.telemetry, bridge, packet);
                    }
                }
            }
            Input::Identified { client, account } => cx.grants.insert(client, account),
            Input::ProducerConnected { .. }
            | Input::Produce { .. }
            | Input::ProducerFinished { .. } => {
                receiver.serve(cx, fan_out, |r, cx, _| r.handle(cx, input))?
            }
            Input::ConsumerConnected { .. }
            | Input::Consume { .. }
            | Input::TokenEnded { .. }
            | Input::Drained { .. }
            | Input::Call { .. } => sender.serve(cx, fan_out, |s, cx, _| s.handle(cx, input))?,
            Input::Written(finished) => {
                let finished = sender.state.store().end_write(finished)?;
                self.run_ledger(|ledger, out| ledger.written(out, finished))?;
            }
            Input::Fetched(fetched) => sender.state.store().end_read(fetched),
            Input::Ask { client, question } => match cx.grants.check_question(client, &question) {
                Ok(account) => queries.ask(&mut cx.network, client, question, account),
                Err(error) => cx.effects.close(client, Some(error)),
            },
            Input::Disconnected { client } => {
                queries.cancel(client);
                cx.grants.remove(client);
                receiver.serve(cx, fan_out, |r, cx, _| r.disconnect(&mut cx.network, client))?;
                sender.serve(cx, fan_out, |s, cx, _| s.disconnect(cx, client))?;
            }
        }
        self.take_events()?;
        self.sender.state.store().check()
    }

    fn set_time(&mut self, now: u64) {
        self.cx.network.set_time(now);
        self.cx.telemetry.trace.now = now;
    }

    fn run_ledger(&mut self, work: impl FnOnce(&mut Ledger, &mut HomeOutput)) -> Result<(), Fatal> {
        let Self { cx, fan_out, sender, .. } = self;
        Ok(sender.run(cx, fan_out, |sender, cx, fan_out| sender.run_ledger(cx, fan_out, work))?)
    }

    fn rewire(&mut self, wiring: Wiring) -> Result<(), Failure> {
        let Self { cx, fan_out, receiver, sender, boundary, .. } = self;
        cx.grants.replan(&wiring);
        cx.network.set_wiring(wiring);
        boundary.replan(&mut cx.network);
        fan_out.replan(cx.wiring().policy());
        receiver.serve(cx, fan_out, |r, cx, _| r.resend(cx.wiring(), None))?;
        sender.run(cx, fan_out, Sender::replan)
    }

    /// Runs timers, and moves on everything that can move. The job, if there is one, must be run
    /// and its result given back.
    #[inline(never)]
    pub fn poll(&mut self, now: u64) -> Result<Option<Job>, Fatal> {
        self.set_time(now);
        self.cx.network.follow_links();
        let mut retry_blocked = now >= self.ticked_at + TICK_MS;
        if retry_blocked {
            self.tick(now)?;
        }
        loop {
            self.take_events()?;
            let Self { cx, fan_out, receiver, sender, .. } = self;
            // Resends go before new work, or a lane that has just been given credit looks full.
            cx.network.resend(&mut cx.telemetry);
            fan_out.tell_skipped(&mut cx.network);
            retry_blocked |= cx.network.take_room_returned() | fan_out.take_unblocked();
            receiver.serve(cx, fan_out, |r, cx, fan_out| r.pump(cx, fan_out, retry_blocked))?;
            let has_producers = receiver.clients().next().is_some();
            sender.run(cx, fan_out, |s, cx, fan_out| s.pump(cx, fan_out, has_producers))?;
            retry_blocked = false;
            if !cx.network.has_work() {
                break;
            }
        }
        let Self { cx, fan_out, receiver, sender, .. } = self;
        receiver.serve(cx, fan_out, |r, cx, _| r.flush(cx))?;
        if self.is_stopping || cx.wiring().is_closed() {
            fan_out.pass_on_replies(&mut cx.network);
        }
        // Acknowledgements go last, so that a pause arrives before the credit that it concerns.
        cx.network.review_congestion();
        cx.network.acknowledge();
        sender.state.store().check()?;
        let mut job = None;
        self.run_ledger(|ledger, _| job = ledger.store.take_job(now))?;
        Ok(job)
    }

    /// What the store wants read, after a poll. Its result must be given back.
    pub fn take_read(&mut self) -> Option<ReadJob> {
        self.sender.state.store().take_read()
    }

    /// How much work the home did in the last poll, in about messages handed on.
    pub fn last_work(&self) -> u64 {
        self.sender.ledger.store.last_work
    }

    fn tick(&mut self, now: u64) -> Result<(), Fatal> {
        let Self { cx, fan_out, queries, eviction, .. } = self;
        self.ticked_at = now;
        cx.network.tick();
        fan_out.tick(&cx.network);
        queries.tick(cx);
        for client in eviction.overdue(cx.network.wiring(), &mut cx.effects, now) {
            self.handle(Input::Disconnected { client }, now)?;
        }
        let Self { cx, fan_out, sender, .. } = self;
        Ok(sender.serve(cx, fan_out, |s, cx, _| s.live.tick(&cx.network))?)
    }

    /// Hands what has come from other brokers, and from this one, to the part that it is for.
    fn take_events(&mut self) -> Result<(), Failure> {
        while let Some(mut event) = self.cx.network.next_event() {
            if !self.boundary.admit(&mut self.cx, &self.receiver, &mut event) {
                continue;
            }
            if let Event::Received(_, Body::HomeNews(news)) = &event
                && let Some(change) = &news.change
                && change.generation > self.wiring().policy().generation()
            {
                let mut wiring = self.wiring().clone();
                wiring.learn(change);
                self.rewire(wiring)?;
            }
            let Self { cx, fan_out, receiver, sender, queries, .. } = self;
            match event {
                Event::Opened(broker) => {
                    if broker != cx.network.me() {
                        fan_out.announcer.opened(&mut cx.network, broker);
                        cx.network.tell_congestion(broker);
                    }
                    sender.run(cx, fan_out, |s, cx, fan_out| s.opened(cx, fan_out, broker))?;
                }
                Event::Closed(broker) => {
                    fan_out.closed(&cx.network, broker);
                    receiver.serve(cx, fan_out, |r, cx, _| r.resend(cx.wiring(), Some(broker)))?;
                    sender.run(cx, fan_out, |s, cx, fan_out| s.closed(cx, fan_out, broker))?;
                }
                Event::Received(from, body) => match body {
                    Body::InterestUpdate(update) => {
                        fan_out.update(&mut cx.network, cx.clock_step, from, update);
                    }
                    Body::TopicsTaken(it) => fan_out.topics_taken(&cx.network, from, it.version),
                    Body::ReplyToKeep(reply) => fan_out.keep_reply(&mut cx.network, reply),
                    Body::RepliesDelivered(it) => {
                        it.ids.into_iter().for_each(|ids| fan_out.replies.delivered(ids))
                    }
                    Body::Congested(is_congested) => cx.network.set_congested(from, is_congested),
                    Body::Appended(it) => {
                        receiver.serve(cx, fan_out, |r, cx, _| r.settle(cx, &it))?
                    }
                    Body::Answer(it) => queries.answered(cx, from, *it),
                    Body::Query(query) => self.answer(from, query)?,
                    body => sender.run(cx, fan_out, |s, cx, f| s.received(cx, f, from, body))?,
                },
            }
        }
        Ok(())
    }

    /// Answers another broker's admin query, or this one's own, and does what it asks.
    fn answer(&mut self, asker: BrokerId, query: Query) -> Result<(), Failure> {
        let Query { id, question, account } = query;
        let mut share = question.as_ref().map(|it| self.status().answer(it)).unwrap_or_default();
        let Self { cx, fan_out, receiver, sender, .. } = self;
        boundary::limit_answer(cx.wiring().policy(), (asker, &account), &mut share);
        match question {
            Some(Question::Quit(request)) => {
                receiver.serve(cx, fan_out, |r, cx, _| r.quit(cx, &request.id))?;
                sender.serve(cx, fan_out, |s, cx, _| s.quit(cx, &request.id))?;
            }
            Some(Question::Forget(_)) if share.found => sender.state.store().accept_loss(),
            _ => {}
        }
        let (epoch, in_step) = (cx.wiring().plan().epoch, self.in_step.clone());
        let leading_since = Some(timestamp(cx.clock_step.wall_ms(self.started_at)));
        let answer = Answer { id, replica: self.replica, epoch, in_step, leading_since, ..share };
        cx.network.send(asker, Lane::Control, Body::Answer(answer.into()));
        Ok(())
    }

    fn status(&self) -> Status<'_> {
        let Self { cx, fan_out, receiver, sender, .. } = self;
        Status { cx, fan_out, receiver, sender }
    }

    /// What the operator is to know of this broker.
    pub fn report(&self) -> Report {
        let forgotten = self.queries.forgotten.iter().copied().collect();
        Report { forgotten, ..self.status().report() }
    }

    pub fn gauges(&self) -> Gauges {
        self.status().gauges()
    }

    /// Says that the driver has sent the clients away, and only waits for what is under way.
    pub fn begin_stopping(&mut self) {
        self.is_stopping = true;
    }

    /// Logs what makes the next start exact. Poll on while [`Self::is_writing`].
    pub fn shut_down(&mut self) -> Result<(), Fatal> {
        self.run_ledger(Ledger::shut_down)
    }

    pub fn is_writing(&self) -> bool {
        self.sender.ledger.store.is_writing
    }

    pub fn clock_step(&self) -> ClockStep {
        self.cx.clock_step
    }

    /// Takes effect at the next input or poll.
    pub fn set_clock_step(&mut self, step: ClockStep) {
        self.cx.clock_step = step;
    }

    /// Sets the count of refused calls. The driver keeps it, since it refuses bad tokens itself.
    pub fn set_refused(&mut self, total: u64) {
        self.cx.telemetry.stats.total.refused = total;
    }

    pub fn set_in_step(&mut self, replicas: &[u32]) {
        replicas.clone_into(&mut self.in_step);
    }

    pub fn reaches(&self, broker: BrokerId) -> bool {
        self.cx.network.is_reachable(broker)
    }

    /// The home of what a producer has last published, if that has only one.
    pub fn home_of_producer(&self, client: ClientId) -> Option<BrokerId> {
        let destination = self.receiver.client(client)?.destination.parse().ok()?;
        self.wiring().policy().only_home_of(&destination)
    }

    /// Whether anything is held, or sent and not yet acknowledged.
    pub fn is_busy(&self) -> bool {
        self.receiver.is_busy()
            || self.sender.live.is_busy()
            || self.queries.is_busy()
            || self.eviction.is_busy()
            || self.cx.network.is_busy()
    }

    pub fn next_deadline(&self) -> u64 {
        let (network, next_tick) = (&self.cx.network, self.ticked_at + TICK_MS);
        let own =
            if self.is_busy() { next_tick } else { network.next_keepalive_at().max(next_tick) };
        // A restart in the last step of a poll leaves events behind.
        let pending = network.has_work().then_some(network.now());
        pending.into_iter().chain(self.sender.next_deadline()).fold(own, u64::min)
    }

    /// The packets to write, each with the peer of its bridge.
    pub fn drain_packets(&mut self) -> impl Iterator<Item = (BrokerId, Packet)> {
        self.cx.network.drain_packets()
    }

    /// What a bridge's queue may hold now.
    pub fn queue_caps(&self) -> QueueCaps {
        self.cx.network.queue_caps()
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.cx.effects.0)
    }

    /// How many more bytes may be read from a producer's stream.
    pub fn producer_room(&self, client: ClientId) -> usize {
        self.receiver.room(&self.cx, client)
    }

    /// The room of a stream that holds nothing. It shrinks while memory is short.
    pub fn stream_window(&self) -> usize {
        receiver::stream_window(&self.cx)
    }

    pub fn wiring(&self) -> &Wiring {
        self.cx.wiring()
    }

    pub fn incarnation(&self) -> u64 {
        self.cx.network.incarnation()
    }

    /// Why this broker's home does not serve, if its store is lost.
    pub fn loss(&self) -> Option<Error> {
        self.sender.ledger.loss(self.wiring())
    }
}
