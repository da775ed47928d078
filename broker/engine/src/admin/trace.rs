//! Joins the brokers' shares of a trace into one path.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    internal::v1::Traced,
    v1::{Hop, TraceResponse},
};
use spanmq_home::trace_step::TraceStep;

use crate::trace::MAX_IDS;

/// Keeps a response under the size that a gRPC client accepts.
const MAX_HOPS: usize = 5_000;

/// Orders the hops of each broker's share by time, but puts no arrival before its departure and no
/// settlement before a delivery, since clocks differ. Each share comes with its broker's name.
pub fn join(shares: impl Iterator<Item = (String, Traced)>) -> TraceResponse {
    let (mut response, mut lines) = (TraceResponse::default(), Vec::new());
    for (broker, Traced { hops, remembered_since, omitted, ids }) in shares {
        response.ids.extend(ids);
        let named = |hop| Hop { broker: broker.clone(), ..hop };
        lines.push(hops.into_iter().map(named).collect::<VecDeque<_>>());
        response.omitted = response.omitted.saturating_add(omitted);
        response.remembered_since.extend(remembered_since.map(|time| (broker, time)));
    }
    // Copies that have left one broker for another, and have not been seen to arrive.
    let mut under_way = BTreeMap::<String, BTreeMap<String, i64>>::new();
    let is = |hop: &Hop, step: TraceStep| hop.event == step.words().0;
    // A home settles what another broker has delivered.
    let settles = |hop: &Hop| is(hop, TraceStep::Acknowledged) || is(hop, TraceStep::Released);
    let mut unsettled = 0_i64;
    while response.hops.len() < MAX_HOPS {
        let rank = |hop: &Hop| {
            let copies = under_way.get(&hop.peer).and_then(|to| to.get(&hop.broker));
            let lacks_cause = is(hop, TraceStep::Received)
                && copies.is_none_or(|copies| *copies <= 0)
                || settles(hop) && unsettled <= 0;
            (lacks_cause, hop.time.map(|time| (time.seconds, time.nanos)))
        };
        lines.retain(|line| !line.is_empty());
        let next = lines.iter_mut().min_by_key(|line| line.front().map(rank));
        let Some(hop) = next.and_then(VecDeque::pop_front) else { break };
        let mut count = |from: &String, to: &String, copies| {
            *under_way.entry(from.clone()).or_default().entry(to.clone()).or_default() += copies;
        };
        if is(&hop, TraceStep::Forwarded) {
            count(&hop.broker, &hop.peer, 1);
        } else if is(&hop, TraceStep::Received) {
            count(&hop.peer, &hop.broker, -1);
        }
        unsettled += i64::from(is(&hop, TraceStep::Delivered)) - i64::from(settles(&hop));
        response.hops.push(hop);
    }
    // A batch that its producer has sent again, through another broker, has the same IDs.
    response.ids.sort();
    response.ids.dedup();
    let left = lines.iter().map(VecDeque::len).sum::<usize>()
        + response.ids.drain(response.ids.len().min(MAX_IDS)..).count();
    response.omitted = response.omitted.saturating_add(left as u64);
    response
}

#[cfg(test)]
mod tests {
    use spanmq_api::timestamp;

    use super::*;

    fn share(broker: &str, hops: &[(&str, &str, u64)]) -> (String, Traced) {
        let hop = |&(event, peer, time): &(&str, &str, u64)| Hop {
            event: event.into(),
            peer: peer.into(),
            time: Some(timestamp(time)),
            ..Hop::default()
        };
        (broker.into(), Traced { hops: hops.iter().map(hop).collect(), ..Traced::default() })
    }

    fn order(shares: [(String, Traced); 2]) -> String {
        let hops = join(shares.into_iter()).hops;
        hops.iter().map(|it| format!("{} {}", it.broker, it.event)).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn an_arrival_follows_its_departure_though_a_clock_is_behind() {
        let shares = [
            share("a", &[("received", "b", 1), ("delivered", "", 2)]),
            share("b", &[("published", "", 50), ("forwarded", "a", 51), ("delivered", "", 52)]),
        ];
        assert_eq!(order(shares), "b published, b forwarded, a received, a delivered, b delivered");
    }

    #[test]
    fn an_acknowledgement_follows_its_delivery_though_a_clock_is_ahead() {
        let shares = [
            share("a", &[("forwarded", "b", 1), ("acknowledged", "", 1)]),
            share("b", &[("received", "a", 2), ("delivered", "", 2)]),
        ];
        assert_eq!(order(shares), "a forwarded, b received, b delivered, a acknowledged");
    }
}
