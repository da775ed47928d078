//! What the planner knows besides the manifest: earlier plans, reports, and the health of links.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use spanmq_api::internal::{
    ACCESS_PLAN_FORMAT, OPEN_PLAN_FORMAT, PLAN_FORMAT,
    v1::{Access, Holdings, OpenStore, Plan},
};

use crate::{
    observed::{Observed, ReplicaReport, SiteStatus},
    plan::broker_name,
    stores,
};

/// The names of a link's brokers, in order.
pub type Ends = (String, String);

/// What is wrong with a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkProblem {
    /// The link works again, but has not been up for long enough to be trusted.
    Recovering,
    Dead,
}

/// What the planner is to know of the network's health.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assessment {
    pub links: BTreeMap<Ends, LinkProblem>,
    /// Brokers that neither the operator nor their neighbours hear. No path should lead through
    /// one.
    pub absent: BTreeSet<String>,
    /// Brokers that run, and have lost the rest of the network.
    pub cut_off: BTreeSet<String>,
    /// Too little is known to look for a cheaper tree: only dead bridges are to be replaced.
    pub is_unsure: bool,
}

/// The planner's input, beside the manifest.
#[derive(Clone, Debug, Default)]
pub struct History<'a> {
    /// The last plan that was saved, unless it has been lost.
    pub saved: Option<&'a Plan>,
    /// Plans that brokers hold or have been sent. They outrank `saved`, unless it is newer.
    pub in_force: Vec<&'a Plan>,
    /// The highest epoch that any broker of the first cluster has reported.
    pub highest_epoch: u64,
    /// The report of the leader of each broker that has one attached, by name.
    pub reports: Option<&'a BTreeMap<String, ReplicaReport>>,
    /// The last report of each store that a plan has recorded as sound, by its broker's name.
    pub progress: Option<&'a BTreeMap<String, OpenStore>>,
    /// Which links and brokers to go round.
    pub assessment: Assessment,
    /// The access part as it should be now. It is never taken from an earlier plan, which may have
    /// a grant that has been revoked, and it does not wait for the rest of an edit.
    pub access: Option<Access>,
    /// The same goes for these.
    pub origins: &'a [String],
    /// Who has joined as each site, which does not wait for an edit either.
    pub sites: Option<&'a BTreeMap<String, SiteStatus>>,
    /// What clusters have given to exposed brokers, by the brokers' names.
    pub addresses: Option<&'a BTreeMap<String, String>>,
}

impl<'a> History<'a> {
    /// The history that `observed` shows, with every link taken as healthy and no access rules.
    pub fn of(observed: &'a Observed, saved: Option<&'a Plan>) -> Self {
        // A site has no say in the plan or its epoch.
        let known = saved.into_iter().chain(observed.sent.as_deref()).flat_map(|it| &it.brokers);
        let remote = BTreeSet::from_iter(known.filter(|it| !it.site.is_empty()).map(|it| &it.name));
        let local = observed.replicas.iter().filter(|(name, _)| !remote.contains(name));
        let local = local.flat_map(|(_, group)| group.values());
        let brought = local.clone().filter_map(|replica| replica.brought.as_deref());
        Self {
            saved,
            in_force: brought.chain(observed.sent.as_deref()).collect(),
            highest_epoch: local.map(|replica| replica.epoch).max().unwrap_or(0),
            reports: Some(&observed.brokers),
            progress: Some(&observed.progress),
            sites: Some(&observed.sites),
            addresses: Some(&observed.addresses),
            ..Self::default()
        }
    }

    pub(super) fn report(&self, broker: &str) -> Option<&'a ReplicaReport> {
        self.reports?.get(broker)
    }

    pub(super) fn holdings(&self, plan: &Plan, broker: u32) -> Option<&'a Holdings> {
        self.report(broker_name(plan, broker)?)?.holdings.as_ref()
    }

    pub(super) fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.saved.into_iter().chain(self.in_force.iter().copied())
    }

    /// The plan to start from. Its encoding breaks ties, so the order of reports does not matter.
    pub(crate) fn latest(&self) -> Option<&Plan> {
        let epoch = self.plans().map(|plan| plan.epoch).max()?;
        let in_force = self.in_force.iter().copied().filter(|plan| plan.epoch == epoch);
        in_force.max_by_key(|plan| (Some(*plan) != self.saved, plan.encode_to_vec())).or(self.saved)
    }

    pub(super) fn add_progress(&self, plan: &mut Plan) {
        for broker in &mut plan.brokers {
            if let Some(known) = &mut broker.store
                && let Some(open) = self.progress.and_then(|it| it.get(&broker.name))
                && stores::is_same_opening(known, open)
            {
                known.committed = known.committed.max(open.committed);
            }
        }
    }

    /// Judges the stores that have been reported, and gives `plan` its epoch.
    pub(super) fn conclude(&self, mut plan: Plan) -> Plan {
        // A broker refuses a format that it does not know, and so ignores nothing in silence.
        let retains = plan.rules.iter().any(|it| it.retain.is_some() || it.keep_last == Some(true));
        let next = plan.moving.as_ref().and_then(|it| it.to.as_ref()?.partitioning.as_ref());
        let has_partitions = plan.partitioning.as_ref().or(next).is_some();
        plan.format = match self.access {
            _ if retains || has_partitions || !plan.sites.is_empty() => PLAN_FORMAT,
            Some(_) => ACCESS_PLAN_FORMAT,
            None => OPEN_PLAN_FORMAT,
        };
        plan.access.clone_from(&self.access);
        plan.origins = self.origins.into();
        for site in &mut plan.sites {
            let status = self.sites.and_then(|sites| sites.get(&site.name));
            site.member = status.map_or(site.member, |status| status.member);
        }
        plan.brokers
            .iter_mut()
            .for_each(|it| it.cut_off = self.assessment.cut_off.contains(&it.name));
        let reported = |name: &str| self.report(name)?.store.as_ref();
        let has_news = plan.brokers.iter().any(|broker| {
            reported(&broker.name)
                .is_some_and(|it| Some(stores::judge_broker(&plan, broker, it)) != broker.store)
        });
        // Brokers take only higher epochs, so one epoch must never stand for two plans.
        let contested = self.plans().any(|other| other.epoch == plan.epoch && *other != plan);
        if plan.epoch == 0 || has_news || contested || self.highest_epoch > plan.epoch {
            plan.epoch = plan.epoch.max(self.highest_epoch).saturating_add(1);
            self.add_progress(&mut plan);
            stores::judge_all(&mut plan, reported);
        }
        plan
    }
}
