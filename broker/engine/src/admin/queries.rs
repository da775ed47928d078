//! Sends an admin call's question to every reachable broker, and waits for their answers.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Pattern,
    internal::v1::{Answer, Lane, Query, envelope::Body, query},
    v1::{
        DiagnoseRequest, ForgetBrokerRequest, ListClientsRequest, QuitClientRequest, StatsRequest,
        TopologyRequest,
    },
};

use super::merge;
use crate::{
    context::Context,
    doctor::Answers,
    io::{ClientId, Effect, Question, Reply},
    network::{Network, slack_ms},
    plan::{BrokerId, Wiring},
};

const ANSWER_WITHIN_MS: u64 = 2_000;

struct OpenQuery {
    question: Question,
    deadline: u64,
    awaited: BTreeSet<BrokerId>,
    answers: Answers,
}

#[derive(Default)]
pub struct AdminQueries {
    /// One for each open admin call.
    open: BTreeMap<ClientId, OpenQuery>,
    /// Silent brokers that `spanmq forget` has given up on, until a plan says so too.
    pub forgotten: BTreeSet<BrokerId>,
}

impl AdminQueries {
    pub fn ask(
        &mut self,
        network: &mut Network,
        client: ClientId,
        question: Question,
        account: String,
    ) {
        let text =
            |filter: &Option<Pattern>| filter.as_ref().map(Pattern::to_string).unwrap_or_default();
        let asked = match &question {
            Question::Stats(filter) => {
                query::Question::Stats(StatsRequest { destination: text(filter) })
            }
            Question::Diagnose(case) => {
                query::Question::Diagnose(DiagnoseRequest { destination: text(&case.filter) })
            }
            Question::Trace(request) => query::Question::Trace(request.clone()),
            Question::Topology(_) => query::Question::Topology(TopologyRequest {}),
            Question::Clients(token) => {
                query::Question::Clients(ListClientsRequest { page_token: token.clone() })
            }
            Question::Quit(id) => query::Question::Quit(QuitClientRequest { id: id.clone() }),
            Question::Forget(name) => {
                query::Question::Forget(ForgetBrokerRequest { broker: name.clone() })
            }
        };
        let brokers: Vec<_> =
            network.wiring().brokers().filter(|it| network.is_reachable(*it)).collect();
        let query = Query { id: client, question: Some(asked), account };
        network.multicast(&brokers, Lane::Control, Body::Query(query), None);
        let deadline = network.now() + ANSWER_WITHIN_MS + slack_ms(network.farthest_ms()) / 2;
        let awaited = brokers.into_iter().collect();
        let query = OpenQuery { question, deadline, awaited, answers: Answers::new() };
        self.open.insert(client, query);
    }

    /// Takes one broker's answer, and replies to the client if no other is awaited.
    pub fn answered(&mut self, cx: &mut Context, from: BrokerId, answer: Answer) {
        let client = answer.id;
        let Some(query) = self.open.get_mut(&client) else { return };
        if query.awaited.remove(&from) {
            query.answers.insert(from, answer);
        }
        if query.awaited.is_empty() {
            self.finish(cx, client);
        }
    }

    /// Replies to the calls whose time is up, with the answers that have come.
    pub fn tick(&mut self, cx: &mut Context) {
        let late = self.open.iter().filter(|(_, query)| query.deadline <= cx.now());
        let late: Vec<_> = late.map(|(client, _)| *client).collect();
        late.into_iter().for_each(|client| self.finish(cx, client));
    }

    fn finish(&mut self, cx: &mut Context, client: ClientId) {
        let Some(OpenQuery { question, answers, .. }) = self.open.remove(&client) else { return };
        let wiring = cx.wiring();
        if let Question::Forget(name) = &question
            && let Some(broker) = wiring.named(name).filter(|it| it.leaving && !it.forgotten)
            && !answers.contains_key(&broker.id)
        {
            self.forgotten.insert(broker.id);
        }
        let reply = merge::reply(wiring, &question, answers);
        match &reply {
            Reply::Trace(trace) if let Err(denied) = cx.grants.check_trace(client, trace) => {
                cx.effects.close(client, Some(denied));
            }
            _ => cx.effects.push(Effect::Answered { client, reply }),
        }
    }

    pub fn replan(&mut self, wiring: &Wiring) {
        let waits =
            |id| wiring.plan().brokers.iter().any(|it| it.id == id && it.leaving && !it.forgotten);
        self.forgotten.retain(|id| waits(*id));
    }

    pub fn cancel(&mut self, client: ClientId) {
        self.open.remove(&client);
    }

    pub fn is_busy(&self) -> bool {
        !self.open.is_empty()
    }
}
