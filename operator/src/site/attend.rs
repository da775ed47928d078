//! Gives the site's agent its invitation, and keeps its Secrets.

use std::time::{Duration, SystemTime};

use base64::{Engine, engine::general_purpose::STANDARD};
use kube::api::DynamicObject;
use spanmq_api::internal::v1::Plan;
use spanmq_control::{
    agent::{Agent, Step, View},
    manifest::JoiningSpec,
    pki::{Inventory, Location},
    server::ControlServer,
    sites::Invitation,
};

use crate::{
    api::Kind,
    certificates::SecretStore,
    owner::{Failure, Owner},
    status::Cause,
};

const INVITATION_KEY: &str = "invitation";
/// Secrets are not watched, so the invitation is read this often while the site may need a new one.
pub const INVITATION_PERIOD: Duration = Duration::from_secs(5);
/// A key, then certificates, then the brokers' files.
const MAX_ROUNDS: usize = 10;

/// What one pass has learnt.
pub struct Site {
    /// The error is why the agent cannot run at all.
    pub view: Result<View, Cause>,
    /// Why the invitation in the Secret was not even offered.
    pub bad_invitation: Option<Cause>,
    pub inventory: Inventory,
}

/// Takes the agent as far as it can go now. A site that has joined goes on whatever is wrong with
/// its `spec` or its invitation.
pub async fn attend(
    agent: &mut Option<Agent>,
    server: &ControlServer,
    owner: &Owner,
    claims: &[DynamicObject],
    spec: Option<&JoiningSpec>,
    saved: Option<&Plan>,
) -> kube::Result<Site> {
    let agent = agent.get_or_insert_with(|| Agent::new(server, owner.id()));
    let mut invitation = match spec {
        Some(spec) => read_invitation(owner, &spec.join.invitation_secret_name).await?,
        None => Ok(None),
    };
    let mut store = SecretStore::read(owner, vec![Location::Agent]).await?;
    let mut view =
        Err(Cause("Rejected", "something alters the site's Secrets as they are written".into()));
    for _ in 0..MAX_ROUNDS {
        store.read_more(Agent::locations(&store.inventory())).await?;
        let (inventory, offered) =
            (store.inventory(), invitation.as_ref().ok().and_then(Option::as_ref));
        match agent.update(&inventory, offered, saved, SystemTime::now()) {
            Ok(Step::Write(writes)) => match store.write_all(writes).await {
                Ok(()) => continue,
                Err(Failure::Api(error)) => return Err(error),
                Err(Failure::Refused(cause)) => view = Err(cause),
            },
            Ok(Step::Done(done)) => view = Ok(*done),
            Err(why) if offered.is_some() => {
                invitation = Err(why);
                continue;
            }
            Err(why) => view = Err(unable(&inventory, spec, why)),
        }
        break;
    }
    store.keep_keys_with(claims).await?;
    let bad_invitation = spec.zip(invitation.err()).map(|(spec, why)| {
        Cause("InvitationRefused", format!("Secret {}: {why}", spec.join.invitation_secret_name))
    });
    Ok(Site { view, bad_invitation, inventory: store.inventory() })
}

/// `None` if the Secret does not exist. The error never quotes it.
async fn read_invitation(
    owner: &Owner,
    name: &str,
) -> kube::Result<Result<Option<Invitation>, String>> {
    let Some(secret) = owner.api(Kind::Secret).get_opt(name).await? else { return Ok(Ok(None)) };
    let bytes =
        secret.data["data"][INVITATION_KEY].as_str().and_then(|it| STANDARD.decode(it).ok());
    let Some(bytes) = bytes else { return Ok(Err(format!("it has no key `{INVITATION_KEY}`"))) };
    Ok(Invitation::read(&bytes).map(Some).map_err(|error| error.to_string()))
}

fn unable(inventory: &Inventory, spec: Option<&JoiningSpec>, why: String) -> Cause {
    match (Agent::joined_network(inventory), spec) {
        (Ok(None), Some(spec)) => Cause(
            "NoInvitation",
            format!(
                "Secret {} does not exist: apply what `spanmq invite SITE -o yaml` prints",
                spec.join.invitation_secret_name
            ),
        ),
        _ => Cause("BadSiteKeys", why),
    }
}
