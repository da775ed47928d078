//! Merges the brokers' answers into the reply to an admin call.

use std::collections::BTreeSet;

use spanmq_api::{
    Error, Reason,
    internal::v1::Answer,
    v1::{ListClientsResponse, StatsResponse, TopologyResponse, TraceResponse},
};

use super::{topology, trace};
use crate::{
    client_info::keep_busiest,
    doctor::{self, Answers},
    io::{Question, Reply},
    plan::{BrokerId, Wiring, next_hops},
};

pub fn reply(wiring: &Wiring, question: &Question, answers: Answers) -> Reply {
    let silent = wiring.brokers().filter(|broker| !answers.contains_key(broker));
    let unreachable: Vec<_> = silent.map(|broker| wiring.name(broker).to_owned()).collect();
    match question {
        Question::Stats(_) => {
            Reply::Stats(StatsResponse { unreachable, ..stats(wiring, &answers) })
        }
        Question::Clients(token) => {
            let mut page = ListClientsResponse { unreachable, ..Default::default() };
            let shares = answers.into_values().filter_map(|answer| answer.clients);
            shares.for_each(|share| page.add_share(share, token));
            Reply::Clients(page)
        }
        Question::Topology(overview) => Reply::Topology(TopologyResponse {
            unreachable,
            ..topology::of(wiring, overview.as_ref(), &answers)
        }),
        Question::Trace(_) => {
            let share = |(id, answer): (_, Answer)| Some((wiring.name(id).into(), answer.traced?));
            let mut path = trace::join(answers.into_iter().filter_map(share));
            for hop in &mut path.hops {
                hop.site = wiring.named(&hop.broker).map(|it| it.site.clone()).unwrap_or_default();
            }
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
        None if broker.leaving && !wiring.my_site().is_empty() => {
            let message =
                format!("only a broker of the first cluster can forget {name}: ask one there");
            Err(Error::new(Reason::PermissionDenied, message))
        }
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
    for (broker, answer) in answers {
        response.clients.extend_from_slice(&answer.busiest);
        response.omitted = response.omitted.saturating_add(answer.omitted);
        let mut counters = local(broker).unwrap_or_default();
        let bridges_with_consumers: BTreeSet<_> = next_hops(wiring.tree(), *broker)
            .into_iter()
            .filter(|(beyond, _)| local(beyond).is_some_and(|counters| counters.consumers > 0))
            .map(|(_, hop)| hop)
            .collect();
        counters.consumers = counters.consumers.saturating_add(bridges_with_consumers.len() as u64);
        response.brokers.insert(wiring.name(*broker).to_owned(), counters);
    }
    response.omitted = response.omitted.saturating_add(keep_busiest(&mut response.clients));
    response
}
