//! Which replicas a broker has. Its group changes its own members, to match the plan.

use spanmq_api::internal::v1::{PlannedBroker, PlannedReplica};

use crate::observed::ReplicaReport;

/// Where one replica is reached, each as HOST:PORT.
#[derive(Clone, Debug, Default)]
pub struct Addresses {
    pub peer: String,
    pub client: String,
}

/// The next list of replicas after `before`, without addresses. `leader` must run the plan of
/// `before`: under an older plan, the leader might still add a replica that is not a member yet.
pub(super) fn next(
    wanted: u32,
    before: &[PlannedReplica],
    leader: Option<&ReplicaReport>,
) -> Vec<PlannedReplica> {
    let has_left = |number: u32, replica: &PlannedReplica| {
        replica.leaving && leader.is_some_and(|leader| !leader.state.members.contains(&number))
    };
    let staying = (0..).zip(before).filter(|(number, replica)| !has_left(*number, replica));
    let count = staying.last().map_or(wanted, |(highest, _)| wanted.max(highest + 1));
    let replica = |number| PlannedReplica { leaving: number >= wanted, ..Default::default() };
    if count == 1 { Vec::new() } else { (0..count).map(replica).collect() }
}

pub(crate) fn address(broker: &mut PlannedBroker, addresses: impl Fn(&str, u32) -> Addresses) {
    broker.peer_address = addresses(&broker.name, 0).peer;
    for (number, replica) in (0..).zip(&mut broker.replicas) {
        let Addresses { peer, client } = addresses(&broker.name, number);
        (replica.peer_address, replica.client_address) = (peer, client);
    }
}
