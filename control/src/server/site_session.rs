//! One site's stream. A site is believed only about its own brokers, and never about the plan.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;
use prost::bytes::Bytes;
use spanmq_api::internal::v1::{Assignment, Issuer, Names, Plan, Report, SiteHello, SiteReport};
use spanmq_tls::{Digest, Identity, Membership};
use tokio::sync::watch;
use tonic::Status;

use super::{
    brokers::check_protocol,
    claims, reports,
    roster::{Attached, Roster},
    state::{NetworkEntry, State},
};
use crate::{
    observed::SiteStatus,
    pki::{Authority, exposed_host, names_of},
    plan::replica_count,
    sites::Standing,
};

/// Dropping it detaches the site, with its replicas.
pub struct SiteSession {
    state: Arc<Mutex<State>>,
    network: String,
    site: String,
    key: Digest,
    stream: u64,
    version: String,
    plans: watch::Receiver<Arc<Plan>>,
    news: watch::Receiver<()>,
    latest: SiteReport,
    /// What has been recorded of `latest`, by each replica's broker and number.
    recorded: BTreeMap<(String, u32), Report>,
    sent: Assignment,
    /// The requests that `sent` answers.
    signed: BTreeMap<String, Bytes>,
    is_due: bool,
}

/// The site whose key this is. Its agent tells the two refusals apart by their codes.
pub fn member_named(roster: &Roster, key: &Digest) -> Result<String, Status> {
    match roster.registry.standing(key) {
        Standing::Member(site) => Ok(site.into()),
        Standing::Dismissed(why) => Err(Status::permission_denied(why)),
        Standing::Unknown => Err(Status::unauthenticated(
            "the first cluster has no record of this site's key: invite the site again",
        )),
    }
}

impl SiteSession {
    pub fn admit(
        shared: Arc<Mutex<State>>,
        network: String,
        key: Digest,
        hello: &SiteHello,
    ) -> Result<Self, Status> {
        let mut state = shared.lock();
        let stream = state.next_stream();
        let (entry, roster) = state.with_sites(&network)?;
        let site = member_named(roster, &key)?;
        let (plans, status) =
            (entry.plans.subscribe(), entry.observed.sites.entry(site.clone()).or_default());
        let open = roster.streams.get(&site).filter(|it| it.key == key);
        if open.is_some_and(|it| it.instance != hello.instance) {
            return Err(Status::already_exists(format!(
                "another machine or cluster is attached as site {site}, with a copy of this one's \
                 key: stop one of them, or shut both out with `spanmq invite {site} --replace`"
            )));
        }
        if let Err(refusal) = check_protocol("site", &site, hello.protocol) {
            status.problem = Some(refusal.message().into());
            return Err(refusal);
        }
        (status.is_attached, status.since) = (true, Some(SystemTime::now()));
        roster.streams.insert(site.clone(), Attached { stream, instance: hello.instance, key });
        // An earlier stream of this site ends when it hears this.
        roster.news.send_replace(());
        let news = roster.news.subscribe();
        detach_replicas(entry, &site);
        state.mark_changed(&network);
        drop(state);
        let (version, (latest, recorded, sent, signed)) =
            (reports::version(&hello.version), Default::default());
        Ok(Self {
            state: shared,
            network,
            site,
            key,
            stream,
            version,
            plans,
            news,
            latest,
            recorded,
            sent,
            signed,
            is_due: true,
        })
    }

    fn current<'a>(
        &self,
        state: &'a mut State,
    ) -> Result<(&'a mut NetworkEntry, &'a mut Roster), Status> {
        let (entry, roster) = state.with_sites(&self.network)?;
        if roster.registry.key_of(&self.site) != Some(self.key) {
            member_named(roster, &self.key)?;
        }
        match roster.streams.get(&self.site) {
            Some(open) if open.stream == self.stream => Ok((entry, roster)),
            _ => Err(Status::unavailable("the site has attached again")),
        }
    }

    /// Waits until the plan, the manifest or the CA may have changed. Safe to cancel.
    pub async fn news(&mut self) -> Result<(), Status> {
        tokio::select! {
            _ = self.plans.changed() => {}
            _ = self.news.changed() => {}
        }
        self.is_due = true;
        // How much of a report is believed depends on the plan.
        self.record()
    }

    pub fn take(&mut self, report: SiteReport) -> Result<(), Status> {
        self.is_due |= report.requests != self.latest.requests;
        self.latest = report;
        self.record()
    }

    fn record(&mut self) -> Result<(), Status> {
        let shared = self.state.clone();
        let mut state = shared.lock();
        let (entry, roster) = self.current(&mut state)?;
        let plan = entry.plan();
        let mut has_changed = roster.registry.note_ca(&self.site, &self.latest.ca_sha256);
        has_changed |= self.record_replicas(entry, &plan)?;
        let (addresses, refused) = claims::addresses(&plan, &self.site, &self.latest.addresses);
        for broker in plan.brokers_at(&self.site) {
            if let Some(address) = addresses.get(&broker.name) {
                let old = entry.observed.addresses.insert(broker.name.clone(), address.clone());
                has_changed |= old.as_ref() != Some(address);
            }
        }

        let is_ahead = self.latest.replicas.iter().any(|it| it.epoch > plan.epoch);
        let ahead = is_ahead.then(|| {
            "it has a later plan than the first cluster, and takes none from it: recover the \
             first cluster with the site's plan"
                .to_owned()
        });
        let versions =
            self.recorded.keys().filter_map(|(name, n)| entry.observed.replica(name, *n));
        let versions: BTreeSet<_> =
            versions.map(|it| &*it.version).chain([&*self.version]).collect();
        let version = Vec::from_iter(versions.into_iter().take(3)).join(", ");
        let status = entry.observed.sites.entry(self.site.clone()).or_default();
        let new = SiteStatus {
            is_attached: true,
            version,
            problem: ahead.or(refused),
            loaded: self.latest.loaded,
            findings: claims::findings(&plan, &self.site, &self.latest.findings),
            brokers: claims::places(&plan, &self.site, &self.latest.brokers),
            ..status.clone()
        };
        has_changed |= *status != new;
        *status = new;
        if has_changed {
            state.mark_changed(&self.network);
        }
        Ok(())
    }

    fn record_replicas(&mut self, entry: &mut NetworkEntry, plan: &Plan) -> Result<bool, Status> {
        let counts: BTreeMap<_, _> =
            plan.brokers_at(&self.site).map(|it| (&it.name, replica_count(it))).collect();
        let own = |report: &Report| {
            let hello = report.hello.as_ref()?;
            let epoch = if report.epoch > plan.epoch { 0 } else { report.epoch };
            // Only a person at the first cluster gives up on a broker.
            let report = Report { epoch, forgotten: Vec::new(), ..report.clone() };
            (hello.replica < *counts.get(&hello.broker)?)
                .then(|| ((hello.broker.clone(), hello.replica), report))
        };
        let (now, mut has_changed) =
            (BTreeMap::from_iter(self.latest.replicas.iter().filter_map(own)), false);
        for (broker, number) in self.recorded.keys().filter(|it| !now.contains_key(it)) {
            entry.observed.detach(broker, *number);
            has_changed = true;
        }
        for (id @ (broker, number), report) in &now {
            let (old, before) =
                (entry.observed.replica(broker, *number).cloned(), self.recorded.get(id));
            if old.is_some() && before == Some(report) {
                continue;
            }
            let old = old.filter(|_| before.is_some_and(|it| it.hello == report.hello));
            has_changed |= old.is_none();
            let fresh =
                || reports::attached(self.stream, &report.hello.clone().unwrap_or_default());
            has_changed |= reports::record(
                &mut entry.observed,
                broker,
                old.unwrap_or_else(fresh),
                report.clone(),
            )?;
        }
        self.recorded = now;
        Ok(has_changed)
    }

    /// What to send now, if anything.
    pub fn assignment(&mut self) -> Result<Option<Assignment>, Status> {
        if !std::mem::take(&mut self.is_due) {
            return Ok(None);
        }
        let (plan, member, authority, manifest) = {
            let mut state = self.state.lock();
            let (entry, roster) = self.current(&mut state)?;
            let member = roster.registry.member_of(&self.site);
            (entry.plan(), member, roster.announced.clone(), roster.manifest.clone())
        };
        // A site that has just joined waits for the plan that says so.
        let is_planned = plan.site(&self.site).is_some_and(|site| site.member == member);
        let Some(authority) = authority.filter(|_| is_planned) else { return Ok(None) };
        let issuer = issuer(&plan, Membership { site: self.site.clone(), member }, &authority);
        let is_signed =
            self.sent.issuer.as_ref() == Some(&issuer) && self.signed == self.latest.requests;
        let sign = |(holder, Names { names }): (&String, &Names)| {
            let certificate =
                authority.sign(names, self.latest.requests.get(holder)?, SystemTime::now());
            Some((holder.clone(), certificate.ok()?))
        };
        let assignment = Assignment {
            certificates: match is_signed {
                true => self.sent.certificates.clone(),
                false => issuer.names.iter().filter_map(sign).collect(),
            },
            plan: Some(Plan {
                access: plan.access.as_ref().map(|access| access.for_site(&self.site)),
                ..Plan::clone(&plan)
            }),
            spec: manifest
                .and_then(|it| it.spec_for(&self.site))
                .map(|it| it.to_string())
                .unwrap_or_default(),
            issuer: Some(issuer),
        };
        self.signed.clone_from(&self.latest.requests);
        Ok((assignment != self.sent).then(|| {
            self.sent = assignment;
            self.sent.clone()
        }))
    }
}

/// The plan decides the names in a site's certificates. The site only supplies the keys.
fn issuer(plan: &Plan, site: Membership, authority: &Authority) -> Issuer {
    let agent = Identity::operator(&plan.network).at(Some(site.clone()));
    let mut names = BTreeMap::from([(String::new(), Names { names: vec![agent.dns_name()] })]);
    for broker in plan.brokers_at(&site.site) {
        let identity = Identity::broker(&plan.network, &broker.name).at(Some(site.clone()));
        names.insert(
            broker.name.clone(),
            Names { names: names_of(&identity, exposed_host(broker)) },
        );
    }
    Issuer { cas: authority.bundle(), signer: authority.signer().certificate().into(), names }
}

fn detach_replicas(entry: &mut NetworkEntry, site: &str) {
    for broker in entry.plan().brokers_at(site) {
        (0..replica_count(broker)).for_each(|number| entry.observed.detach(&broker.name, number));
    }
}

impl Drop for SiteSession {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        let Ok((entry, roster)) = state.with_sites(&self.network) else { return };
        if roster.streams.get(&self.site).is_some_and(|it| it.stream == self.stream) {
            roster.streams.remove(&self.site);
            detach_replicas(entry, &self.site);
            if let Some(status) = entry.observed.sites.get_mut(&self.site) {
                (status.is_attached, status.since) = (false, Some(SystemTime::now()));
                (status.findings, status.brokers) = Default::default();
            }
            state.mark_changed(&self.network);
        }
    }
}
