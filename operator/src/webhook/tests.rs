//! The patch that a pod gets, and the copies of a CA.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    ResourceExt,
    api::{DynamicObject, ObjectMeta},
};
use serde_json::{Value, from_value, json};

use super::{
    ca_copies::{Change, changes},
    patch::Sidecar,
    target::Target,
};

fn labels(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|(key, value)| (format!("spanmq.io/{key}"), (*value).into())).collect()
}

fn network() -> Value {
    json!({
        "metadata": {"name": "demo", "namespace": "mq", "generation": 2},
        "spec": {"brokers": [{"name": "a"}], "template": {"pod": {"spec": {
            "imagePullSecrets": [{"name": "registry"}],
            "containers": [{"name": "broker", "imagePullPolicy": "Never"}],
        }}}},
        "status": {"image": "spanmq:kept", "brokers": {"a": {}, "leaving": {}}},
    })
}

/// The `spec` that a pod in `namespace` is admitted with.
fn admit(
    namespace: &str,
    pairs: &[(&str, &str)],
    network: Option<Value>,
    spec: Value,
) -> Result<Value, String> {
    let Some(target) = Target::of(&labels(pairs), namespace)? else { return Ok(spec) };
    let network: Option<DynamicObject> = network.map(|it| from_value(it).unwrap());
    let image = target.image(network.as_ref(), "spanmq:default")?;
    let resources = from_value(json!({"limits": {"memory": "256Mi"}})).unwrap();
    let (options, fallback) = (Default::default(), target.fallback(network.as_ref()));
    let patch = Sidecar {
        target: &target,
        image: &image,
        resources: &resources,
        options,
        fallback,
        ports: Vec::new(),
        origins: super::target::origins(&labels(pairs))?,
    }
    .patch(&spec)?;
    let mut pod = json!({"spec": spec});
    json_patch::patch(&mut pod, &from_value::<json_patch::Patch>(patch.into()).unwrap()).unwrap();
    Ok(pod["spec"].take())
}

fn in_own_namespace(spec: Value) -> Result<Value, String> {
    admit("mq", &[("inject", "demo")], Some(network()), spec)
}

fn plain() -> Value {
    json!({"containers": [{"name": "app"}]})
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap()).collect()
}

#[test]
fn a_labelled_pod_gets_a_native_sidecar_that_kubernetes_can_read() {
    let spec = in_own_namespace(plain()).unwrap();
    let typed: Pod = from_value(json!({"spec": spec})).unwrap();
    assert_eq!(json!(typed.spec), spec, "a field is misspelt");

    let sidecar = &spec["initContainers"][0];
    assert_eq!(sidecar["restartPolicy"], "Always");
    assert_eq!(sidecar["args"][2], "demo-spanmq.mq.svc:7400");
    assert_eq!([&sidecar["image"], &sidecar["imagePullPolicy"]], ["spanmq:kept", "Never"]);
    assert_eq!(sidecar["resources"]["limits"]["memory"], "256Mi");
    let sources = &spec["volumes"][0]["projected"]["sources"];
    assert_eq!(sources[0]["serviceAccountToken"]["audience"], "spanmq.io/mq/demo");
    assert_eq!(sources[1]["configMap"]["name"], "demo-spanmq-ca");
    assert_eq!(names(&spec["imagePullSecrets"]), ["registry"]);
    assert_eq!(spec["containers"], plain()["containers"], "the application sees no token");
}

#[test]
fn it_comes_before_the_init_containers_that_may_use_it_and_only_once() {
    let spec = in_own_namespace(json!({
        "containers": [{"name": "app", "fieldOfTheFuture": 1}],
        "initContainers": [{"name": "migrate"}, {"name": "mesh", "restartPolicy": "Always"}],
        "volumes": [{"name": "data"}],
        "imagePullSecrets": [{"name": "registry"}, {"name": "own"}],
    }))
    .unwrap();
    assert_eq!(names(&spec["initContainers"]), ["spanmq-sidecar", "migrate", "mesh"]);
    assert_eq!(names(&spec["volumes"]), ["data", "spanmq-sidecar"]);
    assert_eq!(names(&spec["imagePullSecrets"]), ["registry", "own"]);
    assert_eq!(spec["containers"][0]["fieldOfTheFuture"], 1);
    assert_eq!(in_own_namespace(spec.clone()), Ok(spec));
}

#[test]
fn a_pod_without_the_label_is_left_alone() {
    assert_eq!(admit("mq", &[("broker", "Not A Name")], None, plain()), Ok(plain()));
}

#[test]
fn labels_choose_the_upstream() {
    let pairs = [("inject", "demo"), ("namespace", "mq"), ("broker", "a")];
    let spec = admit("shop", &pairs, Some(network()), plain()).unwrap();
    assert_eq!(spec["initContainers"][0]["args"][2], "demo-spanmq-a.mq.svc:7400");
    let sources = &spec["volumes"][0]["projected"]["sources"];
    assert_eq!(sources[0]["serviceAccountToken"]["audience"], "spanmq.io/mq/demo");
    assert_eq!(sources[1]["configMap"]["name"], "demo-spanmq-ca.mq");
    assert_eq!(spec["imagePullSecrets"], Value::Null, "they are in another namespace");
}

#[test]
fn a_label_that_names_nothing_is_refused_with_that_name() {
    let refusal = |pairs: &[_], network| admit("mq", pairs, network, plain()).unwrap_err();
    let mut deleted = network();
    deleted["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    for (said, wanted) in [
        (refusal(&[("inject", "dmeo")], None), r#"network "dmeo", and namespace "mq" has none"#),
        (refusal(&[("inject", "demo")], Some(deleted)), r#"network "demo""#),
        (refusal(&[("inject", "demo"), ("broker", "z")], Some(network())), r#"broker "z""#),
        (refusal(&[("inject", "")], None), r#"spanmq.io/inject is """#),
        (refusal(&[("inject", "demo"), ("namespace", "../x")], None), r#"namespace is "../x""#),
    ] {
        assert!(said.contains(wanted), "{said}");
    }
    // Its removal is held, so it still runs.
    let leaving = [("inject", "demo"), ("broker", "leaving")];
    assert!(admit("mq", &leaving, Some(network()), plain()).is_ok());
}

#[test]
fn a_pod_with_no_room_for_a_sidecar_is_refused() {
    let port = |protocol| json!([{"containerPort": 7400, "protocol": protocol}]);
    for (spec, wanted) in [
        (json!({"hostNetwork": true}), "hostNetwork"),
        (json!({"containers": [{"name": "spanmq-sidecar"}]}), "spec.containers has the name"),
        (json!({"initContainers": [{"name": "spanmq-sidecar"}]}), "spec.initContainers has"),
        (json!({"volumes": [{"name": "spanmq-sidecar"}]}), "spec.volumes has the name"),
        (json!({"containers": [{"name": "app", "ports": port("TCP")}]}), r#""app" has port 7400"#),
    ] {
        let said = in_own_namespace(spec).unwrap_err();
        assert!(said.contains(wanted), "{said}");
    }
    assert!(
        in_own_namespace(json!({"containers": [{"name": "app", "ports": port("UDP")}]})).is_ok()
    );
}

#[test]
fn it_runs_as_the_pods_user_unless_that_is_root() {
    for (pod, sidecar) in [(json!(1000), 1000), (json!(0), 65532), (Value::Null, 65532)] {
        let spec = in_own_namespace(json!({"securityContext": {"runAsUser": pod}})).unwrap();
        assert_eq!(spec["initContainers"][0]["securityContext"]["runAsUser"], sidecar);
    }
}

#[test]
fn an_image_that_is_still_rolling_out_is_not_injected() {
    let image = |generation: u32, spec: Value, status: Value| {
        let network =
            json!({"metadata": {"generation": generation}, "spec": spec, "status": status});
        let spec = admit("mq", &[("inject", "demo")], Some(network), plain()).unwrap();
        spec["initContainers"][0]["image"].clone()
    };
    assert_eq!(image(2, json!({"image": "new"}), json!({"image": "old"})), "old");
    assert_eq!(image(1, json!({"image": "first"}), json!({"image": "operator's"})), "first");
    assert_eq!(image(1, json!({"image": ""}), json!({"image": "kept"})), "kept");
    assert_eq!(image(1, json!("nonsense"), Value::Null), "spanmq:default");
}

fn pod_in(namespace: &str) -> ObjectMeta {
    let labels = Some(labels(&[("inject", "demo"), ("namespace", "mq")]));
    ObjectMeta { namespace: Some(namespace.into()), labels, ..ObjectMeta::default() }
}

fn source(bundle: &str) -> Arc<ConfigMap> {
    let metadata = json!({"name": "demo-spanmq-ca", "namespace": "mq"});
    Arc::new(from_value(json!({"metadata": metadata, "data": {"ca.crt": bundle}})).unwrap())
}

#[test]
fn a_copy_of_the_ca_follows_its_source_and_its_pods() {
    let pods = [pod_in("shop"), pod_in("shop"), pod_in("mq")];
    let [Change::Create(copy)] = &changes(pods.iter(), &[source("one")])[..] else { panic!() };
    assert_eq!([copy.namespace().unwrap(), copy.name_any()], ["shop", "demo-spanmq-ca.mq"]);
    assert_eq!(copy.data, source("one").data);

    let with_copy = |bundle| [source(bundle), Arc::new(copy.clone())];
    assert_eq!(changes(pods.iter(), &with_copy("one")), []);
    let renewed = ConfigMap { data: source("two").data.clone(), ..copy.clone() };
    assert_eq!(changes(pods.iter(), &with_copy("two")), [Change::Replace(renewed)]);

    let pruned = [Change::Delete(copy.clone())];
    assert_eq!(changes(pods[2..].iter(), &with_copy("one")), pruned, "its pods have gone");
    assert_eq!(changes(pods.iter(), &with_copy("one")[1..]), pruned, "its network has gone");
}

#[test]
fn a_pod_that_names_a_broker_may_use_another_unless_that_one_stores_and_forwards() {
    let fallback = |pairs: &[_], enabled: bool| {
        let mut network = network();
        network["spec"]["brokers"][0]["storeAndForward"] = json!({"enabled": enabled});
        let spec = admit("mq", pairs, Some(network), plain()).unwrap();
        crate::api::named(&spec["initContainers"][0]["env"], "SPANMQ_FALLBACK")
            .map(|it| it["value"].clone())
    };
    let pairs = [("inject", "demo"), ("broker", "a")];
    assert_eq!(fallback(&pairs, false), Some(json!("demo-spanmq.mq.svc:7400")));
    assert_eq!([fallback(&pairs, true), fallback(&pairs[..1], false)], [None, None]);
}

#[test]
fn the_origins_of_an_annotation_reach_the_sidecar() {
    let variable = |text| {
        let pairs = [("inject", "demo"), ("origins", text)];
        let spec = admit("mq", &pairs, Some(network()), plain())?;
        let env = &spec["initContainers"][0]["env"];
        Ok::<_, String>(crate::api::named(env, "SPANMQ_ORIGINS").map(|it| it["value"].clone()))
    };
    let both = json!("https://a.com,http://localhost:3000");
    assert_eq!(variable("HTTPS://a.com/, http://localhost:3000,"), Ok(Some(both)));
    assert_eq!(variable(""), Ok(None));
    assert!(variable("a.com").unwrap_err().contains(r#"spanmq.io/origins: "a.com" is not"#));
}

#[test]
fn the_ports_of_an_annotation_are_checked() {
    let ports = |text| super::target::ports(&labels(&[("ports", text)]));
    assert_eq!(ports(" 61616, 5672,"), Ok(vec![61616, 5672]));
    for bad in ["80", "65536", "61616 5672", "amqp"] {
        assert!(ports(bad).unwrap_err().contains(bad), "{bad}");
    }
}
