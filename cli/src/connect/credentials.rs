//! The flags that get a client, or a sidecar, into a secured network.

use std::path::PathBuf;

use spanmq_client::internal::{Credentials, Source};

#[derive(clap::Args)]
pub struct CredentialFlags {
    /// Use TLS, and trust the PEM certificates in this file
    #[arg(long, global = true, env = "SPANMQ_CA", value_name = "FILE")]
    ca: Option<PathBuf>,
    /// The name that a broker's certificate must have [default: the host dialled]
    #[arg(long, global = true, env = "SPANMQ_SERVER_NAME", value_name = "NAME")]
    server_name: Option<String>,
    /// Send the ServiceAccount token in this file
    #[arg(long, global = true, env = "SPANMQ_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl CredentialFlags {
    pub fn credentials(&self) -> Credentials {
        Credentials {
            ca: self.ca.clone().map(Source::File),
            server_name: self.server_name.clone(),
            token: self.token_file.clone().map(Source::File),
        }
    }
}
