//! Answers the API server's question about one pod.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    routing::{get, post},
};
use futures::future::try_join;
use kube::{
    Client, ResourceExt,
    api::DynamicObject,
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation},
};
use spanmq_control::manifest::printable;
use tokio::time::timeout;
use tracing::{debug, info};

use super::{
    patch::Sidecar,
    target::{Target, origins, ports},
};
use crate::{Config, api::Kind, pod_options::PodOptions};

/// The API server takes no larger object than 3 MiB.
const MAX_REVIEW_BYTES: usize = 4 << 20;
/// Less than the chart gives the webhook, so that the refusal says what was slow.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);

struct Injector {
    client: Client,
    config: Config,
}

pub fn router(client: Client, config: Config) -> Router {
    Router::new()
        .route("/inject", post(answer))
        .route("/ready", get(async || ()))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(Arc::new(Injector { client, config }))
}

async fn answer(
    State(injector): State<Arc<Injector>>,
    Json(review): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let request: AdmissionRequest<_> = match review.try_into() {
        Ok(request) => request,
        Err(error) => return Json(AdmissionResponse::invalid(error).into_review()),
    };
    let response = injector.review(&request).await.unwrap_or_else(|why| {
        info!("refused {}: {}", describe(&request), printable(&why));
        AdmissionResponse::from(&request).deny(why)
    });
    Json(response.into_review())
}

impl Injector {
    async fn review(
        &self,
        request: &AdmissionRequest<DynamicObject>,
    ) -> Result<AdmissionResponse, String> {
        let untouched = AdmissionResponse::from(request);
        let is_new_pod = request.operation == Operation::Create && request.kind.kind == "Pod";
        let Some(pod) = request.object.as_ref().filter(|_| is_new_pod) else {
            return Ok(untouched);
        };
        let namespace = request.namespace.as_deref().unwrap_or_default();
        let Some(target) = Target::of(pod.labels(), namespace)? else { return Ok(untouched) };

        let (network, options) = self.look_up(&target, namespace).await?;
        let image = target.image(network.as_ref(), &self.config.broker_image)?;
        let (resources, fallback) =
            (&self.config.sidecar_resources, target.fallback(network.as_ref()));
        let (ports, origins) = (ports(pod.annotations())?, origins(pod.annotations())?);
        let sidecar = Sidecar {
            target: &target,
            image: &image,
            resources,
            options,
            fallback,
            ports,
            origins,
        };
        let operations = sidecar.patch(&pod.data["spec"])?;
        if operations.is_empty() {
            debug!("{} has its sidecar already", describe(request));
            return Ok(untouched);
        }
        debug!("{} gets a sidecar for {}", describe(request), target.upstream());
        let patch = serde_json::from_value(operations.into()).map_err(|error| error.to_string())?;
        untouched.with_patch(patch).map_err(|error| error.to_string())
    }

    /// Asks the API server, and not a cache, which might lack a network that was made just before
    /// its pods.
    async fn look_up(
        &self,
        target: &Target,
        pod_namespace: &str,
    ) -> Result<(Option<DynamicObject>, PodOptions), String> {
        let Target { namespace, network, .. } = target;
        if let Some(served) = self.config.watch_namespace.as_ref().filter(|it| *it != namespace) {
            return Err(format!(
                "the network {namespace}/{network} is out of reach: this operator serves only \
                 the namespace {served:?}"
            ));
        }
        let networks = Kind::BrokerNetwork.api(&self.client, namespace);
        let both = try_join(
            networks.get_opt(network),
            PodOptions::of(&self.client, &self.config, pod_namespace),
        );
        let cause = match timeout(LOOKUP_TIMEOUT, both).await {
            Ok(Ok(found)) => return Ok(found),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer in {LOOKUP_TIMEOUT:?}"),
        };
        Err(format!("cannot look up the network {namespace}/{network}: {cause}"))
    }
}

/// Names the pod for the log. A controller's pod has only the start of its name as yet.
fn describe(request: &AdmissionRequest<DynamicObject>) -> String {
    let name = request.object.as_ref().map(ResourceExt::name_any).unwrap_or_default();
    printable(&format!("pod {}/{name}", request.namespace.as_deref().unwrap_or_default()))
}
