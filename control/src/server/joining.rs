//! Making an invitation, and using one.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use ring::rand::{SystemRandom, generate};
use spanmq_api::{
    Error, Reason,
    checks::invalid,
    internal::v1::{JoinRequest, Plan, PlannedSite},
    unavailable,
    v1::{InviteSiteRequest, InviteSiteResponse},
};
use spanmq_tls::{Digest, Identity};
use tokio::{sync::watch, time::timeout};
use tonic::Status;

use super::state::{State, no_such_network};
use crate::{
    manifest::printable,
    sites::{Invitation, Registry, signer_digest},
};

const DEFAULT_VALIDITY: Duration = Duration::from_hours(24);
const LONGEST_VALIDITY: Duration = Duration::from_hours(30 * 24);
/// Less than a stranger's connection lasts.
const STORE_WITHIN: Duration = Duration::from_secs(8);
/// For a manifest that has only just been applied, and an address that is on its way.
const PLAN_WITHIN: Duration = Duration::from_secs(3);

pub async fn invite(
    state: &Mutex<State>,
    me: &Identity,
    request: InviteSiteRequest,
) -> Result<InviteSiteResponse, Status> {
    let (network, InviteSiteRequest { site, replace, valid_for }) = (&me.network, request);
    if me.site.is_some() {
        let message = "invitations are made in the first cluster";
        return Err(Error::new(Reason::PermissionDenied, message).into());
    }
    let validity = valid_for.map_or(Some(DEFAULT_VALIDITY), |it| it.try_into().ok());
    let validity = validity.filter(|it| !it.is_zero() && *it <= LONGEST_VALIDITY);
    let validity = validity.ok_or_else(|| invalid("an invitation is valid for up to 30 days"))?;
    let mut plans = {
        let state = state.lock();
        let entry = state.networks.get(network).ok_or_else(no_such_network)?;
        if !state.credentials.contains_key(network) {
            let message = "`spanmq dev` runs the brokers of every site itself, and invites nobody";
            return Err(Error::new(Reason::Unsupported, message).into());
        }
        entry.plans.subscribe()
    };
    let _ = timeout(PLAN_WITHIN, plans.wait_for(|plan| invitable(plan, &site).is_ok())).await;
    let secret: Digest = generate(&SystemRandom::new())
        .map_err(|_| unavailable("the system gives no random bytes"))?
        .expose();

    let now = SystemTime::now();
    let (invitation, has_joined, stored) = {
        let mut state = state.lock();
        let (entry, roster) = state.with_sites(network)?;
        let (plan, ca) = (entry.plan(), signer_digest(&roster.authority));
        let gateways = invitable(&plan, &site)?.gateways.clone();
        if replace {
            roster.registry.vacate(&site);
        }
        roster.registry.invite(&site, &secret, ca, now + validity);
        roster.tend(None, now).map_err(|error| unavailable(error.to_string()))?;
        let (has_joined, stored) =
            (roster.registry.key_of(&site).is_some(), roster.stored.subscribe());
        state.mark_changed(network);
        let (network, site, secret) = (network.clone(), site.clone(), secret.to_vec());
        (Invitation { network, site, gateways, ca, secret }, has_joined, stored)
    };
    await_stored(stored, |registry| registry.has_invited(&site, &secret)).await?;
    let expires = Some((now + validity).into());
    Ok(InviteSiteResponse { invitation: invitation.to_line(), expires, has_joined })
}

fn invitable<'a>(plan: &'a Plan, name: &str) -> Result<&'a PlannedSite, Error> {
    let Some(site) = plan.site(name).filter(|site| !site.is_removed) else {
        if let Some(broker) =
            plan.brokers.iter().find(|it| it.name == name && it.site != name && !it.site.is_empty())
        {
            let message = format!("{name} is a broker: invite its site, {}", broker.site);
            return Err(Error::new(Reason::NotFound, message));
        }
        let message = format!(
            "the network has no site {:?}: give a broker that `site` in the manifest, and see in \
             its status that the edit is in force",
            printable(name)
        );
        return Err(Error::new(Reason::NotFound, message));
    };
    if site.gateways.is_empty() {
        let message = format!(
            "no exposed broker that site {name} could dial has an address yet: wait for its load \
             balancer, or set expose.host"
        );
        return Err(Error::new(Reason::NotFound, message));
    }
    Ok(site)
}

pub async fn join(
    state: &Mutex<State>,
    network: &str,
    key: Digest,
    JoinRequest { site, secret, epoch }: JoinRequest,
) -> Result<(), Status> {
    let stored = {
        let mut state = state.lock();
        let (entry, roster) = state.with_sites(network)?;
        let ours = entry.plan().epoch;
        if epoch > ours && roster.registry.has_invited(&site, &secret) {
            return Err(Status::permission_denied(format!(
                "this site has a plan of epoch {epoch} and the network only one of {ours}, so its \
                 data is of another network of this name, or the first cluster was lost: recover \
                 that with the site's plan, or start the site with no data"
            )));
        }
        let joined = roster.registry.join(&site, &secret, key, SystemTime::now());
        joined.map_err(Status::permission_denied)?;
        roster.tend(None, SystemTime::now()).map_err(|error| unavailable(error.to_string()))?;
        let stored = roster.stored.subscribe();
        state.mark_changed(network);
        stored
    };
    await_stored(stored, |registry| registry.key_of(&site) == Some(key)).await
}

async fn await_stored(
    mut stored: watch::Receiver<Registry>,
    has_it: impl Fn(&Registry) -> bool,
) -> Result<(), Status> {
    match timeout(STORE_WITHIN, stored.wait_for(has_it)).await {
        Ok(Ok(_)) => Ok(()),
        _ => Err(unavailable(
            "the operator cannot store its record of sites: see the network's status",
        )
        .into()),
    }
}
