//! For tests that start and stop `spanmq dev` themselves, and read its log.

use std::{fs, path::PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use super::{Process, spanmq};

/// A manifest and a data folder, which outlast any one run of `dev`.
pub struct Project(TempDir);

impl Project {
    pub fn new(manifest: &str) -> Self {
        let project = Self(TempDir::new().unwrap());
        project.edit(manifest);
        project
    }

    pub fn edit(&self, manifest: &str) {
        fs::write(self.0.path().join("network.yaml"), manifest).unwrap();
    }

    pub fn data(&self, name: &str) -> PathBuf {
        self.0.path().join("data").join(name)
    }

    pub fn dev(&self, port: u16) -> Process {
        let folder = self.0.path().display();
        spanmq("", &format!("dev -f {folder}/network.yaml --data {folder}/data --port {port}"))
    }

    pub async fn ready(&self) -> Process {
        let mut dev = self.dev(0);
        assert_eq!(dev.line().await, "ready");
        dev
    }

    fn brokers(&self) -> Value {
        let file = fs::read(self.data("network.json")).unwrap();
        serde_json::from_slice::<Value>(&file).unwrap()["brokers"].take()
    }

    /// The first of `addresses` or `pids` for each broker in network.json.
    pub fn listed(&self, key: &str) -> Vec<Value> {
        self.brokers().as_object().unwrap().values().map(|it| it[key][0].clone()).collect()
    }

    pub fn pid(&self, broker: &str) -> Option<u32> {
        serde_json::from_value(self.brokers()[broker]["pids"][0].clone()).unwrap()
    }

    /// Starts a command that talks to this broker.
    pub fn spanmq(&self, broker: &str, arguments: &str) -> Process {
        spanmq(self.brokers()[broker]["addresses"][0].as_str().unwrap(), arguments)
    }

    /// What a command that must succeed prints.
    pub async fn run(&self, broker: &str, arguments: &str) -> String {
        self.spanmq(broker, arguments).exit().await.text()
    }

    pub async fn epoch(&self) -> u64 {
        self.spanmq("a", "topology -o json").exit().await.json()["epoch"].as_u64().unwrap()
    }
}
