//! A consumer that reads several queues as one: the parts of a durable subscription at several
//! homes, the queues that a wildcard matches, or the partitions of a queue.
//!
//! The relay surveys each home for its parts, and declares to each part a consumer that pulls. A
//! home knows nothing of the others.

mod credit;
mod declarations;
mod deliveries;
mod settles;
mod state;
mod surveys;
mod tokens;

use spanmq_api::{
    Error, Kind, Reason,
    internal::v1::{Done, Parting, to_home::Request, to_relay::Answer},
    v1::{ConsumeResponse, Drained, Subscribed},
};
use spanmq_home::to_home;

use self::credit::{LATE_MS, Wanted};
pub use self::{state::Parts, tokens::AWAY_MS};
use super::{
    consumer::Consumer,
    io::Result,
    shared::{Caller, MOVING_MS, REDECLARE_MS, Shared, Timer},
};

/// What has come of a step.
#[derive(Default)]
pub struct Progress {
    pub responses: Vec<ConsumeResponse>,
    /// It has quit, and the homes that are within reach have answered.
    pub has_ended: bool,
}

/// After this a home's answer is not waited for.
fn late_ms(cx: &Shared) -> u64 {
    LATE_MS + 2 * cx.out.farthest_ms()
}

impl Parts {
    /// Whether a handle was given to this broker.
    pub fn has_asked(&self, (broker, handle): (u32, u64)) -> bool {
        self.parts.get(&handle).is_some_and(|part| part.home == broker)
            || self.surveys.0.get(&broker).is_some_and(|home| home.handle == Some(handle))
    }

    /// Takes a home's answer. An error must end the consumer.
    pub fn answered(
        &mut self,
        cx: &mut Shared,
        (caller, consumer): (Caller, &mut Consumer),
        (from, handle): (u32, u64),
        answer: Answer,
    ) -> Result {
        match answer {
            Answer::Surveyed(surveyed) if !self.has_left => {
                let Some(home) = self.surveys.asked_under(from, handle) else { return Ok(()) };
                home.lacks_part =
                    consumer.pattern.kind() == Kind::Topic && surveyed.queues.is_empty();
                (home.has_answered, home.loss) = (true, None);
                if !home.lacks_part && !surveyed.queues.iter().any(|it| it.is_tentative) {
                    self.found_at_ms.get_or_insert(cx.now_ms);
                }
                for queue in surveyed.queues {
                    self.declare(cx, (caller, consumer), from, queue)?;
                }
            }
            Answer::Done(_) => _ = self.parts.entry(handle).and_modify(|it| it.is_confirmed = true),
            Answer::WaitedUntilMs(until_ms) => {
                consumer.waited_until_ms = consumer.waited_until_ms.max(until_ms);
            }
            Answer::Deliver(deliver) if !self.has_left => {
                self.accept(cx, (caller, consumer), handle, deliver)
            }
            Answer::Drained(it) => {
                self.parts.entry(handle).and_modify(|part| part.credit.drained(it.id));
            }
            Answer::Settled(settled) => self.settled(consumer, handle, settled.stale),
            Answer::Revoked(revoked) => self.revoke(consumer, revoked.ranges),
            Answer::Left(_) => self.undeclare(cx, handle),
            Answer::Moving(_) => {
                self.undeclare(cx, handle);
                self.surveys.ask_again(from, cx.now_ms + MOVING_MS);
            }
            Answer::Refusal(refusal) => {
                self.undeclare(cx, handle);
                self.surveys.ask_again(from, cx.now_ms + REDECLARE_MS);
                let error = Error::from(refusal);
                match error.reason() {
                    Reason::Unavailable => {}
                    Reason::StoreLost => {
                        self.surveys.0.entry(from).and_modify(|home| home.loss = Some(error));
                    }
                    _ => return Err(error),
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether every later publication will reach the consumer. A home that is away keeps those of
    /// a subscription that was there already.
    fn is_subscribed(&self, cx: &Shared) -> bool {
        let are_confirmed = self.parts.values().all(|part| part.is_confirmed);
        match self.found_at_ms {
            None => are_confirmed && self.surveys.all_have_answered(),
            Some(at_ms) => {
                are_confirmed
                    && self.surveys.any_has_answered()
                    && (!self.surveys.awaits_any(cx) || at_ms + late_ms(cx) <= cx.now_ms)
            }
        }
    }

    /// Whether a pull that does not wait has had all that the homes within reach have.
    fn is_drained(&self, cx: &Shared, consumer: &Consumer, wanted: &Wanted) -> bool {
        wanted.messages == 0
            || self.surveys.any_has_answered()
                && !self.surveys.awaits_any(cx)
                && self.parts.values().all(|part| part.credit.is_drained_for(consumer.pulls))
    }

    /// Does all that is due after an answer, a request or a timer. An error must end the consumer.
    pub fn advance(
        &mut self,
        cx: &mut Shared,
        caller: Caller,
        consumer: &mut Consumer,
    ) -> Result<Progress> {
        let extra_bytes = self.parts.values().map(|part| cx.out.extra_bytes(part.home)).max();
        consumer.set_extra_bytes(extra_bytes.unwrap_or(0));
        let (mut progress, mut due_ms) = (Progress::default(), Vec::new());
        let mut respond = |response| progress.responses.push(response);
        if !self.has_left {
            due_ms.extend(self.surveys.send(cx, caller, &consumer.state.subscribe));
            self.create(cx, caller, consumer)?;
        }
        if !consumer.attached && self.is_subscribed(cx) {
            consumer.attached = true;
            self.found_at_ms.get_or_insert(cx.now_ms);
            for (handle, part) in self.parts.iter().filter(|(_, part)| part.is_tentative) {
                cx.out.send(part.home, to_home(*handle, Request::Whole(Done {})));
            }
            let broker = cx.routes.policy.name(cx.routes.policy.me).to_owned();
            let subscribed = Some(Subscribed {
                broker,
                waited_until_ms: consumer.waited_until_ms,
                session: None,
            });
            respond(ConsumeResponse { subscribed, ..Default::default() });
        } else if !consumer.attached {
            due_ms.extend(self.found_at_ms.map(|it| it + late_ms(cx)).filter(|it| *it > cx.now_ms));
        }
        // A demand is withdrawn before what is released could come back, and raised after that.
        if !self.wanted(consumer).listens {
            self.share(cx, &Wanted::default());
        }
        self.take_settles(cx, consumer);
        due_ms.extend(self.review_orphans(cx.now_ms, consumer));
        self.has_suspect.take_if(|it| {
            !self.parts.get(it).is_some_and(|part| part.credit.is_flowing_at(cx.now_ms))
        });
        let wanted = self.wanted(consumer);
        self.share(cx, &wanted);
        due_ms.extend(self.parts.values().filter_map(|part| part.credit.late_at_ms()).min());

        if consumer.attached {
            let is_over = || wanted.messages == 0 || !self.is_flowing();
            if !self.batches.is_empty() && (matches!(caller, Caller::Stream(_)) || is_over()) {
                respond(ConsumeResponse { batches: self.take_batches(), ..Default::default() });
            }
            if let revoked @ [_, ..] = &consumer.take_revoked()[..] {
                respond(ConsumeResponse { revoked: revoked.into(), ..Default::default() });
            }
            while let settled @ Some(_) = self.settles.next_answer() {
                respond(ConsumeResponse { settled, ..Default::default() });
            }
            if consumer.state.pull().no_wait && self.is_drained(cx, consumer, &wanted) {
                let drained = consumer.drained(consumer.pulls).map(|id| Drained { id });
                respond(ConsumeResponse { drained, ..Default::default() });
                self.share(cx, &Wanted::default());
            }
            if consumer.has_quit && self.settles.is_empty() {
                self.leave(cx, consumer, Parting::Quit);
                progress.has_ended = self.parts.is_empty();
            }
        }
        due_ms.into_iter().for_each(|at_ms| cx.timers.advance(Timer::Redeclare(caller), at_ms));
        Ok(progress)
    }

    fn share(&mut self, cx: &mut Shared, wanted: &Wanted) {
        let parts = self.parts.iter_mut().map(|(at, part)| ((part.home, *at), &mut part.credit));
        credit::share(parts, wanted, (cx.now_ms, late_ms(cx)), |(home, handle), demand| {
            cx.out.send(home, to_home(handle, Request::Demand(demand)));
        });
    }
}
