//! The consumers of a queue and what they hold, as they pass from one home to the next. Tokens
//! stay good, so a move redelivers nothing.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::{
    Alias, Custody, Done, HeldRange, Holder, record::Change, to_relay::Answer,
};
use spanmq_store::StoreError;

use crate::{
    GRACE_MS, Home, Lease, Timer,
    delivery::{
        consumers::TOMBSTONE_MS,
        desk::{Desk, NOBODY},
        holds::{Hold, NEVER},
        settle::Fate,
    },
    offsets::{EVERYTHING, Offsets},
    span_of,
    state::MAX_RUN,
    upkeep::RESEND_MS,
};

impl Home {
    /// Sends the consumers on, and keeps how all stood for the next home.
    pub(super) fn stop_serving(&mut self, id: u32) -> Result<(), StoreError> {
        let custody = self.take_stock(id);
        for consumer in self.consumers.of(id) {
            if let Some(route) = self.detach(consumer) {
                self.answer(route, Answer::Moving(Done {}));
            }
            self.forget_consumer(consumer);
        }
        self.lower_mark(id);
        let holds = self.unhold(id, EVERYTHING, |_| true, None);
        self.conclude_all(id, holds, Fate::Returned { seen: true })?;
        let desk = &mut self.queue(id).desk;
        (desk.custody, desk.active) = (Some(custody.into()), None);
        Ok(())
    }

    fn take_stock(&self, id: u32) -> Custody {
        let queue = &self.state.queues[&id];
        let (desk, mut holders) = (&queue.desk, BTreeMap::new());
        for number in self.consumers.of(id) {
            let consumer = &self.consumers.by_id[&number];
            let holder = Holder {
                name: consumer.name.clone(),
                generation: consumer.generation,
                gone: consumer.gone,
                exclusive: desk.exclusive.contains(&number),
                held: Vec::new(),
            };
            holders.insert(number, holder);
        }
        let (mut seen, mut unclaimed) = (queue.backlog.seen.clone(), desk.unclaimed.clone());
        let mut holds: Vec<_> = desk.holds.overlapping(EVERYTHING).collect();
        holds.sort_by_key(|hold| hold.serial);
        for hold in holds {
            if hold.consumer == NOBODY {
                seen.insert(hold.span());
                unclaimed.insert(hold.span());
                continue;
            }
            let &Hold { timeout_ms, timed_in_turn, .. } = hold;
            let left_ms = hold.deadline_ms.saturating_sub(self.now_ms).min(timeout_ms);
            let tokens = Some(hold.lease.range(&hold.span()));
            let held = HeldRange { tokens, left_ms, timeout_ms, timed_in_turn };
            holders.entry(hold.consumer).or_default().held.push(held);
        }
        Custody {
            seen: Some(seen.save()),
            unclaimed: Some(unclaimed.save()),
            holders: holders.into_values().collect(),
            ..Custody::default()
        }
    }

    /// For a queue that has arrived, or that has stayed after all.
    pub(super) fn start_serving(&mut self, id: u32) -> Result<(), StoreError> {
        let (now_ms, queue) = (self.now_ms, self.queue(id));
        let custody = queue.desk.custody.take().unwrap_or_default();
        let Desk { bound_for, returns, .. } = std::mem::take(&mut queue.desk);
        let paused_until_ms = now_ms + GRACE_MS;
        queue.desk =
            Desk { bound_for, returns, paused_until_ms, used_at_ms: now_ms, ..Desk::default() };
        queue.backlog.make_all_ready();
        let [seen, unclaimed] = [custody.seen, custody.unclaimed].map(|saved| {
            let (listed, mut live) =
                (Offsets::restore(saved.unwrap_or_default()), Offsets::default());
            for run in listed.unwrap_or_default().runs(EVERYTHING) {
                queue.backlog.live.runs(run).for_each(|run| live.insert(run));
            }
            live
        });
        (queue.backlog.seen, queue.desk.unclaimed) = (seen, unclaimed);
        queue.desk.unlined = queue.backlog.troubled();
        for holder in custody.holders {
            self.welcome(id, holder)?;
        }
        self.reserve_exclusive(id);
        self.stirred.insert(id);
        Ok(())
    }

    /// Keeps a consumer's deliveries for it, as for one that has just lost its connection.
    fn welcome(&mut self, id: u32, holder: Holder) -> Result<(), StoreError> {
        let Holder { name, generation, gone, exclusive, held } = holder;
        let consumer = if name.is_empty() {
            self.consumers.clock += 1;
            self.consumers.clock
        } else {
            let consumer = self.consumers.add(id, name, generation);
            self.consumer(consumer).gone = gone;
            let kept_ms = if gone { TOMBSTONE_MS } else { GRACE_MS };
            self.timers.set(Timer::Consumer(consumer), self.now_ms + kept_ms);
            self.queue(id).desk.exclusive.extend(exclusive.then_some(consumer));
            consumer
        };
        let mut is_oldest = true;
        for HeldRange { tokens, left_ms, timeout_ms, timed_in_turn } in held {
            let tokens = tokens.unwrap_or_default();
            let (mut rest, deadline_ms) = (span_of(&tokens), self.now_ms.saturating_add(left_ms));
            while let Some(run) = self.queue(id).backlog.live.first_run(rest.clone(), MAX_RUN) {
                let (parcel, run) = self.read(id, run)?;
                rest.start = run.end;
                let hold = self.new_hold(&parcel, run, Lease(tokens.lease), consumer);
                let timeout_ms = if timeout_ms == 0 { hold.timeout_ms } else { timeout_ms };
                let is_running = std::mem::take(&mut is_oldest) || !timed_in_turn;
                let deadline_ms = if is_running { deadline_ms } else { NEVER };
                self.hold_again(id, Hold { timed_in_turn, timeout_ms, deadline_ms, ..hold });
            }
        }
        Ok(())
    }

    /// The origins that each of these queues answers for, with how much longer it must.
    pub(super) fn origins(&self, queues: &[u32]) -> BTreeMap<u32, Vec<Alias>> {
        let own = |id: &u32| {
            let origin = Lease::new(self.policy.me, *id, 0, 0).origin();
            (*id, vec![Alias { origin, queue: *id, until_ms: RESEND_MS }])
        };
        let mut origins: BTreeMap<_, _> = queues.iter().map(own).collect();
        for alias in self.state.aliases.values() {
            let until_ms = alias.until_ms.saturating_sub(self.state.uptime_ms);
            origins.entry(alias.queue).and_modify(|it| it.push(Alias { until_ms, ..*alias }));
        }
        origins
    }

    /// Has the tokens of these origins settled by `queue`, or with zero, sent on.
    pub(super) fn log_aliases(&mut self, aliases: &[Alias], queue: u32) {
        for Alias { origin, until_ms, .. } in aliases {
            // One that is due to go may be kept by a delivery, which a restart must not lose.
            let until_ms = self.state.uptime_ms + (*until_ms).clamp(TOMBSTONE_MS, RESEND_MS);
            self.record(Change::Alias(Alias { origin: *origin, queue, until_ms }));
        }
    }

    /// An alias lasts for as long as a commit may be repeated, or a consumer holds a token of it.
    pub(crate) fn forget_old_aliases(&mut self) {
        let (queues, uptime_ms) = (&self.state.queues, self.state.uptime_ms);
        let old = self.state.aliases.values().filter(|alias| alias.until_ms <= uptime_ms);
        let old: BTreeSet<_> = old.map(|alias| alias.queue).collect();
        let (mut in_use, mut unsure) = (BTreeSet::new(), BTreeSet::new());
        for (id, queue) in old.iter().filter_map(|id| queues.get_key_value(id)) {
            in_use.extend(queue.desk.holds.overlapping(EVERYTHING).map(|it| it.lease.origin()));
            if !queue.desk.unclaimed.is_empty() || queue.desk.custody.is_some() {
                unsure.insert(*id);
            }
        }
        let before = self.state.aliases.len();
        self.state.aliases.retain(|origin, alias| {
            uptime_ms < alias.until_ms || in_use.contains(origin) || unsure.contains(&alias.queue)
        });
        if self.state.aliases.len() < before {
            self.moves.untold.extend(&self.open_peers);
        }
    }
}
