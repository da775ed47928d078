//! Admin calls: ask every broker for its share, and put the answers together.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Error, Pattern, Reason,
    internal::v1::{Answer, Lane, Link, Query, envelope::Body, query},
    v1::{
        Bridge, BridgeState, BrokerInfo, DiagnoseRequest, ForgetBrokerRequest, ListClientsRequest,
        ListClientsResponse, QuitClientRequest, StatsRequest, StatsResponse, TopologyRequest,
        TopologyResponse, TraceRequest, TraceResponse,
    },
};

use super::{
    BrokerId, ClientId, Effect, Question, Reply, Wiring, context::Context, plan::next_hops,
};
use crate::{doctor, trace};

const ANSWER_WITHIN_MS: u64 = 2_000;
/// Keeps a list under what generated stubs read.
pub const MAX_LISTED_CLIENTS: usize = 2_500;

struct Inquiry {
    question: Question,
    deadline: u64,
    awaited: BTreeSet<BrokerId>,
    answers: BTreeMap<BrokerId, Answer>,
}

#[derive(Default)]
pub struct Inquiries {
    /// One for each open admin call.
    open: BTreeMap<ClientId, Inquiry>,
    /// Silent brokers that a person has given up on, until a plan says so too.
    forgotten: BTreeSet<BrokerId>,
}

impl Inquiries {
    pub fn ask(&mut self, cx: &mut Context, client: ClientId, question: Question) {
        let text =
            |filter: &Option<Pattern>| filter.as_ref().map(Pattern::to_string).unwrap_or_default();
        let asked = match &question {
            Question::Stats(filter) => {
                query::Question::Stats(StatsRequest { destination: text(filter) })
            }
            Question::Diagnose(case) => {
                query::Question::Diagnose(DiagnoseRequest { destination: text(&case.filter) })
            }
            Question::Trace(id) => query::Question::Trace(TraceRequest { id: id.clone() }),
            Question::Topology => query::Question::Topology(TopologyRequest {}),
            Question::Clients => query::Question::Clients(ListClientsRequest {}),
            Question::Quit(id) => query::Question::Quit(QuitClientRequest { id: id.clone() }),
            Question::Forget(name) => {
                query::Question::Forget(ForgetBrokerRequest { broker: name.clone() })
            }
        };
        let brokers: Vec<_> =
            cx.wiring().brokers().filter(|b| cx.network.is_reachable(*b)).collect();
        let query = Query { id: client, question: Some(asked) };
        cx.network.multicast(&brokers, Lane::Control, Body::Query(query), None);
        let (deadline, awaited) = (cx.now() + ANSWER_WITHIN_MS, brokers.into_iter().collect());
        self.open.insert(client, Inquiry { question, deadline, awaited, answers: BTreeMap::new() });
    }

    pub fn answered(&mut self, cx: &mut Context, from: BrokerId, answer: Answer) {
        let client = answer.id;
        let Some(inquiry) = self.open.get_mut(&client) else { return };
        if inquiry.awaited.remove(&from) {
            inquiry.answers.insert(from, answer);
        }
        if inquiry.awaited.is_empty()
            && let Some(inquiry) = self.open.remove(&client)
        {
            self.conclude(cx, client, inquiry);
        }
    }

    fn conclude(&mut self, cx: &mut Context, client: ClientId, inquiry: Inquiry) {
        if let Question::Forget(name) = &inquiry.question
            && let Some(broker) = cx.wiring().named(name).filter(|it| it.leaving && !it.forgotten)
            && !inquiry.answers.contains_key(&broker.id)
        {
            self.forgotten.insert(broker.id);
        }
        cx.effects.push(Effect::Answered { client, reply: inquiry.reply(cx.wiring()) });
    }

    pub fn replan(&mut self, wiring: &Wiring) {
        let waits =
            |id| wiring.plan().brokers.iter().any(|it| it.id == id && it.leaving && !it.forgotten);
        self.forgotten.retain(|id| waits(*id));
    }

    pub fn forgotten(&self) -> impl Iterator<Item = BrokerId> {
        self.forgotten.iter().copied()
    }

    pub fn tick(&mut self, cx: &mut Context) {
        let now = cx.now();
        let late = self.open.extract_if(.., |_, inquiry| inquiry.deadline <= now);
        for (client, inquiry) in late.collect::<Vec<_>>() {
            self.conclude(cx, client, inquiry);
        }
    }

    pub fn cancel(&mut self, client: ClientId) {
        self.open.remove(&client);
    }

    pub fn is_busy(&self) -> bool {
        !self.open.is_empty()
    }
}

impl Inquiry {
    fn reply(self, wiring: &Wiring) -> Reply {
        let silent = wiring.brokers().filter(|broker| !self.answers.contains_key(broker));
        let unreachable: Vec<_> = silent.map(|broker| wiring.name(broker).to_owned()).collect();
        match &self.question {
            Question::Stats(_) => Reply::Stats(StatsResponse { unreachable, ..self.stats(wiring) }),
            Question::Clients => {
                Reply::Clients(ListClientsResponse { unreachable, ..self.clients() })
            }
            Question::Topology => {
                Reply::Topology(TopologyResponse { unreachable, ..self.topology(wiring) })
            }
            Question::Trace(_) => {
                let share =
                    |(id, answer): (_, Answer)| Some((wiring.name(id).into(), answer.traced?));
                let path = trace::join(self.answers.into_iter().filter_map(share));
                // A broker of an earlier release answers, with nothing.
                let names = wiring.brokers().map(|id| wiring.name(id).to_owned());
                let unreachable =
                    names.filter(|it| !path.remembered_since.contains_key(it)).collect();
                Reply::Trace(TraceResponse { unreachable, ..path })
            }
            Question::Diagnose(case) => {
                Reply::Diagnosis(doctor::verdict(wiring, case, self.answers))
            }
            Question::Forget(name) => Reply::Forget(self.is_lost(wiring, name)),
            Question::Quit(_) if self.answers.values().any(|answer| answer.found) => {
                Reply::Quit(Ok(()))
            }
            Question::Quit(id) if unreachable.is_empty() => Reply::Quit(Err(Error::new(
                Reason::NotFound,
                format!("no client has the ID {id:?}"),
            ))),
            Question::Quit(id) => {
                let silent = unreachable.join(", ");
                let message = format!("client {id:?} was not found, and {silent} did not answer");
                Reply::Quit(Err(Error::new(Reason::Unavailable, message)))
            }
        }
    }

    fn is_lost(&self, wiring: &Wiring, name: &str) -> Result<bool, Error> {
        let unknown = || Error::new(Reason::NotFound, format!("there is no broker {name:?}"));
        let broker = wiring.named(name).ok_or_else(unknown)?;
        match self.answers.get(&broker.id) {
            Some(answer) => Ok(answer.found),
            None if broker.leaving => Ok(!broker.forgotten),
            None => {
                let message = format!(
                    "broker {name} does not answer. Start it, on an empty volume if need be, or \
                     take it out of the manifest, and forget it then"
                );
                Err(Error::new(Reason::BrokerDown, message))
            }
        }
    }

    fn stats(&self, wiring: &Wiring) -> StatsResponse {
        let local = |broker: &BrokerId| self.answers.get(broker).and_then(|answer| answer.counters);
        let mut response = StatsResponse::default();
        for broker in self.answers.keys() {
            let mut counters = local(broker).unwrap_or_default();
            let bridges_with_consumers: BTreeSet<_> = next_hops(&wiring.plan().bridges, *broker)
                .into_iter()
                .filter(|(beyond, _)| local(beyond).is_some_and(|counters| counters.consumers > 0))
                .map(|(_, hop)| hop)
                .collect();
            counters.consumers =
                counters.consumers.saturating_add(bridges_with_consumers.len() as u64);
            response.brokers.insert(wiring.name(*broker).to_owned(), counters);
        }
        response
    }

    fn topology(&self, wiring: &Wiring) -> TopologyResponse {
        let plan = wiring.plan();
        let tree = plan.bridges.iter().map(|link| self.bridge(wiring, link, false));
        let standby = plan.standby.iter().map(|link| self.bridge(wiring, link, true));
        let brokers = plan.brokers.iter().map(|broker| BrokerInfo {
            name: broker.name.clone(),
            replicas: broker.replicas.len().max(1) as u32,
            leader: self.answers.get(&broker.id).map(|answer| answer.replica),
        });
        TopologyResponse {
            epoch: plan.epoch,
            bridges: tree.chain(standby).collect(),
            brokers: brokers.collect(),
            default_home: wiring.name(plan.default_home).to_owned(),
            unreachable: Vec::new(),
        }
    }

    fn bridge(&self, wiring: &Wiring, link: &Link, stands_by: bool) -> Bridge {
        let seen_by = |end, peer| self.answers.get(&end)?.bridges.iter().find(|b| b.peer == peer);
        let (near, far) = (seen_by(link.from, link.to), seen_by(link.to, link.from));
        let state = match (near, far) {
            _ if stands_by && !wiring.plan().avoided.contains(link) => BridgeState::Standby,
            (Some(near), Some(far)) if near.up && far.up && stands_by => BridgeState::Standby,
            (Some(near), Some(far)) if near.up && far.up => BridgeState::Up,
            _ => BridgeState::Down,
        };
        let (sent, received) = near
            .map(|near| (near.sent, near.received))
            .or(far.map(|far| (far.received, far.sent)))
            .unwrap_or_default();
        let (from, to) = (wiring.name(link.from).to_owned(), wiring.name(link.to).to_owned());
        Bridge { from, to, state: state.into(), sent, received }
    }

    fn clients(self) -> ListClientsResponse {
        let mut all = ListClientsResponse::default();
        for share in self.answers.into_values().filter_map(|answer| answer.clients) {
            all.producers.extend(share.producers);
            all.consumers.extend(share.consumers);
            all.omitted = all.omitted.saturating_add(share.omitted);
        }
        for list in [&mut all.producers, &mut all.consumers] {
            let omitted = list.len().saturating_sub(MAX_LISTED_CLIENTS);
            all.omitted = all.omitted.saturating_add(omitted as u64);
            list.truncate(MAX_LISTED_CLIENTS);
        }
        all
    }
}
