//! When a replica founds a group, and when it gives up what it holds to join one. No IO.
//!
//! Raft keeps a group safe once there is one. This keeps there from being two, and keeps a replica
//! from discarding the only copy of anything.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::internal::v1::{Holding, ProbeResponse};

use super::wire::{LogId, MemberId, Wire};

/// What a replica does with its folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    /// The plan has no other replica.
    Serve,
    Found,
    /// Raft can never elect again. The new group has another ID, so it counts as a lost store.
    FoundAgain,
    /// Discards the folder, and joins the group with this ID as a new member.
    Join(u64),
}

/// What one replica knows of itself, of the others and of the plan.
pub struct Observation<'a> {
    pub replica: u32,
    pub mine: ProbeResponse,
    /// The sets of voters in its log, each of which must have a majority.
    pub voters: Vec<BTreeSet<MemberId>>,
    /// How many replicas the plan has, or zero.
    pub planned: usize,
    /// All but the first are leaving.
    pub is_shrinking_to_one: bool,
    pub answers: &'a BTreeMap<u32, ProbeResponse>,
    /// The ID of the store that the plan remembers.
    pub known: Option<u64>,
}

fn is_blank(replica: &ProbeResponse) -> bool {
    match replica.holding() {
        Holding::Nothing => true,
        Holding::Member => replica.last.is_none(),
        Holding::Lone | Holding::Damaged => false,
    }
}

impl Observation<'_> {
    pub fn next_transition(&self) -> Option<Transition> {
        let (mine, holding) = (&self.mine, self.mine.holding());
        // One that has been removed hears from nobody, and must not take them for gone.
        if self.replica as usize >= self.planned.max(1) {
            return None;
        }
        if self.planned == 0 && holding != Holding::Member {
            return Some(Transition::Serve);
        }
        let leaders = self.answers.values().filter(|other| other.leading);
        let leader = leaders.max_by_key(|leader| Some(leader.group) == self.known);
        if let Some(leader) = leader {
            return self.is_superseded_by(leader).then_some(Transition::Join(leader.group));
        }
        // One that does not answer may hold anything, unless the broker has never had a store.
        let is_unneeded = self.is_shrinking_to_one && self.known.is_none();
        if self.answers.len() + 1 < self.planned && !is_unneeded {
            return None;
        }
        if self.replica == 0
            && (is_blank(mine) || holding == Holding::Lone)
            && self.answers.values().all(is_blank)
        {
            return Some(Transition::Found);
        }
        (!mine.leading && !is_unneeded && self.is_best_survivor()).then_some(Transition::FoundAgain)
    }

    fn is_superseded_by(&self, leader: &ProbeResponse) -> bool {
        match self.mine.holding() {
            Holding::Nothing => true,
            Holding::Member if self.mine.group == leader.group => false,
            // A lone leader with the same store may be a copy from before the group.
            _ if self.mine.group == leader.group => leader.holding() == Holding::Member,
            _ => is_blank(&self.mine) || self.mine.unused || Some(leader.group) == self.known,
        }
    }

    fn is_best_survivor(&self) -> bool {
        let all = || self.answers.iter().chain([(&self.replica, &self.mine)]);
        let survivors = || all().filter(|(_, it)| it.holding() == Holding::Member && !is_blank(it));
        let can_elect = |voters: &BTreeSet<MemberId>| {
            2 * all().filter(|(_, it)| voters.contains(&it.member)).count() > voters.len()
        };
        let best =
            survivors().max_by_key(|(replica, it)| (Option::<LogId>::unpack(it.last), **replica));
        !self.voters.iter().all(can_elect)
            && survivors().all(|(_, other)| other.group == self.mine.group)
            && best.is_some_and(|(replica, _)| *replica == self.replica)
    }
}

#[cfg(test)]
mod tests {
    use spanmq_api::internal::v1 as proto;

    use super::*;

    const KNOWN: u64 = 7;

    fn outside(holding: Holding, group: u64) -> ProbeResponse {
        ProbeResponse { holding: holding.into(), group, ..Default::default() }
    }

    fn empty() -> ProbeResponse {
        outside(Holding::Nothing, 0)
    }

    fn member(group: u64, member: u64, index: u64) -> ProbeResponse {
        let last = Some(proto::LogId { term: 1, leader: 1, index });
        ProbeResponse { member, last, ..outside(Holding::Member, group) }
    }

    fn leading(replica: ProbeResponse) -> ProbeResponse {
        ProbeResponse { leading: true, ..replica }
    }

    /// What each of three replicas does. The voters are members 1 to 3.
    fn transitions(replicas: [Option<ProbeResponse>; 3]) -> [Option<Transition>; 3] {
        [0, 1, 2].map(|replica| {
            let all = (0..).zip(replicas.clone()).filter_map(|(at, it)| Some((at, it?)));
            let mut answers: BTreeMap<_, _> = all.collect();
            let (mine, voters) = (answers.remove(&replica)?, vec![[1, 2, 3].into()]);
            let (answers, known) = (&answers, Some(KNOWN));
            Observation {
                replica,
                mine,
                voters,
                planned: 3,
                is_shrinking_to_one: false,
                answers,
                known,
            }
            .next_transition()
        })
    }

    fn all(replicas: [ProbeResponse; 3]) -> [Option<Transition>; 3] {
        transitions(replicas.map(Some))
    }

    #[test]
    fn only_the_first_founds_and_only_when_all_the_others_are_seen_to_be_empty() {
        assert_eq!(all([empty(), empty(), empty()]), [Some(Transition::Found), None, None]);
        assert_eq!(transitions([Some(empty()), Some(empty()), None]), [None; 3]);
        assert_eq!(all([empty(), member(KNOWN, 2, 5), member(KNOWN, 3, 5)]), [None; 3]);
        assert_eq!(all([empty(), empty(), outside(Holding::Damaged, KNOWN)]), [None; 3]);
        let join = Some(Transition::Join(KNOWN));
        let lone = leading(outside(Holding::Lone, KNOWN));
        assert_eq!(all([lone, empty(), empty()]), [Some(Transition::Found), join, join]);
    }

    #[test]
    fn an_empty_first_replica_goes_on_without_the_others_only_if_there_never_was_a_store() {
        let alone = |known| {
            let (mine, voters, answers) = (empty(), Vec::new(), &BTreeMap::new());
            Observation {
                replica: 0,
                mine,
                voters,
                planned: 3,
                is_shrinking_to_one: true,
                answers,
                known,
            }
            .next_transition()
        };
        assert_eq!([None, Some(KNOWN)].map(alone), [Some(Transition::Found), None]);
    }

    #[test]
    fn a_replica_that_has_left_the_plan_founds_nothing() {
        let (mine, voters, answers) =
            (member(KNOWN, 2, 5), vec![[1, 2, 3].into()], &BTreeMap::new());
        let known = Some(KNOWN);
        let observed = Observation {
            replica: 1,
            mine,
            voters,
            planned: 0,
            is_shrinking_to_one: true,
            answers,
            known,
        };
        assert_eq!(observed.next_transition(), None);
    }

    #[test]
    fn what_a_replica_holds_is_discarded_only_for_its_own_leader_or_the_known_one() {
        let (join, damaged) = (Some(Transition::Join(KNOWN)), outside(Holding::Damaged, KNOWN));
        let leader = leading(member(KNOWN, 3, 9));
        assert_eq!(all([damaged.clone(), member(8, 1, 99), leader.clone()]), [join, join, None]);
        assert_eq!(
            all([outside(Holding::Lone, KNOWN), member(KNOWN, 2, 1), leader]),
            [join, None, None]
        );
        let stranger = leading(member(8, 3, 9));
        assert_eq!(all([outside(Holding::Lone, KNOWN), damaged.clone(), stranger]), [None; 3]);
        let old_copy = leading(outside(Holding::Lone, KNOWN));
        assert_eq!(all([old_copy, damaged, member(KNOWN, 3, 9)]), [None; 3]);
    }

    #[test]
    fn a_member_of_a_group_that_never_served_joins_the_one_that_replaces_it() {
        let unused = |group, id| ProbeResponse { unused: true, ..member(group, id, 1) };
        let join = Some(Transition::Join(9));
        assert_eq!(all([empty(), unused(8, 2), leading(unused(9, 3))]), [join, join, None]);
    }

    #[test]
    fn the_best_survivor_founds_again_only_when_no_majority_can_come_back() {
        let survivor = member(KNOWN, 2, 5);
        assert_eq!(
            all([empty(), survivor.clone(), empty()]),
            [None, Some(Transition::FoundAgain), None]
        );
        assert_eq!(transitions([Some(empty()), Some(survivor.clone()), None]), [None; 3]);
        let learner = member(KNOWN, 9, 6);
        assert_eq!(
            all([learner, survivor.clone(), empty()]),
            [Some(Transition::FoundAgain), None, None]
        );
        assert_eq!(all([member(8, 9, 0), survivor, empty()]), [None; 3]);
    }
}
