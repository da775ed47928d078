//! The metrics of a broker's or a sidecar's memory budget.

use spanmq_api::budget::{Holder, Usage};

use super::set::MetricSet;

pub fn add(set: &mut MetricSet, usage: &Usage) {
    set.gauge("memory_budget_bytes", "Its memory budget.").is(usage.limit);
    set.gauge("memory_resident_bytes", "What the system says that it has.").is(usage.resident);
    let each = |value: fn(&(Holder, usize, usize)) -> usize| {
        usage
            .holders
            .iter()
            .map(move |it| (vec![("holder", it.0.name().to_owned())], value(it) as u64))
    };
    set.gauge("memory_held_bytes", "What holds the budget.").each(each(|it| it.1));
    set.gauge("memory_allowed_bytes", "What each holder may have now.").each(each(|it| it.2));
    set.gauge("memory_waiting", "Requests and deliveries that wait for room.").is(usage.waiting);
    set.counter("memory_refusals", "For want of room.").is(usage.refusals);
}
