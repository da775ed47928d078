//! Merges the brokers' answers into the reply to an admin call.

use std::collections::BTreeSet;

use spanmq_api::{
    Error, Reason,
    internal::v1::{Answer, Link},
    v1::{
        Bridge, BridgeState, BrokerInfo, ListClientsResponse, StatsResponse, TopologyResponse,
        TraceResponse,
    },
};

use super::trace;
use crate::{
    doctor::{self, Answers},
    io::{Question, Reply},
    plan::{BrokerId, Wiring, next_hops},
};

/// Keeps a list under the size that a gRPC client accepts.
pub const MAX_LISTED_CLIENTS: usize = 2_500;

pub fn reply(wiring: &Wiring, question: &Question, answers: Answers) -> Reply {
    let silent = wiring.brokers().filter(|broker| !answers.contains_key(broker));
    let unreachable: Vec<_> = silent.map(|broker| wiring.name(broker).to_owned()).collect();
    match question {
        Question::Stats(_) => {
            Reply::Stats(StatsResponse { unreachable, ..stats(wiring, &answers) })
        }
        Question::Clients => {
            Reply::Clients(ListClientsResponse { unreachable, ..clients(answers) })
        }
        Question::Topology => {
            Reply::Topology(TopologyResponse { unreachable, ..topology(wiring, &answers) })
        }
        Question::Trace(_) => {
            let share = |(id, answer): (_, Answer)| Some((wiring.name(id).into(), answer.traced?));
            let path = trace::join(answers.into_iter().filter_map(share));
            // A broker of an earlier release answers, with nothing.
            let names = wiring.brokers().map(|id| wiring.name(id).to_owned());
            let unreachable = names.filter(|it| !path.remembered_since.contains_key(it)).collect();
            Reply::Trace(TraceResponse { unreachable, ..path })
        }
        Question::Diagnose(case) => Reply::Diagnosis(doctor::verdict(wiring, case, answers)),
        Question::Forget(name) => Reply::Forget(is_lost(wiring, &answers, name)),
        Question::Quit(_) if answers.values().any(|answer| answer.found) => Reply::Quit(Ok(())),
        Question::Quit(id) if unreachable.is_empty() => {
            Reply::Quit(Err(Error::new(Reason::NotFound, format!("no client has the ID {id:?}"))))
        }
        Question::Quit(id) => {
            let silent = unreachable.join(", ");
            let message = format!("client {id:?} was not found, and {silent} did not answer");
            Reply::Quit(Err(Error::new(Reason::Unavailable, message)))
        }
    }
}

/// Whether the named broker has a loss that a plan has yet to record.
fn is_lost(wiring: &Wiring, answers: &Answers, name: &str) -> Result<bool, Error> {
    let unknown = || Error::new(Reason::NotFound, format!("there is no broker {name:?}"));
    let broker = wiring.named(name).ok_or_else(unknown)?;
    match answers.get(&broker.id) {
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

/// A bridge that has consumers beyond it counts as one of its broker's consumers.
fn stats(wiring: &Wiring, answers: &Answers) -> StatsResponse {
    let local = |broker: &BrokerId| answers.get(broker).and_then(|answer| answer.counters);
    let mut response = StatsResponse::default();
    for broker in answers.keys() {
        let mut counters = local(broker).unwrap_or_default();
        let bridges_with_consumers: BTreeSet<_> = next_hops(&wiring.plan().bridges, *broker)
            .into_iter()
            .filter(|(beyond, _)| local(beyond).is_some_and(|counters| counters.consumers > 0))
            .map(|(_, hop)| hop)
            .collect();
        counters.consumers = counters.consumers.saturating_add(bridges_with_consumers.len() as u64);
        response.brokers.insert(wiring.name(*broker).to_owned(), counters);
    }
    response
}

fn topology(wiring: &Wiring, answers: &Answers) -> TopologyResponse {
    let plan = wiring.plan();
    let tree = plan.bridges.iter().map(|link| bridge(wiring, answers, link, false));
    let standby = plan.standby.iter().map(|link| bridge(wiring, answers, link, true));
    let brokers = plan.brokers.iter().map(|broker| BrokerInfo {
        name: broker.name.clone(),
        replicas: broker.replicas.len().max(1) as u32,
        leader: answers.get(&broker.id).map(|answer| answer.replica),
    });
    TopologyResponse {
        epoch: plan.epoch,
        bridges: tree.chain(standby).collect(),
        brokers: brokers.collect(),
        default_home: wiring.name(plan.default_home).to_owned(),
        unreachable: Vec::new(),
    }
}

fn bridge(wiring: &Wiring, answers: &Answers, link: &Link, stands_by: bool) -> Bridge {
    let seen_by = |end, peer| answers.get(&end)?.bridges.iter().find(|b| b.peer == peer);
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

fn clients(answers: Answers) -> ListClientsResponse {
    let mut all = ListClientsResponse::default();
    for share in answers.into_values().filter_map(|answer| answer.clients) {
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
