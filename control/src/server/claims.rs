//! What is taken from a site's word on its own cluster. It ends up in status, in terminals and in
//! certificates.

use std::collections::BTreeMap;

use rustls::pki_types::ServerName;
use spanmq_api::{
    internal::v1::Plan,
    split_address,
    v1::{BrokerInfo, Finding, Replica},
};
use spanmq_tls::NAME_SUFFIX;

use crate::{
    manifest::{MAX_REPLICAS, printable},
    pki::exposed_host,
};

const MAX_FINDINGS: usize = 20;

fn is_own(plan: &Plan, site: &str, broker: &str) -> bool {
    plan.brokers_at(site).any(|it| it.name == broker)
}

/// The addresses that may go into certificates, and why one may not.
pub fn addresses(
    plan: &Plan,
    site: &str,
    claimed: &BTreeMap<String, String>,
) -> (BTreeMap<String, String>, Option<String>) {
    let is_free = |address: &String| {
        let Some((host, _)) = split_address(address) else { return false };
        let host = host.trim_end_matches('.').to_ascii_lowercase();
        let mut others = plan.brokers.iter().filter(|it| it.site != site).filter_map(exposed_host);
        let is_reserved = host.ends_with(NAME_SUFFIX) || host.split('.').any(|it| it == "svc");
        ServerName::try_from(host.as_str()).is_ok()
            && !is_reserved
            && !others.any(|other| other.eq_ignore_ascii_case(&host))
    };
    let own = plan.brokers_at(site).filter_map(|it| claimed.get_key_value(&it.name));
    let own = own.map(|(broker, address)| (broker.clone(), address.clone()));
    // With the host in the manifest, only a port is new.
    let keeps_host = |broker: &String, address: &String| {
        let planned = plan.brokers_at(site).find(|it| it.name == *broker).and_then(exposed_host);
        planned.is_some() && planned == split_address(address).map(|it| it.0)
    };
    let (good, bad): (BTreeMap<_, _>, BTreeMap<_, _>) =
        own.partition(|(broker, address)| is_free(address) || keeps_host(broker, address));
    let refusal = bad.first_key_value().map(|(broker, address)| {
        format!(
            "it gives {:?} as the address of broker {broker}, which is no host of its own: set \
             expose.host and expose.port",
            printable(address)
        )
    });
    (good, refusal)
}

pub fn findings(plan: &Plan, site: &str, claimed: &[Finding]) -> Vec<Finding> {
    let own = claimed.iter().take(MAX_FINDINGS).filter(|it| is_own(plan, site, &it.broker));
    let shown = |it: &Finding| Finding {
        cause: it.cause,
        broker: it.broker.clone(),
        site: site.into(),
        problem: printable(&it.problem),
        fix: printable(&it.fix),
        pod: printable(&it.pod),
        node: printable(&it.node),
        ..Finding::default()
    };
    own.map(shown).collect()
}

/// Where its replicas run.
pub fn places(plan: &Plan, site: &str, claimed: &[BrokerInfo]) -> Vec<BrokerInfo> {
    let member = |it: &Replica| Replica {
        pod: printable(&it.pod),
        node: printable(&it.node),
        zone: printable(&it.zone),
        ..it.clone()
    };
    let shown = |it: &BrokerInfo| BrokerInfo {
        name: it.name.clone(),
        members: it.members.iter().take(MAX_REPLICAS as usize).map(member).collect(),
        ..BrokerInfo::default()
    };
    plan.brokers_at(site)
        .filter_map(|own| claimed.iter().find(|it| it.name == own.name))
        .map(shown)
        .collect()
}
