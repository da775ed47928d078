//! The coordinator's side: it gathers the votes, and tells the outcome.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Error, Reason,
    internal::v1::{
        CommitVote, Decision, Prepare, ToHome, Transaction, envelope::Body, record::Change,
        to_home::Request,
    },
};
use xxhash_rust::xxh3::xxh3_64;

use super::{REMIND_MS, is_gone, tell};
use crate::{
    context::{Context, Timer},
    delivery::Delivery,
    publishing::commit::{self, Ballot, Commit},
    request::{RequestError, RequestResult, Route},
};

/// How long an attempt waits for votes. It is long enough for a home to fail over.
const VOTING_MS: u64 = 5_000;
/// An attempt whose call has been refused while it waited is dropped at this age.
const ABANDONED_MS: u64 = 3 * VOTING_MS;

/// One try at a commit, while its call is parked.
struct Attempt {
    route: Route,
    commit_id: String,
    account: String,
    since_ms: u64,
    homes: Vec<u32>,
    /// For each home that has yet to vote.
    unanswered: BTreeMap<u32, Prepare>,
    objection: Option<RequestError>,
}

impl Attempt {
    fn is_voting(&self) -> bool {
        self.objection.is_none() && !self.unanswered.is_empty()
    }

    fn ask(&self, cx: &mut Context, home: u32, handle: u64) {
        if let Some(prepare) = self.unanswered.get(&home).filter(|_| self.is_voting()) {
            let (request, account) =
                (Some(Request::Prepare(prepare.clone())), self.account.clone());
            cx.effects
                .send(home, Body::ToHome(ToHome { handle, request, account, for_part: None }));
        }
    }
}

/// The attempts that are under way. A restart forgets them, which aborts them.
#[derive(Default)]
pub struct Coordinator {
    attempts: BTreeMap<u64, Attempt>,
    by_route: BTreeMap<Route, u64>,
    commit_ids: BTreeSet<String>,
    begun: u64,
}

impl Coordinator {
    pub fn is_idle(&self) -> bool {
        self.attempts.is_empty()
    }

    /// Whether a commit waits for its votes, or for another attempt under its ID to end.
    pub fn holds_up(&self, route: Route, it: &Transaction) -> bool {
        match self.by_route.get(&route) {
            Some(attempt) => self.attempts[attempt].is_voting(),
            None => self.commit_ids.contains(&it.id),
        }
    }

    /// Asks a commit's other homes to prepare, if it is time to. True if its call must now wait.
    pub fn begin(
        &mut self,
        cx: &mut Context,
        route: Route,
        it: &Transaction,
        account: &str,
    ) -> bool {
        if it.homes.is_empty()
            || self.by_route.contains_key(&route)
            || !commit::is_undecided(cx, it)
        {
            return false;
        }
        let mut unanswered = BTreeMap::<_, Prepare>::new();
        for (home, range) in commit::by_home(cx.policy.me, it).filter(|it| it.0 != cx.policy.me) {
            unanswered.entry(home).or_default().acknowledged.push(*range);
        }
        let homes: Vec<_> = unanswered.keys().copied().collect();
        let is_early = !homes.iter().all(|home| cx.policy.contains(*home))
            || cx.snapshots.is_being_taken(cx.now_ms);
        self.begun += 1;
        // A leader that was deposed at once, or an older copy of the store, may have had this boot.
        let unique = [cx.log.identity().store_id, cx.state.boot, cx.wall_ms(), self.begun];
        let id = xxh3_64(unique.map(u64::to_le_bytes).as_flattened());
        let attempt = Attempt {
            route,
            commit_id: it.id.clone(),
            account: account.into(),
            since_ms: cx.now_ms,
            homes,
            unanswered,
            objection: is_early.then_some(RequestError::Moving),
        };
        for home in &attempt.homes {
            if cx.open_peers.contains(home) {
                attempt.ask(cx, *home, id);
            }
        }
        let is_voting = attempt.is_voting();
        self.by_route.insert(route, id);
        self.commit_ids.insert(it.id.clone());
        self.attempts.insert(id, attempt);
        cx.wake_in(Timer::TwoPhase, REMIND_MS);
        is_voting
    }

    pub fn take_vote(&mut self, from: Route, vote: CommitVote) {
        let Some(attempt) = self.attempts.get_mut(&from.handle) else { return };
        if attempt.is_voting() && attempt.unanswered.remove(&from.peer).is_some() {
            let refusal = vote.refusal.map(|refusal| Error::from(refusal).into());
            attempt.objection = refusal.or(vote.moving.then_some(RequestError::Moving));
        }
    }

    /// Runs a commit, with the votes of its other homes if it has any, and tells those the outcome.
    pub fn decide(
        &mut self,
        (cx, delivery): (&mut Context, &mut Delivery),
        route: Route,
        it: Transaction,
        account: &str,
    ) -> RequestResult {
        let id = self.by_route.get(&route).copied();
        let ballot = id.and_then(|attempt| {
            let Attempt { homes, objection, .. } = self.attempts.get_mut(&attempt)?;
            let decision = Decision { attempt, homes: homes.clone() };
            Some(Ballot { decision, objection: objection.take() })
        });
        let answer = Commit { cx, delivery, account }.run(it, ballot);
        id.into_iter().for_each(|id| self.end(cx, id));
        answer
    }

    fn end(&mut self, cx: &mut Context, id: u64) {
        let Some(attempt) = self.attempts.remove(&id) else { return };
        self.by_route.remove(&attempt.route);
        self.commit_ids.remove(&attempt.commit_id);
        for peer in attempt.homes {
            self.tell_outcome(cx, Route { peer, handle: id });
        }
        cx.wake_in(Timer::TwoPhase, REMIND_MS);
    }

    /// Says nothing of an attempt that is under way.
    pub fn tell_outcome(&self, cx: &mut Context, to: Route) {
        if !self.attempts.contains_key(&to.handle) {
            let is_committed = cx.state.in_doubt.decisions.contains_key(&to.handle);
            tell(cx, to.peer, to.handle, Request::IsCommitted(is_committed));
        }
    }

    pub fn opened(&self, cx: &mut Context, peer: u32) {
        self.attempts.iter().for_each(|(id, attempt)| attempt.ask(cx, peer, *id));
    }

    /// Aborts the attempts whose relay is at this broker. It will send them again.
    pub fn closed(&mut self, cx: &mut Context, peer: u32) {
        let own = self.by_route.range(Route { peer, handle: 0 }..=Route { peer, handle: u64::MAX });
        own.map(|(_, id)| *id).collect::<Vec<_>>().into_iter().for_each(|id| self.end(cx, id));
    }

    /// Gives up on late votes, and tells again the decisions that have not been learnt.
    pub fn remind(&mut self, cx: &mut Context) {
        let mut abandoned = Vec::new();
        for (id, attempt) in &mut self.attempts {
            let age_ms = cx.now_ms - attempt.since_ms;
            if let Some(late) = attempt.unanswered.keys().next().filter(|_| age_ms >= VOTING_MS) {
                let name = cx.policy.name(*late);
                let message = format!("broker {name}, a home of this commit, does not answer");
                attempt.objection.get_or_insert(Error::new(Reason::Unavailable, message).into());
            }
            abandoned.extend((age_ms >= ABANDONED_MS).then_some(*id));
        }
        abandoned.into_iter().for_each(|id| self.end(cx, id));
        let decisions = cx.state.in_doubt.decisions.values();
        let untold = decisions
            .flat_map(|it| it.homes.iter().map(|&peer| Route { peer, handle: it.attempt }));
        for route in untold.collect::<Vec<_>>() {
            match is_gone(cx, route.peer) {
                true => note_learnt(cx, route),
                false => self.tell_outcome(cx, route),
            }
        }
        if !self.is_idle() || !cx.state.in_doubt.decisions.is_empty() {
            cx.wake_in(Timer::TwoPhase, REMIND_MS);
        }
    }
}

/// A home needs a decision no more.
pub fn note_learnt(cx: &mut Context, by: Route) {
    let decision = cx.state.in_doubt.decisions.get(&by.handle);
    if let Some(mut decision) = decision.filter(|it| it.homes.contains(&by.peer)).cloned() {
        decision.homes.retain(|home| *home != by.peer);
        cx.record(Change::Decision(decision));
    }
}
