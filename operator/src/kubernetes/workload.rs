//! Brings a network's Services and StatefulSets in line with its spec.

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Service};
use kube::{Client, ResourceExt};

use super::{
    Config,
    children::{Blueprint, Claim, has_same_pod, image_of, is_rolled_out},
    names,
    owned::{Applied, Owned},
    status::{Cause, Outcome},
};
use crate::manifest::Network;

pub struct Workload {
    image: String,
    /// What `image` is when the spec names none.
    kept_image: String,
    services: Owned<Service>,
    sets: Owned<StatefulSet>,
    wanted_services: Vec<Service>,
    wanted_sets: Vec<StatefulSet>,
    /// Brokers whose volume the spec would change.
    fixed_storage: Vec<String>,
}

impl Workload {
    /// Reads what exists, and works out what should. `kept_image` is empty if none is known.
    pub async fn survey(
        client: &Client,
        config: &Config,
        network: &Network,
        uid: &str,
        kept_image: &str,
    ) -> kube::Result<Self> {
        let services = Owned::list(client, network, uid).await?;
        let sets = Owned::list(client, network, uid).await?;
        let running = sets.all().filter(|set| is_rolled_out(set)).find_map(image_of);
        let kept_image = given(kept_image).or(running).unwrap_or(&config.broker_image).to_owned();
        let image =
            network.spec().image.as_deref().and_then(given).unwrap_or(&kept_image).to_owned();

        let blueprint =
            Blueprint { network, uid, image: &image, control_address: &config.control_address };
        let (mut wanted_sets, mut fixed_storage) = (Vec::new(), Vec::new());
        for broker in &network.spec().brokers {
            let asked = blueprint.claim(broker);
            let made =
                sets.get(&names::of_broker(network.name(), &broker.name)).and_then(Claim::of);
            if made.as_ref().is_some_and(|made| *made != asked) {
                fixed_storage.push(broker.name.clone());
            }
            let set = blueprint.stateful_set(broker, &made.unwrap_or(asked));
            wanted_sets.push(set.map_err(kube::Error::SerdeError)?);
        }
        let wanted_services = blueprint.services().map_err(kube::Error::SerdeError)?;
        Ok(Self { image, kept_image, services, sets, wanted_services, wanted_sets, fixed_storage })
    }

    pub async fn apply(&mut self, applied: &mut Applied) -> kube::Result<Outcome> {
        let foreign = match self.services.find_foreign(&self.wanted_services).await? {
            None => self.sets.find_foreign(&self.wanted_sets).await?,
            found => found,
        };
        if let Some(foreign) = foreign {
            let message = format!("{foreign} exists and does not belong to this network");
            return Ok(Outcome::Refused(Cause("NameTaken", message)));
        }
        match self.apply_all(applied).await {
            // An invalid pod template, a quota or an admission policy: for a person to put right.
            Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => {
                return Ok(Outcome::Refused(Cause("Rejected", status.message)));
            }
            result => result?,
        }

        let shortfall = (!self.fixed_storage.is_empty()).then(|| {
            let brokers = self.fixed_storage.join(", ");
            let message =
                format!("a volume's size and class cannot be changed; kept for: {brokers}");
            Cause("StorageFixed", message)
        });
        Ok(Outcome::Applied { rolling: self.rolling().cloned().collect(), shortfall })
    }

    async fn apply_all(&mut self, applied: &mut Applied) -> kube::Result<()> {
        let uids =
            self.services.all().map(Service::uid).chain(self.sets.all().map(StatefulSet::uid));
        let uids: Vec<String> = uids.flatten().collect();
        applied.retain(|uid, _| uids.contains(uid));

        for service in &self.wanted_services {
            self.services.apply(service, applied).await?;
        }
        for wanted in &self.wanted_sets {
            // A working pod is replaced only while all the others work, so a bad image stops at one.
            let live = self.sets.get(&wanted.name_any());
            let restarts = live.is_some_and(|it| is_rolled_out(it) && !has_same_pod(it, wanted));
            let mut kept = self.wanted_sets.iter().filter_map(|it| self.sets.get(&it.name_any()));
            if !restarts || kept.all(is_rolled_out) {
                self.sets.apply(wanted, applied).await?;
            }
        }
        Ok(())
    }

    /// An image is kept only once it has worked, so that taking a bad one out of the spec undoes it.
    pub fn image_to_keep(&self) -> &str {
        if self.rolling().next().is_none() { &self.image } else { &self.kept_image }
    }

    /// The brokers whose pods are not ready, or not yet as the spec has them.
    fn rolling(&self) -> impl Iterator<Item = &String> {
        (self.wanted_sets.iter())
            .filter(|wanted| {
                let live = self.sets.get(&wanted.name_any());
                !live.is_some_and(|live| has_same_pod(live, wanted) && is_rolled_out(live))
            })
            .filter_map(|set| set.labels().get(names::BROKER_LABEL))
    }

    /// Deletes what the spec no longer has.
    pub async fn prune(&self) -> kube::Result<()> {
        self.sets.prune(&self.wanted_sets).await?;
        self.services.prune(&self.wanted_services).await
    }
}

fn given(image: &str) -> Option<&str> {
    (!image.is_empty()).then_some(image)
}
