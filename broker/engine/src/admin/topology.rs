//! `spanmq topology`: the tree, the links that stand by, and each broker's replicas.

use spanmq_api::{
    internal::v1::{Link, Overview, PlannedBroker},
    v1::{Bridge, BridgeState, BrokerInfo, TopologyResponse},
};

use super::sites;
use crate::{
    doctor::{self, Answers},
    plan::Wiring,
};

pub fn of(wiring: &Wiring, overview: Option<&Overview>, answers: &Answers) -> TopologyResponse {
    let plan = wiring.plan();
    let mut links: Vec<_> = plan.bridges.iter().chain(&plan.standby).collect();
    links.sort_by_cached_key(|link| !wiring.tree().contains(link));
    let mut findings = doctor::of_replicas(wiring, overview, answers);
    findings.extend(answers.values().flat_map(|answer| answer.findings.iter().cloned()));
    doctor::keep_worst(&mut findings);
    doctor::add_sites(wiring, &mut findings);
    TopologyResponse {
        epoch: plan.epoch,
        bridges: links.into_iter().map(|link| bridge(wiring, answers, link)).collect(),
        brokers: plan.brokers.iter().map(|it| broker(it, overview, answers)).collect(),
        default_home: wiring.name(plan.default_home).to_owned(),
        unreachable: Vec::new(),
        findings,
        sites: sites::of(wiring, overview),
    }
}

fn broker(planned: &PlannedBroker, overview: Option<&Overview>, answers: &Answers) -> BrokerInfo {
    let answer = answers.get(&planned.id);
    BrokerInfo {
        name: planned.name.clone(),
        replicas: planned.replicas.len().max(1) as u32,
        leader: answer.map(|answer| answer.replica),
        leading_since: answer.and_then(|answer| answer.leading_since),
        members: doctor::members(planned, overview, answer),
        site: planned.site.clone(),
        address: planned.exposed_address.clone(),
    }
}

fn bridge(wiring: &Wiring, answers: &Answers, link: &Link) -> Bridge {
    let seen_by = |end, peer| answers.get(&end)?.bridges.iter().find(|b| b.peer == peer);
    let (near, far) = (seen_by(link.from, link.to), seen_by(link.to, link.from));
    let ends_say = [near, far].map(|end| end.map(|it| it.up));
    let (plan, works) = (wiring.plan(), ends_say == [Some(true); 2]);
    let state = if wiring.tree().contains(link) {
        if works { BridgeState::Up } else { BridgeState::Down }
    } else if !works && (plan.bridges.contains(link) || plan.avoided.contains(link))
        || ends_say.contains(&Some(false)) && plan.spares.contains(link)
    {
        BridgeState::Down
    } else {
        BridgeState::Standby
    };
    let (sent, received) = near
        .map(|near| (near.sent, near.received))
        .or(far.map(|far| (far.received, far.sent)))
        .unwrap_or_default();
    let (from, to) = (wiring.name(link.from).to_owned(), wiring.name(link.to).to_owned());
    let round_trip = near.into_iter().chain(far).find_map(sites::round_trip);
    Bridge { from, to, state: state.into(), sent, received, round_trip }
}
