//! The fields of `spec`. Their doc comments are what `kubectl explain` shows.

use schemars::JsonSchema;
use serde::Deserialize;
use spanmq_api::limits::MAX_BROKERS;

use super::{Expose, Quantity, Template, access::Access, constants::*, rule::DestinationRule};

const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";

/// The brokers, and how they may be linked.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping with `brokers`")]
pub struct Spec {
    /// The brokers of the network. Each replica of each is one pod with one volume.
    #[schemars(length(min = 1, max = MAX_BROKERS))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub brokers: Vec<Broker>,

    /// The pairs of brokers that may be bridged. Loops are welcome: the operator picks a tree, and
    /// the other links stand by. Left out, any pair may link.
    #[schemars(length(max = MAX_LINKS))]
    #[schemars(extend("x-kubernetes-list-type" = "map"))]
    #[schemars(extend("x-kubernetes-list-map-keys" = ["from", "to"]))]
    pub links: Option<Vec<LinkSpec>>,

    /// The root of the tree, and the home of each destination that no rule gives one. Left out,
    /// a replicated broker is chosen, or else the most central, and then kept.
    #[schemars(length(max = MAX_NAMES_LENGTH))]
    pub default_home: Option<String>,

    /// Settings for queues and topics. Each setting of a destination comes from the first matching
    /// rule that has it.
    #[schemars(length(max = MAX_RULES))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["match"]))]
    pub destinations: Option<Vec<DestinationRule>>,

    /// Sizes past which a message is refused.
    pub limits: Option<Limits>,

    /// Which ServiceAccounts may publish, consume and administer. Left out, those of the network's
    /// own namespace may publish and consume.
    pub access: Option<Access>,

    /// Who signs the brokers' certificates. Left out, a CA that the operator makes.
    pub certificates: Option<Certificates>,

    /// The brokers' image. Left out, the operator's own is taken when the network is created and
    /// then kept, so that upgrading the operator restarts no broker.
    pub image: Option<String>,

    /// Storage, resources and pod settings for every broker.
    pub template: Option<Template>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a broker, such as {name: a}")]
pub struct Broker {
    /// A DNS label. With the network's name it may have 44 characters.
    #[schemars(length(max = MAX_NAMES_LENGTH), regex(pattern = DNS_LABEL))]
    pub name: String,

    /// Pods that make up this broker: 1, the default, 3 or 5. It works while most of them do. The
    /// number can be changed while it runs, and keeps the data.
    pub replicas: Option<u32>,

    /// The cluster or machine where this broker runs: the one that has used the invitation for this
    /// name. Left out, the first cluster.
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    pub site: Option<String>,

    /// Opens one port to the outside, for clients of every protocol and for other sites.
    pub expose: Option<Expose>,

    /// Lets this broker confirm its own producers while their homes are out of reach.
    pub store_and_forward: Option<StoreAndForward>,

    /// Overrides the network's template for this broker, field by field.
    pub template: Option<Template>,
}

impl Broker {
    /// A broker with no settings of its own.
    pub fn named(name: &str) -> Self {
        let (replicas, site, expose, store_and_forward, template) = Default::default();
        Self { name: name.into(), replicas, site, expose, store_and_forward, template }
    }

    /// Empty in the first cluster.
    pub fn site(&self) -> &str {
        self.site.as_deref().unwrap_or_default()
    }

    pub fn replica_count(&self) -> u32 {
        self.replicas.unwrap_or(1)
    }

    /// `None` unless it stores and forwards.
    pub fn outbox(&self) -> Option<&StoreAndForward> {
        self.store_and_forward.as_ref().filter(|outbox| outbox.enabled)
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[serde(expecting = "a mapping such as {enabled: true}")]
pub struct StoreAndForward {
    /// Whether the broker logs its producers' messages in an outbox, confirms them, and takes them
    /// to their homes later. The network's Service leaves such a broker out, so changing this
    /// replaces its pod.
    pub enabled: bool,

    /// The most that the outbox holds. Left out, what the disk holds.
    pub max_bytes: Option<Quantity>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a link, such as {from: a, to: b}")]
pub struct LinkSpec {
    /// The broker that dials. Traffic flows both ways.
    #[schemars(length(max = MAX_NAMES_LENGTH))]
    pub from: String,

    /// The broker that is dialled.
    #[schemars(length(max = MAX_NAMES_LENGTH))]
    pub to: String,

    /// The tree takes the cheapest path from the default home to each broker. The default is 1.
    #[schemars(range(min = 1, max = MAX_COST))]
    pub cost: Option<u32>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping of limits")]
pub struct Limits {
    /// The largest message body, up to 64Mi. The default is 3Mi. Generated gRPC stubs receive
    /// 4 MiB unless told otherwise.
    pub max_body_bytes: Option<Quantity>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping with `caSecretName`")]
pub struct Certificates {
    /// A Secret in the network's namespace, with a CA's certificate in tls.crt and its key in
    /// tls.key. When that CA changes, the network rotates to the new one.
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub ca_secret_name: Option<String>,
}
