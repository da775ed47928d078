//! The subcommands. Each is a module with `Args` and `run`.

mod backup;
mod bench;
mod broker;
mod clients;
mod completions;
mod console;
mod dev;
mod doctor;
mod forget;
mod import;
mod invite;
mod join;
mod operator;
mod plan;
mod probe;
mod publish;
mod queue;
mod request;

mod sidecar;
mod stats;
mod subscribe;
mod topology;
mod trace;

use clap::{CommandFactory, Parser, Subcommand};

use crate::failure::Failure;

/// A network of message brokers that behaves like one broker.
#[derive(Parser)]
#[command(name = "spanmq", version)]
#[command(after_help = examples(&[
    "spanmq dev -f examples/hub-and-spoke.yaml",
    "spanmq pub queue:orders.eu 'one espresso'",
    "spanmq sub queue:orders.eu --count 1",
    "spanmq doctor --help",
]))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a manifest as local processes, with no cluster
    #[command(after_help = examples(&[
        "spanmq dev -f examples/hub-and-spoke.yaml",
        "spanmq dev -f network.yaml --data ./data --port 7500",
    ]))]
    Dev(dev::Args),
    /// Check a manifest and show its wiring
    #[command(after_help = examples(&[
        "spanmq plan -f examples/mesh.yaml",
        "spanmq plan -f examples/mesh.yaml -o dot | dot -Tsvg >mesh.svg",
    ]))]
    Plan(plan::Args),
    /// Publish a message, or each line of stdin
    #[command(after_help = examples(&[
        "spanmq pub queue:orders.eu 'one espresso' --key table-4",
        "spanmq pub topic:prices.gold 2412.50 -H currency=EUR -H ounces:=1",
        "seq 1000 | spanmq pub topic:numbers --transient",
        "spanmq pub queue:scans --file page.png",
    ]))]
    Pub(publish::Args),
    /// Subscribe and print what arrives
    #[command(after_help = examples(&[
        "spanmq sub queue:orders.eu --count 1 --timeout 5s",
        "spanmq sub 'topic:prices.*' --selector 'ounces > 0' -o json",
        "spanmq sub 'topic:prices.>' --durable audit --network demo",
    ]))]
    Sub(subscribe::Args),
    /// Publish a message and print the reply
    #[command(after_help = examples(&["spanmq request queue:quotes gold --timeout 5s"]))]
    Request(request::Args),
    /// List, browse, pause or empty queues and durable subscriptions, and move their messages
    #[command(after_help = examples(&[
        "spanmq queue ls",
        "spanmq queue browse queue:dlq.orders.eu -o json",
        "spanmq queue redrive 'queue:dlq.>'",
        "spanmq queue move queue:orders --id 5f0c3a9e71d2b846-1 --to queue:parked",
        "spanmq queue purge 'topic:prices.>' --durable audit",
    ]))]
    Queue(queue::Args),
    /// Show the path that a recent message took
    #[command(after_help = examples(&[
        "spanmq trace 5f0c3a9e71d2b846-1",
        "spanmq trace \"$(spanmq pub topic:prices.gold 2412.50)\"",
    ]))]
    Trace(trace::Args),
    /// Say why nothing arrives, and what to do about it
    #[command(after_help = examples(&[
        "spanmq doctor",
        "spanmq doctor queue:orders.eu --network demo",
    ]))]
    Doctor(doctor::Args),
    /// Serve a web page on loopback that shows the network
    #[command(after_help = examples(&[
        "spanmq console",
        "spanmq console --network demo -n shop",
    ]))]
    Console(console::Args),
    /// Show every broker's counters
    #[command(after_help = examples(&[
        "spanmq stats",
        "spanmq stats 'queue:orders.>' --watch",
    ]))]
    Stats(stats::Args),
    /// Show the live tree of bridges
    #[command(after_help = examples(&["spanmq topology --network demo"]))]
    Topology(topology::Args),
    /// List the producers and consumers, or disconnect one
    #[command(after_help = examples(&[
        "spanmq clients",
        "spanmq clients quit c-7d41a09b3e55",
    ]))]
    Clients(clients::Args),
    /// Copy a running network's queues and durable subscriptions to a file
    #[command(after_help = examples(&["spanmq backup orders.bak --network demo"]))]
    Backup(backup::save::Args),
    /// Add the messages of a backup to a running network
    #[command(after_help = examples(&["spanmq restore orders.bak --network demo"]))]
    Restore(backup::restore::Args),
    /// Move in from ActiveMQ: its configuration, or its queued messages
    #[command(after_help = examples(&[
        "spanmq import config hub/activemq.xml shop/activemq.xml >network.yaml",
        "spanmq import messages tcp://old-broker:61616 --network demo",
        "spanmq import messages tcp://old-broker:61616 --follow --queue orders",
    ]))]
    Import(import::Args),
    /// Accept the loss of a broker's data, so that it serves again or can be removed
    #[command(after_help = examples(&["spanmq forget c --network demo"]))]
    Forget(forget::Args),
    /// Print an invitation, with which a machine or another cluster joins the network as a site
    #[command(after_help = examples(&[
        "spanmq invite shop17 --network demo >invitation",
        "spanmq invite us --network demo -o yaml | kubectl --context us apply -f -",
        "spanmq invite shop17 --network demo --replace >invitation",
    ]))]
    Invite(invite::Args),
    /// Run a site's brokers on this machine
    #[command(after_help = examples(&[
        "spanmq join --invitation invitation --data /var/lib/spanmq",
        "spanmq join --data /var/lib/spanmq",
    ]))]
    Join(join::Args),
    /// Generate load, and measure rate, latency and loss
    #[command(after_help = examples(&[
        "spanmq bench topic:bench --transient --pub localhost:7400 --sub localhost:7402",
        "spanmq bench queue:bench --inflight 256 --duration 10s",
        "spanmq bench queue:bench --producers 64 --destinations 64 --inflight 1",
    ]))]
    Bench(bench::Args),
    /// Print a shell's completions for spanmq
    #[command(after_help = examples(&[
        "spanmq completions bash >~/.local/share/bash-completion/completions/spanmq",
        "spanmq completions zsh >~/.zfunc/_spanmq",
    ]))]
    Completions(completions::Args),
    /// Run the Kubernetes operator, as its pod does
    #[command(after_help = examples(&[
        "spanmq operator --broker-image spanmq:0.1.0 --control-address spanmq-operator.spanmq-system.svc:7402",
    ]))]
    Operator(operator::Args),
    /// Run one broker, as its pod does
    #[command(after_help = examples(&[
        "spanmq broker --name a --network default/demo --control localhost:7402 --data ./a",
    ]))]
    Broker(broker::Args),
    /// Serve the API on loopback for one pod, over one connection to a broker
    #[command(after_help = examples(&[
        "spanmq sidecar -s demo-spanmq:7400 --ca ca.crt --token-file token",
    ]))]
    Sidecar(sidecar::Args),
    /// Succeed if something listens on a port
    #[command(hide = true)]
    Probe(probe::Args),
}

fn examples(lines: &[&str]) -> String {
    format!("Examples:\n  {}", lines.join("\n  "))
}

impl Command {
    /// Whether it runs until it is stopped, and so logs what it does.
    pub fn is_server(&self) -> bool {
        self.uses_every_core() || matches!(self, Self::Sidecar(_) | Self::Join(_))
    }

    /// A sidecar and an agent keep to one thread, so as to stay small.
    pub fn uses_every_core(&self) -> bool {
        matches!(self, Self::Broker(_) | Self::Dev(_) | Self::Operator(_))
    }
}

pub async fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Dev(args) => dev::run(args).await,
        Command::Plan(args) => plan::run(args),
        Command::Operator(args) => operator::run(args).await,
        Command::Pub(args) => publish::run(args).await,
        Command::Sub(args) => subscribe::run(args).await,
        Command::Request(args) => request::run(args).await,
        Command::Queue(args) => queue::run(args).await,
        Command::Trace(args) => trace::run(args).await,
        Command::Doctor(args) => doctor::run(args).await,
        Command::Console(args) => console::run(args).await,
        Command::Stats(args) => stats::run(args).await,
        Command::Topology(args) => topology::run(args).await,
        Command::Clients(args) => clients::run(args).await,
        Command::Backup(args) => backup::save::run(args).await,
        Command::Restore(args) => backup::restore::run(args).await,
        Command::Import(args) => import::run(args).await,
        Command::Forget(args) => forget::run(args).await,
        Command::Invite(args) => invite::run(args).await,
        Command::Join(args) => join::run(args).await,
        Command::Bench(args) => bench::run(args).await,
        Command::Completions(args) => completions::run(args, Cli::command()),
        Command::Broker(args) => broker::run(args).await,
        Command::Sidecar(args) => sidecar::run(args).await,
        Command::Probe(args) => probe::run(args),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_it_takes() {
        let cli = Cli::command();
        for command in cli.get_subcommands().filter(|it| !it.is_hide_set()) {
            let help = command.get_after_help().unwrap_or_else(|| panic!("{command}")).to_string();
            for line in help.lines().skip(1) {
                let words = shlex::split(line).unwrap().into_iter().skip_while(|it| it != "spanmq");
                let words: Vec<_> = words.take_while(|it| !it.starts_with(['|', '>'])).collect();
                assert_eq!(words[1], command.get_name());
                Cli::try_parse_from(words).map(drop).unwrap_or_else(|it| panic!("{line}: {it}"));
            }
        }
    }
}
