//! How a second cluster stands with the first, and what that means for its brokers. No IO.

use spanmq_api::internal::v1::Plan;
use spanmq_control::{
    agent::{Link, View},
    manifest::{JoiningSpec, Network},
    observed::Observed,
};

use super::attend::Site;
use crate::status::{Cause, Outstanding};

const JOINING: &str = "Joining";
const UNREACHABLE: &str = "Unreachable";

/// Whether a site that has nothing to run for this cause is on its way, and needs no person yet.
pub fn is_on_its_way(Cause(reason, _): &Cause) -> bool {
    [JOINING, UNREACHABLE].contains(reason)
}

pub struct Standing {
    /// Empty until an invitation has been read.
    pub site: String,
    /// The condition `Attached`. `None` during this operator's first try, when the last one stands.
    pub attached: Option<(bool, Cause)>,
    /// The first cluster has dismissed it, so its brokers must stop.
    pub is_shut_out: bool,
    /// Something to put right, which does not hinder what runs.
    trouble: Option<Cause>,
}

impl Site {
    /// How it stands, and what to run or why not. `plan` is the latest that it has.
    pub fn judge(
        &self,
        spec: Result<&JoiningSpec, &Cause>,
        plan: Option<&Plan>,
    ) -> (Standing, Result<Network, Cause>) {
        let view = match &self.view {
            Ok(view) => view,
            Err(cause) => {
                let cause = spec.err().or(self.bad_invitation.as_ref()).unwrap_or(cause);
                let (attached, site) = (Some((false, cause.clone())), String::new());
                let standing = Standing { site, attached, is_shut_out: false, trouble: None };
                return (standing, Err(cause.clone()));
            }
        };
        let refusal = self.bad_invitation.clone().or_else(|| match &view.joining {
            Some(Link::Refused(why)) => Some(Cause("InvitationRefused", why.clone())),
            _ => None,
        });
        let attached = attachment(view, refusal.as_ref());
        let is_shut_out = matches!(view.link, Link::Dismissed(_));
        let problem = view.problem.clone().map(|why| Cause("AssignmentRefused", why));
        let network = match (spec, view.network.clone().zip(plan), &attached) {
            (_, _, Some((false, cause))) if is_shut_out || !view.has_joined => Err(cause.clone()),
            (Err(cause), ..) => Err(cause.clone()),
            (_, None, _) => Err(problem.clone().unwrap_or_else(|| {
                Cause(JOINING, "waiting for the site's plan and certificates".into())
            })),
            (Ok(spec), Some((network, _)), _) => {
                network.adapted_to(spec).map_err(|it| Cause("InvalidSpec", it.to_string()))
            }
        };
        let (site, trouble) = (view.site.clone(), problem.or(refusal));
        (Standing { site, attached, is_shut_out, trouble }, network)
    }
}

/// `refusal` is that of an invitation.
fn attachment(view: &View, refusal: Option<&Cause>) -> Option<(bool, Cause)> {
    let unreachable = |why| Cause(UNREACHABLE, format!("cannot reach the first cluster: {why}"));
    let cause = match (&view.link, &view.joining, refusal) {
        (Link::Attached, ..) => {
            return Some((true, Cause("Attached", format!("attached as site {}", view.site))));
        }
        (Link::Dismissed(why), _, refusal) => {
            let also = refusal.map(|it| format!("; {}", it.1)).unwrap_or_default();
            Cause(
                "ShutOut",
                format!("{why}; its brokers are stopped, and their volumes stay{also}"),
            )
        }
        (.., Some(refusal)) => refusal.clone(),
        (Link::Copy(why), ..) => Cause("SiteClaimed", why.clone()),
        (_, Some(Link::Away(why)), _) | (Link::Away(why) | Link::Refused(why), ..) => {
            unreachable(why)
        }
        (Link::Dialling, ..) if view.has_joined => return None,
        (Link::Dialling, ..) => Cause(JOINING, "offering the invitation".into()),
    };
    Some((false, cause))
}

impl Standing {
    pub fn is_attached(&self) -> bool {
        self.attached.as_ref().is_some_and(|(holds, _)| *holds)
    }

    /// Why a site that the manifest no longer has is not ready, while its brokers still run.
    pub fn removal(&self, plan: &Plan) -> Option<Cause> {
        let message = format!(
            "the first cluster's manifest no longer has site {}, so its brokers take no messages; \
             what they hold stays on their volumes",
            self.site
        );
        plan.is_removed(&self.site).then_some(Cause("SiteRemoved", message))
    }

    /// A site that is attached waits for its bridge. One that is alone serves, and is degraded.
    pub fn add_to(&self, outstanding: &mut Outstanding, plan: &Plan, observed: &Observed) {
        let reaches_first = |lost: &[u32]| plan.brokers_at("").any(|it| !lost.contains(&it.id));
        let mut reports =
            plan.brokers_at(&self.site).filter_map(|it| observed.brokers.get(&it.name));
        let is_cut_off = reports.any(|it| it.reachable == 0 || !reaches_first(&it.unreachable));
        outstanding.shortfall = outstanding.shortfall.take().or(self.trouble.clone());
        if is_cut_off && self.is_attached() {
            let message = "waiting for a bridge toward the first cluster";
            outstanding.awaited.get_or_insert(Cause("BridgesDown", message.into()));
        } else if is_cut_off {
            let message = "it does not reach the first cluster, and serves alone";
            outstanding.shortfall.get_or_insert(Cause("CutOff", message.into()));
        }
    }
}
