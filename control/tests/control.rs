//! The control server, over a real socket.

use std::time::Duration;

use serde_json::{Value, json};
use spanmq_api::internal::v1::{
    Hello, Loss, OpenStore, Plan, ReplicaState, Report, Role, control_client::ControlClient,
};
use spanmq_control::{
    manifest::Network, observed::Observed, plan_loop::PlanLoop, server::ControlServer,
    testing::InMemory,
};
use tokio::{net::TcpListener, sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

const NETWORK: &str = "default/demo";

struct Operator {
    server: ControlServer,
    url: String,
}

#[derive(Debug)]
struct Broker {
    reports: mpsc::Sender<Report>,
    plans: Streaming<Plan>,
}

impl Operator {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = ControlServer::default();
        tokio::spawn(server.serve(listener));
        Self { server, url }
    }

    async fn plan(&self, names: &[&str]) -> Plan {
        let brokers: Vec<_> = names.iter().map(|name| json!({"name": name})).collect();
        self.plan_of(brokers).await
    }

    async fn plan_of(&self, brokers: Vec<Value>) -> Plan {
        let network = Network::check("default", "demo", &json!({"brokers": brokers})).unwrap();
        let network = network.abandoning(Some("b"));
        let mut plan_loop = PlanLoop::new(&self.server, network.id());
        InMemory::default().pass(&mut plan_loop, &network).await.unwrap()
    }

    async fn attach(&self, hello: Hello) -> Result<Broker, Status> {
        let (reports, outgoing) = mpsc::channel(4);
        let epoch = hello.plan.as_ref().map_or(0, |plan| plan.epoch);
        let replica = (hello.replica > 0).then(ReplicaState::default);
        reports
            .send(Report { hello: Some(hello), epoch, replica, ..Report::default() })
            .await
            .unwrap();
        let mut client = ControlClient::connect(self.url.clone()).await.unwrap();
        let plans = client.attach(ReceiverStream::new(outgoing)).await?.into_inner();
        Ok(Broker { reports, plans })
    }

    async fn until(&self, holds: impl Fn(&Observed) -> bool) {
        while !holds(&self.server.observe(NETWORK)) {
            timeout(Duration::from_secs(60), self.server.changed()).await.unwrap();
        }
    }
}

impl Broker {
    async fn next(&mut self) -> Result<Plan, Code> {
        let next = timeout(Duration::from_secs(60), self.plans.message()).await.unwrap();
        next.map(Option::unwrap).map_err(|status| status.code())
    }

    async fn report(&self, epoch: u64, bridges_up: Vec<u32>, reachable: u32) {
        let store = Some(OpenStore::default());
        let report = Report { epoch, bridges_up, reachable, store, ..Report::default() };
        self.reports.send(report).await.unwrap();
    }
}

fn hello(broker: &str) -> Hello {
    Hello { protocol: 1, network: NETWORK.into(), broker: broker.into(), ..Hello::default() }
}

#[tokio::test]
async fn plans_go_down_and_reports_come_up() {
    let operator = Operator::start().await;
    let plan = operator.plan(&["a", "b"]).await;
    let mut a = operator.attach(hello("a")).await.unwrap();
    let mut b = operator.attach(hello("b")).await.unwrap();
    assert_eq!((a.next().await, b.next().await), (Ok(plan.clone()), Ok(plan.clone())));

    a.report(1, vec![2], 1).await;
    b.report(1, vec![1], 0).await;
    operator.until(|seen| seen.is_up(&plan, &plan.bridges[0])).await;
    let plan = operator.plan(&["a", "b"]).await;
    assert_eq!((a.next().await, b.next().await), (Ok(plan.clone()), Ok(plan.clone())));
    assert!(!operator.server.observe(NETWORK).is_settled(&plan));
    a.report(2, vec![2], 1).await;
    b.report(2, vec![1], 1).await;
    operator.until(|seen| seen.is_settled(&plan)).await;

    let smaller = operator.plan(&["a"]).await;
    assert_eq!((a.next().await, b.next().await), (Ok(smaller), Err(Code::Unavailable)));
    drop(a);
    operator.until(|seen| seen.brokers.is_empty()).await;
}

#[tokio::test]
async fn an_old_stream_does_not_detach_its_successor() {
    let operator = Operator::start().await;
    operator.plan(&["a"]).await;
    let mut old = operator.attach(hello("a")).await.unwrap();
    old.next().await.unwrap();
    let mut new = operator.attach(Hello { incarnation: 2, ..hello("a") }).await.unwrap();
    old.report(1, vec![], 0).await;
    assert_eq!(old.next().await, Err(Code::Unavailable));
    assert_eq!(operator.server.observe(NETWORK).brokers["a"].incarnation, 2);

    new.next().await.unwrap();
    operator.server.forget(NETWORK);
    assert_eq!(new.next().await, Err(Code::Unavailable));
}

#[tokio::test]
async fn a_broker_is_its_latest_leader_and_a_deposed_one_is_not_believed_again() {
    let operator = Operator::start().await;
    let replan = || operator.plan_of(vec![json!({"name": "a", "replicas": 3})]);
    replan().await;
    let attach = async |replica| operator.attach(Hello { replica, ..hello("a") }).await.unwrap();
    let (old, new) = (attach(1).await, attach(2).await);
    let claim = async |replica: &Broker, number, tenure, step| {
        let (opening, found) = (tenure, tenure * 10);
        let store =
            OpenStore { id: 7, opening, found, committed: found, tenure, ..Default::default() };
        let state = ReplicaState { role: Role::Leading.into(), ..ReplicaState::default() };
        let (store, state) = (Some(store), Some(state));
        let report = Report { store, replica: state, reachable: step, ..Report::default() };
        replica.reports.send(report).await.unwrap();
        operator.until(|seen| seen.replicas["a"][&number].reachable == step).await;
        let known = replan().await.brokers[0].store.unwrap();
        (operator.server.observe(NETWORK).leader("a"), known.tenure, known.loss())
    };
    assert_eq!(claim(&old, 1, 3, 1).await, (Some(1), 3, Loss::None));
    assert_eq!(claim(&new, 2, 4, 2).await, (Some(2), 4, Loss::None));
    drop(new);
    operator.until(|seen| seen.leader("a").is_none()).await;
    assert_eq!(claim(&old, 1, 3, 3).await, (None, 4, Loss::None));
    assert_eq!(claim(&old, 1, 5, 4).await, (Some(1), 5, Loss::None));
}

#[tokio::test]
async fn the_plan_that_a_broker_brings_is_built_on() {
    let operator = Operator::start().await;
    let held = Plan { epoch: 9, next_broker_id: 7, ..operator.plan(&["a"]).await };
    let _a = operator.attach(Hello { plan: Some(held), ..hello("a") }).await.unwrap();
    let next = operator.plan(&["a", "b"]).await;
    assert_eq!((next.epoch, next.brokers[1].id), (10, 7));
}

#[tokio::test]
async fn brokers_that_cannot_be_served_are_told_why() {
    let operator = Operator::start().await;
    let standing_by = operator.attach(hello("a")).await.unwrap_err();
    assert_eq!(standing_by.code(), Code::Unavailable);

    let plan = operator.plan(&["a"]).await;
    let with = |plan| Hello { plan: Some(plan), ..hello("a") };
    for (hello, cause) in [
        (hello("x"), "no such broker"),
        (Hello { replica: 1, ..hello("a") }, "no such broker or replica"),
        (Hello { protocol: 2, ..hello("a") }, "upgrade the operator"),
        (Hello { protocol: 0, ..hello("a") }, "broker a speaks control protocol 0"),
        (with(Plan { format: 99, ..plan.clone() }), "format 99"),
        (with(Plan { epoch: u64::MAX, ..plan.clone() }), "damaged"),
        (with(Plan { network: "other/demo".into(), ..plan.clone() }), "another network"),
    ] {
        let status = operator.attach(hello).await.unwrap_err();
        assert!(status.message().contains(cause), "{status}");
    }
    assert!(operator.server.observe(NETWORK).brokers.is_empty());
}

#[tokio::test]
async fn progress_makes_no_plan_and_is_what_the_next_start_is_judged_by() {
    let operator = Operator::start().await;
    operator.plan(&["a"]).await;
    let mut epochs = Vec::new();
    let mut a = operator.attach(hello("a")).await.unwrap();
    for (step, (opening, found, committed)) in (1..).zip([(1, 0, 10), (1, 0, 50), (2, 49, 60)]) {
        if opening == 2 {
            a = operator.attach(hello("a")).await.unwrap();
        }
        let store = Some(OpenStore { id: 7, opening, found, committed, ..OpenStore::default() });
        a.reports.send(Report { store, reachable: step, ..Report::default() }).await.unwrap();
        operator.until(|seen| seen.brokers["a"].reachable == step).await;
        let plan = operator.plan(&["a"]).await;
        epochs.push((plan.epoch, plan.brokers[0].store.unwrap().loss()));
    }
    assert_eq!(epochs, [(2, Loss::None), (2, Loss::None), (3, Loss::Older)]);
}
