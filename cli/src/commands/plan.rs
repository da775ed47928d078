//! `spanmq plan`: checks a manifest and shows its wiring.

use std::io::{self, Write};

use serde_json::{Value, json};
use spanmq_api::internal::v1::{Plan, PlannedSite};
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

fn brokers_at<'a>(plan: &'a Plan, site: &'a PlannedSite) -> Vec<&'a str> {
    plan.brokers_at(&site.name).map(|broker| broker.name.as_str()).collect()
}

fn role(site: &PlannedSite) -> &'static str {
    if site.is_transit { "Transit" } else { "Leaf" }
}

fn write_text(out: &mut impl Write, name: &str, plan: &Plan, home: &str) -> io::Result<()> {
    writeln!(out, "network {name}, default home {home}")?;
    for site in &plan.sites {
        let brokers = brokers_at(plan, site).join(", ");
        writeln!(
            out,
            "  {:<8} {}, {}, with {brokers}",
            "site",
            site.name,
            role(site).to_lowercase()
        )?;
    }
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
    let mut json = json!({"bridges": list(&plan.bridges), "standby": list(&plan.standby), "defaultHome": home});
    if !plan.sites.is_empty() {
        let site = |it: &PlannedSite| json!({"name": it.name, "role": role(it), "brokers": brokers_at(plan, it)});
        json["sites"] = plan.sites.iter().map(site).collect();
    }
    json
}

fn write_dot(out: &mut impl Write, name: &str, plan: &Plan, home: &str) -> io::Result<()> {
    writeln!(out, "digraph {name:?} {{")?;
    writeln!(out, "  {home:?} [shape=doublecircle];")?;
    for site in &plan.sites {
        let brokers =
            String::from_iter(brokers_at(plan, site).iter().map(|it| format!(" {it:?};")));
        writeln!(out, "  subgraph \"cluster_{0}\" {{ label=\"{0}\";{brokers} }}", site.name)?;
    }
    for (style, links) in [("", &plan.bridges), (" [style=dashed]", &plan.standby)] {
        for (from, to) in named_links(plan, links) {
            writeln!(out, "  {from:?} -> {to:?}{style};")?;
        }
    }
    writeln!(out, "}}")
}
