//! A first cluster under `spanmq dev`, and machines that join it through a gateway that can be cut.

use std::{fs, ops::Deref, path::PathBuf, process::Stdio, thread};

use rustix::process::Signal;
use serde_json::{Value, json};
use spanmq_client::{Client, Message};
use tempfile::TempDir;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    process::Child,
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Exit, Network, PATIENCE, Process, Shape, command, eventually, in_time, signal, spanmq,
    tokens::{ADMIN, Issuer},
};

/// A TCP gateway in front of a broker.
pub struct Gateway {
    pub port: u16,
    /// While there is none, it hangs up on everybody.
    target: watch::Sender<Option<String>>,
    _task: AbortOnDropHandle<()>,
}

impl Gateway {
    pub async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, (target, mut targets)) =
            (listener.local_addr().unwrap().port(), watch::channel(None));
        let relay = async |mut caller: TcpStream, target: Option<String>| {
            let mut broker = TcpStream::connect(target?).await.ok()?;
            [&caller, &broker].iter().try_for_each(|it| it.set_nodelay(true)).ok()?;
            copy_bidirectional(&mut caller, &mut broker).await.ok()
        };
        let task = tokio::spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                let target = Option::clone(&targets.borrow_and_update());
                let mut targets = targets.clone();
                tokio::spawn(async move {
                    tokio::select! {
                        _ = relay(caller, target) => {}
                        _ = targets.changed() => {}
                    }
                });
            }
        });
        Self { port, target, _task: AbortOnDropHandle::new(task) }
    }

    /// For the manifest.
    pub fn expose(&self) -> Value {
        json!({"type": "ClusterIP", "host": "127.0.0.1", "port": self.port})
    }

    /// Ends the open connections.
    pub fn lead_to(&self, address: String) {
        self.target.send_replace(Some(address));
    }

    pub fn cut(&self) {
        self.target.send_replace(None);
    }
}

/// It has TLS and asks for tokens. Its broker `a` is exposed through `gateway`.
pub struct FirstCluster {
    network: Network,
    pub gateway: Gateway,
    pub issuer: Issuer,
    /// Users' passwords are in `secrets/SECRET/KEY`.
    pub files: TempDir,
}

impl Deref for FirstCluster {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

/// Without an `access` of its own, the spec lets every machine's clients do anything.
fn shaped(mut spec: Value, gateway: &Gateway) -> Shape {
    let mut brokers = spec["brokers"].as_array_mut().unwrap().iter_mut();
    brokers.find(|it| it["name"] == "a").unwrap()["expose"] = gateway.expose();
    if spec["access"].is_null() {
        let all = ["queue:>", "topic:>"];
        let rule = json!({"serviceAccount": "*/local/default", "publish": all, "consume": all});
        spec["access"] = json!({"rules": [rule]});
    }
    Shape(spec)
}

impl FirstCluster {
    pub async fn start(spec: Value) -> Self {
        let (issuer, files, gateway) =
            (Issuer::new("cluster"), TempDir::new().unwrap(), Gateway::new().await);
        let path = |name| files.path().join(name);
        fs::write(path("keys.json"), json!({"keys": [issuer.jwk()]}).to_string()).unwrap();
        fs::write(path("token"), issuer.token(ADMIN)).unwrap();
        let network = shaped(spec, &gateway).start_as(|dev| {
            dev.args(["--tls", "--token-keys"])
                .arg(path("keys.json"))
                .arg("--secrets")
                .arg(path("secrets"));
        });
        let cluster = Self { network: network.await, gateway, issuer, files };
        cluster.mend();
        cluster
    }

    /// Does not wait for the edit to be in force.
    pub fn edit(&self, spec: Value) {
        self.network.edit(shaped(spec, &self.gateway));
    }

    pub fn mend(&self) {
        self.gateway.lead_to(self.address("a"));
    }

    pub async fn client(&self, broker: &str, account: &str) -> Client {
        let builder = self.builder(&self.addresses(broker).join(","));
        builder.token(self.issuer.token(account)).connect().await.unwrap()
    }

    /// Runs a command at `a`, as the administrator.
    pub async fn run(&self, arguments: &str) -> Exit {
        let (ca, token) = (self.data().join("tls/ca.crt"), self.files.path().join("token"));
        let flags = format!("--ca {} --token-file {}", ca.display(), token.display());
        self.spanmq("a", &format!("{arguments} {flags}")).exit().await
    }

    pub async fn json(&self, arguments: &str) -> Value {
        self.run(&format!("{arguments} -o json")).await.json()
    }

    /// The site's name may be followed by flags.
    pub async fn invite(&self, site: &str) -> String {
        self.run(&format!("invite {site}")).await.text()
    }

    /// Invites a new machine, and waits until it is bridged.
    pub async fn join(&self, site: &str) -> Machine {
        let mut machine = Machine::new();
        machine.start(Some(self.invite(site).await.as_bytes()));
        machine.ready().await;
        machine
    }
}

/// A folder for `spanmq join`. Dropping it kills that, and the brokers end with it.
pub struct Machine {
    folder: TempDir,
    join: Option<Child>,
}

impl Machine {
    pub fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), join: None }
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    pub fn start(&mut self, invitation: Option<&[u8]>) {
        let (mut join, file) = (command(), self.folder.path().join("invitation"));
        join.args(["join", "--port", "0", "--data"]).arg(self.data());
        if let Some(invitation) = invitation {
            fs::write(&file, invitation).unwrap();
            join.arg("--invitation").arg(file);
        }
        let log = fs::File::create(self.folder.path().join("log")).unwrap();
        self.join = Some(join.stdout(Stdio::null()).stderr(log).spawn().unwrap());
    }

    /// Of `join` and its brokers, since the last start.
    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    pub async fn logs(&self, text: &str) {
        eventually(true, async || self.log().contains(text)).await;
    }

    pub async fn ready(&self) {
        self.logs("\nready\n").await;
    }

    pub fn pid(&self) -> u32 {
        self.join.as_ref().unwrap().id().unwrap()
    }

    /// Waits for `join` to end by itself.
    pub async fn exit(&mut self) -> Exit {
        let status = in_time("`join` to end", self.join.take().unwrap().wait()).await.unwrap();
        Exit { code: status.code(), stdout: String::new(), stderr: self.log() }
    }

    pub async fn stop(&mut self) {
        signal(self.pid(), Signal::TERM);
        self.exit().await.text();
    }

    /// `kill -9` for all that runs there.
    pub async fn crash(&mut self) {
        signal(self.pid(), Signal::STOP);
        let brokers = self.listed();
        let pids =
            brokers.as_object().unwrap().values().flat_map(|it| it["pids"].as_array().unwrap());
        pids.filter_map(Value::as_u64).for_each(|pid| signal(pid as u32, Signal::KILL));
        signal(self.pid(), Signal::KILL);
        self.exit().await;
        fs::remove_file(self.data().join("network.json")).unwrap();
    }

    /// The brokers in its `network.json`, or null.
    pub fn listed(&self) -> Value {
        let file = fs::read(self.data().join("network.json")).unwrap_or_default();
        serde_json::from_slice::<Value>(&file).unwrap_or_default()["brokers"].take()
    }

    /// Of all the broker's replicas, once it has a leader.
    pub async fn servers(&self, broker: &str) -> String {
        eventually(false, async || self.listed()[broker]["leader"].is_null()).await;
        serde_json::from_value::<Vec<String>>(self.listed()[broker]["addresses"].take())
            .unwrap()
            .join(",")
    }

    /// The site's local account.
    pub async fn client(&self, broker: &str) -> Client {
        Client::builder(self.servers(broker).await).timeout(PATIENCE).connect().await.unwrap()
    }

    pub async fn spanmq(&self, broker: &str, arguments: &str) -> Process {
        spanmq(&self.servers(broker).await, arguments)
    }

    /// Publishes these numbers as text, and waits until they are confirmed.
    pub async fn fill(&self, broker: &str, destination: &str, numbers: std::ops::Range<u32>) {
        let producer = self.client(broker).await.producer().await.unwrap();
        for number in numbers {
            producer.send(Message::new(destination, &number.to_string())).await.unwrap();
        }
        producer.close().await.unwrap();
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("a machine's log:\n{}", self.log());
        }
    }
}
