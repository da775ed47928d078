//! A broker's metrics. A follower has only those of its own process.

use spanmq_api::{
    internal::v1::{BridgeTraffic, Role},
    v1::{Queue, Retained},
};
use spanmq_broker::{Gauges, QueueGauges, Readings};

use super::set::{Labels, MetricSet};

pub fn collect(network: String, broker: String, readings: Readings) -> MetricSet {
    let Readings { replica, replicas, epoch, is_attached, volume, leading } = readings;
    let mut set = MetricSet::new("broker", vec![("network", network), ("broker", broker)]);
    set.gauge("leading", "1 on the replica that is the broker.")
        .is(replica.role() == Role::Leading);
    set.gauge("replicas", "How many the plan gives the broker.").is(replicas);
    set.gauge("epoch", "The number of its latest plan.").is(epoch);
    set.gauge("operator_attached", "1 while it hears the operator.").is(is_attached);
    set.gauge("store_damaged", "1 while it knows of damage.").is(!replica.damage.is_empty());
    set.counter("store_repairs", "Damaged parts that it has repaired.").is(replica.repairs);
    if let Some((free, total)) = volume {
        set.gauge("volume_free_bytes", "Free space on its volume.").is(free);
        set.gauge("volume_size_bytes", "The size of its volume.").is(total);
    }
    if let Some((gauges, timings)) = leading {
        let (commits, time, turn) = (timings.commits, timings.commit_time, timings.longest_turn());
        set.gauge("longest_turn_seconds", "Of its engine, lately.").is(turn.as_secs_f64());
        set.gauge("replicas_in_step", "Voters that have caught up.").is(replica.in_step.len());
        set.counter("log_commits", "Groups of records that its log has synced.").is(commits);
        set.counter("log_commit_seconds", "The time that those took.").is(time.as_secs_f64());
        set.counter("log_records", "Records that it has logged.").is(gauges.home.records);
        set.counter("bridge_packets", "Packets that it has sent or passed on.").is(timings.packets);
        traffic(&mut set, &gauges);
        home(&mut set, &gauges.home);
    }
    set
}

fn traffic(set: &mut MetricSet, gauges: &Gauges) {
    let Gauges { counters, events, bridges, .. } = gauges;
    let events = events.iter().map(|(event, count)| (vec![("event", event.to_string())], *count));
    set.counter("messages", "Messages, by the events of a trace.").each(events);
    set.counter("gaps", "Notices to live subscribers of a possible loss.").is(gauges.gaps);
    set.counter("access_refusals", "For a token, or for want of a grant.").is(counters.refused);
    set.gauge("producers", "Connected to this broker.").is(gauges.producers);
    set.gauge("consumers", "Connected to this broker.").is(counters.consumers);
    set.gauge("unreachable_brokers", "Others that it does not hear.").is(gauges.unreachable);
    set.gauge("store_lost", "1 while its home waits for `spanmq forget`.").is(gauges.is_store_lost);
    let each = |value: fn(&BridgeTraffic) -> u64| {
        bridges.iter().map(move |(peer, bridge)| (vec![("peer", peer.clone())], value(bridge)))
    };
    set.gauge("bridge_up", "1 while this edge of the tree works.").each(each(|it| it.up.into()));
    set.counter("bridge_sent_messages", "To this peer.").each(each(|it| it.sent));
    set.counter("bridge_received_messages", "From this peer.").each(each(|it| it.received));
}

fn home(set: &mut MetricSet, home: &QueueGauges) {
    set.gauge("disk_full", "1 while it refuses to store.").is(home.is_disk_full);
    set.gauge("home_queues", "Its queues and durable subscriptions.").is(home.queues);
    set.gauge("home_paused_queues", "Those of them that are paused.").is(home.paused);
    set.gauge("home_depth", "Messages that wait in them.").is(home.depth);
    set.gauge("home_inflight", "Delivered from them and not settled.").is(home.inflight);
    set.gauge("home_bytes", "What they hold.").is(home.bytes);
    set.gauge("outbox_depth", "Messages on their way to their homes.").is(home.outbox_depth);
    let labels = |it: &Queue| -> Labels {
        vec![("queue", it.name.clone()), ("durable", it.durable.clone())]
    };
    let each = |value: fn(&Queue) -> u64| home.shown.iter().map(move |it| (labels(it), value(it)));
    set.gauge("queue_depth", "Messages that wait.").each(each(|it| it.depth));
    set.gauge("queue_inflight", "Delivered and not settled.").each(each(|it| it.inflight));
    set.gauge("queue_consumers", "Attached, at any broker.").each(each(|it| it.consumers));
    set.gauge("queue_bytes", "What counts toward maxBytes.").each(each(|it| it.bytes));
    set.gauge("queue_paused", "1 while it is paused.").each(each(|it| it.paused.into()));
    let limits = home.shown.iter().filter_map(|it| Some((labels(it), it.max_bytes?)));
    set.gauge("queue_max_bytes", "Its maxBytes, if it has one.").each(limits);
    let each = |value: fn(&Retained) -> u64| {
        home.retained.iter().map(move |it| (vec![("queue", it.name.clone())], value(it)))
    };
    set.gauge("retained_messages", "Kept for readers, under one rule.")
        .each(each(|it| it.messages));
    set.gauge("retained_bytes", "Their size.").each(each(|it| it.bytes));
    set.gauge("retained_last_values", "Topics that have a last value.")
        .each(each(|it| it.last_values));
    set.gauge("retained_readers", "Attached, at any broker.").each(each(|it| it.readers));
}
