//! The operator's metrics. One that stands by knows no networks.

use spanmq_operator::kubernetes::{NetworkReadings, Readings};

use super::sheet::Sheet;

pub fn sheet(lease: String, readings: Readings) -> Sheet {
    let Readings { is_leading, reconciles, failures, networks } = readings;
    let mut sheet = Sheet::new("operator", vec![("operator", lease)]);
    sheet.gauge("operator_leading", "1 on the operator that holds the lease.").is(is_leading);
    sheet.counter("operator_reconciles", "Passes over a network.").is(reconciles);
    sheet.counter("operator_reconcile_failures", "Of those, the ones that failed.").is(failures);
    let each = |value: fn(&NetworkReadings) -> Option<f64>| {
        networks
            .iter()
            .filter_map(move |(id, it)| Some((vec![("network", id.clone())], value(it)?)))
    };
    sheet.gauge("network_epoch", "The number of its plan.").each(each(|it| Some(it.epoch as f64)));
    sheet.gauge("network_brokers", "In its plan.").each(each(|it| Some(it.brokers as f64)));
    let ready = each(|it| Some(it.ready_brokers as f64));
    sheet.gauge("network_ready_brokers", "Of those, the ones that run it.").each(ready);
    let expiry = each(|it| Some(it.certificates_expire? as f64));
    sheet
        .gauge("network_certificate_expiry_seconds", "When the first runs out, in Unix time.")
        .each(expiry);
    let conditions = networks.iter().flat_map(|(id, network)| {
        network.conditions.iter().map(|(kind, holds)| {
            (vec![("network", id.clone()), ("condition", kind.clone())], *holds)
        })
    });
    sheet.gauge("network_condition", "1 while the condition is true.").each(conditions);
    sheet
}
