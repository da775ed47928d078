//! Sites: the operators of two clusters, each with a fake API server, and joined by real sockets.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use spanmq_api::{
    internal::v1::{InviteRequest, Plan, control_client::ControlClient},
    v1::InviteSiteRequest,
};
use spanmq_control::{
    manifest::{API_VERSION, KIND, RECOVERED_PLAN_ANNOTATION},
    server::ControlServer,
    sites::Invitation,
};
use spanmq_tls::{Credentials, Dialler, Identity};
use tokio::{net::TcpListener, sync::watch, time::timeout};

use super::tests::{ID, NETWORK, Operator, PLAN};
use crate::fake::FakeApi;

const INVITATION: &str = "secrets/demo-spanmq-invitation";
const EXPOSED: &str = "services/demo-exposed-hub";
const EAST: &str = "statefulsets/demo-spanmq-east";
const PATIENCE: Duration = Duration::from_secs(60);

fn cluster(spec: Value) -> Operator {
    let api = FakeApi::default();
    api.edit(NETWORK, |it| *it = json!({"apiVersion": API_VERSION, "kind": KIND, "spec": spec}));
    Operator::with_server(api, ControlServer::with_tls())
}

fn with_site(expose: Value) -> Value {
    json!({
        "brokers": [{"name": "hub", "expose": expose}, {"name": "east", "site": "us"}],
        "image": "spanmq:first",
        "template": {"storage": {"size": "2Gi", "storageClassName": "first", "whenDeleted": "Delete"}},
    })
}

/// The hub's address is that of the operator itself, in place of a broker that leads there.
async fn first_cluster() -> (Operator, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let first = cluster(with_site(json!({"type": "ClusterIP", "host": "127.0.0.1", "port": port})));
    tokio::spawn(first.server.serve(listener));
    first.reconcile().await.unwrap();
    (first, port)
}

fn second_cluster(invitation: &str) -> Operator {
    let join = json!({"invitationSecretName": "demo-spanmq-invitation"});
    let second =
        cluster(json!({"join": join, "template": {"storage": {"storageClassName": "own"}}}));
    second.offer(invitation);
    second
}

impl Operator {
    fn offer(&self, invitation: &str) {
        let data = json!({"invitation": STANDARD.encode(invitation)});
        self.api.edit(INVITATION, |it| it["data"] = data);
    }

    /// Reconciles on each change, for ever.
    async fn work(&self) {
        loop {
            self.reconcile().await.unwrap();
            self.server.changed().await;
        }
    }

    /// Reconciles on each change, until that has brought about `is_done`.
    async fn work_until(&self, is_done: impl Fn(&Self) -> bool) {
        while self.reconcile().await.map(|_| !is_done(self)).unwrap() {
            let changed = timeout(PATIENCE, self.server.changed()).await;
            changed.unwrap_or_else(|_| panic!("stuck with {}", self.api.get(NETWORK)["status"]));
        }
    }

    async fn meanwhile<T>(&self, task: impl Future<Output = T>) -> T {
        tokio::select! {
            () = self.work() => unreachable!(),
            done = task => done,
        }
    }

    /// Asks as the hub would.
    async fn invite(&self, port: u16, replace: bool) -> String {
        let files = &self.api.get("secrets/demo-spanmq-hub.tls")["data"];
        let [certificate, key, cas] = ["tls.crt", "tls.key", "ca.crt"].map(|name| {
            String::from_utf8(STANDARD.decode(files[name].as_str().unwrap()).unwrap()).unwrap()
        });
        let (_keeper, keyring) =
            watch::channel(Credentials::new(&certificate, &key, &cas).unwrap().into());
        let endpoint = format!("http://127.0.0.1:{port}").parse().unwrap();
        let channel = Dialler::new(endpoint, Some(keyring), Identity::operator(ID)).connect_lazy();
        let request = Some(InviteSiteRequest { site: "us".into(), replace, valid_for: None });
        let mut client = ControlClient::new(channel);
        let asked = client.invite(InviteRequest { network: ID.into(), request });
        self.meanwhile(asked).await.unwrap().into_inner().invitation
    }

    fn sets(&self) -> Vec<String> {
        self.api.paths().into_iter().filter(|path| path.starts_with("statefulsets/")).collect()
    }
}

async fn joined() -> (Operator, u16, Operator, String) {
    let (first, port) = first_cluster().await;
    let invitation = first.invite(port, false).await;
    let second = second_cluster(&invitation);
    first.meanwhile(second.work_until(|it| !it.sets().is_empty())).await;
    (first, port, second, invitation)
}

#[tokio::test]
async fn an_exposed_broker_gets_the_address_of_its_load_balancer() {
    let first = cluster(with_site(json!({})));
    first.reconcile().await.unwrap();
    assert!(first.children().iter().all(|path| !path.contains("east")), "{:?}", first.children());
    let address = || first.api.get(NETWORK)["status"]["brokers"]["hub"]["address"].take();
    assert_eq!(
        (address(), &first.api.get(EXPOSED)["spec"]["type"]),
        (Value::Null, &json!("LoadBalancer"))
    );

    let ingress = json!([{"ip": "192.0.2.1"}, {"hostname": "lb.example.com"}]);
    first.api.edit(EXPOSED, |it| it["status"] = json!({"loadBalancer": {"ingress": ingress}}));
    first.work_until(|_| !address().is_null()).await;
    assert_eq!(address(), "lb.example.com:7400");

    first.api.edit(NETWORK, |it| it["spec"] = json!({"brokers": [{"name": "hub"}]}));
    first.reconcile().await.unwrap();
    assert_eq!([address(), first.api.get(EXPOSED)], [Value::Null, Value::Null]);
}

#[tokio::test]
async fn a_second_cluster_runs_its_own_brokers_in_its_own_way_also_with_the_first_gone() {
    let (first, _, second, invitation) = joined().await;
    assert_eq!(
        (second.sets(), second.condition("Attached")),
        (vec![EAST.into()], "True Attached".into())
    );
    let set = second.api.get(EAST);
    assert_eq!(set["spec"]["template"]["spec"]["containers"][0]["image"], "spanmq:default");
    let claim = &set["spec"]["volumeClaimTemplates"][0]["spec"];
    assert_eq!(
        [&claim["storageClassName"], &claim["resources"]["requests"]["storage"]],
        ["own", "2Gi"]
    );
    let status = &second.api.get(NETWORK)["status"];
    assert_eq!(
        [&status["site"], &status["readyBrokers"], &status["bridgesUp"]],
        ["us", "0/1", "0/1"]
    );
    assert_eq!(second.api.get("secrets/demo-spanmq.ca"), Value::Null);
    let plan = second.published().unwrap();
    assert_eq!(plan.brokers[0].peer_address, "demo-spanmq0-east.shop.svc:7401");
    for operator in [&first, &second] {
        let mut others = operator.api.paths().into_iter().filter(|path| path != INVITATION);
        let secret = &invitation[invitation.len() - 30..];
        assert!(others.all(|path| !operator.api.get(&path).to_string().contains(secret)));
    }

    first.server.forget(ID);
    let restarted = Operator::with_server(second.api.clone(), ControlServer::with_tls());
    drop(second);
    [INVITATION, EAST].iter().for_each(|path| restarted.api.remove(path));
    restarted.work_until(|it| it.condition("Attached") == "False Unreachable").await;
    assert_eq!((restarted.sets(), restarted.published()), (vec![EAST.into()], Some(plan)));
}

#[tokio::test]
async fn a_bad_invitation_is_named_and_stops_no_site_that_has_joined() {
    let (first, _, second, used) = joined().await;
    let mut foreign = Invitation::read(used.as_bytes()).unwrap();
    foreign.network = "shop/other".into();
    let altered = &used[..used.len() - 1];
    for (text, why) in
        [(&*used, "used already"), (altered, "altered"), (&foreign.to_line(), "another network")]
    {
        let late = second_cluster(text);
        first
            .meanwhile(late.work_until(|it| it.condition("Ready") == "False InvitationRefused"))
            .await;
        let message = late.of_condition("Attached", "message");
        assert!(message.contains(why) && late.sets().is_empty(), "{message}");
    }

    second.offer(altered);
    second.api.remove(EAST);
    second.reconcile().await.unwrap();
    assert_eq!(
        [second.condition("Attached"), second.condition("Degraded")],
        ["True Attached", "True InvitationRefused"]
    );
    assert_eq!(second.sets(), [EAST]);

    let uninvited = second_cluster("");
    uninvited.api.remove(INVITATION);
    uninvited.reconcile().await.unwrap();
    assert_eq!(uninvited.condition("Ready"), "False NoInvitation");
}

#[tokio::test]
async fn a_site_that_is_replaced_stops_its_brokers_until_it_is_invited_again() {
    let (first, port, second, _) = joined().await;
    let invitation = first.invite(port, true).await;
    first.meanwhile(second.work_until(|it| it.condition("Ready") == "False ShutOut")).await;
    let restarted = Operator::with_server(second.api.clone(), ControlServer::with_tls());
    drop(second);
    restarted.reconcile().await.unwrap();
    restarted.end_grace();
    restarted.reconcile().await.unwrap();
    assert_eq!(restarted.api.get(EAST)["spec"]["replicas"], 0);

    restarted.offer(&invitation);
    first.meanwhile(restarted.work_until(|it| it.api.get(EAST)["spec"]["replicas"] == 1)).await;
}

#[tokio::test]
async fn a_sites_plan_stands_in_for_a_lost_one_and_a_damaged_copy_starts_nothing() {
    let (first, _, second, _) = joined().await;
    let copy = second.api.get(PLAN)["data"]["plan.pb.gz"].as_str().unwrap().to_owned();
    let anew = cluster(first.api.get(NETWORK)["spec"].take());
    let recover = async |text: &str| {
        anew.api.edit(NETWORK, |it| {
            it["metadata"]["annotations"] = json!({RECOVERED_PLAN_ANNOTATION: text})
        });
        anew.reconcile().await.unwrap();
        anew.saved()
    };
    assert_eq!(recover(&copy[..copy.len() / 2]).await, None);
    assert_eq!((anew.condition("Ready"), anew.sets()), ("False InvalidSpec".into(), Vec::new()));

    let (old, new) = (first.saved().unwrap(), recover(&copy).await.unwrap());
    let ids = |plan: &Plan| Vec::from_iter(plan.brokers.iter().map(|it| (it.name.clone(), it.id)));
    assert!(new.epoch > old.epoch + 1_000 && ids(&new) == ids(&old));
    assert_eq!(recover("left over").await, Some(new));
}
