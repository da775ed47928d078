//! What a broker is started with, and why it may fail.

use std::{io, path::PathBuf};

use spanmq_api::budget::Budget;
use spanmq_tls::Identity;

/// Who a broker is, and where it listens and keeps its files.
#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    /// Which of the broker's replicas this is, from 0.
    pub replica: u32,
    /// `NAMESPACE/NAME`.
    pub network: String,
    /// `HOST:PORT` of the operator.
    pub control: String,
    /// `HOST:PORT` for clients.
    pub listen: String,
    /// A second `HOST:PORT` for clients and other sites, on a machine that exposes this broker.
    pub expose: Option<String>,
    /// Whether a plaintext client that comes to `listen` from loopback is the site's local account.
    pub trusts_loopback: bool,
    /// `HOST:PORT` for bridges and the other replicas.
    pub peer_listen: String,
    pub data: PathBuf,
    /// The folder with its certificate, its key and the CAs. Without one there is no TLS.
    pub tls: Option<PathBuf>,
    /// How many steps it remembers for `spanmq trace`.
    pub trace_steps: usize,
    pub budget: Budget,
    /// The limit of the process's cgroup. The plan may give it a lower one.
    pub memory_limit: Option<usize>,
}

impl Config {
    pub(crate) fn identity(&self) -> Identity {
        Identity::broker(&self.network, &self.name)
    }
}

/// Why a broker could not start, or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    #[error(
        "cannot listen on {address}: {cause}; stop what uses it, or choose another with {flag}"
    )]
    Listen { address: String, flag: &'static str, cause: io::Error },
    #[error("{}: {problem}", path.display())]
    Data { path: PathBuf, problem: String },
    #[error("the operator's address {0:?} is not HOST:PORT")]
    ControlAddress(String),
    #[error("{0}")]
    Stopped(String),
}
