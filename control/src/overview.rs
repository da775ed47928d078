//! What the operator tells `doctor` and `topology`: above all how sites stand, and what a person
//! must do about them.
//!
//! No text here has an age in it: the operator writes its status anew for each new text.

use std::time::SystemTime;

use spanmq_api::{
    internal::v1::{Overview, Plan, PlannedBroker, PlannedSite},
    v1::{Cause, Finding, SiteInfo, SiteState},
};

use crate::{
    manifest::printable,
    observed::{Observed, ReplicaReport, STRANDED},
    plan::{is_switching, may_hold_messages},
};

fn finding(cause: Cause, site: &str, problem: String, fix: String) -> Finding {
    Finding { cause: cause.into(), site: site.into(), problem, fix, ..Finding::default() }
}

fn when(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// Why a broker of a removed site cannot leave the plan without a person, if that is so.
pub(crate) fn held_after_removal(
    plan: &Plan,
    broker: &PlannedBroker,
    report: Option<&ReplicaReport>,
) -> Option<Finding> {
    let PlannedBroker { name, site, .. } = broker;
    if !plan.is_removed(site) || broker.forgotten || broker.store.is_none() {
        return None;
    }
    let holds = match report {
        None if may_hold_messages(plan, broker) => "is not heard, and may hold messages",
        None => return None,
        // Other sites read this too, so it names no queue.
        Some(report) => match report.holdings.as_ref()? {
            it if it.outbox_bytes > 0 => "still has messages in its outbox",
            it if it.stranded.is_some() => "still holds messages or durable subscriptions",
            _ if is_switching(plan, broker.id) => "has yet to finish a move",
            _ => return None,
        },
    };
    let problem = format!("site {site} has been removed, and its broker {name} {holds}");
    let fix = format!(
        "put it back in the manifest until it holds nothing, or accept the loss with \
         `spanmq forget {name}`"
    );
    Some(Finding { broker: name.clone(), ..finding(Cause::MoveStuck, site, problem, fix) })
}

impl Observed {
    /// What `spanmq doctor` cannot learn from the brokers. `blocked` says why an edit is stuck.
    pub fn overview(&self, plan: &Plan, blocked: Option<String>) -> Overview {
        // Nothing is known of the replicas of a site that is not attached.
        let is_seen =
            |site: &str| site.is_empty() || self.sites.get(site).is_some_and(|it| it.is_attached);
        let short = |broker: &PlannedBroker| {
            Some((broker.id, self.short_of_quorum(broker).filter(|_| is_seen(&broker.site))?))
        };
        let findings = self.site_findings(plan, SystemTime::now());
        let is_found = |why: &String| {
            findings.iter().any(|it| it.cause() == Cause::MoveStuck && why.starts_with(&it.problem))
        };
        let blocked = blocked.filter(|why| !is_found(why));
        let placed =
            self.sites.iter().filter(|(site, _)| is_seen(site)).flat_map(|(site, status)| {
                status
                    .brokers
                    .iter()
                    .filter(|it| plan.brokers_at(site).any(|own| own.name == it.name))
            });
        let stranded = self.faults(plan).into_iter().filter(|fault| fault.reason == STRANDED);
        Overview {
            epoch: plan.epoch,
            lost_quorums: plan.brokers.iter().filter_map(short).collect(),
            stuck: blocked.into_iter().chain(stranded.map(|fault| fault.message)).collect(),
            findings,
            brokers: placed.cloned().collect(),
            sites: self.site_infos(plan),
        }
    }

    pub fn site_infos(&self, plan: &Plan) -> Vec<SiteInfo> {
        let info = |site: &PlannedSite| SiteInfo {
            name: site.name.clone(),
            state: self.site_state(site).into(),
            version: self.sites.get(&site.name).map(|it| it.version.clone()).unwrap_or_default(),
            is_leaf: !site.is_transit,
        };
        plan.sites.iter().map(info).collect()
    }

    fn site_state(&self, site: &PlannedSite) -> SiteState {
        let status = self.sites.get(&site.name);
        match status {
            _ if site.is_removed => SiteState::Removed,
            Some(it) if it.is_attached => SiteState::Attached,
            _ if status.map_or(site.member, |it| it.member) != 0 => SiteState::Away,
            Some(it) if it.invited_until.is_some() => SiteState::Invited,
            _ => SiteState::NotInvited,
        }
    }

    /// What the operator finds wrong with sites, and then what their own clusters show.
    pub fn site_findings(&self, plan: &Plan, now: SystemTime) -> Vec<Finding> {
        let held = |it: &PlannedBroker| held_after_removal(plan, it, self.brokers.get(&it.name));
        let shown = plan.sites.iter().filter(|site| !site.is_removed).flat_map(|site| {
            let status = self.sites.get(&site.name).filter(|it| it.is_attached);
            let findings = status.into_iter().flat_map(|it| &it.findings);
            findings.map(|it| Finding { site: site.name.clone(), ..it.clone() })
        });
        (plan.brokers.iter().filter_map(|broker| self.lacks_address(plan, broker)))
            .chain(plan.sites.iter().filter_map(|site| self.absence(plan, site, now)))
            .chain(plan.brokers.iter().filter_map(held))
            .chain(shown)
            .collect()
    }

    /// A site's cluster has no address to give before the site has joined.
    fn lacks_address(&self, plan: &Plan, broker: &PlannedBroker) -> Option<Finding> {
        let PlannedBroker { id, name, site, .. } = broker;
        let is_here = site.is_empty() || self.sites.get(site).is_some_and(|it| it.is_attached);
        if !is_here || !broker.exposed_address.is_empty() {
            return None;
        }
        let diallers = plan.bridges.iter().chain(&plan.standby).filter(|link| link.to == *id);
        let mut diallers =
            diallers.flat_map(|link| plan.brokers.iter().find(|it| it.id == link.from));
        diallers.any(|it| it.site != *site).then(|| {
            let problem = format!(
                "broker {name} is exposed and has no address yet, so no other site can dial it"
            );
            let fix = "see why its Service has no load balancer, or set `expose.host`".into();
            Finding { broker: name.clone(), ..finding(Cause::SiteUnreachable, site, problem, fix) }
        })
    }

    fn absence(&self, plan: &Plan, site: &PlannedSite, now: SystemTime) -> Option<Finding> {
        let (name, status) = (&site.name, self.sites.get(&site.name));
        let refusal = status.and_then(|it| it.problem.as_deref()).map(printable);
        let until = status.and_then(|it| it.invited_until);
        let use_it = "use it there, with `spanmq join` or `kubectl apply`";
        let invite = format!("run `spanmq invite {name}`, and {use_it}");
        let (cause, problem, fix) = match (self.site_state(site), until) {
            (SiteState::Attached, _) => {
                let problem = format!("site {name} is attached, and has a problem: {}", refusal?);
                let fix = "see the log of its `spanmq join` or its operator".into();
                return Some(finding(Cause::SiteUnreachable, name, problem, fix));
            }
            (SiteState::NotInvited, _) => {
                (Cause::SiteNotJoined, format!("site {name} has not been invited"), invite)
            }
            (SiteState::Invited, Some(until)) if until <= now => {
                let problem = format!("site {name} has not joined, and its invitation expired at");
                (Cause::SiteNotJoined, format!("{problem} {}", when(until)), invite)
            }
            (SiteState::Invited, Some(until)) => (
                Cause::SiteNotJoined,
                format!("site {name} has been invited, and has not joined"),
                format!("its invitation lasts until {}: {use_it}", when(until)),
            ),
            (SiteState::Away, _) => {
                let since = status.and_then(|it| it.since).map(when);
                let since = since.unwrap_or_else(|| "the operator started".into());
                let is_bridged = plan.brokers_at(name).any(|it| self.is_reached(plan, it));
                let (problem, or_else) = if is_bridged {
                    let what = "its traffic goes on, but it gets no plans or certificates";
                    (
                        format!("site {name} has not reached the operator since {since}: {what}"),
                        String::new(),
                    )
                } else {
                    let or_else =
                        format!("; if it is lost for good, run `spanmq invite {name} --replace`");
                    (format!("site {name} has been away since {since}"), or_else)
                };
                let gateway = site.gateways.first().map_or("an exposed broker", String::as_str);
                let fix = format!(
                    "see that its `spanmq join` or its operator runs, and reaches {gateway}{or_else}"
                );
                (Cause::SiteUnreachable, problem, fix)
            }
            _ => return None,
        };
        let refused = refusal.map(|why| format!("; it was last refused: {why}"));
        Some(finding(cause, name, problem + &refused.unwrap_or_default(), fix))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;
    use spanmq_api::internal::v1::{Holdings, KnownStore, OpenStore};

    use super::*;
    use crate::{
        manifest::Network,
        observed::{SiteStatus, unreplicated},
        planner::{History, decide},
    };

    fn plan(host: Option<&str>) -> Plan {
        let till = json!({"name": "till", "site": "shop", "replicas": 3});
        let spec = json!({"brokers": [{"name": "hub", "expose": {"host": host}}, till]});
        let network = Network::check("default", "demo", &spec).unwrap();
        let mut plan = decide(&network, &History::default(), |_, _| Default::default()).0;
        plan.brokers.iter_mut().for_each(|it| it.store = Some(KnownStore::default()));
        plan
    }

    fn with_hub(plan: &Plan, unreachable: Vec<u32>) -> Observed {
        let mut observed = Observed::default();
        let report = ReplicaReport {
            state: unreplicated(),
            epoch: plan.epoch,
            store: Some(OpenStore::default()),
            reachable: 1 - unreachable.len() as u32,
            unreachable,
            ..ReplicaReport::default()
        };
        observed.record("hub", report);
        observed
    }

    #[test]
    fn each_state_of_a_site_has_its_words_and_its_fix() {
        let (plan, at) =
            (plan(Some("mq")), |hours| Some(SystemTime::UNIX_EPOCH + Duration::from_hours(hours)));
        let found = |status: SiteStatus, lost: &[u32]| {
            let mut observed = with_hub(&plan, lost.into());
            observed.sites.insert("shop".into(), status);
            let findings = observed.site_findings(&plan, at(2).unwrap());
            let texts = findings.iter().map(|it| format!(" {}: {}", it.problem, it.fix));
            format!("{:?}{}", observed.site_infos(&plan)[0].state(), String::from_iter(texts))
        };
        let invited = |hours| SiteStatus { invited_until: at(hours), ..SiteStatus::default() };
        let away = SiteStatus { member: 7, since: at(1), ..SiteStatus::default() };
        let attached = SiteStatus { is_attached: true, ..away.clone() };
        let refused = SiteStatus { problem: Some("it is too old".into()), ..away.clone() };
        assert_eq!(found(attached, &[]), "Attached");
        for (found, start) in [
            (
                found(SiteStatus::default(), &[2]),
                "NotInvited site shop has not been invited: run `spanmq invite shop`",
            ),
            (
                found(invited(3), &[2]),
                "Invited site shop has been invited, and has not joined: its invitation lasts until 1970-01-01T03:00:00Z",
            ),
            (
                found(invited(1), &[2]),
                "Invited site shop has not joined, and its invitation expired at 1970-01-01T01:00:00Z: run",
            ),
            (
                found(away.clone(), &[2]),
                "Away site shop has been away since 1970-01-01T01:00:00Z: see that its `spanmq join` or its operator runs, and reaches mq:7400; if",
            ),
            (
                found(away, &[]),
                "Away site shop has not reached the operator since 1970-01-01T01:00:00Z: its traffic goes on",
            ),
            (
                found(refused, &[2]),
                "Away site shop has been away since 1970-01-01T01:00:00Z; it was last refused: it is too old",
            ),
        ] {
            assert!(found.starts_with(start), "{found}");
        }
    }

    #[test]
    fn a_site_that_is_away_unsettles_nothing_and_has_lost_no_quorum() {
        let plan = plan(None);
        let observed = with_hub(&plan, vec![2]);
        assert!(observed.is_settled(&plan) && !observed.is_settled_everywhere(&plan));
        let overview = observed.overview(&plan, None);
        assert!(overview.lost_quorums.is_empty());
        assert!(
            overview.findings[0].problem.starts_with("broker hub is exposed and has no address")
        );
    }

    #[test]
    fn what_a_removed_site_holds_is_said_once() {
        let (mut plan, mut observed) = (plan(Some("mq")), Observed::default());
        plan.sites[0].is_removed = true;
        let holdings = Some(Holdings { outbox_bytes: 9, ..Holdings::default() });
        observed.record(
            "till",
            ReplicaReport { state: unreplicated(), holdings, ..Default::default() },
        );
        let problem =
            "site shop has been removed, and its broker till still has messages in its outbox";
        let overview = observed.overview(&plan, Some(format!("{problem}: put it back")));
        assert_eq!(Vec::from_iter(overview.findings.iter().map(|it| &it.problem)), [problem]);
        assert!(overview.stuck.is_empty());
    }
}
