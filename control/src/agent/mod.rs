//! A site's agent, which stands in for the operator there. The site's brokers attach to its control
//! server. It passes their reports to the first cluster, and brings back their plan and certificates.
//!
//! A platform calls [`Agent::update`] whenever its server says that the network has changed.

mod state;
#[cfg(test)]
mod tests;
mod uplink;

use std::{collections::BTreeMap, time::SystemTime};

use serde_json::Value;
use spanmq_api::internal::v1::{Assignment, Issuer, JoinRequest, Plan};
use spanmq_tls::{Credentials, certificate_digest, fingerprint};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub use self::uplink::Link;
use self::{
    state::{AGENT, Contact, State},
    uplink::{Inbound, Outbound, Uplink},
};
use crate::{
    manifest::Network,
    pki::{self, Files, Inventory, Location, NewKey, PemPair, StoredDigest},
    plan::replica_count,
    saved_plan,
    server::ControlServer,
    sites::Invitation,
};

/// Dropping it closes its connections.
pub struct Agent {
    server: ControlServer,
    network: String,
    /// Random, to tell this agent from one with a copy of its key.
    instance: u64,
    joining: Option<Task>,
    attached: Option<(Task, watch::Sender<Outbound>)>,
    /// Keys that wait for their certificates, by their holders.
    new_keys: BTreeMap<String, NewKey>,
}

/// A connection with one key.
struct Task {
    key: PemPair,
    inbound: watch::Receiver<Inbound>,
    _handle: AbortOnDropHandle<()>,
}

pub enum Step {
    /// Make these in order, and then ask for another update. It is safe to stop after any.
    Write(Vec<(Location, Files)>),
    Done(Box<View>),
}

/// What a site is to run, and how it stands.
pub struct View {
    pub site: String,
    pub has_joined: bool,
    /// The site's part of the manifest, as it came and as it was checked. `None` until it has come.
    pub spec: Option<Value>,
    pub network: Option<Network>,
    /// For [`PlanLoop::follow`](crate::plan_loop::PlanLoop::follow). `None` until one has come in this run.
    pub plan: Option<Plan>,
    pub link: Link,
    /// How an invitation fares that has not been taken yet.
    pub joining: Option<Link>,
    /// Why something that has come is not used.
    pub problem: Option<String>,
}

impl Agent {
    /// `network` is `NAMESPACE/NAME`.
    pub fn new(server: &ControlServer, network: String) -> Self {
        let (server, instance) = (server.clone(), fastrand::u64(..));
        Self { server, network, instance, joining: None, attached: None, new_keys: BTreeMap::new() }
    }

    /// The network of the site whose files these are, if it has joined one.
    pub fn joined_network(inventory: &Inventory) -> Result<Option<String>, String> {
        let state = State::read(inventory.0.get(&Location::Agent))?;
        Ok(state.filter(|it| it.member.is_some()).map(|it| it.network))
    }

    /// All that there is to read, given an inventory that has [`Location::Agent`].
    pub fn locations(inventory: &Inventory) -> Vec<Location> {
        let state =
            State::read(inventory.0.get(&Location::Agent)).ok().flatten().unwrap_or_default();
        let brokers = state.brokers().map(|(name, _)| Location::Broker(name.clone()));
        [Location::Agent, Location::Bundle].into_iter().chain(brokers).collect()
    }

    /// Takes the next step. An invitation that this site has used before is ignored. An error is
    /// for a person to put right.
    pub fn update(
        &mut self,
        inventory: &Inventory,
        invitation: Option<&Invitation>,
        saved: Option<&Plan>,
        now: SystemTime,
    ) -> Result<Step, String> {
        let held = State::read(inventory.0.get(&Location::Agent))?;
        let mut state = self.with_invitation(held, invitation)?;
        let inbound = self.hear(&mut state);
        let (mut problem, mut is_certified) = (None, false);
        if let Some(assignment) = &inbound.assignment {
            problem = take_assignment(&mut state, assignment).err();
            match self.take_certificates(&mut state, assignment, now) {
                Ok(is_whole) => is_certified = is_whole,
                Err(why) => problem = Some(why),
            }
        }
        let mut writes = state.files();
        writes.retain(|(location, files)| inventory.0.get(location) != Some(files));
        // The brokers' files are only made from a state that has been stored, and read again.
        if writes.first().is_some_and(|it| it.0 == Location::Agent) {
            writes.truncate(1);
        }
        if !writes.is_empty() {
            return Ok(Step::Write(writes));
        }

        let own = state.certificates.get(AGENT);
        if let Some(Ok(credentials)) =
            own.map(|it| Credentials::new(&it.certificate, &it.key, &state.cas))
        {
            self.server.set_credentials(credentials);
        }
        self.keep_joining(&state, invitation, saved);
        self.keep_attached(&state, inbound.assignment.as_ref(), is_certified);
        // No broker may start without its files.
        let has_files = |plan: &Plan| {
            own.is_some()
                && plan.brokers_at(&state.site).all(|it| state.certificates.contains_key(&it.name))
        };
        let plan = inbound.assignment.and_then(|it| it.plan);
        Ok(Step::Done(Box::new(View {
            plan: plan.filter(|plan| check_plan(&state, plan).is_ok() && has_files(plan)),
            network: state.spec.as_ref().and_then(|spec| check_spec(&state, spec).ok()),
            has_joined: state.member.is_some(),
            link: state.dismissal.map_or(inbound.link, Link::Dismissed),
            joining: self.joining.as_ref().map(|task| task.inbound.borrow().link.clone()),
            site: state.site,
            spec: state.spec,
            problem,
        })))
    }

    /// Makes a key for an invitation that is new.
    fn with_invitation(
        &self,
        held: Option<State>,
        invitation: Option<&Invitation>,
    ) -> Result<State, String> {
        let (joined, applicant) = match held {
            Some(state) if state.member.is_none() => (None, state.applicant),
            Some(state) => (Some(state.clone()), state.applicant),
            None => (None, None),
        };
        let Some(invitation) = invitation else {
            let state = joined.ok_or("the site has not joined yet, and has no invitation")?;
            return Ok(state);
        };
        let Invitation { network, site, .. } = invitation;
        if *network != self.network {
            return Err(format!(
                "the invitation is for another network: {network}, and not {}",
                self.network
            ));
        }
        let fresh = || State { network: network.clone(), site: site.clone(), ..State::default() };
        let state = joined.unwrap_or_else(fresh);
        if state.site != *site {
            return Err(format!(
                "the invitation is for site {site}, and this is site {}",
                state.site
            ));
        }
        let applicant = match applicant.filter(|it| it.is_for(invitation)) {
            _ if state.member.as_ref().is_some_and(|it| it.is_for(invitation)) => None,
            Some(applicant) => Some(applicant),
            None => Some(Contact {
                invitation: StoredDigest(invitation.digest()),
                key: pki::self_signed().map_err(|error| error.to_string())?,
                ca: StoredDigest(invitation.ca),
                gateways: invitation.gateways.clone(),
            }),
        };
        Ok(State { applicant, ..state })
    }

    /// What has come for the site's key, once that has been brought up to date.
    fn hear(&self, state: &mut State) -> Inbound {
        let heard = |task: Option<&Task>, contact: &Option<Contact>| {
            let task = task.filter(|task| contact.as_ref().is_some_and(|it| it.key == task.key));
            task.map(|task| task.inbound.borrow().clone()).unwrap_or_default()
        };
        if heard(self.joining.as_ref(), &state.applicant).link == Link::Attached {
            (state.member, state.dismissal) = (state.applicant.take(), None);
        }
        let inbound = heard(self.attached.as_ref().map(|it| &it.0), &state.member);
        if let Link::Dismissed(why) = &inbound.link {
            state.dismissal = Some(why.clone());
        }
        inbound
    }

    /// Takes the certificates that have come, and makes keys for those that are due. Says whether
    /// none is.
    fn take_certificates(
        &mut self,
        state: &mut State,
        assignment: &Assignment,
        now: SystemTime,
    ) -> Result<bool, String> {
        let Some(Issuer { cas, signer, names }) = &assignment.issuer else { return Ok(false) };
        let mut outcome = Ok(true);
        state.cas.clone_from(cas);
        state.certificates.retain(|holder, _| names.contains_key(holder));
        self.new_keys.retain(|holder, _| names.contains_key(holder));
        for (holder, names) in names {
            let will_do = |pair: &PemPair| pki::will_do(pair, signer, &names.names, now);
            if state.certificates.get(holder).is_some_and(will_do) {
                self.new_keys.remove(holder);
                continue;
            }
            let key = match self.new_keys.remove(holder) {
                Some(key) => key,
                None => NewKey::generate().map_err(|error| error.to_string())?,
            };
            let signed = assignment.certificates.get(holder).and_then(|it| key.pair_with(it));
            // It is kept until the pair has been stored, as that may fail.
            self.new_keys.insert(holder.clone(), key);
            match signed {
                Some(pair) if will_do(&pair) => _ = state.certificates.insert(holder.clone(), pair),
                Some(_) => {
                    outcome = Err("a new certificate is not valid here: check the clock".into())
                }
                None => outcome = outcome.map(|_| false),
            }
        }
        outcome
    }

    fn spawn<F>(&self, contact: &Contact, run: impl FnOnce(Uplink) -> F) -> Task
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, inbound) = watch::channel(Inbound::default());
        let uplink =
            Uplink { server: self.server.clone(), network: self.network.clone(), inbound: sender };
        Task {
            key: contact.key.clone(),
            inbound,
            _handle: AbortOnDropHandle::new(tokio::spawn(run(uplink))),
        }
    }

    fn keep_joining(
        &mut self,
        state: &State,
        invitation: Option<&Invitation>,
        saved: Option<&Plan>,
    ) {
        let Some((contact, invitation)) = state.applicant.as_ref().zip(invitation) else {
            self.joining = None;
            return;
        };
        if self.joining.as_ref().is_none_or(|task| task.key != contact.key) {
            let (site, secret) = (state.site.clone(), invitation.secret.clone().into());
            let request = JoinRequest { site, secret, epoch: saved.map_or(0, |plan| plan.epoch) };
            self.joining =
                Some(self.spawn(contact, |uplink| uplink.join(contact.clone(), request)));
        }
    }

    fn keep_attached(
        &mut self,
        state: &State,
        assignment: Option<&Assignment>,
        is_certified: bool,
    ) {
        let Some(contact) = state.member.as_ref().filter(|_| state.dismissal.is_none()) else {
            self.attached = None;
            return;
        };
        let issuer = assignment.and_then(|it| it.issuer.as_ref()).filter(|_| is_certified);
        let planned = assignment.and_then(|it| it.plan.as_ref()).into_iter();
        let files = planned.flat_map(|plan| plan.brokers_at(&state.site)).filter_map(|broker| {
            let files = fingerprint(&state.certificates.get(&broker.name)?.certificate, &state.cas);
            Some((broker.name.clone(), (files, replica_count(broker))))
        });
        let outbound = Outbound {
            contact: contact.clone(),
            requests: self
                .new_keys
                .iter()
                .map(|(holder, key)| (holder.clone(), key.public().into()))
                .collect(),
            issuer: issuer.map_or(0, |it| fingerprint(&it.signer, &it.cas)),
            files: files.collect(),
        };
        match &self.attached {
            Some((task, sender)) if task.key == contact.key => {
                sender.send_if_modified(|old| std::mem::replace(old, outbound.clone()) != outbound);
            }
            _ => {
                let (sender, receiver) = watch::channel(outbound);
                let task = self.spawn(contact, |uplink| uplink.attach(receiver, self.instance));
                self.attached = Some((task, sender));
            }
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.server.set_uplink(&self.network, None);
    }
}

/// Notes how to find the operator from now on, and the site's part of the manifest.
fn take_assignment(state: &mut State, assignment: &Assignment) -> Result<(), String> {
    let site = assignment.plan.as_ref().and_then(|plan| plan.site(&state.site));
    if let Some(member) = &mut state.member {
        let ca = assignment.issuer.as_ref().and_then(|it| certificate_digest(&it.signer));
        member.ca = ca.map_or(member.ca, StoredDigest);
        if let Some(site) = site.filter(|site| !site.gateways.is_empty()) {
            member.gateways.clone_from(&site.gateways);
        }
    }
    assignment.plan.iter().try_for_each(|plan| check_plan(state, plan))?;
    if !assignment.spec.is_empty() {
        let spec = serde_json::from_str(&assignment.spec).unwrap_or_default();
        check_spec(state, &spec)?;
        state.spec = Some(spec);
    }
    Ok(())
}

fn check_plan(state: &State, plan: &Plan) -> Result<(), String> {
    saved_plan::check(plan).map_err(|error| error.to_string())?;
    let is_ours = plan.network == state.network;
    is_ours.then_some(()).ok_or_else(|| "the plan is for another network".into())
}

fn check_spec(state: &State, spec: &Value) -> Result<Network, String> {
    let (namespace, name) = state.network.split_once('/').unwrap_or_default();
    let network = Network::check(namespace, name, spec).map_err(|problem| {
        format!("this release cannot run the site's part of the manifest, so upgrade it: {problem}")
    })?;
    Ok(network.at(&state.site))
}
