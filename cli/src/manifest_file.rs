//! The manifest that `plan` and `dev` are given.

use std::{
    fs::File,
    io::{self, Read},
    path::PathBuf,
};

use spanmq_control::manifest::{self, MAX_FILE_BYTES, Network};

#[derive(clap::Args)]
pub struct ManifestFile {
    /// A YAML or JSON file with a BrokerNetwork in it, or - for stdin
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    path: PathBuf,

    /// The network to take, if the file has several
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
}

impl ManifestFile {
    /// Whether it can be read again, as a pipe cannot.
    pub fn is_editable(&self) -> bool {
        !self.is_stdin() && self.path.is_file()
    }

    fn is_stdin(&self) -> bool {
        self.path.as_os_str() == "-"
    }

    pub fn bytes(&self) -> Result<Vec<u8>, String> {
        let read = || {
            let source: Box<dyn Read> = match self.is_stdin() {
                true => Box::new(io::stdin()),
                false => Box::new(File::open(&self.path)?),
            };
            let mut bytes = Vec::new();
            source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
        };
        read().map_err(|error| format!("cannot read {}: {error}", self.path.display()))
    }

    /// The networks in `bytes` that `--name` selects. There is at least one.
    pub fn networks(&self, bytes: &[u8]) -> Result<Vec<Network>, String> {
        let path = self.path.display();
        let mut networks = manifest::read(bytes).map_err(|error| format!("{path}: {error}"))?;
        if let Some(name) = &self.name {
            let all = list(&networks);
            networks.retain(|network| network.name() == name || network.id() == *name);
            if networks.is_empty() {
                return Err(format!("{path} has no network {name:?}, only {all}"));
            }
        }
        Ok(networks)
    }

    pub fn only_network(&self, bytes: &[u8]) -> Result<Network, String> {
        <[Network; 1]>::try_from(self.networks(bytes)?).map(|[network]| network).map_err(|all| {
            let (path, all) = (self.path.display(), list(&all));
            format!("{path} has the networks {all}: choose one with --name")
        })
    }
}

fn list(networks: &[Network]) -> String {
    networks.iter().map(Network::id).collect::<Vec<_>>().join(", ")
}
