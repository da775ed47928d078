//! The part of a network that runs in this cluster. No IO.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::{Link, Plan, PlannedBroker};
use spanmq_control::{
    observed::Observed, plan::may_hold_messages, plan_loop::Proposal, stores::judge_all,
};

/// `whole` as if the network had only the brokers of `site`. Children, pods' findings and `Ready`
/// follow from this, so no other site has a say in them.
pub fn part_of(whole: &Proposal, site: &str) -> Proposal {
    let [running, plan] = [&whole.running, &whole.plan].map(|it| Some(plan_at(it.as_ref()?, site)));
    let observed = match &whole.plan {
        Some(plan) => observed_at(plan, &whole.observed, site),
        None => whole.observed.clone(),
    };
    let (pending, absent) = (whole.pending.clone(), whole.absent.clone());
    Proposal { observed, running, plan, pending, absent }
}

/// For a site that the first cluster does not hear. Nobody judges the store of a broker that starts
/// there, and it serves all the same.
pub fn judge_stores(part: &mut Proposal) {
    let Some(plan) = &mut part.plan else { return };
    judge_all(plan, |name| part.observed.brokers.get(name)?.store.as_ref());
}

/// Whether the change that is under way needs a site that is away or removed.
pub fn waits_for_a_site(Proposal { plan, observed, .. }: &Proposal) -> bool {
    let Some(plan) = plan else { return false };
    let handovers = || plan.moving.iter().flat_map(|change| &change.handovers);
    let has_part = |it: &&PlannedBroker| {
        it.leaving || it.closing || handovers().any(|h| h.source == it.id || h.target == it.id)
    };
    let mut needed = Vec::from_iter(plan.brokers.iter().filter(has_part));
    if needed.is_empty() {
        // Then a count of partitions is to change.
        needed.extend(plan.brokers.iter().filter(|it| may_hold_messages(plan, it)));
    }
    let is_attached = |site: &str| observed.sites.get(site).is_some_and(|it| it.is_attached);
    let mut sites = needed.iter().map(|broker| &broker.site).filter(|site| !site.is_empty());
    sites.any(|site| !is_attached(site) || plan.is_removed(site))
}

fn plan_at(plan: &Plan, site: &str) -> Plan {
    let (mut part, ids) = (plan.clone(), ids_at(plan, site));
    part.brokers.retain(|broker| broker.site == site);
    part.brokers.iter_mut().for_each(|broker| broker.site.clear());
    part.sites.clear();
    for links in [&mut part.bridges, &mut part.standby, &mut part.spares, &mut part.avoided] {
        links.retain(|Link { from, to }| ids.contains(from) && ids.contains(to));
    }
    part
}

fn observed_at(plan: &Plan, observed: &Observed, site: &str) -> Observed {
    let (mut part, ids) = (observed.clone(), ids_at(plan, site));
    let others = Vec::from_iter(plan.brokers.iter().filter(|broker| broker.site != site));
    for broker in &others {
        part.brokers.remove(&broker.name);
        part.replicas.remove(&broker.name);
    }
    for report in part.brokers.values_mut() {
        let lost_elsewhere = report.unreachable.extract_if(.., |id| !ids.contains(id)).count();
        let reached_elsewhere = others.len().saturating_sub(lost_elsewhere);
        report.reachable = report.reachable.saturating_sub(reached_elsewhere as u32);
    }
    part
}

fn ids_at(plan: &Plan, site: &str) -> BTreeSet<u32> {
    plan.brokers_at(site).map(|broker| broker.id).collect()
}
