//! A network under `spanmq dev`.

use std::{
    collections::BTreeSet,
    fs,
    ops::Range,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use serde_json::{Value, json};
use spanmq_client::{Client, ClientBuilder, Consumer, Message, Producer, Subscription};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    time::sleep,
};

use super::{
    PATIENCE, Process, in_time,
    process::{command, signal},
    spanmq,
};

/// The `spec` of a manifest.
pub struct Shape(pub(super) Value);

impl Shape {
    pub fn single() -> Self {
        Self(json!({"brokers": [{"name": "a"}]}))
    }

    /// From links such as `"a-b c-b"`.
    pub fn linked(links: &str) -> Self {
        let pairs: Vec<_> = links.split(' ').map(|link| link.split_once('-').unwrap()).collect();
        let names: BTreeSet<_> = pairs.iter().flat_map(|&(from, to)| [from, to]).collect();
        let brokers: Value = names.iter().map(|name| json!({"name": name})).collect();
        let links: Value = pairs.iter().map(|(from, to)| json!({"from": from, "to": to})).collect();
        Self(json!({"brokers": brokers, "links": links}))
    }

    pub fn hub_and_spoke() -> Self {
        Self::linked("a-b c-b d-b")
    }

    /// `a - b - c`, with `b` the home of everything.
    pub fn chain() -> Self {
        Self::linked("a-b b-c").with("defaultHome", "b".into())
    }

    pub fn replicas(mut self, broker: &str, count: u32) -> Self {
        let mut brokers = self.0["brokers"].as_array_mut().unwrap().iter_mut();
        brokers.find(|it| it["name"] == broker).unwrap()["replicas"] = count.into();
        self
    }

    pub fn rules(self, rules: Value) -> Self {
        self.with("destinations", rules)
    }

    pub fn with(mut self, field: &str, value: Value) -> Self {
        self.0[field] = value;
        self
    }

    pub async fn start(self) -> Network {
        self.start_as(|_| {}).await
    }

    pub async fn start_with_tls(self) -> Network {
        self.start_as(|dev| _ = dev.arg("--tls")).await
    }

    /// `adjust` may add to the command that runs `dev`.
    pub async fn start_as(self, adjust: impl FnOnce(&mut Command)) -> Network {
        let folder = TempDir::new().unwrap();
        let path = |name| folder.path().join(name);
        self.save(path("network.yaml"));
        let mut dev = command();
        adjust(dev.arg("dev"));
        let mut dev = dev
            .args(["--port", "0", "-f"])
            .arg(path("network.yaml"))
            .arg("--data")
            .arg(path("data"))
            .stderr(fs::File::create(path("log")).unwrap())
            .spawn()
            .unwrap();
        let stdout = BufReader::new(dev.stdout.take().unwrap()).lines();
        let network = Network { dev, stdout: stdout.into(), folder };
        network.ready().await;
        network
    }

    fn save(self, path: PathBuf) {
        let manifest = json!({
            "apiVersion": "spanmq.io/v1alpha1",
            "kind": "BrokerNetwork",
            "metadata": {"name": "test"},
            "spec": self.0,
        });
        fs::write(path, manifest.to_string()).unwrap();
    }
}

/// Dropping it kills `dev`, and the brokers end with that.
pub struct Network {
    dev: Child,
    stdout: tokio::sync::Mutex<Lines<BufReader<ChildStdout>>>,
    folder: TempDir,
}

impl Network {
    /// Waits until every bridge is up, once for each start, edit and kill.
    pub async fn ready(&self) {
        let line = in_time("`ready`", self.stdout.lock().await.next_line()).await;
        assert_eq!(line.unwrap().as_deref(), Some("ready"));
    }

    pub fn edit(&self, shape: Shape) {
        shape.save(self.folder.path().join("network.yaml"));
    }

    /// Edits the manifest, and waits until the edit is in force.
    pub async fn reshape(&self, shape: Shape) {
        self.edit(shape);
        self.ready().await;
    }

    /// `kill -9`, then waits until the broker is back and bridged.
    pub async fn crash(&self, broker: &str) {
        self.kill(broker);
        self.ready().await;
    }

    pub fn kill(&self, broker: &str) {
        signal(self.pid(broker), Signal::KILL);
    }

    /// Ends `dev` and its brokers, and gives the folder of their folders.
    pub async fn stop(&mut self) -> PathBuf {
        signal(self.dev.id().unwrap(), Signal::TERM);
        in_time("`dev` to end", self.dev.wait()).await.unwrap();
        self.data()
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// What `dev` and its brokers have logged.
    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    /// SIGTERM, then waits until the broker is back and bridged.
    pub async fn restart(&self, broker: &str) {
        signal(self.pid(broker), Signal::TERM);
        self.ready().await;
    }

    /// Stops a broker until the result is dropped.
    pub fn freeze(&self, broker: &str) -> Frozen {
        Frozen::new(self.pid(broker))
    }

    pub fn freeze_operator(&self) -> Frozen {
        Frozen::new(self.dev.id().unwrap())
    }

    fn processes(&self) -> Value {
        let file = fs::read(self.data().join("network.json")).unwrap();
        serde_json::from_slice::<Value>(&file).unwrap()["brokers"].take()
    }

    /// Of the leader. A lone broker's is known even while it is not attached.
    fn pid(&self, broker: &str) -> u32 {
        let listed = self.processes()[broker].take();
        let leader = listed["leader"].as_u64().unwrap_or(0) as usize;
        serde_json::from_value(listed["pids"][leader].clone()).unwrap()
    }

    pub fn brokers(&self) -> Vec<String> {
        self.processes().as_object().unwrap().keys().cloned().collect()
    }

    pub fn address(&self, broker: &str) -> String {
        self.processes()[broker]["addresses"][0].as_str().unwrap().to_owned()
    }

    /// Of each replica, by its number.
    pub fn addresses(&self, broker: &str) -> Vec<String> {
        serde_json::from_value(self.processes()[broker]["addresses"].take()).unwrap()
    }

    /// What follows `flag` on the command line of the broker's leader.
    pub fn argument(&self, broker: &str, flag: &str) -> String {
        let line = fs::read_to_string(format!("/proc/{}/cmdline", self.pid(broker))).unwrap();
        line.split('\0').skip_while(|word| *word != flag).nth(1).unwrap().into()
    }

    /// With TLS, if the network has it.
    pub fn builder(&self, servers: &str) -> ClientBuilder {
        let (builder, tls) = (Client::builder(servers).timeout(PATIENCE), self.data().join("tls"));
        if tls.exists() { builder.ca_file(tls.join("ca.crt")) } else { builder }
    }

    /// Over all of the broker's replicas.
    pub async fn client(&self, broker: &str) -> Client {
        self.builder(&self.addresses(broker).join(",")).connect().await.unwrap()
    }

    pub async fn producer(&self, broker: &str) -> Producer {
        self.client(broker).await.producer().await.unwrap()
    }

    pub async fn subscribe(&self, broker: &str, to: impl Into<Subscription>) -> Consumer {
        self.client(broker).await.subscribe(to).await.unwrap()
    }

    /// Publishes these numbers as text, and waits until they are confirmed.
    pub async fn fill(&self, broker: &str, destination: &str, numbers: Range<u32>) {
        let producer = self.producer(broker).await;
        for number in numbers {
            producer.send(Message::new(destination, &number.to_string())).await.unwrap();
        }
        producer.close().await.unwrap();
    }

    /// The depth and the messages in flight, over all queues of this name.
    pub async fn size(&self, name: &str) -> (u64, u64) {
        let listed = self.client("a").await.queues(name).await.unwrap();
        assert_eq!(listed.unreachable, [""; 0]);
        listed.queues.iter().fold((0, 0), |sum, it| (sum.0 + it.depth, sum.1 + it.inflight))
    }

    /// Starts a command that talks to this broker.
    pub fn spanmq(&self, broker: &str, arguments: &str) -> Process {
        spanmq(&self.addresses(broker).join(","), arguments)
    }

    /// What a command prints with `-o json`, asked of broker `a`.
    pub async fn json(&self, arguments: &str) -> Value {
        self.spanmq("a", &format!("{arguments} -o json")).exit().await.json()
    }

    /// One row of the stats table.
    pub async fn counter(&self, name: &str) -> Vec<u64> {
        let stats = self.json("stats").await;
        let brokers = stats["brokers"].as_object().unwrap();
        brokers.values().map(|counters| counters[name].as_u64().unwrap()).collect()
    }

    /// For each bridge that is up, its name as in `a-b`, and the messages that went each way.
    pub async fn crossings(&self) -> Vec<(String, u64, u64)> {
        let topology = self.json("topology").await;
        let up = topology["bridges"].as_array().unwrap().iter().filter(|b| b["state"] == "Up");
        let crossing = |bridge: &Value| {
            let [from, to] = ["from", "to"].map(|key| bridge[key].as_str().unwrap());
            let [sent, received] = ["sent", "received"].map(|key| bridge[key].as_u64().unwrap());
            (format!("{from}-{to}"), sent, received)
        };
        let mut crossings: Vec<_> = up.map(crossing).collect();
        crossings.sort();
        crossings
    }
}

/// Replicas, by their numbers.
impl Network {
    /// Waits until the broker has a leader, and gives its number.
    pub async fn leader(&self, broker: &str) -> usize {
        let leader = || self.processes()[broker]["leader"].as_u64();
        let wait = async {
            loop {
                match leader() {
                    Some(number) => return number as usize,
                    None => sleep(Duration::from_millis(25)).await,
                }
            }
        };
        in_time("a leader", wait).await
    }

    pub async fn followers(&self, broker: &str) -> Vec<usize> {
        let leader = self.leader(broker).await;
        (0..self.addresses(broker).len()).filter(|number| *number != leader).collect()
    }

    /// Of each replica, by its number, while it runs.
    pub fn pids(&self, broker: &str) -> Vec<Option<u32>> {
        serde_json::from_value(self.processes()[broker]["pids"].take()).unwrap()
    }

    pub fn pid_of(&self, broker: &str, replica: usize) -> u32 {
        self.pids(broker)[replica].unwrap()
    }

    pub fn folder_of(&self, broker: &str, replica: usize) -> PathBuf {
        self.data().join(if replica == 0 { broker.into() } else { format!("{broker}.{replica}") })
    }

    pub fn kill_replica(&self, broker: &str, replica: usize) {
        signal(self.pid_of(broker, replica), Signal::KILL);
    }

    pub fn freeze_replica(&self, broker: &str, replica: usize) -> Frozen {
        Frozen::new(self.pid_of(broker, replica))
    }

    pub async fn client_at(&self, broker: &str, replica: usize) -> Client {
        self.builder(&self.addresses(broker)[replica]).connect().await.unwrap()
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "the end of the log:\n{}",
                lines[lines.len().saturating_sub(40)..].join("\n")
            );
        }
    }
}

pub struct Frozen(u32);

impl Frozen {
    /// Returns once every thread has stopped. Until then one may still write, or answer.
    pub fn new(pid: u32) -> Self {
        signal(pid, Signal::STOP);
        let deadline = Instant::now() + PATIENCE;
        while has_running_thread(pid) {
            assert!(Instant::now() < deadline, "process {pid} did not stop");
            thread::sleep(Duration::from_millis(1));
        }
        Self(pid)
    }

    /// It never runs again.
    pub fn kill(self) {
        signal(std::mem::ManuallyDrop::new(self).0, Signal::KILL);
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        signal(self.0, Signal::CONT);
    }
}

fn has_running_thread(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok())
        .any(|status| ["R", "S", "D"].iter().any(|it| status.contains(&format!("State:\t{it}"))))
}
