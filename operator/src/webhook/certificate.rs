//! Keeps the webhook's Secret and `caBundle` current. Every replica does, so that none needs a
//! leader.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, bail};
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DynamicObject, ObjectMeta, Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::json;
use spanmq_control::pki::PemPair;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{
    keyring::Keyring,
    objects::{follow, is_ours, labels},
};
use crate::{
    api::{Kind, is_conflict},
    names::MANAGER,
};

const COMPONENT: &str = "webhook";
const LOOK_PERIOD: Duration = Duration::from_hours(1);
const RETRY: Duration = Duration::from_secs(5);
/// Bounds the writes, should something else keep undoing them.
const PAUSE: Duration = Duration::from_millis(500);

pub struct CertificateRenewer {
    client: Client,
    configurations: Api<MutatingWebhookConfiguration>,
    secrets: Api<Secret>,
    configuration_name: String,
    secret_name: String,
    host: [String; 1],
    tls: watch::Sender<Option<Arc<ServerConfig>>>,
}

impl CertificateRenewer {
    /// The renewer gives `tls` a certificate once the API server has been told to trust it.
    pub fn new(
        client: &Client,
        service: &str,
        tls: watch::Sender<Option<Arc<ServerConfig>>>,
    ) -> Self {
        let namespace = client.default_namespace();
        Self {
            client: client.clone(),
            configurations: Api::all(client.clone()),
            secrets: Api::default_namespaced(client.clone()),
            configuration_name: format!("{service}.{namespace}"),
            secret_name: format!("{service}.{COMPONENT}"),
            host: [format!("{service}.{namespace}.svc")],
            tls,
        }
    }

    pub async fn run(self) -> Infallible {
        let changed = Notify::new();
        let converge = async {
            loop {
                let wait = match self.converge().await {
                    Ok(()) => LOOK_PERIOD,
                    // Another replica was first.
                    Err(error) if error.downcast_ref().is_some_and(is_conflict) => Duration::ZERO,
                    Err(error) => {
                        warn!("cannot keep the webhook's certificate: {error}");
                        RETRY
                    }
                };
                sleep(PAUSE).await;
                let _ = timeout(wait, changed.notified()).await;
            }
        };
        let configurations = Kind::MutatingWebhookConfiguration.cluster_api(&self.client);
        let secrets = Kind::Secret.api(&self.client, self.client.default_namespace());
        let configuration = follow_one(configurations, &self.configuration_name, &changed);
        let secret = follow_one(secrets, &self.secret_name, &changed);
        tokio::join!(converge, configuration, secret).0
    }

    async fn converge(&self) -> Result<()> {
        let now = SystemTime::now();
        let Some(configuration) = self.configurations.get_opt(&self.configuration_name).await?
        else {
            let name = &self.configuration_name;
            warn!("no pod gets a sidecar: the MutatingWebhookConfiguration {name} is missing");
            // The startup probe needs some certificate, and brokers need a ready operator.
            return self.serve(&Keyring::read(&BTreeMap::new()).renewed(&self.host, now)?);
        };
        let secret = self.secrets.get_opt(&self.secret_name).await?;
        if secret.as_ref().is_some_and(|secret| !is_ours(secret, COMPONENT)) {
            bail!("the Secret {} is not one that the operator made", self.secret_name);
        }
        let Secret { metadata, data, .. } = secret.unwrap_or_default();
        let stored = Keyring::read(&data.unwrap_or_default());
        let ring = stored.renewed(&self.host, now)?;
        if ring != stored {
            self.store(&ring, metadata.resource_version, &configuration).await?;
        }
        self.trust(&ring, &configuration).await?;
        self.serve(&ring)
    }

    /// The owner takes the Secret with it when the chart is uninstalled.
    async fn store(
        &self,
        ring: &Keyring,
        resource_version: Option<String>,
        owner: &MutatingWebhookConfiguration,
    ) -> kube::Result<()> {
        info!("issuing a certificate for the webhook");
        let metadata = ObjectMeta {
            name: Some(self.secret_name.clone()),
            labels: Some(labels(COMPONENT)),
            owner_references: Some(owner.owner_ref(&()).into_iter().collect()),
            resource_version,
            ..ObjectMeta::default()
        };
        let secret = Secret { metadata, data: Some(ring.data()), ..Secret::default() };
        // Unlike a plain create, an apply can be granted for one name.
        let params = PatchParams::apply(MANAGER).force();
        self.secrets.patch(&self.secret_name, &params, &Patch::Apply(secret)).await.map(drop)
    }

    async fn trust(
        &self,
        ring: &Keyring,
        configuration: &MutatingWebhookConfiguration,
    ) -> kube::Result<()> {
        let bundle = ByteString(ring.bundle().into());
        let stale: Vec<_> = (configuration.webhooks.iter().flatten())
            .filter(|webhook| webhook.client_config.ca_bundle.as_ref() != Some(&bundle))
            .map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": bundle}}))
            .collect();
        if stale.is_empty() {
            return Ok(());
        }
        info!("setting the webhook's caBundle");
        let version = json!({"resourceVersion": configuration.resource_version()});
        let patch = Patch::Strategic(json!({"metadata": version, "webhooks": stale}));
        let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        self.configurations.patch(&self.configuration_name, &params, &patch).await.map(drop)
    }

    fn serve(&self, ring: &Keyring) -> Result<()> {
        self.tls.send_replace(Some(server_config(ring.serving())?));
        Ok(())
    }
}

pub fn server_config(pair: &PemPair) -> Result<Arc<ServerConfig>> {
    let certificate = CertificateDer::from_pem_slice(pair.certificate.as_bytes())?;
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, and is chosen even so")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], PrivateKeyDer::from_pem_slice(pair.key.as_bytes())?)?;
    Ok(config.into())
}

/// Watches one object by its name, which is all that RBAC allows.
async fn follow_one(api: Api<DynamicObject>, name: &str, changed: &Notify) {
    let named = watcher::Config::default().fields(&format!("metadata.name={name}"));
    follow(watcher(api, named).default_backoff(), changed).await;
}
