//! What a pass over a network starts from.

use kube::{ResourceExt, api::DynamicObject};
use spanmq_api::internal::v1::{Access, Plan};
use spanmq_control::{
    manifest::{Network, PAUSED_ANNOTATION, RECOVERED_PLAN_ANNOTATION},
    plan_loop::Proposal,
    saved_plan::{self, BadPlan},
};

use crate::{
    api::Kind,
    children, local,
    nodes::Nodes,
    owner::Owner,
    plan_store::{self, PlanStore},
    pods::Pods,
    site::Standing,
    status::Cause,
};

/// A `BrokerNetwork` and what belongs to it, as they were read.
pub struct Reading<'a> {
    pub object: &'a DynamicObject,
    pub owner: Owner,
    pub saved: Option<Plan>,
    /// A later release wrote the saved plan, which must never be written over.
    pub has_newer_plan: bool,
    /// Why no spec can be carried out, whatever it says.
    pub refusal: Option<Cause>,
    pub is_paused: bool,
    pub pods: Pods,
    pub claims: Vec<DynamicObject>,
    pub nodes: Nodes,
}

/// A reading, and what it asks for.
pub struct Input<'a> {
    pub reading: Reading<'a>,
    pub network: Result<Network, Cause>,
    pub access: Access,
    /// Names the users that cannot log in for want of a password.
    pub unusable_passwords: Option<Cause>,
    /// `None` in the first cluster.
    pub standing: Option<Standing>,
}

impl<'a> Reading<'a> {
    pub async fn of(
        object: &'a DynamicObject,
        owner: Owner,
        store: &PlanStore,
        nodes: Nodes,
    ) -> kube::Result<Self> {
        let (pods, claims) =
            tokio::try_join!(owner.list(Kind::Pod), owner.list(Kind::PersistentVolumeClaim))?;
        let mut pods = Pods::of(&owner.name, &pods);
        if nodes.is_some() {
            children::note_lost_nodes(&owner, &claims, &mut pods).await?;
        }
        let (saved, newer) = saved_plan(object, &owner, store);
        let paused = object.annotations().get(PAUSED_ANNOTATION).map_or(Ok(false), |it| it.parse());
        let bad_pause =
            || Cause("InvalidSpec", format!("{PAUSED_ANNOTATION} must be true or false"));
        let (has_newer_plan, is_paused) = (newer.is_some(), paused == Ok(true));
        let refusal = newer.or(paused.is_err().then(bad_pause));
        Ok(Self { object, owner, saved, has_newer_plan, refusal, is_paused, pods, claims, nodes })
    }

    pub fn annotation(&self, name: &str) -> Option<&'a str> {
        self.object.annotations().get(name).map(String::as_str)
    }

    /// Lets a plan that a person has brought from a site stand in for a missing one. If it will not
    /// do, nothing is planned: a first plan would be saved, and the chance gone.
    pub fn recover(&mut self) {
        let text = self.annotation(RECOVERED_PLAN_ANNOTATION);
        let Some(text) = text.filter(|_| self.saved.is_none() && !self.has_newer_plan) else {
            return;
        };
        // A second cluster's Secret has it zipped.
        let unzipped = plan_store::decode(text.trim()).map(|plan| saved_plan::encode(&plan));
        match saved_plan::recover(unzipped.as_deref().unwrap_or(text), &self.owner.id()) {
            Ok(plan) => self.saved = Some(plan),
            Err(why) => self.refusal = Some(Cause("InvalidSpec", why.to_string())),
        }
    }
}

impl Input<'_> {
    /// Empty in the first cluster.
    pub fn site(&self) -> &str {
        self.standing.as_ref().map_or("", |standing| &standing.site)
    }

    /// What this cluster runs of `whole`.
    pub fn part_of(&self, whole: &Proposal) -> Proposal {
        let mut part = local::part_of(whole, self.site());
        if self.standing.as_ref().is_some_and(|standing| !standing.is_attached()) {
            local::judge_stores(&mut part);
        }
        // What a removed site holds is not stranded by a move, and the removal says what to do.
        if self.removal(whole).is_some() {
            part.observed.brokers.values_mut().for_each(|report| report.holdings = None);
        }
        part
    }

    /// `None` unless this cluster is a site that the manifest no longer has.
    pub fn removal(&self, whole: &Proposal) -> Option<Cause> {
        self.standing.as_ref()?.removal(whole.plan.as_ref()?)
    }
}

/// The newer of the plans in the Secret and, from an earlier release, in the status. With it comes
/// the error, if a later release wrote either.
fn saved_plan(
    object: &DynamicObject,
    owner: &Owner,
    store: &PlanStore,
) -> (Option<Plan>, Option<Cause>) {
    let in_status = saved_plan::decode(object.data["status"]["plan"].as_str().unwrap_or_default());
    let both = [&in_status, &store.plan];
    let newer =
        both.iter().find_map(|it| it.as_ref().err().filter(|it| matches!(it, BadPlan::Newer(_))));
    // A status that was copied from another network holds that one's plan.
    let own = both.into_iter().flatten().filter(|plan| plan.network == owner.id());
    (
        own.max_by_key(|plan| plan.epoch).cloned(),
        newer.map(|error| Cause("NewerPlan", error.to_string())),
    )
}
