//! openraft's types, and their protobuf forms for the disk and the network.

use std::{collections::BTreeMap, fmt, io};

use openraft::{
    EntryPayload, Membership,
    type_config::alias::{
        EntryOf, LeaderIdOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf,
    },
};
use spanmq_api::internal::v1::{self as proto, LogEdit, Voters, entry::Payload};

/// Random, and new each time that a replica is rebuilt.
pub type MemberId = u64;

openraft::declare_raft_types!(
    /// A node is the number of a member's replica. Its address is in the plan.
    pub Types: D = Edit, R = (), NodeId = MemberId, Node = u32
);

pub type Entry = EntryOf<Types>;
pub type LogId = LogIdOf<Types>;
pub type Vote = VoteOf<Types>;
pub type Metrics = openraft::RaftMetrics<Types>;
/// A term, and the member that leads in it.
pub type LeaderId = LeaderIdOf<Types>;
pub type Members = Membership<MemberId, u32>;
pub type StoredMembers = StoredMembershipOf<Types>;
pub type SnapshotMeta = SnapshotMetaOf<Types>;

/// Shown without its bytes, which are users' messages.
#[derive(Clone)]
pub struct Edit(pub LogEdit);

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "an edit at {} of segment {}", self.0.offset, self.0.segment)
    }
}

impl fmt::Debug for Edit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A value of openraft's that is sent or stored as `P`.
pub trait Wire<P> {
    fn pack(self) -> P;
    fn unpack(packed: P) -> Self;
}

impl Wire<proto::LogId> for LogId {
    fn pack(self) -> proto::LogId {
        proto::LogId {
            term: self.leader_id.term,
            leader: self.leader_id.node_id,
            index: self.index,
        }
    }

    fn unpack(proto::LogId { term, leader, index }: proto::LogId) -> Self {
        Self::new(LeaderIdOf::<Types> { term, node_id: leader }, index)
    }
}

impl Wire<proto::Vote> for Vote {
    fn pack(self) -> proto::Vote {
        let Self { leader_id, committed } = self;
        proto::Vote { term: leader_id.term, leader: leader_id.node_id, committed }
    }

    fn unpack(proto::Vote { term, leader, committed }: proto::Vote) -> Self {
        Self { committed, ..Self::new(term, leader) }
    }
}

impl<P, T: Wire<P>> Wire<Option<P>> for Option<T> {
    fn pack(self) -> Option<P> {
        self.map(T::pack)
    }

    fn unpack(packed: Option<P>) -> Self {
        packed.map(T::unpack)
    }
}

pub fn unpack_vote(vote: Option<proto::Vote>) -> Vote {
    Vote::unpack(vote.unwrap_or_default())
}

/// How many entries a log has if this is its last.
pub fn count(last: Option<proto::LogId>) -> u64 {
    last.map_or(0, |id| id.index.saturating_add(1))
}

fn pack_members(members: &Members) -> Payload {
    let voters = members.get_joint_config().iter();
    Payload::Membership(proto::Membership {
        voters: voters.map(|set| Voters { members: set.iter().copied().collect() }).collect(),
        replicas: members.nodes().map(|(member, replica)| (*member, *replica)).collect(),
    })
}

fn unpack_members(
    proto::Membership { voters, replicas }: proto::Membership,
) -> io::Result<Members> {
    let voters = voters.into_iter().map(|set| set.members.into_iter().collect()).collect();
    Members::new::<BTreeMap<_, _>>(voters, replicas).map_err(io::Error::other)
}

pub fn pack_entry(Entry { log_id, payload }: Entry) -> proto::Entry {
    let payload = match payload {
        EntryPayload::Blank => None,
        EntryPayload::Normal(Edit(edit)) => Some(Payload::Edit(edit)),
        EntryPayload::Membership(members) => Some(pack_members(&members)),
    };
    proto::Entry { id: Some(log_id.pack()), payload }
}

pub fn unpack_entry(proto::Entry { id, payload }: proto::Entry) -> io::Result<Entry> {
    let payload = match payload {
        None => EntryPayload::Blank,
        Some(Payload::Edit(edit)) => EntryPayload::Normal(Edit(edit)),
        Some(Payload::Membership(members)) => EntryPayload::Membership(unpack_members(members)?),
    };
    Ok(Entry { log_id: LogId::unpack(id.unwrap_or_default()), payload })
}

pub fn pack_stored_members(stored: &StoredMembers) -> Option<proto::Entry> {
    let id = Some(stored.log_id().pack()?);
    Some(proto::Entry { id, payload: Some(pack_members(stored.membership())) })
}

pub fn meta_of(snapshot: &proto::Snapshot) -> io::Result<SnapshotMeta> {
    let last = snapshot.last.as_ref().and_then(|last| last.entry.as_ref()?.id);
    let last_membership = match snapshot.membership.clone().map(unpack_entry).transpose()? {
        Some(Entry { log_id, payload: EntryPayload::Membership(members) }) => {
            StoredMembers::new(Some(log_id), members)
        }
        _ => StoredMembers::default(),
    };
    Ok(SnapshotMeta { last_log_id: Wire::unpack(last), last_membership })
}
