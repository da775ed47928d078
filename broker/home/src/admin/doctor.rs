//! What `spanmq doctor` can find in a home.

use spanmq_api::{
    Destination, Pattern, byte_size, counted,
    internal::v1::{QueueRole, WhenFull},
    v1::{Cause, Finding},
};

use crate::{
    context::Context,
    delivery::{Consumer, Delivery, DeliveryState, TooLarge},
    disk_share,
    examination::{Examination, finding},
    outbox,
    publishing::intake::Intake,
    state::Queue,
};

/// A delivery that is held for this long is worth a word, even if it holds nothing up.
const LONG_HOLD_MS: u64 = 60_000;

/// A cause, a problem and its fix.
type Diagnosis = (Cause, String, String);

/// How a sentence names a queue.
fn title(queue: &Queue) -> String {
    match queue.created.durable.as_str() {
        "" => queue.pattern.title(),
        name => format!("durable subscription {name:?} to {}", queue.pattern),
    }
}

fn stores(queue: &Queue, name: &Destination) -> bool {
    queue.pattern.matches(name) && queue.pattern.partition() == name.partition()
}

fn holds_dead_letters(queue: &Queue, depth: u64) -> Diagnosis {
    let (letters, name) = (counted(depth, "dead letter"), queue.pattern.whole());
    let fix = format!(
        "see why with `spanmq queue browse {name} -o json`, then `spanmq queue redrive {name}`"
    );
    (Cause::DeadLetters, format!("{} holds {letters}", title(queue)), fix)
}

fn paused(queue: &Queue, depth: u64) -> Option<Diagnosis> {
    queue.created.is_paused.then(|| {
        let problem =
            format!("{} is paused, with {} waiting", title(queue), counted(depth, "message"));
        let fix = match queue.created.durable.as_str() {
            "" => format!("run `spanmq queue resume {}`", queue.pattern.whole()),
            name => format!("run `spanmq queue resume '{}' --durable {name:?}`", queue.pattern),
        };
        (Cause::Paused, problem, fix)
    })
}

fn selects_none(queue: &Queue, depth: u64, selector: &str) -> Diagnosis {
    let (name, waiting) = (title(queue), counted(depth, "message"));
    let problem = format!(
        "{name} has {waiting} waiting, and the selector {selector:?} of a consumer matches none"
    );
    let fix = format!(
        "compare it with the headers in `spanmq queue browse {} -o json`",
        queue.pattern.whole()
    );
    (Cause::SelectorMatchesNothing, problem, fix)
}

fn holds_too_large(queue: &Queue, state: &DeliveryState) -> Option<Diagnosis> {
    let waits = |it: &TooLarge| {
        queue.backlog.live.contains(it.offset) && !state.holds.offsets().contains(it.offset)
    };
    let TooLarge { bytes, max_response_bytes, .. } = state.too_large.filter(waits)?;
    let problem = format!(
        "{} has a message that takes {bytes} bytes, and a consumer that reads at most \
         {max_response_bytes}; it waits, and so does its key",
        title(queue)
    );
    let fix = "raise the size that the consumer's gRPC library accepts, and give that as its \
               max_response_bytes";
    Some((Cause::TooLarge, problem, fix.into()))
}

pub struct Doctor<'a> {
    pub cx: &'a Context,
    pub delivery: &'a Delivery,
    pub intake: &'a Intake,
}

impl Doctor<'_> {
    pub fn examine(&self, exam: &mut Examination) {
        let name = self.cx.name();
        if let Some(limit) = self.cx.policy.outbox_bytes {
            let mut outboxes = self.cx.state.with_role(QueueRole::Outbox);
            if outboxes.any(|it| self.is_full(it, outbox::total_bytes(self.cx), limit)) {
                let problem = format!("the outbox of broker {name} is full, at {limit} bytes");
                let fix = "see that it reaches the homes, or raise storeAndForward.maxBytes";
                exam.find(Cause::QueueFull, None, problem, fix);
            }
        }
        self.examine_quotas(exam);
        let asked = exam.filter.and_then(Pattern::literal);
        let dead_letters = asked.and_then(|it| self.cx.policy.dead_letter(it)).map(Pattern::from);
        for queue in self.cx.state.consumable() {
            let (state, depth) = (self.delivery.of(queue), self.delivery.depth(queue));
            let found = if exam.covers(&queue.pattern) {
                exam.count_consumers(state.attached);
                let stuck = paused(queue, depth)
                    .or_else(|| holds_too_large(queue, state))
                    .or_else(|| self.standstill(queue, exam));
                let unserved = || exam.filter.and_then(|_| self.unserved_selector(queue));
                [self.fullness(queue, asked).or_else(|| self.greed(queue)), stuck.or_else(unserved)]
            } else if dead_letters == Some(queue.pattern.whole()) && depth > 0 {
                [Some(holds_dead_letters(queue, depth)), None]
            } else {
                continue;
            };
            for (cause, mut problem, fix) in found.into_iter().flatten() {
                if self.cx.policy.homes_of(&queue.pattern).len() > 1 {
                    problem = format!("at broker {name}, {problem}");
                }
                let found = finding(cause, name, Some(&queue.pattern), problem, &fix);
                exam.add(Finding {
                    depth: queue.pattern.partition().map_or(0, |_| depth),
                    ..found
                });
            }
        }
    }

    fn examine_quotas(&self, exam: &mut Examination) {
        let Some(access) = self.cx.policy.access.as_ref().filter(|_| exam.concerns_this_home())
        else {
            return;
        };
        for (account, stored) in self.cx.state.streams.owners().all() {
            if let Some(limit) =
                access.stored_bytes_limit(account).filter(|it| *stored >= it / 4 * 3)
            {
                let (name, stored, limit) = (self.cx.name(), byte_size(*stored), byte_size(limit));
                let problem = format!(
                    "broker {name} stores {stored} that {account} has published, and its quota is {limit}"
                );
                let fix = "consume or purge its messages, or raise limits.storedBytes in its rule of spec.access";
                exam.find(Cause::QuotaReached, None, problem, fix);
            }
        }
    }

    /// Whether the message that waits for a queue, or else one of its usual size, does not fit.
    fn is_full(&self, queue: &Queue, bytes: u64, limit: u64) -> bool {
        let Some(usual) = queue.backlog.bytes.checked_div(queue.backlog.live.len()) else {
            return false;
        };
        let lacks_room = |next: u64| bytes.saturating_add(next) > limit;
        let mut held_back = self.intake.held_back().filter(|(to, _)| stores(queue, to));
        limit < u64::MAX && (lacks_room(usual) || held_back.any(|(_, next)| lacks_room(next)))
    }

    fn fullness(&self, queue: &Queue, asked: Option<&Destination>) -> Option<Diagnosis> {
        // A durable subscription to a wildcard has the limit of each message's destination.
        let known = self.intake.held_back().map(|(to, _)| to).chain(asked);
        let own = known.filter(|to| stores(queue, to)).map(|to| self.cx.policy.settings(to));
        let all = own.chain([self.cx.policy.settings_of_all(&queue.pattern)]);
        let settings = all.min_by_key(|settings| settings.max_bytes)?;
        let (bytes, limit) = (queue.backlog.bytes, settings.max_bytes);
        self.is_full(queue, bytes, limit).then(|| {
            let then = match settings.when_full {
                WhenFull::Block => "its producers wait",
                WhenFull::Refuse => "new messages are refused",
                WhenFull::DropOldest => "its oldest messages are dropped",
            };
            let problem =
                format!("{} is full, with {bytes} of its {limit} bytes, so {then}", title(queue));
            (Cause::QueueFull, problem, "consume or purge it, or raise its maxBytes".into())
        })
    }

    /// A queue that holds more of the disk than is left of it.
    fn greed(&self, queue: &Queue) -> Option<Diagnosis> {
        let (bytes, room_bytes) = (queue.backlog.bytes, self.cx.log.room_bytes());
        let (cause, then) = match disk_share::is_exceeded_by(self.cx, queue) {
            true => (Cause::DiskFull, "so it takes no more"),
            false => (Cause::VolumeNearlyFull, "so it will be the first to be refused"),
        };
        (bytes > room_bytes.max(self.cx.log.usage().space.total_bytes / 10)).then(|| {
            let (title, name) = (title(queue), self.cx.name());
            let problem = format!(
                "{title} holds {bytes} bytes, and the disk of broker {name} has room for \
                 {room_bytes}, {then}"
            );
            let fix =
                "consume, purge or delete it, or give it a rule with maxBytes or deleteUnusedAfter";
            (cause, problem, fix.into())
        })
    }

    /// A consumer that has had nothing, though there is work for the others.
    fn unserved_selector(&self, queue: &Queue) -> Option<Diagnosis> {
        let (state, depth) = (self.delivery.of(queue), self.delivery.depth(queue));
        let with_credit = state.with_credit.values().filter_map(|id| self.delivery.consumer(*id));
        let unserved =
            with_credit.filter_map(|it| it.attachment.as_ref()).filter(|it| it.sent_messages == 0);
        let mut idle = unserved.filter(|it| !queue.backlog.has_candidates(it.filter));
        let selector = idle.find_map(|it| it.selector.as_ref())?;
        (queue.backlog.ready() > 0).then(|| selects_none(queue, depth, selector.as_str()))
    }

    /// Why what a queue has, or should have, does not go out.
    fn standstill(&self, queue: &Queue, exam: &Examination) -> Option<Diagnosis> {
        let (state, depth) = (self.delivery.of(queue), self.delivery.depth(queue));
        let (backlog, name, waiting) = (&queue.backlog, title(queue), counted(depth, "message"));
        if queue.has_selected == Some(false) && backlog.live.is_empty() {
            let selector = &queue.selector.as_ref()?.as_str();
            let problem = format!("the selector {selector:?} of {name} has matched nothing");
            let fix = "check its headers' names and types; to change it, delete the subscription";
            return Some((Cause::SelectorMatchesNothing, problem, fix.into()));
        }
        // A unary receive is attached only while it waits.
        let is_flowing = exam.is_recent(state.acknowledged_at_ms);
        let may_take = |id: &&u64| state.active.is_none_or(|only| only == **id);
        let consumer = |id: &u64| self.delivery.consumer(*id);
        let with_credit = || state.with_credit.values().filter(may_take).filter_map(consumer);
        let is_offered = |it: &Consumer| {
            it.attachment.as_ref().is_some_and(|it| backlog.has_candidates(it.filter))
        };
        if backlog.ready() > 0 && !is_flowing && !with_credit().any(is_offered) {
            let selector = with_credit().find_map(|it| it.attachment.as_ref()?.selector.as_ref());
            if let Some(selector) = selector.map(|it| it.as_str()).filter(|_| state.inflight() == 0)
            {
                return Some(selects_none(queue, depth, selector));
            }
        }
        let title = |id| consumer(&id)?.title.as_ref();
        if let Some(hold) = state.holds.earliest() {
            let since_ms = hold.timed_since_ms();
            let held_ms = exam.now.saturating_sub(since_ms);
            let is_stalled = !is_flowing && !exam.is_recent(since_ms);
            let holds_up = depth > backlog.delayed().len() && !with_credit().any(is_offered);
            if held_ms >= LONG_HOLD_MS || is_stalled && (holds_up || exam.filter.is_some()) {
                let (held, seconds) = (counted(state.inflight(), "message"), held_ms / 1_000);
                let by = title(hold.consumer).map(|it| format!(" by {it}")).unwrap_or_default();
                let problem = format!(
                    "{name} has {held} held unacknowledged, the oldest for {seconds} s{by}, and \
                     {depth} waiting"
                );
                let fix = "have its consumers acknowledge, raise their prefetch, or disconnect a \
                           hung one with `spanmq clients quit`";
                return Some((Cause::Unacknowledged, problem, fix.into()));
            }
            return None;
        }
        let active = state.active.as_ref().and_then(consumer);
        if depth == 0 || is_flowing {
            None
        } else if state.attached == 0 && self.cx.policy.takes_dead_letters(&queue.pattern.whole()) {
            Some(holds_dead_letters(queue, depth))
        } else if state.attached == 0 {
            let problem = format!("{name} has {waiting} waiting, and no consumer");
            Some((Cause::NoConsumer, problem, "start one, or check the name that it reads".into()))
        } else if let Some(owner) = state.keys.awaited() {
            let owner = title(owner).map_or("a consumer", String::as_str);
            let problem = format!(
                "{name} has {waiting} waiting, and the key of one sticks to {owner}, which is \
                 not pulling or reading its stream"
            );
            let fix = "have it receive again, or close it, so that its keys go to others";
            Some((Cause::NoCredit, problem, fix.into()))
        } else if backlog.ready() == 0 {
            let left_ms = backlog.next_wake()?.saturating_sub(self.cx.clock_step.wall_ms(exam.now));
            let seconds = left_ms.div_ceil(1_000);
            let problem = format!(
                "{name} has {waiting} waiting out a delay or the pause after a failed delivery"
            );
            Some((Cause::Delayed, problem, format!("wait: the first is due in {seconds} s")))
        } else if active.is_some_and(|it| it.attachment.is_none()) {
            let problem =
                format!("{name} has {waiting} waiting for its exclusive consumer to come back");
            Some((Cause::NoCredit, problem, "wait: another takes over within 5 s".into()))
        } else if with_credit().next().is_none() {
            let one = state.active.and_then(title).or_else(|| self.delivery.any_title(queue));
            let one = one.map(|it| format!("; one of them is {it}")).unwrap_or_default();
            let problem = format!(
                "{name} has {waiting} waiting, and no consumer has credit: none is pulling, or \
                 reading its stream{one}"
            );
            let fix = "have a consumer receive again, or give it a prefetch above 0";
            Some((Cause::NoCredit, problem, fix.into()))
        } else {
            None
        }
    }
}
