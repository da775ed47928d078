//! A sidecar's metrics.

use spanmq_sidecar::Readings;

use super::set::MetricSet;

pub fn collect(upstream: String, readings: Readings) -> MetricSet {
    let Readings { streams, calls, unconfirmed_bytes, is_cut_off } = readings;
    let mut set = MetricSet::new("sidecar", vec![("upstream", upstream)]);
    set.gauge("sidecar_streams", "Open Produce and Consume streams.").is(streams);
    set.gauge("sidecar_calls", "Unary calls that wait for their answer.").is(calls);
    set.gauge("sidecar_unconfirmed_bytes", "What its producers wait on.").is(unconfirmed_bytes);
    set.gauge("sidecar_cut_off", "1 while its last attempt on upstream has failed.").is(is_cut_off);
    set
}
