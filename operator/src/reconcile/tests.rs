//! The reconciler, against a fake API server and a real control server.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use futures::{StreamExt, stream};
use kube::runtime::controller::Action;
use serde_json::{Value, json};
use spanmq_api::internal::{
    CONTROL_PROTOCOL,
    v1::{Hello, Plan, Report, control_client::ControlClient},
};
use spanmq_control::{
    manifest::{API_VERSION, KIND, PAUSED_ANNOTATION},
    saved_plan,
    server::ControlServer,
};
use tokio::net::TcpListener;

use super::Reconciler;
use crate::{api::items, fake::FakeApi, plan_store, testing};

pub(super) const ID: &str = "shop/demo";
pub(super) const NETWORK: &str = "brokernetworks/demo";
pub(super) const PLAN: &str = "secrets/demo-spanmq.plan";

pub(super) struct Operator {
    pub api: FakeApi,
    pub server: ControlServer,
    pub reconciler: Reconciler,
}

impl Operator {
    /// On a cluster that has one network, with brokers of these one-letter names.
    pub fn new(brokers: &str) -> Self {
        let api = FakeApi::default();
        api.edit(NETWORK, |it| {
            *it = json!({"apiVersion": API_VERSION, "kind": KIND, "spec": spec(brokers)})
        });
        Self::on(api)
    }

    /// With no memory of any earlier operator.
    pub fn on(api: FakeApi) -> Self {
        Self::with_server(api, ControlServer::default())
    }

    pub fn with_server(api: FakeApi, server: ControlServer) -> Self {
        let reconciler =
            Reconciler::new(api.client(), testing::config(), server.clone(), Default::default());
        Self { api, server, reconciler }
    }

    /// The error is what the controller would be told to do about the failure.
    pub async fn reconcile(&self) -> Result<Action, Action> {
        let object = serde_json::from_value(self.api.get(NETWORK)).unwrap();
        self.reconciler.reconcile(&object).await.map_err(|it| self.reconciler.retry(&object, &it))
    }

    fn set_brokers(&self, brokers: &str) {
        self.api.edit(NETWORK, |it| it["spec"] = spec(brokers));
    }

    pub fn end_grace(&self) {
        self.reconciler.networks.lock().get_mut(ID).unwrap().cache.grace_ends = Instant::now();
    }

    /// Attaches a broker to the control server, until the result is dropped.
    async fn attach(&self, broker: &str) -> impl Sized {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(self.server.serve(listener));
        let (network, broker) = (ID.into(), broker.into());
        let hello = Hello { protocol: CONTROL_PROTOCOL, network, broker, ..Hello::default() };
        let reports = stream::iter([Report { hello: Some(hello), ..Report::default() }]);
        let mut client = ControlClient::connect(url).await.unwrap();
        client.attach(reports.chain(stream::pending())).await.unwrap()
    }

    pub fn saved(&self) -> Option<Plan> {
        plan_store::decode(self.api.get(PLAN)["data"]["plan.pb.gz"].as_str()?).ok()
    }

    pub fn published(&self) -> Option<Plan> {
        self.server.observe(ID).sent.as_deref().cloned()
    }

    /// The status and the reason, as in `True Settled`.
    pub fn condition(&self, kind: &str) -> String {
        ["status", "reason"].map(|key| self.of_condition(kind, key)).join(" ")
    }

    /// Empty if there is no such condition.
    pub fn of_condition(&self, kind: &str, key: &str) -> String {
        let network = self.api.get(NETWORK);
        let found = items(&network["status"]["conditions"]).find(|it| it["type"] == kind);
        found.and_then(|it| it[key].as_str()).unwrap_or_default().into()
    }

    pub fn children(&self) -> Vec<String> {
        let is_child = |path: &String| {
            self.api.get(path)["metadata"]["ownerReferences"][0]["uid"]
                == self.api.get(NETWORK)["metadata"]["uid"]
        };
        self.api.paths().into_iter().filter(is_child).collect()
    }

    /// Other than to the network's status, its plan and its events.
    fn take_child_writes(&self) -> Vec<String> {
        let writes = self.api.take_writes().into_iter();
        writes
            .filter(|it| !it.contains(NETWORK) && !it.contains(PLAN) && !it.contains("events/"))
            .collect()
    }
}

fn spec(brokers: &str) -> Value {
    json!({"brokers": brokers.chars().map(|name| json!({"name": name})).collect::<Value>()})
}

fn children_of(brokers: &str) -> Vec<String> {
    let shared = [
        "configmaps/demo-spanmq-ca",
        "secrets/demo-spanmq.ca",
        PLAN,
        "serviceaccounts/demo-spanmq-admin",
        "services/demo-spanmq",
    ];
    let own = [
        "secrets/demo-spanmq-#.tls",
        "services/demo-spanmq-#",
        "services/demo-spanmq0-#",
        "statefulsets/demo-spanmq-#",
    ];
    let own = brokers.chars().flat_map(|name| own.map(|it| it.replace('#', &name.to_string())));
    let mut all: Vec<_> = own.chain(shared.map(String::from)).collect();
    all.sort();
    all
}

fn names(plan: Option<Plan>) -> String {
    plan.unwrap().brokers.into_iter().map(|broker| broker.name).collect()
}

#[tokio::test]
async fn a_new_network_gets_its_children_its_plan_and_its_status() {
    let operator = Operator::new("ab");
    operator.reconcile().await.unwrap();
    assert_eq!(operator.children(), children_of("ab"));
    let plan = operator.saved().unwrap();
    assert_eq!((plan.epoch, &*plan.brokers[1].peer_address), (1, "demo-spanmq0-b.shop.svc:7401"));
    assert_eq!(operator.published(), Some(plan));
    let status = &operator.api.get(NETWORK)["status"];
    assert_eq!([&status["readyBrokers"], &status["image"]], ["0/2", "spanmq:default"]);
    assert_eq!(operator.condition("Progressing"), "True BrokersNotReady");
    let events = operator.api.paths().into_iter().filter(|path| path.starts_with("events/"));
    assert_eq!(
        Vec::from_iter(events.map(|it| operator.api.get(&it)["reason"].take())),
        ["Planned"]
    );
}

#[tokio::test]
async fn a_second_pass_writes_only_what_somebody_has_changed() {
    let operator = Operator::new("ab");
    operator.reconcile().await.unwrap();
    operator.api.take_writes();
    operator.reconcile().await.unwrap();
    assert_eq!(operator.api.take_writes(), [""; 0]);

    operator.api.edit("statefulsets/demo-spanmq-b", |it| it["spec"]["replicas"] = 0.into());
    operator.reconcile().await.unwrap();
    assert_eq!(operator.api.take_writes(), ["PATCH statefulsets/demo-spanmq-b"]);
    assert_eq!(operator.api.get("statefulsets/demo-spanmq-b")["spec"]["replicas"], 1);
}

#[tokio::test]
async fn a_plan_is_saved_before_it_is_handed_out() {
    let operator = Operator::new("a");
    operator.api.fail_writes(PLAN, StatusCode::INTERNAL_SERVER_ERROR);
    operator.reconcile().await.unwrap_err();
    assert_eq!(operator.published(), None);
    operator.api.heal();
    operator.reconcile().await.unwrap();

    // Another operator writes the plan between the reading and the saving.
    operator.api.edit(PLAN, |_| {});
    operator.set_brokers("ac");
    operator.reconcile().await.unwrap_err();
    assert_eq!([names(operator.saved()), names(operator.published())], ["a", "a"]);
    operator.reconcile().await.unwrap();
    assert_eq!([names(operator.saved()), names(operator.published())], ["ac", "ac"]);
}

#[tokio::test]
async fn a_removed_brokers_children_are_pruned_once_the_brokers_have_been_heard() {
    let operator = Operator::new("ab");
    operator.reconcile().await.unwrap();
    let attached = operator.attach("a").await;
    operator.set_brokers("a");
    operator.reconcile().await.unwrap();
    assert_eq!(names(operator.saved()), "a");
    assert_eq!(operator.children(), children_of("ab"), "another broker may bring a newer plan");

    operator.end_grace();
    operator.reconcile().await.unwrap();
    assert_eq!(operator.children(), children_of("a"));
    drop(attached);
}

#[tokio::test]
async fn a_removed_broker_that_has_run_keeps_its_children_as_they_are() {
    let operator = Operator::new("ab");
    let template = json!({"resources": {"limits": {"memory": "2Gi"}}});
    operator.api.edit(NETWORK, |it| it["spec"]["brokers"][1]["template"] = template);
    operator.reconcile().await.unwrap();
    let _attached = operator.attach("b").await;
    operator.set_brokers("a");
    operator.end_grace();
    operator.api.take_writes();
    operator.reconcile().await.unwrap();
    assert_eq!(operator.condition("Progressing"), "True RemovingBroker");
    assert_eq!(operator.take_child_writes(), [""; 0]);
}

#[tokio::test]
async fn a_failed_write_is_retried_ever_later_and_loses_nothing() {
    for failing in ["secrets/", "configmaps/", "services/", "statefulsets/demo-spanmq-b", PLAN] {
        let operator = Operator::new("ab");
        operator.api.fail_writes(failing, StatusCode::SERVICE_UNAVAILABLE);
        for delay in [500, 1000, 2000].map(Duration::from_millis) {
            assert_eq!(operator.reconcile().await, Err(Action::requeue(delay)), "{failing}");
        }
        assert_eq!((operator.saved(), operator.published()), (None, None), "{failing}");
        let written: Vec<_> =
            operator.children().iter().map(|it| (it.clone(), operator.api.get(it))).collect();

        operator.api.heal();
        operator.reconcile().await.unwrap();
        assert_eq!(operator.children(), children_of("ab"), "{failing}");
        assert_eq!(operator.saved().map(|plan| plan.epoch), Some(1), "{failing}");
        assert_eq!(operator.saved(), operator.published());
        written.iter().for_each(|(path, before)| assert_eq!(operator.api.get(path), *before));
    }
}

#[tokio::test]
async fn a_revocation_does_not_wait_for_children_that_cannot_be_written() {
    let operator = Operator::new("a");
    operator.reconcile().await.unwrap();
    operator.api.fail_writes("statefulsets/", StatusCode::SERVICE_UNAVAILABLE);
    operator.set_brokers("ab");
    operator.api.edit(NETWORK, |it| it["spec"]["access"] = json!({"allowOwnNamespace": false}));
    operator.reconcile().await.unwrap();
    let grants = operator.published().unwrap().access.unwrap().grants;
    assert_eq!(
        Vec::from_iter(grants.iter().map(|it| &it.service_account)),
        ["shop/demo-spanmq-admin"]
    );
    assert_eq!(
        [names(operator.published()), operator.condition("Degraded")],
        ["a", "True Rejected"]
    );
}

#[tokio::test]
async fn a_paused_network_is_left_alone() {
    let operator = Operator::new("ab");
    let pause = |value: &str| {
        operator
            .api
            .edit(NETWORK, |it| it["metadata"]["annotations"] = json!({PAUSED_ANNOTATION: value}))
    };
    operator.reconcile().await.unwrap();
    let (plan, _attached) = (operator.saved(), operator.attach("a").await);
    pause("true");
    operator.set_brokers("ac");
    operator.end_grace();
    operator.api.take_writes();
    operator.reconcile().await.unwrap();
    assert_eq!(operator.take_child_writes(), [""; 0]);
    assert_eq!([operator.saved(), operator.published()], [plan.clone(), plan]);
    assert_eq!(operator.condition("Progressing"), "False EditPaused");

    pause("false");
    operator.reconcile().await.unwrap();
    assert_eq!(operator.children(), children_of("ac"));
}

#[tokio::test]
async fn an_invalid_manifest_gives_a_condition_and_no_children() {
    let operator = Operator::new("aa");
    operator.reconcile().await.unwrap();
    assert_eq!(
        [operator.condition("Ready"), operator.condition("Degraded")],
        ["False InvalidSpec", "True InvalidSpec"]
    );
    let message = &operator.api.get(NETWORK)["status"]["conditions"][0]["message"];
    assert_eq!(message, r#"spec.brokers[1].name: broker "a" is listed twice"#);
    assert_eq!((operator.take_child_writes(), operator.published()), (Vec::new(), None));
}

#[tokio::test]
async fn a_name_that_is_taken_is_not_written_over() {
    for taken in ["services/demo-spanmq-a", "secrets/demo-spanmq-a.tls"] {
        let operator = Operator::new("a");
        operator.api.edit(taken, |it| *it = json!({}));
        let before = operator.api.get(taken);
        operator.reconcile().await.unwrap();
        assert_eq!(operator.condition("Degraded"), "True NameTaken");
        assert_eq!((operator.api.get(taken), operator.published()), (before, None));
        assert_eq!(operator.api.get("statefulsets/demo-spanmq-a"), Value::Null);
    }
}

#[tokio::test]
async fn a_new_operator_hands_out_the_saved_plan_unless_a_later_release_wrote_it() {
    let first = Operator::new("ab");
    first.reconcile().await.unwrap();
    let second = Operator::on(first.api.clone());
    second.reconcile().await.unwrap();
    assert_eq!(second.published(), first.published());

    let newer = saved_plan::encode(&Plan { format: 99, ..first.saved().unwrap() });
    second.api.edit(NETWORK, |it| it["status"]["plan"] = newer.as_str().into());
    second.reconcile().await.unwrap();
    assert_eq!(second.condition("Degraded"), "True NewerPlan");
    assert_eq!(second.api.get(NETWORK)["status"]["plan"], newer);
}

#[tokio::test]
async fn a_plan_that_the_first_release_saved_in_the_status_moves_to_its_secret() {
    let stored =
        saved_plan::decode(include_str!("../../../control/tests/samples/plan-format-2.txt").trim())
            .unwrap();
    let stored = Plan { network: ID.into(), ..stored };
    let operator = Operator::new("x");
    operator.api.edit(NETWORK, |it| {
        it["metadata"]["annotations"] = json!({PAUSED_ANNOTATION: "true"});
        it["status"] = json!({"plan": saved_plan::encode(&stored)});
    });
    operator.reconcile().await.unwrap();
    let moved = operator.saved().unwrap();
    assert_eq!(
        (&moved.brokers, &moved.bridges, &moved.rules),
        (&stored.brokers, &stored.bridges, &stored.rules)
    );
    assert_eq!(operator.api.get(NETWORK)["status"]["plan"], Value::Null);
}

#[tokio::test]
async fn a_ca_that_the_claims_have_kept_is_taken_up_by_a_network_of_the_same_name() {
    const CA: &str = "secrets/demo-spanmq.ca";
    let first = Operator::new("a");
    let labels = json!({"metadata": {"labels": crate::names::selector("demo", Some("a"))}});
    first.api.edit("persistentvolumeclaims/data-demo-spanmq-a-0", |it| *it = labels);
    first.reconcile().await.unwrap();
    let kept = first.api.get(CA);
    first.children().iter().filter(|it| *it != CA).for_each(|it| first.api.remove(it));
    first.api.remove(NETWORK);
    first.api.edit(NETWORK, |it| {
        *it = json!({"apiVersion": API_VERSION, "kind": KIND, "spec": spec("a")})
    });
    first.reconcile().await.unwrap();
    assert_eq!((first.children(), &first.api.get(CA)["data"]), (children_of("a"), &kept["data"]));
}

#[tokio::test]
async fn a_network_waits_for_the_ca_that_it_names() {
    let operator = Operator::new("a");
    operator.api.edit(NETWORK, |it| it["spec"]["certificates"] = json!({"caSecretName": "ours"}));
    operator.reconcile().await.unwrap();
    assert_eq!(
        (operator.condition("Degraded"), operator.children().len()),
        ("True BadCa".into(), 1)
    );
}

#[tokio::test]
async fn a_destination_counts_while_it_is_granted_and_a_bad_one_harms_only_itself() {
    let operator = Operator::new("a");
    let grant = |manage: &str| json!({"rules": [{"serviceAccount": "shop/*", "manage": [manage]}]});
    let declared = [("good", "queue:shop.a"), ("bad", "shop")];
    for (name, pattern) in declared {
        let spec = json!({"network": {"name": "demo"}, "match": pattern, "maxDeliveries": 2});
        operator.api.edit(&format!("destinations/{name}"), |it| *it = json!({"spec": spec}));
    }
    let after = async |access: Value| {
        operator.api.edit(NETWORK, |it| it["spec"]["access"] = access);
        operator.reconcile().await.unwrap();
        let reason = |(name, _)| {
            operator.api.get(&format!("destinations/{name}"))["status"]["conditions"][0]["reason"]
                .take()
        };
        (operator.published().unwrap().rules.len(), declared.map(reason))
    };
    assert_eq!(after(grant("queue:shop.>")).await, (1, [json!("InForce"), json!("InvalidSpec")]));
    assert_eq!(after(grant("queue:other")).await, (0, [json!("NotGranted"), json!("InvalidSpec")]));
}
