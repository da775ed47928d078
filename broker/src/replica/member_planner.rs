//! What a leader changes next to give its group the members that the plan asks for. No IO.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::PlannedReplica;

use super::wire::{MemberId, Members};

#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    /// As a learner, with the number of its replica.
    Add(MemberId, u32),
    /// A learner.
    Remove(MemberId),
    /// Those left out are removed.
    Voters(BTreeSet<MemberId>),
    /// The leader itself is leaving.
    HandOver,
}

/// The members that a group has, and what the plan and the replicas say.
pub struct MemberPlanner {
    pub me: MemberId,
    pub members: Members,
    /// Empty when only the first is wanted.
    pub planned: Vec<PlannedReplica>,
    /// The member that each replica says it is now.
    pub present: BTreeMap<u32, MemberId>,
    pub in_step: BTreeSet<MemberId>,
}

impl MemberPlanner {
    fn wanted(&self) -> impl Iterator<Item = u32> {
        let staying = (0..).zip(&self.planned).filter(|(_, it)| !it.leaving);
        staying.map(|(replica, _)| replica).chain(self.planned.is_empty().then_some(0))
    }

    fn is_wanted(&self, member: MemberId) -> bool {
        self.wanted().any(|replica| self.members.get_node(&member) == Some(&replica))
    }

    pub fn replicas_of(&self, members: &BTreeSet<MemberId>) -> BTreeSet<u32> {
        members.iter().filter_map(|member| self.members.get_node(member).copied()).collect()
    }

    /// The voters that could take over.
    pub fn successors(&self) -> impl Iterator<Item = MemberId> {
        let others = self.members.voter_ids().filter(|member| *member != self.me);
        others.filter(|member| self.in_step.contains(member) && self.is_wanted(*member))
    }

    pub fn next_change(&self) -> Option<Change> {
        let voters = match &self.members.get_joint_config()[..] {
            [voters] => voters,
            // An earlier leader began this change.
            joint => return joint.last().cloned().map(Change::Voters),
        };
        let is_replaced = |member| {
            let now = self.members.get_node(&member).and_then(|replica| self.present.get(replica));
            now.is_some_and(|now| *now != member)
        };
        let mut learners = self.members.non_write_voter_ids();
        if let Some(learner) = learners.find(|it| !self.is_wanted(*it) || is_replaced(*it)) {
            return Some(Change::Remove(learner));
        }
        let mut present = self.wanted().filter_map(|it| Some((*self.present.get(&it)?, it)));
        if let Some((member, replica)) = present.find(|it| self.members.get_node(&it.0).is_none()) {
            return Some(Change::Add(member, replica));
        }
        if !self.is_wanted(self.me) && self.successors().next().is_some() {
            return Some(Change::HandOver);
        }

        let voter_at =
            |replica| voters.iter().copied().find(|it| self.members.get_node(it) == Some(&replica));
        let best_at = |replica| {
            let ready = self.present.get(&replica).copied().filter(|it| self.in_step.contains(it));
            ready.or(voter_at(replica))
        };
        let sitting = self.replicas_of(voters).into_iter();
        let replaced: BTreeSet<_> = sitting.filter_map(best_at).collect();
        // The size changes in one step, since an even number of voters is the worse for it.
        let resized: Option<BTreeSet<_>> = self.wanted().map(best_at).collect();
        let can_commit = |next: &BTreeSet<_>| {
            next.contains(&self.me) && 2 * next.intersection(&self.in_step).count() > next.len()
        };
        let next = resized.filter(can_commit).or(Some(replaced).filter(can_commit));
        next.filter(|next| next != voters).map(Change::Voters)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A member's replica is the last digit of its ID. Member 10 leads.
    fn planner(voters: &[u64], learners: &[u64], present: &[u64], wanted: usize) -> MemberPlanner {
        let nodes = voters.iter().chain(learners).map(|id| (*id, (id % 10) as u32));
        let nodes: BTreeMap<_, _> = nodes.collect();
        let planned =
            (0..5).map(|it| PlannedReplica { leaving: it >= wanted, ..Default::default() });
        MemberPlanner {
            me: 10,
            in_step: present.iter().copied().filter(|id| nodes.contains_key(id)).collect(),
            members: Members::new(vec![voters.iter().copied().collect()], nodes).unwrap(),
            planned: planned.collect(),
            present: present.iter().map(|id| ((id % 10) as u32, *id)).collect(),
        }
    }

    fn voters<const N: usize>(members: [u64; N]) -> Option<Change> {
        Some(Change::Voters(members.into()))
    }

    #[test]
    fn a_group_grows_only_once_all_its_learners_have_caught_up() {
        let all = [10, 11, 12];
        assert_eq!(planner(&[10], &[], &all, 3).next_change(), Some(Change::Add(11, 1)));
        assert_eq!(planner(&[10], &[11], &[10, 11], 3).next_change(), None);
        let lagging =
            MemberPlanner { in_step: [10, 11].into(), ..planner(&[10], &[11, 12], &all, 3) };
        assert_eq!(lagging.next_change(), None);
        assert_eq!(planner(&[10], &[11, 12], &all, 3).next_change(), voters(all));
        assert_eq!(planner(&all, &[], &all, 3).next_change(), None);
    }

    #[test]
    fn a_rebuilt_replica_takes_the_vote_of_its_past_self_even_while_another_is_away() {
        let (all, present) = ([10, 11, 12, 13, 14], [10, 21, 12, 13]);
        assert_eq!(planner(&all, &[], &present, 5).next_change(), Some(Change::Add(21, 1)));
        assert_eq!(planner(&all, &[21], &present, 5).next_change(), voters([10, 21, 12, 13, 14]));
        assert_eq!(planner(&all, &[21], &[10, 31], 5).next_change(), Some(Change::Remove(21)));
        assert_eq!(planner(&all, &[], &[10, 12, 13], 5).next_change(), None);
    }

    #[test]
    fn a_group_shrinks_only_to_voters_that_can_commit() {
        let all = [10, 11, 12, 13, 14];
        assert_eq!(planner(&all, &[], &[10, 13, 14], 3).next_change(), None);
        assert_eq!(planner(&all, &[], &[10, 11, 14], 3).next_change(), voters([10, 11, 12]));
        assert_eq!(planner(&all, &[], &all, 1).next_change(), voters([10]));
    }

    #[test]
    fn a_leader_that_is_leaving_hands_over_to_one_that_stays() {
        let leaving = |present| MemberPlanner { me: 12, ..planner(&[10, 11, 12], &[], present, 1) };
        assert_eq!(leaving(&[10, 11, 12]).next_change(), Some(Change::HandOver));
        assert_eq!(leaving(&[10, 11, 12]).successors().collect::<Vec<_>>(), [10]);
        assert_eq!(leaving(&[11, 12]).next_change(), None);
        let rebuilt = MemberPlanner { me: 12, ..planner(&[10, 11, 12], &[20], &[20, 11, 12], 1) };
        assert_eq!(rebuilt.next_change(), voters([20, 11, 12]));
    }
}
