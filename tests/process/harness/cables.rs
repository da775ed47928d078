//! A network whose links can fall silent. The test is its operator, and plans a relay in front of
//! each replica's peer port and behind each control stream.

use std::{collections::BTreeMap, path::PathBuf, process::Stdio};

use spanmq_client::Client;
use spanmq_control::{
    manifest, observed::Observed, planner::Addresses, server::ControlServer, testing::InMemory,
};
use tempfile::TempDir;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpSocket, TcpStream},
    process::{Child, Command},
    sync::watch,
    task::{AbortHandle, JoinSet},
};

use super::{PATIENCE, Shape, eventually, process::command};

pub struct Cabled {
    /// Where clients reach each broker.
    servers: BTreeMap<String, Vec<String>>,
    /// The name of the relays that are silent.
    silenced: watch::Sender<String>,
    manifest: watch::Sender<manifest::Network>,
    _tasks: JoinSet<()>,
    planner: AbortHandle,
    operator: ControlServer,
    /// By their labels, such as `a.0`.
    replicas: BTreeMap<String, Replica>,
    folder: TempDir,
}

struct Replica {
    command: Command,
    child: Child,
    _ports: [TcpSocket; 2],
}

impl Cabled {
    pub async fn start(shape: Shape) -> Self {
        let network = Self::launch(shape, None, "").await;
        network.settled().await;
        network
    }

    /// Starts the processes of `shape`, and waits for nothing. The manifest is `first` if there is
    /// one, and the links to `silent` begin silent.
    pub async fn launch(shape: Shape, first: Option<Shape>, silent: &str) -> Self {
        let network = checked(shape);
        let (operator, mut tasks, folder) =
            (ControlServer::default(), JoinSet::new(), TempDir::new().unwrap());
        let (listener, control) = listen().await;
        let server = operator.serve(listener);
        tasks.spawn(async { server.await.unwrap() });

        let silenced = watch::Sender::new(silent.to_owned());
        let (mut addresses, mut replicas) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for broker in &network.spec().brokers {
            for replica in 0..broker.replica_count() {
                let [(client_port, client), (peer_port, peer)] = [reserve(), reserve()];
                let ((listener, line), name) = (listen().await, control_of(&broker.name));
                tasks.spawn(relay(listener, control.clone(), vec![name], silenced.subscribe()));
                let mut run = command();
                run.args(["broker", "--exit-with-stdin", "--network", &network.id()]);
                run.args(["--name", &broker.name, "--control", &line]);
                run.args(["--listen", &client, "--peer-listen", &peer]);
                let label = format!("{}.{replica}", broker.name);
                run.arg("--data").arg(folder.path().join(&label));
                run.args(["--replica", &replica.to_string()]);
                let child = run.stderr(Stdio::null()).spawn().unwrap();
                let started = Replica { command: run, child, _ports: [client_port, peer_port] };
                replicas.insert(label.clone(), started);
                let (listener, relayed) = listen().await;
                tasks.spawn(relay(
                    listener,
                    peer,
                    vec![broker.name.clone(), label],
                    silenced.subscribe(),
                ));
                let group = addresses.entry(broker.name.clone()).or_default();
                group.push(Addresses { peer: relayed, client });
            }
        }
        let clients = |group: &[Addresses]| group.iter().map(|it| it.client.clone()).collect();
        let servers =
            addresses.iter().map(|(name, group)| (name.clone(), clients(group))).collect();

        let (manifest, edits) = watch::channel(first.map_or(network, checked));
        let addresses =
            Box::new(move |name: &str, replica| addresses[name][replica as usize].clone());
        let planner =
            tasks.spawn(InMemory { addresses, ..InMemory::default() }.run(&operator, edits));
        Self { servers, silenced, manifest, _tasks: tasks, planner, operator, replicas, folder }
    }

    /// What the operator has been told.
    pub fn observe(&self) -> Observed {
        self.operator.observe(&self.manifest.borrow().id())
    }

    /// Waits until the network is as its latest plan has it.
    pub async fn settled(&self) {
        eventually(true, async || {
            let observed = self.observe();
            observed.sent.as_ref().is_some_and(|plan| observed.is_settled(plan))
        })
        .await;
    }

    /// From now on no plan is made, and brokers cannot attach.
    pub fn lose_operator(&self) {
        self.planner.abort();
        self.operator.forget(&self.manifest.borrow().id());
    }

    pub fn folder_of(&self, broker: &str, replica: u32) -> PathBuf {
        self.folder.path().join(format!("{broker}.{replica}"))
    }

    /// `kill -9`. It stays down until [`Self::revive`].
    pub async fn kill(&mut self, broker: &str, replica: u32) {
        self.replicas.get_mut(&format!("{broker}.{replica}")).unwrap().child.kill().await.unwrap();
        eventually(true, async || self.observe().replica(broker, replica).is_none()).await;
    }

    pub fn revive(&mut self, broker: &str, replica: u32) {
        let replica = self.replicas.get_mut(&format!("{broker}.{replica}")).unwrap();
        replica.child = replica.command.spawn().unwrap();
    }

    /// Until [`Self::mend`], what is sent either way on the links that are dialled to this broker
    /// vanishes, and no connection is closed. A label, such as `a.0`, names one replica.
    pub fn silence_links_to(&self, broker: &str) {
        self.silenced.send_replace(broker.into());
    }

    /// The same for what passes between this broker and the operator.
    pub fn silence_control_of(&self, broker: &str) {
        self.silenced.send_replace(control_of(broker));
    }

    /// It must have the same brokers.
    pub fn edit(&self, shape: Shape) {
        self.manifest.send_replace(checked(shape));
    }

    pub fn mend(&self) {
        self.silenced.send_replace(String::new());
    }

    pub fn servers(&self, broker: &str) -> String {
        self.servers[broker].join(",")
    }

    pub fn server(&self, broker: &str, replica: u32) -> &str {
        &self.servers[broker][replica as usize]
    }

    pub async fn client(&self, broker: &str) -> Client {
        Client::builder(self.servers(broker)).timeout(PATIENCE).connect().await.unwrap()
    }
}

fn checked(shape: Shape) -> manifest::Network {
    manifest::Network::check("default", "test", &shape.0).unwrap()
}

fn control_of(broker: &str) -> String {
    format!("control of {broker}")
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// A port that a broker may listen on, and that nobody else is given while the socket is kept.
fn reserve() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

async fn relay(
    listener: TcpListener,
    to: String,
    names: Vec<String>,
    silenced: watch::Receiver<String>,
) {
    while let Ok((mut near, _)) = listener.accept().await {
        let (names, mut silenced) = (names.clone(), silenced.clone());
        let Ok(mut far) = TcpStream::connect(&to).await else { continue };
        [&near, &far].iter().for_each(|stream| _ = stream.set_nodelay(true));
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = silenced.wait_for(|name| names.contains(name)) => {}
                _ = copy_bidirectional(&mut near, &mut far) => return,
            }
            _ = silenced.wait_for(|name| !names.contains(name)).await;
        });
    }
}
