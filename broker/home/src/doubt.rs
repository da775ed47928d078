//! What people are told of commits in doubt: in a refusal, by the doctor, and as a move's obstacle.

use std::collections::BTreeMap;

use spanmq_api::{Error, Reason, counted, v1::Cause};

use crate::{context::Context, examination::Examination, state::Queue};

const OVERDUE_MS: u64 = 2_000;

/// The refusal of what has waited too long for an outcome.
pub fn in_doubt_error(cx: &Context) -> Error {
    let oldest = cx.state.in_doubt.prepared.values().min_by_key(|it| it.prepared_at_ms);
    let coordinator = cx.policy.name(oldest.map_or(cx.policy.me, |it| it.coordinator));
    let message =
        format!("broker {} waits for a commit in doubt, which {coordinator} decides", cx.name());
    Error::new(Reason::Unavailable, message)
}

/// A queue with messages that have been prepared for longer than a commit takes.
pub struct Overdue<'a> {
    pub queue: &'a Queue,
    coordinator: &'a str,
    pub problem: String,
}

pub fn overdue(cx: &Context, now_ms: u64) -> Vec<Overdue<'_>> {
    let (wall_ms, mut counts) = (cx.clock_step.wall_ms(now_ms), BTreeMap::<_, u64>::new());
    let all = cx.state.in_doubt.prepared.values();
    for it in all.filter(|it| wall_ms.abs_diff(it.prepared_at_ms) >= OVERDUE_MS) {
        for hold in &it.holds {
            *counts.entry((hold.queue, it.coordinator)).or_default() += hold.bytes.len() as u64;
        }
    }
    let describe = |((id, coordinator), count)| {
        let (queue, coordinator) = (cx.state.queues.get(&id)?, cx.policy.name(coordinator));
        let (name, messages) = (&queue.pattern, counted(count, "message"));
        let problem = format!(
            "{name} has {messages} in a commit in doubt, which broker {coordinator} decides"
        );
        Some(Overdue { queue, coordinator, problem })
    };
    counts.into_iter().filter_map(describe).collect()
}

pub fn examine(cx: &Context, exam: &mut Examination) {
    for Overdue { queue, coordinator, problem } in overdue(cx, exam.now) {
        if exam.covers(&queue.pattern) {
            let fix = format!(
                "bring {coordinator} back; if it is gone for good, `spanmq forget {coordinator}` \
                 has them delivered again"
            );
            exam.find(Cause::CommitInDoubt, Some(&queue.pattern), problem, &fix);
        }
    }
}
