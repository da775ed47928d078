//! A sidecar's metrics.

use spanmq_broker::sidecar::Readings;

use super::sheet::Sheet;

pub fn sheet(upstream: String, readings: Readings) -> Sheet {
    let Readings { streams, calls, unconfirmed_bytes, is_cut_off } = readings;
    let mut sheet = Sheet::new("sidecar", vec![("upstream", upstream)]);
    sheet.gauge("sidecar_streams", "Open Produce and Consume streams.").is(streams);
    sheet.gauge("sidecar_calls", "Unary calls that wait for their answer.").is(calls);
    sheet.gauge("sidecar_unconfirmed_bytes", "What its producers wait on.").is(unconfirmed_bytes);
    sheet
        .gauge("sidecar_cut_off", "1 while its last attempt on upstream has failed.")
        .is(is_cut_off);
    sheet
}
