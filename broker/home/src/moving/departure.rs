//! A source's side of its handovers: a departure for each target, whose session copies.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::{Departing, Transferred};
use spanmq_store::StoreResult;

use super::{
    closing::Closing,
    copy::{LOOK_MS, MAX_STATE_BYTES, Session, bytes_left, copied_to, is_copied_to},
};
use crate::{
    context::{Context, Timer},
    doubt,
    effects::Output,
    placement::is_pending,
};

const RETRY_MS: u64 = 200;

#[derive(Default)]
pub struct Departures {
    pub by_target: BTreeMap<u32, Departure>,
    last_session: u64,
}

#[derive(Default)]
pub struct Departure {
    /// Zero if only the records go.
    generation: u64,
    pub session: Option<Session>,
    obstacle: String,
    resume_ms: u64,
    /// The target is of a release that knows no pause.
    forgets_pauses: bool,
    /// The target has all the records of a departure that has nothing else.
    pub is_done: bool,
}

impl Departures {
    pub fn closed(&mut self, peer: u32) {
        if let Some(it) = self.by_target.get_mut(&peer) {
            (it.session, it.obstacle, it.resume_ms) = (None, String::new(), 0);
        }
    }

    /// Keeps a departure for each target that this home has, and no other.
    pub fn plan(&mut self, cx: &Context, closing: &Closing) {
        let (me, pending) = (cx.policy.me, &cx.state.ownership.pending);
        let (generation, handovers) = match &cx.policy.next {
            Some(next) => (next.said.generation, &next.said.handovers),
            None => (cx.policy.generation(), pending),
        };
        let targets = handovers.iter().filter(|it| it.source == me).map(|it| it.target);
        let (targets, generation) = match (BTreeSet::from_iter(targets), closing.successors(cx)) {
            (targets, Some(homes)) if targets.is_empty() => (homes, 0),
            (targets, _) => (targets, generation),
        };
        self.by_target.retain(|target, it| targets.contains(target) && it.generation == generation);
        for target in targets {
            self.by_target.entry(target).or_default().generation = generation;
        }
    }

    /// Sends each target what is due.
    pub fn advance(&mut self, cx: &mut Context, out: &mut dyn Output) -> StoreResult {
        let logged = cx.dedup_feed.take().unwrap_or_default();
        for (&target, departure) in &mut self.by_target {
            if let Some(session) = &mut departure.session {
                logged.iter().for_each(|change| session.records.note(change));
            }
            let Departure { generation, session, resume_ms, is_done, .. } = departure;
            if !*is_done && *resume_ms <= cx.now_ms && cx.open_peers.contains(&target) {
                self.last_session += u64::from(session.is_none());
                let begin = || Session::new(cx, self.last_session, target, *generation);
                session.get_or_insert_with(begin).send(cx, out)?;
            }
            cx.dedup_feed = Some(Vec::new());
            cx.wake_in(Timer::Moving, LOOK_MS);
        }
        Ok(())
    }

    /// Takes a target's answer. True if the target has taken over, and the queues here can go.
    pub fn take_answer(&mut self, cx: &Context, target: u32, answer: &Transferred) -> bool {
        let Some(departure) = self.by_target.get_mut(&target) else { return false };
        let Some(session) = departure.session.as_mut().filter(|it| it.id == answer.session) else {
            return false;
        };
        if let Some(obstacle) = answer.obstacle.clone() {
            (departure.session, departure.obstacle) = (None, obstacle);
            departure.resume_ms = cx.now_ms + RETRY_MS;
            return false;
        }
        if session.copied.is_some() {
            departure.obstacle.clear();
        }
        session.answered(cx.now_ms, &answer.copied);
        departure.forgets_pauses = !answer.keeps_pauses;
        if answer.taken && departure.generation == 0 {
            (departure.session, departure.is_done) = (None, true);
        }
        answer.taken && departure.generation > 0 && is_pending(cx, cx.policy.me, target)
    }

    pub fn describe(&self, cx: &Context) -> Vec<Departing> {
        let describe = |(&target, departure): (&u32, &Departure)| {
            let session = departure.session.as_ref();
            let queues = copied_to(cx, target);
            let (bytes, bytes_left) = bytes_left(cx, &queues, session);
            let mut queues = queues.iter().map(|id| &cx.state.queues[id]);
            let paused = queues.clone().find(|it| it.created.is_paused && departure.forgets_pauses);
            let too_long = queues.find(|queue| queue.backlog.state_bytes() > MAX_STATE_BYTES);
            let is_caught_up = departure.is_done || session.is_some_and(Session::is_caught_up);
            let obstacle = too_long.map(|queue| {
                format!("{} has too many messages to hand over; drain some", queue.pattern)
            });
            let obstacle = obstacle.or(paused.map(|queue| {
                let (queue, target) = (&queue.pattern, cx.policy.name(target));
                format!("{queue} is paused; resume it, or upgrade broker {target}")
            }));
            // Once the move is decided, all that goes to the target would wait with it.
            let mut in_doubt = doubt::overdue(cx, cx.now_ms).into_iter();
            let in_doubt = in_doubt.find(|it| is_copied_to(cx, it.queue, target));
            let obstacle = obstacle.or(in_doubt.map(|it| it.problem));
            Departing {
                generation: departure.generation,
                target,
                caught_up: is_caught_up && obstacle.is_none(),
                obstacle: obstacle.unwrap_or_else(|| departure.obstacle.clone()),
                bytes,
                bytes_left,
            }
        };
        self.by_target.iter().map(describe).collect()
    }
}
