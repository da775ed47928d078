//! The children that a manifest gives.

use k8s_openapi::api::{
    apps::v1::StatefulSet, core::v1::Service, networking::v1::NetworkPolicy,
    policy::v1::PodDisruptionBudget,
};
use kube::{ResourceExt, api::DynamicObject};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use spanmq_control::manifest::{Broker, Network};

use super::{
    access::{network_policy, policy_for_outsiders},
    builder::ChildBuilder,
    expose,
    stateful_set::*,
};
use crate::{api::Kind, fake::FakeApi, owner::Owner, pod_options::PodOptions};

fn with_builder<T>(spec: Value, build: impl FnOnce(ChildBuilder) -> T) -> T {
    let network = &Network::check("shop", "demo", &spec).unwrap();
    let client = FakeApi::default().client();
    let owner = &Owner { client, namespace: "shop".into(), name: "demo".into(), uid: "1".into() };
    build(ChildBuilder {
        network,
        owner,
        image: "spanmq:1",
        control_address: "op:1",
        options: Default::default(),
        has_default_resources: true,
    })
}

fn first_set(spec: Value) -> DynamicObject {
    with_builder(spec, |builder| {
        let broker = &builder.network.spec().brokers[0];
        builder.stateful_set(broker, &builder.claim(broker), broker.replica_count()).unwrap()
    })
}

/// Kubernetes' types drop a misspelt field or a null, and add what a kind must have.
#[tokio::test]
async fn each_child_is_just_what_its_kubernetes_type_would_send() {
    fn check<K: Serialize + DeserializeOwned>(child: DynamicObject) {
        assert_eq!(json!(serde_json::from_value::<K>(json!(child)).unwrap()), json!(child));
    }
    let template = json!({"storage": {"storageClassName": "fast"}});
    check::<StatefulSet>(first_set(json!({"brokers": [{"name": "a"}]})));
    check::<StatefulSet>(first_set(
        json!({"brokers": [{"name": "a", "replicas": 3}], "template": template}),
    ));
    with_builder(json!({"brokers": [{"name": "a"}], "access": {"networkPolicy": true}}), |it| {
        check::<Service>(it.service(None));
        check::<Service>(it.replica_service("a", 1));
        check::<PodDisruptionBudget>(it.budget("a", 3));
        let policy = it.owner.child(Kind::NetworkPolicy, "demo", None);
        check::<NetworkPolicy>(policy.data(network_policy(it.network).unwrap()));
    });
}

#[tokio::test]
async fn a_set_is_rolled_out_once_its_current_status_counts_every_pod() {
    let state = |observed: i64, updated: Option<u32>, ready: Option<u32>| {
        let mut set = first_set(json!({"brokers": [{"name": "a", "replicas": 3}]}));
        set.metadata.generation = Some(2);
        set.data["status"] = json!({"observedGeneration": observed, "replicas": 3, "updatedReplicas": updated, "readyReplicas": ready});
        is_rolled_out(&set)
    };
    assert!(state(2, Some(3), Some(3)));
    assert!(!state(2, Some(3), None) && !state(2, None, Some(3)) && !state(1, Some(3), Some(3)));
}

#[tokio::test]
async fn wiring_rules_and_other_brokers_do_not_touch_a_stateful_set() {
    let alone = first_set(json!({"brokers": [{"name": "a"}]}));
    let linked = first_set(json!({
        "brokers": [{"name": "a"}, {"name": "b", "storeAndForward": {"enabled": true}}],
        "links": [{"from": "a", "to": "b"}],
        "defaultHome": "b",
        "destinations": [{"match": "topic:>", "home": "a"}],
        "limits": {"maxBodyBytes": "1Mi"},
    }));
    assert_eq!(alone, linked);
}

/// An operator that makes another pod restarts every broker as it is upgraded. So a later release
/// must keep this, and add what it needs only to the pods of networks whose spec asks for it.
#[tokio::test]
async fn the_pod_is_as_the_first_release_made_it() {
    let set = with_builder(json!({"brokers": [{"name": "a"}]}), |builder| {
        let (builder, broker) =
            (ChildBuilder { has_default_resources: false, ..builder }, Broker::named("a"));
        builder.stateful_set(&broker, &builder.claim(&broker), 1).unwrap()
    });
    assert_eq!(set.annotations()[POD_HASH], "e8e6f1dc46480ffe");
}

#[tokio::test]
async fn default_resources_never_put_a_request_above_a_limit() {
    let resources = |template: Value| {
        let set = first_set(json!({"brokers": [{"name": "a"}], "template": template}));
        set.data["spec"]["template"]["spec"]["containers"][0]["resources"].clone()
    };
    let requests = |memory| json!({"cpu": "100m", "memory": memory});
    assert_eq!(
        resources(json!({})),
        json!({"limits": {"memory": "1024Mi"}, "requests": requests("256Mi")})
    );
    let large = json!({"resources": {"requests": {"memory": "4Gi"}}});
    assert_eq!(
        resources(large),
        json!({"limits": {"memory": "4096Mi"}, "requests": requests("4Gi")})
    );
    let small = json!({"limits": {"cpu": "50m", "memory": "128Mi"}});
    assert_eq!(resources(json!({"resources": small})), small);
    let container = json!({"name": "broker", "resources": small});
    assert_eq!(resources(json!({"pod": {"spec": {"containers": [container]}}})), small);
}

#[tokio::test]
async fn the_number_of_replicas_is_no_part_of_a_pod() {
    let [one, five] = [1, 5].map(|n| first_set(json!({"brokers": [{"name": "a", "replicas": n}]})));
    assert!(has_same_pod(&one, &five));
    assert_eq!([&one, &five].map(pod_count), [1, 5]);
}

#[tokio::test]
async fn the_networks_service_leaves_out_brokers_that_store_and_forward() {
    let broker = |name, enabled| json!({"name": name, "storeAndForward": {"enabled": enabled}});
    let spec = json!({"brokers": [{"name": "a"}, broker("b", true), broker("c", false)]});
    let reached: Vec<String> = with_builder(spec, |builder| {
        let reached = |service: DynamicObject| {
            let selector = service.data["spec"]["selector"].as_object().unwrap();
            let is_selected = |broker: &&Broker| {
                let pod = builder.pod(broker).unwrap();
                selector.iter().all(|(key, value)| pod["metadata"]["labels"][key] == *value)
            };
            builder.network.spec().brokers.iter().filter(is_selected).map(|it| &*it.name).collect()
        };
        let services = [None].into_iter().chain(builder.network.broker_names().map(Some));
        services.map(|it| reached(builder.service(it))).collect()
    });
    assert_eq!(reached, ["ac", "a", "b", "c"]);
}

#[tokio::test]
async fn a_broker_overrides_the_template_field_by_field() {
    let env = json!([{"name": "SPANMQ_LOG", "value": "debug"}]);
    let set = first_set(json!({
        "brokers": [{"name": "a", "template": {
            "storage": {"size": "2Gi"},
            "resources": {"limits": {"memory": "2Gi"}},
            "pod": {"metadata": {"labels": {"team": "x", "spanmq.io/network": "other"}}},
        }}],
        "template": {
            "storage": {"size": "1Gi", "storageClassName": "fast", "whenDeleted": "Delete"},
            "resources": {"limits": {"cpu": 2, "memory": "1Gi"}},
            "pod": {"spec": {"containers": [{"name": "broker", "env": env}]}},
        },
    }));
    let claim = Claim { size: "2Gi".into(), class: Some("fast".into()) };
    assert_eq!((Claim::of(&set), image_of(&set)), (Some(claim), Some("spanmq:1")));
    assert!(!has_same_pod(&set, &first_set(json!({"brokers": [{"name": "a"}]}))));

    let spec = &set.data["spec"];
    assert_eq!(spec["persistentVolumeClaimRetentionPolicy"]["whenDeleted"], "Delete");
    let labels = &spec["template"]["metadata"]["labels"];
    assert_eq!((&labels["team"], &labels["spanmq.io/network"]), (&json!("x"), &json!("demo")));
    let container = &spec["template"]["spec"]["containers"][0];
    assert_eq!(container["resources"], json!({"limits": {"cpu": "2", "memory": "2Gi"}}));
    let merged = container["env"].as_array().unwrap();
    assert_eq!((merged.last(), &merged[0]["name"]), (Some(&env[0]), &json!("POD_NAME")));
}

#[tokio::test]
async fn a_pod_fits_a_platform_that_has_ipv6_and_assigns_ids() {
    let pod = with_builder(json!({"brokers": [{"name": "a"}]}), |builder| {
        let options = PodOptions { has_ipv6: true, has_assigned_ids: true };
        ChildBuilder { options, ..builder }.pod(&Broker::named("a")).unwrap().to_string()
    });
    assert_eq!(["[::]:740", "0.0.0.0", "65532"].map(|it| pod.matches(it).count()), [3, 0, 0]);
}

#[tokio::test]
async fn the_networks_service_leads_to_a_clusters_only_broker_even_if_it_stores_and_forwards() {
    let spec = json!({"brokers": [{"name": "a", "storeAndForward": {"enabled": true}}]});
    let [of_network, of_broker] =
        with_builder(spec, |it| [None, Some("a")].map(|of| it.service(of)));
    assert_eq!(of_network.data["spec"]["selector"], of_broker.data["spec"]["selector"]);
}

#[tokio::test]
async fn only_exposed_brokers_are_opened_to_outsiders() {
    let hub = json!({"name": "hub", "expose": {"port": 443, "annotations": {"lb": "internal"}}});
    let spec = json!({"brokers": [hub, {"name": "b"}], "access": {"networkPolicy": true}});
    with_builder(spec, |it| {
        let given = it.network.spec().brokers[0].expose.as_ref().unwrap();
        let [idle, serving] =
            [false, true].map(|ready| expose::service(it.owner, "hub", given, ready));
        assert_eq!(
            [&idle, &serving].map(|it| &it.data["spec"]["publishNotReadyAddresses"]),
            [true, false]
        );
        let Service { metadata, spec, .. } = serde_json::from_value(json!(serving)).unwrap();
        assert_eq!(metadata.annotations.unwrap()["lb"], "internal");
        assert_eq!(json!(spec), serving.data["spec"]);
        assert_eq!(
            json!(spec)["ports"],
            json!([{"name": "tls-client", "port": 443, "targetPort": 7400}])
        );

        let policy = policy_for_outsiders(it.network, None).unwrap();
        assert_eq!(policy["spec"]["podSelector"]["matchExpressions"][0]["values"], json!(["hub"]));
        assert_eq!(
            policy["spec"]["ingress"],
            json!([{"ports": [{"protocol": "TCP", "port": 7400}]}])
        );
    });
}
