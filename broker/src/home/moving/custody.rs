//! The consumers of a queue and what they hold, as they pass from one home to the next. Tokens
//! stay good, so a move redelivers nothing.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::{
    Alias, Custody, Done, HeldRange, Holder, KeyedOffset, record::Change, to_relay::Answer,
};

use crate::{
    home::{
        GRACE_MS, Home, Lease, Timer,
        delivery::{
            consumers::TOMBSTONE_MS,
            desk::{Desk, Hold, NOBODY},
            settle::Fate,
        },
        offsets::{EVERYTHING, Offsets},
        span_of,
        state::MAX_RUN,
        upkeep::RESEND_MS,
    },
    store::{Log, StoreError},
};

impl<L: Log> Home<L> {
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
        for hold in self.unhold(id, EVERYTHING, |_| true, None) {
            self.conclude(id, hold, Fate::Returned { seen: true })?;
        }
        self.queue(id).desk.custody = Some(custody.into());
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
        for hold in desk.holds.overlapping(EVERYTHING) {
            if hold.consumer == NOBODY {
                seen.insert(hold.span());
                unclaimed.insert(hold.span());
                continue;
            }
            let left_ms = hold.deadline_ms.saturating_sub(self.now_ms);
            let held = HeldRange { tokens: Some(hold.lease.range(&hold.span())), left_ms };
            holders.entry(hold.consumer).or_default().held.push(held);
        }
        let resting = desk.keys.in_line().filter(|(_, at)| queue.backlog.resting().contains(*at));
        let mut resting: Vec<_> =
            resting.map(|(key, offset)| KeyedOffset { key, offset }).collect();
        resting.sort_unstable_by_key(|it| it.offset);
        Custody {
            seen: Some(seen.save()),
            unclaimed: Some(unclaimed.save()),
            holders: holders.into_values().collect(),
            resting,
            ..Custody::default()
        }
    }

    /// For a queue that has arrived, or that has stayed after all.
    pub(super) fn start_serving(&mut self, id: u32) -> Result<(), StoreError> {
        let (now_ms, queue) = (self.now_ms, self.queue(id));
        let custody = queue.desk.custody.take().unwrap_or_default();
        let Desk { bound_for, returns, .. } = queue.desk;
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
        for holder in custody.holders {
            self.welcome(id, holder)?;
        }
        let queue = self.queue(id);
        for KeyedOffset { key, offset } in custody.resting {
            if queue.backlog.resting().contains(offset) {
                queue.desk.keys.wait(key, offset);
            }
        }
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
        for HeldRange { tokens, left_ms } in held {
            let tokens = tokens.unwrap_or_default();
            let (mut rest, deadline_ms) = (span_of(&tokens), self.now_ms.saturating_add(left_ms));
            while let Some(run) = self.queue(id).backlog.live.first_run(rest.clone(), MAX_RUN) {
                let (parcel, run) = self.read(id, run)?;
                rest.start = run.end;
                let hold = self.new_hold(&parcel, run, Lease(tokens.lease), consumer);
                self.hold_again(id, Hold { deadline_ms, ..hold });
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
    pub(in crate::home) fn forget_old_aliases(&mut self) {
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
