use super::*;

fn first_set(spec: Value) -> StatefulSet {
    let network = &Network::check("shop", "demo", &spec).unwrap();
    let blueprint = Blueprint { network, uid: "1", image: "spanmq:1", control_address: "op:1" };
    let broker = &network.spec().brokers[0];
    blueprint.stateful_set(broker, &blueprint.claim(broker), broker.replica_count()).unwrap()
}

#[test]
fn wiring_rules_and_other_brokers_do_not_touch_a_stateful_set() {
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
#[test]
fn the_pod_is_as_the_first_release_made_it() {
    let set = first_set(json!({"brokers": [{"name": "a"}]}));
    assert_eq!(set.annotations()[POD_HASH], "e8e6f1dc46480ffe");
}

#[test]
fn the_number_of_replicas_is_no_part_of_a_pod() {
    let [one, five] = [1, 5].map(|n| first_set(json!({"brokers": [{"name": "a", "replicas": n}]})));
    assert!(has_same_pod(&one, &five));
    assert_eq!([&one, &five].map(pod_count), [1, 5]);
}

#[test]
fn the_networks_service_leaves_out_brokers_that_store_and_forward() {
    let broker = |name, enabled| json!({"name": name, "storeAndForward": {"enabled": enabled}});
    let spec = json!({"brokers": [{"name": "a"}, broker("b", true), broker("c", false)]});
    let network = &Network::check("shop", "demo", &spec).unwrap();
    let blueprint = Blueprint { network, uid: "1", image: "spanmq:1", control_address: "op:1" };
    let reached = |service: Service| -> String {
        let selector = service.spec.unwrap().selector.unwrap();
        let is_selected = |broker: &&Broker| {
            let labels = blueprint.pod(broker).unwrap().metadata.unwrap().labels.unwrap();
            selector.iter().all(|(key, value)| labels.get(key) == Some(value))
        };
        network.spec().brokers.iter().filter(is_selected).map(|it| it.name.as_str()).collect()
    };
    let services = [None].into_iter().chain(network.broker_names().map(Some));
    let reached: Vec<_> = services.map(|it| reached(blueprint.service(it).unwrap())).collect();
    assert_eq!(reached, ["ac", "a", "b", "c"]);
}

#[test]
fn a_broker_overrides_the_template_field_by_field() {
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

    let spec = json!(set.spec);
    assert_eq!(spec["persistentVolumeClaimRetentionPolicy"]["whenDeleted"], "Delete");
    let labels = &spec["template"]["metadata"]["labels"];
    assert_eq!((&labels["team"], &labels["spanmq.io/network"]), (&json!("x"), &json!("demo")));
    let container = &spec["template"]["spec"]["containers"][0];
    assert_eq!(container["resources"], json!({"limits": {"cpu": "2", "memory": "2Gi"}}));
    let merged = container["env"].as_array().unwrap();
    assert_eq!((merged.last(), &merged[0]["name"]), (Some(&env[0]), &json!("POD_NAME")));
}
