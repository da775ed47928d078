//! Which replicas a broker has. Its group changes its own members, to match the plan.

use spanmq_api::internal::v1::{Plan, PlannedBroker, PlannedReplica};

use crate::observed::Attached;

/// Where one replica is reached, each as HOST:PORT.
#[derive(Clone, Debug, Default)]
pub struct Addresses {
    pub peer: String,
    pub client: String,
}

/// How many processes the plan has for `broker`, counting those that are leaving.
pub fn count(broker: &PlannedBroker) -> u32 {
    broker.replicas.len().max(1) as u32
}

/// How many of `count` replicas must work.
pub fn quorum(count: u32) -> u32 {
    count / 2 + 1
}

/// The replicas that `before` has and `after` has not, of brokers that stay. Their groups have
/// dropped them, and have all that they held.
pub fn departed<'a>(before: &'a Plan, after: &'a Plan) -> impl Iterator<Item = (&'a str, u32)> {
    after.brokers.iter().flat_map(|broker| {
        let old = before.brokers.iter().find(|old| old.id == broker.id).map_or(0, count);
        (count(broker)..old).map(|number| (broker.name.as_str(), number))
    })
}

/// The replicas that follow `before`, without addresses. `leader` must have been reported under
/// the plan of `before`: under an older one, it might yet add a replica that is no member now.
pub(super) fn next(
    wanted: u32,
    before: &[PlannedReplica],
    leader: Option<&Attached>,
) -> Vec<PlannedReplica> {
    let has_left = |number: u32, replica: &PlannedReplica| {
        replica.leaving && leader.is_some_and(|leader| !leader.state.members.contains(&number))
    };
    let staying = (0..).zip(before).filter(|(number, replica)| !has_left(*number, replica));
    let count = staying.last().map_or(wanted, |(highest, _)| wanted.max(highest + 1));
    let replica = |number| PlannedReplica { leaving: number >= wanted, ..Default::default() };
    if count == 1 { Vec::new() } else { (0..count).map(replica).collect() }
}

pub(super) fn address(broker: &mut PlannedBroker, addresses: impl Fn(&str, u32) -> Addresses) {
    broker.peer_address = addresses(&broker.name, 0).peer;
    for (number, replica) in (0..).zip(&mut broker.replicas) {
        let Addresses { peer, client } = addresses(&broker.name, number);
        (replica.peer_address, replica.client_address) = (peer, client);
    }
}
