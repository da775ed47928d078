//! The operator's metrics. An operator that stands by knows no networks.

use spanmq_operator::metrics::{Metrics, NetworkMetrics};

use super::set::MetricSet;

pub fn collect(lease: String, metrics: Metrics) -> MetricSet {
    let Metrics { is_leading, reconciles, failures, networks } = metrics;
    let mut set = MetricSet::new("operator", vec![("operator", lease)]);
    set.gauge("operator_leading", "1 on the operator that holds the lease.").is(is_leading);
    set.counter("operator_reconciles", "Passes over a network.").is(reconciles);
    set.counter("operator_reconcile_failures", "Of those, the ones that failed.").is(failures);
    let each = |value: fn(&NetworkMetrics) -> Option<f64>| {
        networks
            .iter()
            .filter_map(move |(id, it)| Some((vec![("network", id.clone())], value(it)?)))
    };
    set.gauge("network_epoch", "The number of its plan.").each(each(|it| Some(it.epoch as f64)));
    set.gauge("network_brokers", "In its plan.").each(each(|it| Some(it.brokers as f64)));
    let ready = each(|it| Some(it.ready_brokers as f64));
    set.gauge("network_ready_brokers", "Of those, the ones that run it.").each(ready);
    let expiry = each(|it| Some(it.certificates_expire? as f64));
    set.gauge("network_certificate_expiry_seconds", "When the first runs out, in Unix time.")
        .each(expiry);
    let conditions = networks.iter().flat_map(|(id, network)| {
        network.conditions.iter().map(|(kind, holds)| {
            (vec![("network", id.clone()), ("condition", kind.clone())], *holds)
        })
    });
    set.gauge("network_condition", "1 while the condition is true.").each(conditions);
    let problems = networks.iter().flat_map(|(id, network)| {
        network.problems.iter().map(move |it| {
            let labels = [
                ("network", id),
                ("reason", &it.reason),
                ("site", &it.site),
                ("broker", &it.broker),
                ("replica", &it.pod),
                ("replica_node", &it.node),
            ];
            (labels.map(|(name, value)| (name, value.to_owned())).into(), true)
        })
    });
    set.gauge("network_problem", "1 for each problem in its status.").each(problems);
    let sites = networks.iter().flat_map(|(id, network)| {
        network.sites.iter().map(move |it| {
            let labels = [
                ("network", id),
                ("site", &it.name),
                ("state", &it.state),
                ("version", &it.version),
            ];
            (labels.map(|(name, value)| (name, value.to_owned())).into(), true)
        })
    });
    set.gauge("network_site", "1 for each of its sites, by its state.").each(sites);
    let away = networks.iter().flat_map(|(id, network)| {
        network.brokers_away.iter().map(move |(broker, site)| {
            let labels = [("network", id), ("site", site), ("broker", broker)];
            (labels.map(|(name, value)| (name, value.to_owned())).into(), true)
        })
    });
    set.gauge("network_broker_away", "1 for each broker whose site is not attached.").each(away);
    set
}
