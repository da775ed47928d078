//! `spanmq plan`: checks a manifest and shows its wiring.

use std::io::{self, Write};

use serde_json::{Value, json};
use spanmq_api::internal::v1::Plan;
use spanmq_control::{
    plan::{broker_name, named_links},
    planner::{self, History},
};

use crate::{failure::Failure, manifest_file::ManifestFile};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ManifestFile,

    /// How to show the wiring
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    /// One object for each network
    Json,
    /// For Graphviz
    Dot,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let networks = args.file.bytes().and_then(|bytes| args.file.networks(&bytes));
    let mut out = io::BufWriter::new(io::stdout().lock());
    for network in networks.map_err(Failure::Usage)? {
        let (plan, _) = planner::decide(&network, &History::default(), |_, _| Default::default());
        let home = broker_name(&plan, plan.default_home).unwrap_or_default();
        match args.output {
            Format::Text => write_text(&mut out, network.name(), &plan, home)?,
            Format::Json => writeln!(out, "{}", to_json(&plan, home))?,
            Format::Dot => write_dot(&mut out, network.name(), &plan, home)?,
        }
    }
    Ok(out.flush()?)
}

fn write_text(out: &mut impl Write, name: &str, plan: &Plan, home: &str) -> io::Result<()> {
    writeln!(out, "network {name}, default home {home}")?;
    for (role, links) in [("bridge", &plan.bridges), ("standby", &plan.standby)] {
        for (from, to) in named_links(plan, links) {
            writeln!(out, "  {role:<8} {from} -> {to}")?;
        }
    }
    Ok(())
}

fn to_json(plan: &Plan, home: &str) -> Value {
    let list = |links| -> Value {
        named_links(plan, links).map(|(from, to)| json!({"from": from, "to": to})).collect()
    };
    json!({"bridges": list(&plan.bridges), "standby": list(&plan.standby), "defaultHome": home})
}

fn write_dot(out: &mut impl Write, name: &str, plan: &Plan, home: &str) -> io::Result<()> {
    writeln!(out, "digraph {name:?} {{")?;
    writeln!(out, "  {home:?} [shape=doublecircle];")?;
    for (style, links) in [("", &plan.bridges), (" [style=dashed]", &plan.standby)] {
        for (from, to) in named_links(plan, links) {
            writeln!(out, "  {from:?} -> {to:?}{style};")?;
        }
    }
    writeln!(out, "}}")
}
