//! What a broker says of itself: to another that asks, to the operator, and to Prometheus.

use spanmq_api::{
    Pattern,
    internal::v1::{Answer, Examined, Lane, Query, Report, envelope::Body, query::Question},
    parse_message_id,
    v1::{Counters, ListClientsResponse},
};
use spanmq_home::examination::Examination;

use super::Supervisor;
use crate::{BrokerId, Failure, Gauges, client_info, inquiry::MAX_LISTED_CLIENTS};

impl Supervisor {
    pub(super) fn answer(&mut self, asker: BrokerId, query: Query) -> Result<(), Failure> {
        let (id, replica, epoch) = (query.id, self.replica, self.wiring().plan().epoch);
        let mut answer = Answer { id, replica, epoch, ..Answer::default() };
        match query.question {
            Some(Question::Stats(request)) => {
                answer.counters = Some(self.counters(request.destination.parse().ok().as_ref()));
            }
            Some(Question::Topology(_)) => {
                answer.bridges = self.cx.network.bridges().copied().collect()
            }
            Some(Question::Trace(request)) => {
                let cx = &self.cx;
                let (name_of, id_of) =
                    (|id| cx.wiring().name(id).into(), |it| client_info::id(cx, it));
                let message = parse_message_id(&request.id).ok();
                answer.traced = message.map(|it| cx.network.trail().find(it, name_of, id_of));
            }
            Some(Question::Diagnose(request)) => {
                answer.examined = Some(self.examine(request.destination.parse().ok().as_ref()));
            }
            Some(Question::Clients(_)) => {
                let (mut producers, mut consumers) =
                    (self.receiver.get().clients(), self.sender.get().clients());
                answer.clients = Some(ListClientsResponse {
                    producers: producers.by_ref().take(MAX_LISTED_CLIENTS).cloned().collect(),
                    consumers: consumers.by_ref().take(MAX_LISTED_CLIENTS).cloned().collect(),
                    omitted: producers.chain(consumers).count() as u64,
                    unreachable: Vec::new(),
                });
            }
            Some(Question::Quit(request)) => {
                answer.found = (self.receiver.get().clients().chain(self.sender.get().clients()))
                    .any(|client| client.id == request.id);
                self.receiver.run_leaf(&mut self.cx, |r, cx| r.quit(cx, &request.id))?;
                self.sender.run_leaf(&mut self.cx, |s, cx| s.quit(cx, &request.id))?;
            }
            Some(Question::Forget(request)) if request.broker == self.wiring().my_name() => {
                answer.found = self.sender.get().ledger.get().accept_loss(&mut self.cx);
            }
            Some(Question::Forget(_)) | None => {}
        }
        self.cx.network.send(asker, Lane::Control, Body::Answer(answer.into()));
        Ok(())
    }

    fn counters(&self, filter: Option<&Pattern>) -> Counters {
        let consumers = self.sender.get().count(filter) as u64;
        let refused = if filter.is_none() { self.cx.warden.refused } else { 0 };
        Counters { consumers, refused, ..self.cx.network.stats().read(filter) }
    }

    fn examine(&self, filter: Option<&Pattern>) -> Examined {
        let mut exam = Examination::new(self.wiring().policy(), filter, self.cx.now());
        self.sender.get().examine(&mut exam);
        exam.finish(self.cx.fan_out.tried(|pattern| filter.is_none_or(|it| it.overlaps(pattern))))
    }

    /// For the operator.
    pub fn report(&self) -> Report {
        let network = &self.cx.network;
        let others = self.wiring().brokers().filter(|broker| *broker != network.me());
        Report {
            epoch: self.wiring().plan().epoch,
            bridges_up: network.bridges().filter(|bridge| bridge.up).map(|b| b.peer).collect(),
            reachable: others.filter(|broker| network.is_reachable(*broker)).count() as u32,
            counters: Some(self.counters(None)),
            store: self.cx.store.report(),
            holdings: self.sender.get().ledger.get().holdings().cloned(),
            forgotten: self.inquiries.forgotten().collect(),
            ..Report::default()
        }
    }

    pub fn gauges(&self) -> Gauges {
        let (network, wiring) = (&self.cx.network, self.wiring());
        let neighbours = wiring.brokers().filter(|peer| wiring.next_hop(*peer) == Some(*peer));
        let bridge = |peer| {
            let traffic = network.bridges().find(|bridge| bridge.peer == peer).copied();
            (wiring.name(peer).to_owned(), traffic.unwrap_or_default())
        };
        Gauges {
            counters: self.counters(None),
            events: network.trail().totals(),
            gaps: network.stats().gaps,
            producers: self.receiver.get().clients().count() as u64,
            bridges: neighbours.map(bridge).collect(),
            unreachable: wiring.brokers().filter(|it| !network.is_reachable(*it)).count() as u64,
            is_store_lost: self.loss().is_some(),
            home: self.sender.get().ledger.get().gauges(),
        }
    }
}
