//! The promises, checked against what simulated clients saw.

use spanmq_api::Pattern;

use super::{
    producer::{Producer, properties},
    subscriber::{Seen, Subscriber},
    worker::{Histories, Source},
    world::World,
};

/// With no fault, a message crosses a bridge at most once each way, and nothing is resent.
pub fn check_one_copy(world: &mut World) {
    let twice = world.crossings.iter().find(|(_, count)| **count > 1);
    assert_eq!(twice, None, "(series, number, from, to) crossed more than once");
    for broker in world.brokers() {
        assert_eq!(world.counters(broker).duplicates, 0, "duplicates at b{broker}");
    }
}

/// One producer's messages arrive in order, and so none arrives twice.
pub fn check_order(subscriber: &Subscriber, producer: &Producer) {
    let numbers = subscriber.numbers_from(producer.id);
    let backwards = numbers.windows(2).find(|pair| pair[0] >= pair[1]);
    assert_eq!(backwards, None, "order from p{} on {}", producer.id, subscriber.pattern);
}

/// Each confirmed message published after the subscribe returned arrived, or a gap came after it
/// was published. If all came by one path, the gap stands exactly in its place.
pub fn check_no_silent_loss(subscriber: &Subscriber, producer: &Producer) {
    let Some(live_since) = subscriber.live_since else { return };
    if !subscriber.pattern.matches(&producer.destination) {
        return;
    }
    let has_one_path = producer.transient && producer.connections == 1 && subscriber.began_whole;
    let latest_gap = |seen: &[Seen]| {
        seen.iter()
            .rev()
            .find_map(|seen| if let Seen::Gap { at, .. } = seen { Some(*at) } else { None })
    };
    let arrivals = subscriber.seen.iter().enumerate().filter_map(|(place, seen)| match seen {
        Seen::Message { producer: from, number } if *from == producer.id => Some((place, *number)),
        _ => None,
    });
    let end = (subscriber.seen.len(), producer.published.len() as u64 + 1);
    let (mut last_place, mut last_number) = (0, 0);
    for (place, number) in arrivals.chain([end]) {
        for missing in last_number + 1..number {
            let published = &producer.published[missing as usize - 1];
            if published.is_confirmed
                && published.at > live_since
                && subscriber.selector.matches(&properties(missing))
            {
                let places = if has_one_path { last_place..place } else { 0..end.0 };
                let gap = latest_gap(&subscriber.seen[places]);
                assert!(
                    gap.is_some_and(|at| at >= published.at),
                    "message {missing} of p{} was lost in silence on {}",
                    producer.id,
                    subscriber.pattern
                );
            }
        }
        (last_place, last_number) = (place, number);
    }
}

/// Each confirmed message was delivered from one place in the queue, behind the message before
/// it. Only its first delivery was unmarked, and no two had one token.
pub fn check_stored(histories: &Histories, source: Source, producer: &Producer) {
    if producer.transient || !source.0.parse::<Pattern>().unwrap().matches(&producer.destination) {
        return;
    }
    let mut last_offset = None;
    for (number, published) in (1..).zip(&producer.published) {
        let what = format!("message {number} of p{} from {source:?}", producer.id);
        assert!(published.is_confirmed, "{what} was never confirmed");
        let Some(history) = histories.get(&(source, (producer.id, number))) else {
            panic!("{what} was never delivered");
        };
        let offset = Some(history.tokens[0].offset);
        assert!(
            history.tokens.iter().all(|it| Some(it.offset) == offset),
            "{what} was stored twice"
        );
        assert!(std::mem::replace(&mut last_offset, offset) < offset, "{what} is out of order");
        assert!(history.unmarked_deliveries <= 1, "{what} came again unmarked");
        let leases: std::collections::BTreeSet<_> =
            history.tokens.iter().map(|it| it.lease).collect();
        assert_eq!(leases.len(), history.tokens.len(), "{what} came twice under one token");
    }
}
