//! [`Home`], which hands each input to the part that deals with it.

use spanmq_api::{
    Destination, Kind, Pattern,
    budget::Budget,
    internal::v1::{
        Done, Holdings, QueueRole, Started, ToHome, envelope::Body, record::Change,
        to_home::Request, to_relay::Answer,
    },
};
use spanmq_store::{Fetched, FileLog, StoreResult};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    admin::{backup, browse, commands, doctor::Doctor, gauges::QueueGauges, redrive, scans::Scans},
    archiving::runs,
    clock_step::ClockStep,
    context::{Context, RECHECK_MS, Timer},
    delivery::Delivery,
    disk_share, doubt,
    effects::{Effect, Output},
    examination::Examination,
    fan_out,
    memory::Memory,
    messages,
    moving::{Moves, merge_displaced, scan_pause_ms},
    outbox::{self, Outboxes},
    parked::{Call, Parked},
    placement::check_routed,
    policy::Policy,
    publishing::{
        commit::Commit,
        intake::{Admission, Intake},
        ordered_commits::{self, OrderedCommits},
    },
    queues, recount,
    request::{RequestError, RequestResult, Route, own_consumer_id},
    retention::{listing, locate, readers::Readers, rewind::Rewinds, trimming::Trimming},
    sessions,
    state::{Queue, Replay},
    surveys,
    two_phase::{
        coordinator::{self, Coordinator},
        participant,
    },
    upkeep::{self, Upkeep},
    work::VISIT,
};

/// One broker's queues, durable subscriptions and outbox. It does no IO of its own.
///
/// Give it what arrives, in any amount, then call [`Home::flush`] and [`Home::end_turn`], and then
/// let the log write and read. Flush again when the log has done either, and at
/// [`Home::next_deadline`]. After any error, drop the home and stop the broker.
pub struct Home {
    pub(crate) cx: Context,
    pub(crate) delivery: Delivery,
    intake: Intake,
    outboxes: Outboxes,
    /// How many records must commit for [`Self::informed`] to count.
    informed_at: u64,
    moves: Moves,
    scans: Scans,
    upkeep: Upkeep,
    parked: Parked,
    coordinator: Coordinator,
    readers: Readers,
    rewinds: Rewinds,
    trimming: Trimming,
    ordered_commits: OrderedCommits,
    /// Set if the archive has more to do at once.
    is_archiving: bool,
    /// Set while it has no queue and nothing to do, as on most brokers: how long its log is.
    dormant_at: Option<u64>,
}

impl Home {
    /// Replays the log. The home's clock starts at its first call after this, so the replay's time
    /// is not taken from the consumers' grace.
    pub fn recover(log: FileLog, policy: Policy) -> StoreResult<Self> {
        let mut replay = Replay::default();
        log.replay(|replayed| replay.apply(replayed))?;
        Ok(Self::resume(log, replay, policy))
    }

    /// Goes on from a log that has been replayed to its end.
    pub fn resume(log: FileLog, Replay(state): Replay, policy: Policy) -> Self {
        let mut cx = Context::new(log, state, policy);
        // Each store has its own offsets, so that a token from a lost disk settles nothing.
        let first_offset = xxh3_64(&cx.log.identity().store_id.to_le_bytes()) >> 16;
        cx.record(Change::Started(Started { boot: cx.state.boot + 1, first_offset }));
        let (delivery, intake, outboxes, informed_at, moves, scans, upkeep) = Default::default();
        let (parked, coordinator, readers, rewinds, trimming, is_archiving) = Default::default();
        let mut home = Self {
            cx,
            delivery,
            intake,
            outboxes,
            informed_at,
            moves,
            scans,
            upkeep,
            parked,
            coordinator,
            readers,
            rewinds,
            trimming,
            ordered_commits: OrderedCommits::default(),
            is_archiving,
            dormant_at: None,
        };
        home.count_memory();
        home
    }

    fn set_time(&mut self, now_ms: u64) {
        let cx = &mut self.cx;
        if cx.now_ms == 0 {
            (cx.now_ms, cx.started_at_ms) = (now_ms.max(1), now_ms);
            self.delivery.start(cx);
            self.rewinds.start(cx);
            cx.wake_in(Timer::TwoPhase, 0);
        }
        cx.state.uptime_ms += now_ms.saturating_sub(cx.now_ms);
        cx.now_ms = cx.now_ms.max(now_ms);
    }

    /// Takes what is for a home on the homes lane, and ignores the rest.
    pub fn handle(&mut self, from: u32, body: Body, now_ms: u64) -> StoreResult {
        self.set_time(now_ms);
        self.wake();
        let Self { cx, delivery, intake, moves, .. } = self;
        moves.follow_plan(cx, delivery)?;
        match body {
            Body::Append(it) => Admission { intake, cx, delivery, moves }.append(from, it)?,
            Body::Withdraw(withdraw) => intake.withdraw(from, &withdraw),
            Body::ToHome(ToHome { handle, request: Some(mut request), account, for_part }) => {
                own_consumer_id(&mut request, &account);
                let route = Route { peer: from, handle };
                let (has_fetched, since_ms) = (false, now_ms);
                self.call(Call { route, request, account, for_part, has_fetched, since_ms })?;
            }
            body => moves.handle(cx, delivery, from, body)?,
        }
        Ok(())
    }

    /// Runs a request and answers it, unless it has to wait.
    fn call(&mut self, call: Call) -> StoreResult {
        let Self { cx, delivery, coordinator, parked, .. } = self;
        let Some(call) = parked.pass(cx, delivery, coordinator, call)? else { return Ok(()) };
        let routed = check_routed(&self.cx, &call.request, call.for_part);
        match routed.and_then(|()| self.request(call.route, call.request, &call.account)) {
            Ok(()) => {}
            Err(RequestError::Refused(error)) => self.cx.refuse(call.route, error),
            Err(RequestError::Moving) => self.cx.answer(call.route, Answer::Moving(Done {})),
            Err(RequestError::Store(error)) => return Err(error),
        }
        Ok(())
    }

    /// Takes a request from a relay or from another home.
    fn request(&mut self, route: Route, request: Request, account: &str) -> RequestResult<()> {
        let Self { cx, delivery, intake, outboxes, moves, scans, coordinator, parked, .. } = self;
        let (readers, rewinds, mut answer) = (&mut self.readers, &mut self.rewinds, None);
        match request {
            Request::Demand(demand) => {
                readers.demand(route, demand.byte_limit);
                delivery.demand(cx, route, demand);
            }
            Request::Whole(_) => delivery.confirm_whole(cx, route),
            Request::Forward(it) => {
                Admission { intake, cx, delivery, moves }.forward(route, *it)?
            }
            Request::Forwarded(forwarded) => {
                outboxes.confirm(cx, route, forwarded);
                self.ordered_commits.has_news = true;
            }
            Request::Lookup(lookup) => redrive::answer_lookup(cx, route.peer, &lookup),
            Request::Found(found) => scans.take_found(route.peer, &found),
            Request::Leave(leave) => {
                surveys::end(cx, route..=route);
                readers.detach(route..=route);
                sessions::leave(cx, delivery, route, &leave);
                answer = Some(delivery.leave(cx, route, &leave)?);
            }
            Request::Vote(vote) => {
                coordinator.take_vote(route, vote);
                parked.wake();
            }
            Request::IsCommitted(is_committed) => {
                participant::learn(cx, delivery, route, is_committed)?;
                parked.wake();
            }
            Request::Inquire(_) => coordinator.tell_outcome(cx, route),
            Request::Learnt(_) => coordinator::note_learnt(cx, route),
            _ if cx.effects.is_full() => {
                delivery.detach(cx, route..=route);
                return Err(cx.unavailable("is waiting for its disk").into());
            }
            Request::Declare(it)
                if it.subscribe.as_ref().is_some_and(|to| to.session.is_some()) =>
            {
                sessions::open(cx, delivery, route, *it)?
            }
            Request::Declare(declare) => rewinds.declare(cx, delivery, route, *declare)?,
            Request::Locate(it) => answer = Some(locate::answer(cx, &it)?),
            Request::Read(it) => readers.attach(cx, route, *it)?,
            Request::Rewind(it) => rewinds.rewind(cx, route, *it)?,
            Request::Survey(it) => {
                let named = it.destination.parse::<Destination>().ok();
                if let Some(queue) = named.filter(|it| it.kind() == Kind::Queue) {
                    queues::open_partitions(cx, &queue)?;
                }
                answer = Some(surveys::answer(cx, route, &it)?);
            }
            Request::Redrive(it) => scans.redrive(cx, route, &it, account)?,
            Request::Edit(it) => scans.edit(cx, route, &it)?,
            Request::SetPaused(it) => answer = Some(commands::set_paused(cx, &it)?),
            Request::Settle(it) => {
                answer = Some(match delivery.owners().queue_at(route) {
                    Some(queue) => sessions::settle(cx, delivery, (route, queue), it)?,
                    None => delivery.settle(cx, route, &it, account)?,
                })
            }
            Request::Transaction(it) => {
                let awaited = ordered_commits::awaited(cx, &it);
                let outcome = coordinator.decide((cx, delivery), route, it, account)?;
                self.ordered_commits.answer(cx, route, outcome, awaited);
            }
            Request::Prepare(it) => {
                participant::vote(Commit { cx, delivery, account }, route, &it)?
            }
            Request::List(it) => {
                answer = Some(commands::list(cx, delivery, readers, &it, account)?)
            }
            Request::Browse(it) => answer = Some(browse::browse(cx, delivery, &it, account)?),
            Request::Purge(it) => scans.purge(cx, delivery, route, &it)?,
            Request::Delete(it) => answer = Some(commands::delete(cx, delivery, &it)?),
            Request::BackUp(it) => answer = Some(backup::back_up(cx, &it)?),
            Request::Restore(it) => answer = Some(backup::restore(cx, *it)?),
        }
        answer.into_iter().for_each(|answer| cx.answer(route, answer));
        Ok(())
    }

    pub fn set_farthest_ms(&mut self, round_trip_ms: u64) {
        self.cx.farthest_ms = round_trip_ms;
    }

    pub fn opened(&mut self, peer: u32) {
        self.wake();
        self.cx.open_peers.insert(peer);
        self.moves.opened(peer);
        self.coordinator.opened(&mut self.cx, peer);
        if !self.cx.state.in_doubt.is_empty() {
            self.cx.wake_in(Timer::TwoPhase, 0);
        }
        outbox::wake_all(&mut self.cx);
    }

    pub fn closed(&mut self, peer: u32, now_ms: u64) {
        self.set_time(now_ms);
        self.wake();
        self.cx.open_peers.remove(&peer);
        let routes = Route { peer, handle: 0 }..=Route { peer, handle: u64::MAX };
        surveys::end(&mut self.cx, routes.clone());
        self.readers.detach(routes.clone());
        self.rewinds.closed(peer);
        self.delivery.detach(&mut self.cx, routes);
        self.intake.closed(peer);
        self.scans.closed(peer);
        self.parked.closed(peer);
        self.ordered_commits.closed(peer);
        self.coordinator.closed(&mut self.cx, peer);
        self.cx.effects.forget(peer);
        self.moves.closed(peer);
        self.outboxes.closed(peer);
    }

    /// Does all that is due, and gives out the effects.
    pub fn flush(&mut self, now_ms: u64, out: &mut dyn Output) -> StoreResult {
        self.set_time(now_ms);
        fan_out::log_informed(&mut self.cx, out, &mut self.informed_at);
        if self.dormant_at == Some(self.cx.log.appended()) && self.cx.timers.next() > Some(now_ms) {
            return Ok(());
        }
        self.moves.follow_plan(&mut self.cx, &mut self.delivery)?;
        while let Some(timer) = self.cx.timers.pop_due(self.cx.now_ms) {
            match timer {
                Timer::Queue(queue) | Timer::Session(queue) => _ = self.cx.dirty.insert(queue),
                Timer::Consumer(id) => self.delivery.end_grace(&mut self.cx, id)?,
                Timer::Upkeep => self.run_upkeep()?,
                Timer::TwoPhase => {
                    self.coordinator.remind(&mut self.cx);
                    participant::remind(&mut self.cx, &mut self.delivery)?;
                }
                Timer::Moving | Timer::Retention => {}
            }
        }
        self.ordered_commits.advance(&mut self.cx);
        self.flush_effects(out);
        let Self { cx, delivery, intake, moves, .. } = self;
        Admission { intake, cx, delivery, moves }.retry_waiting()?;
        moves.take_waiting(cx, delivery)?;
        for call in self.parked.take_due(self.cx.now_ms) {
            self.call(call)?;
        }
        self.rewinds.advance(&mut self.cx, &mut self.delivery)?;
        self.flush_queues(out)?;
        // Readers go first, so that one which keeps up is not passed.
        self.readers.advance(&mut self.cx, out)?;
        self.trimming.advance(&mut self.cx, &mut self.delivery)?;
        fan_out::log_informed(&mut self.cx, out, &mut self.informed_at);
        self.moves.advance(&mut self.cx, &mut self.delivery, out)?;
        self.is_archiving = runs::advance(&mut self.cx)?;
        self.upkeep.advance(&mut self.cx)?;
        self.flush_effects(out);
        fan_out::log_informed(&mut self.cx, out, &mut self.informed_at);
        self.count_memory();
        self.dormant_at = self.is_dormant().then(|| self.cx.log.appended());
        Ok(())
    }

    /// Whether only an input or a timer can give it work.
    fn is_dormant(&self) -> bool {
        let Self { cx, intake, readers, .. } = self;
        cx.state.queues.is_empty()
            && cx.log.committed() == cx.log.appended()
            && intake.waiting_bytes + readers.memory_bytes() == 0
            && self.is_at_rest()
            && self.next_deadline() > Some(cx.now_ms + RECHECK_MS)
    }

    fn wake(&mut self) {
        if self.dormant_at.take().is_some() {
            self.count_memory();
        }
    }

    fn count_memory(&mut self) {
        let Context { memory, log, state, archive, effects, .. } = &mut self.cx;
        let storing = self.intake.waiting_bytes
            + effects.fanning_bytes
            + 2 * log.uncommitted_bytes() as usize;
        let tables = state.idempotency_keys.memory_bytes() + state.commits.memory_bytes();
        let repeats = tables + state.series.memory_bytes() + archive.memory_bytes();
        memory.count([
            state.queue_bytes() + self.delivery.sticky_bytes() + self.readers.memory_bytes(),
            repeats,
            storing,
            state.streams.cached_bytes() + log.at_hand_bytes(),
        ]);
        log.limit_uncommitted(memory.storing_bytes as u64);
        log.limit_at_hand(memory.cache_bytes / 2);
        state.streams.limit_cache(memory.cache_bytes / 2);
    }

    /// Has it keep to this budget from now on.
    pub fn set_budget(&mut self, budget: &Budget) {
        if !self.cx.memory.budget.is(budget) {
            self.cx.memory = Memory::new(budget);
            self.count_memory();
        }
    }

    /// Ends a turn of the engine, and says how much work was done in it.
    pub fn end_turn(&mut self) -> u64 {
        self.cx.work.end_turn()
    }

    /// Takes what the log's job has read.
    pub fn fetched(&mut self, fetched: Fetched) {
        self.wake();
        self.cx.log.finish_read(fetched);
        self.cx.dirty.append(&mut self.cx.work.waiting_for_disk);
        self.parked.wake();
    }

    /// Those with news go first. Scans and the unfinished have at least a slice in each turn.
    fn flush_queues(&mut self, out: &mut dyn Output) -> StoreResult {
        let is_first = self.cx.work.has_spare_time();
        for id in std::mem::take(&mut self.cx.dirty) {
            match self.cx.work.is_turn_over() {
                true => self.cx.work.go_on_later(id),
                false => self.flush_queue(id, out)?,
            }
        }
        if is_first {
            self.scans.advance(&mut self.cx, &mut self.delivery)?;
            while let Some(id) = self.cx.work.next_unfinished() {
                self.flush_queue(id, out)?;
                if !self.cx.work.has_spare_time() {
                    break;
                }
            }
        }
        Ok(())
    }

    fn flush_queue(&mut self, id: u32, out: &mut dyn Output) -> StoreResult {
        let Self { cx, delivery, outboxes, .. } = self;
        cx.work.add(VISIT);
        cx.work.begin_slice();
        let Some(queue) = cx.state.queues.get(&id) else { return Ok(()) };
        // A timer that comes too early costs less than setting it anew for each message.
        if delivery.of(queue).attached == 0 {
            cx.timers.remove(Timer::Queue(id));
        }
        if queue.created.displaced && cx.state.in_doubt.offsets(id).is_none() {
            return merge_displaced(cx, delivery, id);
        }
        if recount::is_obsolete(cx, queue) {
            if recount::readdress(cx, id)? {
                outboxes.forget(id);
                delivery.delete(cx, id);
            }
            return Ok(());
        }
        if !queue.is_served() {
            return Ok(());
        }
        let (role, is_rewinding) = (queue.role(), queue.rewinding.is_some());
        if queue.session().is_some() && !sessions::advance(cx, delivery, id)? {
            return Ok(());
        }
        let mut queue = delivery.queue(cx, id);
        queue.time_out_holds()?;
        queue.wake_and_expire()?;
        // What has come back is traced before it goes out again.
        queue.cx.effects.flush_trace(out);
        match role {
            QueueRole::Durable if is_rewinding => {}
            QueueRole::Retained => {}
            QueueRole::Queue | QueueRole::Durable => queue.dispatch(out)?,
            QueueRole::Outbox => outboxes.send(queue.cx, id, out)?,
            QueueRole::Schedule => fan_out::send_due(queue.cx, id)?,
        }
        // Otherwise what is overdue would have it flushed again and again while it waits.
        if !queue.cx.work.waiting_for_disk.contains(&id) {
            queue.set_timer();
        }
        delivery.rest(cx, id);
        Ok(())
    }

    fn flush_effects(&mut self, out: &mut dyn Output) {
        let cx = &mut self.cx;
        cx.effects.flush_trace(out);
        while let Some(effect) = cx.effects.pop_committed(cx.log.committed()) {
            match effect {
                Effect::Send(peer, body) => cx.effects.send(peer, body),
                Effect::OnTopic(topic, effect) => cx.effects.send_on_topic(topic, effect),
                Effect::Marked(queue, below) => messages::mark_committed(cx, queue, below),
                Effect::Attached(id, route) => self.delivery.confirm_attached(cx, id, route),
                Effect::Traced(destination, step, ids) => out.trace(&destination, step, ids),
            }
        }
        cx.effects.flush(out);
    }

    fn run_upkeep(&mut self) -> StoreResult {
        let Self { cx, delivery, intake, outboxes, moves, upkeep, .. } = self;
        if cx.now_ms >= upkeep.forgotten_at_ms + upkeep::FORGET_MS {
            upkeep.forgotten_at_ms = cx.now_ms;
            intake.renew_waiting(cx);
            upkeep::forget_expired(cx);
            delivery.forget_old_waits(cx);
            delivery.expire_keepers(cx)?;
            moves.forget_old_aliases(cx, delivery);
            let is_done = upkeep::delete_idle_queues(cx, delivery, outboxes)
                & upkeep::delete_unused_queues(cx, delivery, &mut upkeep.has_fetched)?;
            if !is_done {
                upkeep.forgotten_at_ms = 0;
            }
        }
        delivery.trim_expired_letters(cx, outboxes)?;
        if upkeep.review(cx) {
            // Nothing has happened for a while, so the memory goes back.
            cx.log.drop_at_hand();
            cx.state.streams.drop_cache();
        }
        Ok(())
    }

    /// When to flush though nothing has arrived. It may be now.
    pub fn next_deadline(&self) -> Option<u64> {
        let Self { cx, moves, scans, .. } = self;
        let held_back = cx.effects.is_held_back() || !scans.is_empty() || !self.parked.is_empty();
        let soon = held_back.then_some(cx.now_ms + RECHECK_MS);
        let has_work = !cx.dirty.is_empty()
            || cx.work.has_unfinished()
            || cx.state.has_draft()
            || self.is_archiving
            || self.readers.has_work()
            || !moves.follows_plan;
        [has_work.then_some(cx.now_ms), soon, scans.next_deadline(cx), cx.timers.next()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Notes exactly what has been delivered, so that the next start marks no other message as
    /// redelivered. Let the log commit after this, and use the home no more.
    pub fn shut_down(&mut self) {
        self.cx.log.linger(None);
        for id in self.cx.state.ids_where(Queue::is_served) {
            self.delivery.queue(&mut self.cx, id).lower_mark();
        }
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.wake();
        (self.cx.policy, self.moves.follows_plan) = (policy, false);
        (self.readers.has_new_policy, self.trimming.revision) = (true, None);
    }

    pub fn set_clock_step(&mut self, step: ClockStep) {
        if std::mem::replace(&mut self.cx.clock_step, step) != step {
            // Each queue has its timer set by the old reading.
            self.cx.dirty.extend(self.cx.state.queues.keys());
        }
    }

    /// A leaving broker seals its outbox only once its producers have their outcomes.
    pub fn set_has_producers(&mut self, has_producers: bool) {
        self.moves.closing.has_no_producers = !has_producers;
    }

    /// Numbers new messages by the clock, above all that this store has numbered before: also in a
    /// life that it does not remember, because it is an older copy. Otherwise other homes would
    /// drop what its outbox sends as resends, and old tokens would settle new messages.
    pub fn skip_ahead(&mut self, now_ms: u64) {
        self.cx.record(Change::SkippedTo(now_ms.min(1 << 46) << 16));
    }

    pub fn log(&self) -> &FileLog {
        &self.cx.log
    }

    /// For taking the log's jobs and giving back their results.
    pub fn log_mut(&mut self) -> &mut FileLog {
        &mut self.cx.log
    }

    /// The brokers that know every topic that this one fans out to.
    pub fn informed(&self) -> &[u32] {
        &self.cx.state.informed
    }

    /// The same, once that has committed.
    pub fn committed_informed(&self) -> Option<&[u32]> {
        (self.cx.log.committed() >= self.informed_at).then_some(self.informed())
    }

    /// The topics that have a fan-out or a confirm still to come.
    pub fn pending_topics(&self) -> impl Iterator<Item = &Destination> {
        self.cx.effects.pending_topics()
    }

    /// This home's part in a move, for the operator. `None` until it has followed its policy.
    pub fn holdings(&self) -> Option<Holdings> {
        self.moves.holdings(&self.cx)
    }

    /// Whether [`Self::holdings`] will stay as they are until the next policy.
    pub fn is_at_rest(&self) -> bool {
        self.moves.is_at_rest(&self.cx)
    }

    /// How long to wait between looks at every queue, so that they take a small share of the time.
    pub fn scan_pause_ms(&self) -> u64 {
        scan_pause_ms(&self.cx)
    }

    pub fn is_disk_full(&self) -> bool {
        disk_share::refuses_any(&self.cx)
    }

    pub fn gauges(&self) -> QueueGauges {
        let retained = listing::list(&self.cx, &self.readers, |_| true);
        QueueGauges { retained, ..QueueGauges::new(&self.cx, &self.delivery) }
    }

    /// The messages and the bytes that it retains, under the rules that overlap a pattern.
    pub fn retained(&self, filter: Option<&Pattern>) -> (u64, u64) {
        listing::totals(&self.cx, filter)
    }

    pub fn examine(&self, exam: &mut Examination) {
        Doctor { cx: &self.cx, delivery: &self.delivery, intake: &self.intake }.examine(exam);
        doubt::examine(&self.cx, exam);
    }
}
