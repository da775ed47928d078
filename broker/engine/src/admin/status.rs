//! What a broker says of itself: to another that asks, to the operator, and to Prometheus.

use std::collections::BTreeMap;

use spanmq_api::{
    Pattern,
    internal::v1::{Answer, BridgeTraffic, Examined, Report, query::Question},
    pages, parse_message_id,
    v1::{Counters, ListClientsResponse},
};
use spanmq_home::{QueueGauges, examination::Examination};

use super::{memory, sites};
use crate::{client_info, context::Context, fan_out::FanOut, receiver::Receiver, sender::Sender};

/// The metrics of a leading replica. Counts start when it begins to lead.
#[derive(Debug, Default)]
pub struct Gauges {
    pub counters: Counters,
    /// Messages, by the events of a trace.
    pub events: BTreeMap<&'static str, u64>,
    pub gaps: u64,
    pub producers: u64,
    /// Its edges of the tree, by the peer's name.
    pub bridges: Vec<(String, BridgeTraffic)>,
    /// Other brokers that it has no working channel with.
    pub unreachable: u64,
    pub is_store_lost: bool,
    pub home: QueueGauges,
}

/// A view of a broker's parts that can only read.
pub struct Status<'a> {
    pub cx: &'a Context,
    pub fan_out: &'a FanOut,
    pub receiver: &'a Receiver,
    pub sender: &'a Sender,
}

impl Status<'_> {
    /// This broker's share of the reply to an admin call.
    pub fn answer(&self, question: &Question) -> Answer {
        let Self { cx, receiver, sender, .. } = self;
        let (producers, consumers) = (receiver.clients(), sender.clients());
        let mut answer = Answer::default();
        match question {
            Question::Stats(request) => {
                let filter = request.destination.parse().ok();
                let (retained, retained_bytes) = sender.ledger.retained(filter.as_ref());
                answer.counters =
                    Some(Counters { retained, retained_bytes, ..self.counters(filter.as_ref()) });
                answer.busiest = client_info::counters(producers, consumers, filter.as_ref());
                answer.omitted = client_info::keep_busiest(&mut answer.busiest);
            }
            Question::Topology(_) => {
                answer.bridges = cx.network.bridges().copied().collect();
                let mut exam = Examination::new(cx.wiring().policy(), None, cx.now());
                sender.ledger.examine_store(&mut exam);
                answer.findings = exam.finish(std::iter::empty()).findings;
            }
            Question::Trace(request) if !request.sender_id.is_empty() => {
                answer.traced = Some(cx.telemetry.trace.look_up(&request.sender_id, cx.clock_step));
            }
            Question::Trace(request) => {
                let name_of = |id| cx.wiring().name(id).into();
                let id_of = |client| client_info::id(&cx.network, client);
                let find =
                    |message| cx.telemetry.trace.find(message, cx.clock_step, name_of, id_of);
                answer.traced = parse_message_id(&request.id).ok().map(find);
                if let Some(traced) = &mut answer.traced {
                    sites::add_round_trips(&mut traced.hops, cx.wiring(), cx.network.bridges());
                }
            }
            Question::Diagnose(request) => {
                answer.examined = Some(self.examine(request.destination.parse().ok().as_ref()));
            }
            Question::Clients(request) => {
                let (mut producers, mut consumers) = (producers.collect(), consumers.collect());
                let (next_page_token, omitted) =
                    pages::cut([&mut producers, &mut consumers], &request.page_token, ["", ""]);
                answer.clients = Some(ListClientsResponse {
                    producers: producers.into_iter().cloned().collect(),
                    consumers: consumers.into_iter().cloned().collect(),
                    omitted,
                    next_page_token,
                    unreachable: Vec::new(),
                });
            }
            Question::Quit(it) => answer.found = producers.chain(consumers).any(|c| c.id == it.id),
            Question::Forget(request) => {
                answer.found = request.broker == cx.wiring().my_name() && sender.ledger.is_lost;
            }
        }
        answer
    }

    fn counters(&self, filter: Option<&Pattern>) -> Counters {
        let consumers = self.sender.count(filter) as u64;
        Counters { consumers, ..self.cx.telemetry.stats.read(filter) }
    }

    fn examine(&self, filter: Option<&Pattern>) -> Examined {
        let mut exam = Examination::new(self.cx.wiring().policy(), filter, self.cx.now());
        self.sender.examine(&mut exam);
        self.cx.throttle.examine(&mut exam);
        memory::examine(&self.cx.budget().usage(), &mut exam);
        exam.finish(self.fan_out.tried(filter))
    }

    pub fn report(&self) -> Report {
        let network = &self.cx.network;
        let brokers = network.wiring().brokers();
        let unreachable: Vec<_> = brokers.filter(|broker| !network.is_reachable(*broker)).collect();
        Report {
            epoch: network.wiring().plan().epoch,
            bridges_up: network.bridges().filter(|bridge| bridge.up).map(|b| b.peer).collect(),
            round_trips_us: (network.bridges().filter(|it| it.up && it.round_trip_us > 0))
                .map(|bridge| (bridge.peer, bridge.round_trip_us))
                .collect(),
            reachable: (network.wiring().brokers().len() - 1 - unreachable.len()) as u32,
            unreachable,
            disk_full: self.sender.ledger.is_disk_full(),
            counters: Some(self.counters(None)),
            store: self.sender.ledger.store.report(),
            holdings: self.sender.ledger.holdings.clone(),
            ..Report::default()
        }
    }

    pub fn gauges(&self) -> Gauges {
        let (network, wiring) = (&self.cx.network, self.cx.wiring());
        let neighbours = wiring.brokers().filter(|peer| wiring.next_hop(*peer) == Some(*peer));
        let bridge = |peer| {
            let traffic = network.bridges().find(|bridge| bridge.peer == peer).copied();
            (wiring.name(peer).to_owned(), traffic.unwrap_or_default())
        };
        Gauges {
            counters: self.counters(None),
            events: self.cx.telemetry.trace.totals(),
            gaps: self.cx.telemetry.stats.gaps,
            producers: self.receiver.clients().count() as u64,
            bridges: neighbours.map(bridge).collect(),
            unreachable: wiring.brokers().filter(|it| !network.is_reachable(*it)).count() as u64,
            is_store_lost: self.sender.ledger.is_lost,
            home: self.sender.ledger.gauges(),
        }
    }
}
