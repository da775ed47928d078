//! The doctor's finding about a broker that is short of memory.

use spanmq_api::{
    budget::{Holder, Usage},
    byte_size,
    v1::Cause,
};
use spanmq_home::examination::Examination;

/// What it means that a holder is nearly full. `None` for one that is so in ordinary use.
fn effect(holder: Holder) -> Option<&'static str> {
    match holder {
        Holder::Clients => Some("will refuse more connections and streams"),
        Holder::Queues => Some("will refuse more queues and a longer backlog"),
        Holder::Repeats => Some("will slow down idempotency keys, commits and new producers"),
        Holder::Unread => Some("will refuse producers that have to wait"),
        Holder::Requests => Some("will slow down all calls"),
        _ => None,
    }
}

pub fn examine(usage: &Usage, exam: &mut Examination) {
    let full = usage.holders.iter().filter(|(_, held, allowance)| *held >= allowance / 5 * 4);
    let mut effects: Vec<_> = full.filter_map(|(holder, ..)| effect(*holder)).collect();
    if effects.is_empty() && usage.resident >= usage.limit / 20 * 17 {
        effects.extend(effect(Holder::Clients));
    }
    let waiting =
        format!("has {} waiting for room", spanmq_api::counted(usage.waiting as u64, "request"));
    effects.extend((usage.waiting > 0).then_some(&*waiting));
    if effects.is_empty() {
        return;
    }
    let mut holders = usage.holders.clone();
    holders.sort_by_key(|(_, held, _)| std::cmp::Reverse(*held));
    let size = |bytes: usize| byte_size(bytes as u64);
    let largest = holders.iter().take(3).filter(|(_, held, _)| *held > 0);
    let largest: Vec<_> =
        largest.map(|(it, held, _)| format!("{} {}", it.name(), size(*held))).collect();
    let problem = format!(
        "broker {} is short of memory, and {}; of its budget of {}, the most is held by {}",
        exam.broker(),
        effects.join(", and "),
        size(usage.limit),
        largest.join(", ")
    );
    let fix = "if a queue is full or stuck, see to that first, since its clients wait for memory; otherwise \
               raise template.resources.limits.memory, or spread the load over more brokers";
    exam.find(Cause::MemoryShort, None, problem, fix);
}
