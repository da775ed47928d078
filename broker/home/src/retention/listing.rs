//! What a home retains, for `queue ls`, `stats` and metrics.

use std::time::Duration;

use spanmq_api::{Pattern, timestamp, v1::Retained};

use super::{readers::Readers, trimming::groups};
use crate::context::Context;

/// One for each chosen rule that has had messages here.
pub fn list(
    cx: &Context,
    readers: &Readers,
    is_chosen: impl Fn(&Pattern) -> bool,
) -> Vec<Retained> {
    let mut listed = Vec::new();
    for ((pattern, is_on_request), group) in
        groups(cx).into_iter().filter(|(of, _)| is_chosen(&of.0))
    {
        let (retain, mut oldest_ms) = (group.retain.unwrap_or_default(), None);
        let mut row = Retained {
            name: pattern.to_string(),
            home: cx.name().into(),
            readers: readers.count(&pattern),
            max_bytes: retain.max_bytes,
            max_age: retain.max_age_ms.and_then(|ms| Duration::from_millis(ms).try_into().ok()),
            keep_last: is_on_request || cx.policy.retention.keeps_last(&pattern).0,
            ..Retained::default()
        };
        for id in group.stores {
            let (backlog, retention) = (&cx.state.queues[&id].backlog, cx.state.retention(id));
            row.last_values += retention.lasts.len();
            row.bytes += if backlog.live.is_empty() { 0 } else { backlog.bytes };
            // What is held only for readers that are behind is not retained for a new one.
            row.messages += group.retain.map_or(retention.lasts.len(), |_| backlog.live.len());
            let oldest = retention.oldest.filter(|(at, _)| *at >= retention.trimmed.floor);
            oldest_ms = oldest_ms.or(group.retain.and(oldest).map(|(_, ms)| ms));
        }
        listed.push(Retained { oldest: oldest_ms.map(timestamp), ..row });
    }
    listed
}

/// The messages and the bytes that are retained under the rules that overlap a pattern, or under all.
pub fn totals(cx: &Context, filter: Option<&Pattern>) -> (u64, u64) {
    let rows = list(cx, &Readers::default(), |it| filter.is_none_or(|filter| filter.overlaps(it)));
    rows.iter().fold((0, 0), |sum, row| (sum.0 + row.messages, sum.1 + row.bytes))
}
