//! The JVM and the Python process that have the clients, their sidecar, and the calls to one such client.
//!
//! Those processes only make the calls, which are recorded here, before and after, on the history's own clock.

use std::{env, fs, net::Ipv4Addr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use spanmq_client::Reason;
use spanmq_model::Id;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufStream},
    net::TcpStream,
    process::Command,
};
use tokio_util::sync::CancellationToken;

use crate::{
    cluster::Cluster,
    workloads::{addresses, body},
};

/// Stands in the place of a client's brokers.
pub const SIDECAR: &str = "sidecar";
const SIDECARS_BROKERS: &str = "bd";
/// All are on the sandbox's own loopback.
const SIDECAR_PORT: u16 = 7400;
const JVM_PORT: u16 = 7600;
const PYTHON_PORT: u16 = 7601;
const JARS: [&str; 6] = [
    "activemq-client",
    "geronimo-jms_1.1_spec",
    "geronimo-j2ee-management-1.1-spec",
    "hawtbuf",
    "slf4j-api",
    "slf4j-simple",
];
/// It has Proton, stomp.py and paho.
const VENV_PYTHON: &str = "target/python/venv/bin/python";
/// By default the client waits 30 s for a silent broker, which outlasts every fault.
const HASTY_FAILOVER: &str = "maxReconnectDelay=200&nested.connectionTimeout=1000\
    &nested.wireFormat.maxInactivityDuration=3000\
    &nested.wireFormat.maxInactivityDurationInitalDelay=3000";
const QUICK_REDELIVERY: &str =
    "jms.redeliveryPolicy.initialRedeliveryDelay=10&jms.redeliveryPolicy.redeliveryDelay=10";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Library {
    Jms,
    Amqp,
    Stomp,
    Mqtt,
}

/// The values of `javax.jms.Session`.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Transacted = 0,
    AutoAcknowledge = 1,
    ClientAcknowledge = 2,
}

/// Starts the three processes, and returns once they listen.
pub async fn start(cluster: &mut Cluster, rng: &mut Rng) -> Result<()> {
    let folder = PathBuf::from(env::var_os("JARS").unwrap_or("/usr/share/java".into()));
    let jars = JARS.map(|name| folder.join(format!("{name}.jar")));
    if let Some(jar) = jars.iter().find(|jar| !jar.is_file()) {
        bail!("there is no {}: install the package libactivemq-java, or set JARS", jar.display());
    }
    let source = cluster.processes.folder.join("Clients.java");
    fs::write(&source, include_str!("Clients.java"))?;
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-cp"]);
    java.arg(env::join_paths(jars)?).arg(source).arg(JVM_PORT.to_string());
    cluster.processes.start_client("jms", java).context("cannot run java: install a JDK")?;

    let mut python = Command::new(env::var_os("PYTHON").unwrap_or(VENV_PYTHON.into()));
    python.args(["-c", include_str!("clients.py"), &PYTHON_PORT.to_string()]);
    let hint = "cannot run Python: run `make chaos`, or set PYTHON";
    cluster.processes.start_client("python", python).context(hint)?;

    let mut sidecar = Command::new(&cluster.processes.program.path);
    sidecar.args(["sidecar", "-s", &addresses(SIDECARS_BROKERS, rng).join(",")]);
    sidecar.args(["--listen", &format!("127.0.0.1:{SIDECAR_PORT}")]);
    cluster.processes.start_client(SIDECAR, sidecar)?;

    for (name, port) in [("jms", JVM_PORT), ("python", PYTHON_PORT), (SIDECAR, SIDECAR_PORT)] {
        let closed = |_: &Cluster| std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).err();
        ensure!(cluster.wait_out(closed).await?.is_none(), "{name} did not start: see {name}.log");
    }
    Ok(())
}

/// What a call has thrown.
pub struct Thrown(pub String);

impl Thrown {
    pub fn is_any_of(&self, reasons: &[Reason]) -> bool {
        reasons.iter().any(|reason| self.0.contains(&format!("Exception: {}: ", reason.as_str())))
    }

    pub fn is_rollback(&self) -> bool {
        self.0.starts_with("javax.jms.TransactionRolledBackException")
    }
}

/// What a receive has ended with.
pub enum Got {
    /// With whether it is marked.
    Message(Id, bool),
    /// The client has connected again, as a new consumer beside its old one.
    AnotherConsumer,
    Nothing,
}

/// One client's connection, with one session.
pub struct Remote(BufStream<TcpStream>);

impl Remote {
    /// `options` are more of the URL's.
    pub async fn connect_jms(
        brokers: &str,
        options: &str,
        mode: Mode,
        rng: &mut Rng,
    ) -> Result<Self> {
        let url = match brokers {
            SIDECAR => format!("tcp://127.0.0.1:{SIDECAR_PORT}?"),
            _ => {
                let all = addresses(brokers, rng).join(",tcp://");
                format!("failover:(tcp://{all})?{HASTY_FAILOVER}&")
            }
        };
        let url = format!("{url}{QUICK_REDELIVERY}&{options}");
        Self::connect(JVM_PORT, &format!("{} {}", url.trim_end_matches('&'), mode as u8)).await
    }

    pub async fn connect_python(
        library: Library,
        name: &str,
        brokers: &str,
        rng: &mut Rng,
    ) -> Result<Self> {
        let addresses = match brokers {
            SIDECAR => format!("127.0.0.1:{SIDECAR_PORT}"),
            _ => addresses(brokers, rng).join(","),
        };
        Self::connect(PYTHON_PORT, &format!("{library:?} {name} {addresses}")).await
    }

    async fn connect(port: u16, how: &str) -> Result<Self> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        socket.set_nodelay(true)?;
        let mut remote = Self(BufStream::new(socket));
        remote.must(&format!("connect {how}")).await?;
        Ok(remote)
    }

    async fn ask(&mut self, request: &str, body: &[u8]) -> Result<()> {
        for part in [request.as_bytes(), body] {
            self.0.write_u32(part.len().try_into()?).await?;
            self.0.write_all(part).await?;
        }
        Ok(self.0.flush().await?)
    }

    async fn read_part(&mut self) -> Result<Vec<u8>> {
        let mut part = vec![0; self.0.read_u32().await.context("its process has gone")? as usize];
        self.0.read_exact(&mut part).await?;
        Ok(part)
    }

    async fn answer(&mut self) -> Result<(String, Vec<u8>)> {
        Ok((String::from_utf8(self.read_part().await?)?, self.read_part().await?))
    }

    pub async fn call(&mut self, request: &str, body: &[u8]) -> Result<Result<(), Thrown>> {
        self.ask(request, body).await?;
        let (text, _) = self.answer().await?;
        Ok(if text == "ok" { Ok(()) } else { Err(Thrown(text)) })
    }

    /// A call that no fault may fail.
    pub async fn must(&mut self, request: &str) -> Result<()> {
        self.call(request, &[]).await?.or_else(|Thrown(why)| bail!("{request}: {why}"))
    }

    /// A wait of zero has no end, and `stop` closes the connection.
    pub async fn receive(&mut self, wait: Duration, stop: &CancellationToken) -> Result<Got> {
        self.ask(&format!("receive {}", wait.as_millis()), &[]).await?;
        // The answer is read all the same, as it may be a message that has been acknowledged.
        if stop.run_until_cancelled(self.0.fill_buf()).await.is_none() {
            self.0.shutdown().await?;
        }
        match self.answer().await? {
            (text, body) if text == "new" || text == "redelivered" => {
                Ok(Got::Message(body::read(&body).context("a body is garbled")?, text != "new"))
            }
            (text, _) if text == "another" => Ok(Got::AnotherConsumer),
            (text, _) if text == "ok" && !wait.is_zero() || stop.is_cancelled() => Ok(Got::Nothing),
            (text, _) => bail!("a receive gave no message: {text}"),
        }
    }
}
