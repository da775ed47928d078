//! `spanmq import config`.

mod brokers;
mod leftovers;
mod names;
mod placeholders;
mod policies;
mod properties;
mod rules;
mod topology;
mod uri;
mod xml;

use std::{collections::HashSet, fmt::Write, path::PathBuf};

use serde_json::{Value, json};
use spanmq_control::manifest::{self, API_VERSION, KIND, MAX_NAMES_LENGTH, is_dns_label};

use self::{brokers::Broker, rules::Rules, topology::Topology, xml::File};
use crate::{
    failure::Failure,
    output::{Stdout, note},
};

/// What the network's name must leave for a broker's.
const SHORTEST_NAME: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The activemq.xml of each broker
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The network's name
    #[arg(long, default_value = "activemq", value_parser = network_name)]
    name: String,
    /// A value for a ${placeholder}, as given to Java; may be repeated
    #[arg(short = 'D', long = "define", value_name = "NAME=VALUE", value_parser = pair)]
    defined: Vec<(String, String)>,
    /// Says which broker a networkConnector's host is, by its brokerName or its file; may be repeated
    #[arg(long = "peer", value_name = "HOST[:PORT]=BROKER", value_parser = pair)]
    peers: Vec<(String, String)>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("it has no \"=\"")
}

fn network_name(name: &str) -> Result<String, String> {
    let most = MAX_NAMES_LENGTH - SHORTEST_NAME;
    let is_valid =
        is_dns_label(name) && name.starts_with(char::is_alphabetic) && name.len() <= most;
    is_valid.then(|| name.into()).ok_or(format!(
        "it must start with a letter, and have up to {most} lower-case letters, digits and hyphens"
    ))
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let (manifest, notes) = convert(&args).map_err(Failure::Usage)?;
    notes.iter().for_each(note);
    manifest::read(manifest.as_bytes()).map_err(|error| {
        Failure::usage(format!("these files make no manifest: {}", error.message))
    })?;
    let mut stdout = Stdout::new();
    manifest.lines().for_each(|line| stdout.line(line.as_bytes()));
    Ok(stdout.flush().await?)
}

/// The manifest, and a line for each setting that is not in it as it was.
fn convert(args: &Args) -> Result<(String, Vec<String>), String> {
    let mut distinct = HashSet::new();
    let is_new = |path: &&PathBuf| distinct.insert(path.canonicalize().unwrap_or((*path).clone()));
    let paths = Vec::from_iter(args.files.iter().filter(is_new));
    let texts = paths.iter().map(|path| xml::text(path)).collect::<Result<Vec<_>, _>>()?;
    let files = paths.iter().zip(&texts).map(|(path, text)| File::parse(path, text));
    let files = files.collect::<Result<Vec<_>, _>>()?;

    let (mut brokers, mut rules) = (Vec::new(), Rules::default());
    for file in &files {
        properties::load(file, &args.defined);
        for element in brokers::find(file)? {
            brokers.push(Broker::read(element));
            policies::read(element, &mut rules);
        }
    }
    let topology = Topology::of(&brokers, &args.peers, MAX_NAMES_LENGTH - args.name.len())?;
    let lists = [
        ("brokers", topology.brokers),
        ("links", topology.links),
        ("destinations", rules.into_list()),
    ];
    files.iter().for_each(|file| leftovers::name_all(file.root()));
    Ok((yaml(&args.name, &lists), files.iter().flat_map(File::notes).collect()))
}

fn yaml(name: &str, lists: &[(&str, Vec<Value>)]) -> String {
    let metadata = flow(&json!({"name": name}));
    let mut text =
        format!("apiVersion: {API_VERSION}\nkind: {KIND}\nmetadata: {metadata}\nspec:\n");
    for (key, items) in lists.iter().filter(|(_, items)| !items.is_empty()) {
        _ = writeln!(text, "  {key}:");
        items.iter().for_each(|item| _ = writeln!(text, "    - {}", flow(item)));
    }
    text
}

/// On one line. Every text is quoted, since a broker may be called `no` or `1e3`.
fn flow(value: &Value) -> String {
    let Value::Object(fields) = value else { return value.to_string() };
    let fields = fields.iter().map(|(key, value)| format!("{key}: {}", flow(value)));
    format!("{{{}}}", Vec::from_iter(fields).join(", "))
}
