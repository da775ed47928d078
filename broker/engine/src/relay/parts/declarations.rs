//! Declares a consumer to its parts, and takes it away from them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use spanmq_api::{
    Error, Reason,
    internal::v1::{Declare, Leave, Parting, SurveyedQueue, to_home::Request},
    limits::MAX_WILDCARD_QUEUES,
    v1::Subscribe,
};
use spanmq_home::to_home;

use super::{
    credit::Credit,
    state::{Orphans, Part, Parts},
};
use crate::relay::{
    consumer::Consumer,
    io::Result,
    shared::{Caller, Shared},
};

impl Parts {
    /// The channel to a broker has opened or closed.
    pub fn reset(&mut self, cx: &mut Shared, broker: u32) {
        let there = self.parts.iter().filter(|(_, part)| part.home == broker);
        for handle in there.map(|(handle, _)| *handle).collect::<Vec<_>>() {
            self.undeclare(cx, handle);
        }
        self.surveys.reset(cx, broker);
    }

    pub(super) fn declare(
        &mut self,
        cx: &mut Shared,
        to: (Caller, &Consumer),
        at: u32,
        it: SurveyedQueue,
    ) -> Result {
        let (caller, consumer) = to;
        let SurveyedQueue { destination, origins, has_messages, is_tentative } = it;
        if self.parts.values().any(|part| part.home == at && part.destination == destination) {
            return Ok(());
        }
        if self.parts.len() >= MAX_WILDCARD_QUEUES {
            let message = format!(
                "{} matches over {MAX_WILDCARD_QUEUES} queues, the limit",
                consumer.pattern
            );
            return Err(Error::new(Reason::LimitReached, message));
        }
        let origins = BTreeSet::from_iter(origins);
        let subscribe = Some(Subscribe {
            destination: destination.clone(),
            prefetch: Some(0),
            held: origins.iter().flat_map(|it| consumer.held.ranges_from(*it)).collect(),
            ..consumer.state.subscribe.clone()
        });
        let (is_first, seniority) = (!consumer.attached, self.seniority);
        let declare = Declare {
            subscribe,
            demand: None,
            is_first,
            is_part: true,
            is_tentative,
            seniority,
            is_stream: matches!(caller, Caller::Stream(_)),
        };
        let handle = cx.new_handle(caller);
        cx.send_for_part(at, handle, Request::Declare(declare.into()), &consumer.account);
        let (credit, settling) = (Credit::new(handle, has_messages), VecDeque::new());
        let part =
            Part { home: at, destination, is_confirmed: false, is_tentative, credit, settling };
        self.parts.insert(handle, part);
        origins.into_iter().for_each(|origin| self.adopt(cx, origin, handle));
        Ok(())
    }

    /// Forgets a part. Its tokens and its settles wait for the one that takes its place.
    pub(super) fn undeclare(&mut self, cx: &mut Shared, handle: u64) {
        let Some(part) = self.parts.remove(&handle) else { return };
        cx.handles.owners.remove(&handle);
        for (origin, _) in self.origins.extract_if(.., |_, it| *it == handle) {
            self.orphans.insert(origin, Orphans::new(cx.now_ms));
        }
        part.settling.into_iter().flatten().for_each(|piece| self.route(cx, piece));
    }

    /// Makes the parts that a durable subscription lacks. A new one is made only once every home has
    /// answered, and is tentative until all have logged it. A later consumer that finds a part that
    /// is not tentative need not wait for the others.
    pub(super) fn create(
        &mut self,
        cx: &mut Shared,
        caller: Caller,
        consumer: &Consumer,
    ) -> Result {
        if self.found_at_ms.is_none() && !self.surveys.all_have_answered() {
            let loss = self.surveys.0.values().find_map(|home| home.loss.clone());
            return loss.filter(|_| !self.surveys.awaits_any(cx)).map_or(Ok(()), Err);
        }
        let lacking =
            self.surveys.0.iter_mut().filter_map(|(broker, home)| {
                std::mem::take(&mut home.lacks_part).then_some(*broker)
            });
        for broker in lacking.collect::<Vec<_>>() {
            let destination = consumer.state.subscribe.destination.clone();
            let is_tentative = self.found_at_ms.is_none();
            let queue = SurveyedQueue { destination, is_tentative, ..SurveyedQueue::default() };
            self.declare(cx, (caller, consumer), broker, queue)?;
        }
        Ok(())
    }

    /// Tells each part, once, that the consumer has gone.
    pub(super) fn leave(&mut self, cx: &mut Shared, consumer: &mut Consumer, parting: Parting) {
        if std::mem::replace(&mut self.has_left, true) {
            return;
        }
        self.drop_batches(consumer);
        let mut held = BTreeMap::<_, Vec<_>>::new();
        for (origin, handle) in &self.origins {
            held.entry(handle).or_default().extend(consumer.held.ranges_from(*origin));
        }
        for (handle, part) in &self.parts {
            let held = held.remove(handle).unwrap_or_default();
            let leave = Leave { parting: parting.into(), held, hold_ms: consumer.hold_ms };
            cx.out.send(part.home, to_home(*handle, Request::Leave(leave)));
        }
    }

    /// The same, and waits for no answer.
    pub fn close(mut self, cx: &mut Shared, consumer: &mut Consumer, parting: Parting) {
        self.leave(cx, consumer, if consumer.has_quit { Parting::Quit } else { parting });
        self.parts.keys().for_each(|handle| _ = cx.handles.owners.remove(handle));
        self.surveys.set_homes(cx, BTreeSet::new());
    }
}
