//! What the first cluster's status says of the other sites, and a second cluster's of the first.
//! None of it bears on `Ready`. No IO.

use std::collections::BTreeMap;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use spanmq_api::{internal::v1::Plan, v1::SiteInfo};
use spanmq_control::{manifest::printable, observed::Observed};

use super::{
    Cause,
    conditions::{links_down, next_condition},
    network::Status,
    replicas::Place,
    site_status::{SiteState, SiteStatus},
};

const SITES_READY: &str = "SitesReady";
const ATTACHED: &str = "Attached";

impl Status {
    /// `plan` and `observed` are of the whole network, and `old` is the status that this follows.
    pub fn add_sites(&mut self, old: &Self, plan: &Plan, observed: &Observed, now: Timestamp) {
        let describe = |info: SiteInfo| {
            let (state, before) = (info.state().into(), old.sites.get(&info.name));
            let problem = observed.sites.get(&info.name).and_then(|it| it.problem.as_deref());
            // An operator that has just started has heard nothing of a site that is away.
            let version = Some(printable(&info.version)).filter(|it| !it.is_empty());
            let status = SiteStatus {
                state,
                since: before
                    .filter(|it| it.state == state)
                    .map_or(Time(now), |it| it.since.clone()),
                version: version.or(before.map(|it| it.version.clone())).unwrap_or_default(),
                leaf: info.is_leaf,
                problem: printable(problem.unwrap_or_default()),
            };
            (info.name, status)
        };
        self.sites = observed.site_infos(plan).into_iter().map(describe).collect();
        self.sites_attached.clear();
        if self.sites.is_empty() {
            return;
        }
        let attached = self.sites_that_are(&[SiteState::Attached]).len();
        self.sites_attached = format!("{attached}/{}", self.sites.len());
        self.add_places(observed);
        self.add_problems(&observed.site_findings(plan, now.into()));

        let fault = observed.faults(plan).into_iter().next().map(|it| Cause(it.reason, it.message));
        let verdict = match fault.clone().or_else(|| self.site_outage(plan, observed)) {
            Some(cause) => (false, cause),
            None => (true, Cause("SitesUp", "every site is attached and bridged".into())),
        };
        self.set_condition(old, SITES_READY, verdict, now);
        if let Some(fault) = fault.filter(|_| !self.holds("Degraded")) {
            self.set_condition(old, "Degraded", (true, fault), now);
        }
    }

    /// For a second cluster. With no verdict, that of `old` stands.
    pub fn add_attachment(&mut self, old: &Self, verdict: Option<(bool, Cause)>, now: Timestamp) {
        match verdict {
            Some(verdict) => self.set_condition(old, ATTACHED, verdict, now),
            None => self.conditions.extend(old.condition(ATTACHED).cloned()),
        }
    }

    fn set_condition(&mut self, old: &Self, kind: &str, verdict: (bool, Cause), now: Timestamp) {
        let next = next_condition(&old.conditions, kind, verdict, self.observed_generation, now);
        match self.conditions.iter_mut().find(|it| it.type_ == kind) {
            Some(condition) => *condition = next,
            None => self.conditions.push(next),
        }
    }

    fn holds(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
    }

    /// The sites whose state is new since `old`, by that state. Those that are gone count as removed.
    pub(super) fn sites_changed_since(&self, old: &Self) -> BTreeMap<SiteState, Vec<String>> {
        let (mut changed, state) = (BTreeMap::<_, Vec<_>>::new(), |of: &Self, name: &str| {
            of.sites.get(name).map_or(SiteState::Removed, |site| site.state)
        });
        let gone = old.sites.keys().filter(|name| !self.sites.contains_key(*name));
        for name in self.sites.keys().chain(gone).filter(|it| state(self, it) != state(old, it)) {
            changed.entry(state(self, name)).or_default().push(name.clone());
        }
        changed
    }

    fn sites_that_are(&self, states: &[SiteState]) -> Vec<String> {
        let sites = self.sites.iter().filter(|(_, site)| states.contains(&site.state));
        sites.map(|(name, _)| name.clone()).collect()
    }

    /// The first thing that keeps a site from being part of the network.
    fn site_outage(&self, plan: &Plan, observed: &Observed) -> Option<Cause> {
        let is_awaited = |site: &str| !site.is_empty() && !plan.is_removed(site);
        let awaited = || plan.brokers.iter().filter(|broker| is_awaited(&broker.site));
        let unready = awaited().filter(|it| !observed.is_current(plan, &it.name));
        let unready = Vec::from_iter(unready.map(|broker| broker.name.clone()));
        let mut bridges = observed.tree(plan);
        bridges.retain(|link| awaited().any(|broker| link.peer_of(broker.id).is_some()));
        let is_needed =
            |id: &u32| plan.brokers.iter().any(|it| it.id == *id && !plan.is_removed(&it.site));
        let staying = plan.brokers.iter().filter(|it| !plan.is_removed(&it.site));
        let mut reports = staying.filter_map(|it| observed.brokers.get(&it.name));
        let is_joined =
            reports.all(|it| it.store.is_some() && !it.unreachable.iter().any(is_needed));
        let new = self.sites_that_are(&[SiteState::NotInvited, SiteState::Invited]);
        Cause::listing("SitesAway", "not heard", &self.sites_that_are(&[SiteState::Away]))
            .or_else(|| Cause::listing("SitesNotJoined", "yet to join, with `spanmq invite`", &new))
            .or_else(|| Cause::listing("BrokersNotReady", "waiting for brokers", &unready))
            .or_else(|| {
                Cause::listing(
                    "BridgesDown",
                    "waiting for bridges",
                    &links_down(plan, &bridges, observed),
                )
            })
            .or_else(|| (!is_joined).then(Cause::connecting))
    }

    /// Where the replicas of other clusters run, as those say.
    fn add_places(&mut self, observed: &Observed) {
        for (site, info) in observed
            .sites
            .iter()
            .flat_map(|(name, it)| it.brokers.iter().map(move |info| (name, info)))
        {
            let Some(broker) = self.brokers.get_mut(&info.name).filter(|it| it.site == *site)
            else {
                continue;
            };
            let mut places = info.members.iter().map(|member| Place {
                node: Some(printable(&member.node)).filter(|node| !node.is_empty()),
                started_at: None,
                restarts: Some(member.restarts).filter(|count| *count > 0),
            });
            if broker.replicas.is_empty() {
                broker.place = places.next().unwrap_or_default();
            }
            broker.replicas.iter_mut().zip(places).for_each(|(it, place)| it.place = place);
        }
    }
}
