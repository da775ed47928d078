//! The logged record of which handovers are unfinished, and the news of it that a home tells the
//! other brokers, so that they follow a move with no operator.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::{
    Handover, HomeNews, OutboxMark, Ownership, QueueRole, envelope::Body, record::Change,
};

use crate::{
    context::Context,
    effects::Effect,
    outbox,
    placement::{awaits_any, check_serves, is_pending},
    recount,
    state::Queue,
};

#[derive(Default)]
pub struct OwnershipLog {
    /// Brokers that are owed the news.
    pub untold: BTreeSet<u32>,
    /// How many records must commit for the last change to count.
    logged_at: u64,
}

impl OwnershipLog {
    pub fn is_committed(&self, cx: &Context) -> bool {
        cx.log.committed() >= self.logged_at
    }

    /// Logs an edit of the ownership, unless it changes nothing.
    pub fn change(&mut self, cx: &mut Context, edit: impl FnOnce(&mut Ownership)) {
        let mut ownership = cx.state.ownership.clone();
        edit(&mut ownership);
        if ownership != cx.state.ownership {
            cx.record(Change::Ownership(ownership.into()));
            self.logged_at = cx.log.appended();
            self.untold.extend(&cx.open_peers);
            outbox::wake_all(cx);
        }
    }

    /// Logs the policy's change of homes, or teaches the policy a newer one from the log.
    pub fn follow_plan(&mut self, cx: &mut Context) {
        let logged = cx.state.ownership.change.clone().unwrap_or_default();
        cx.policy.learn(&logged);
        let (me, planned) = (cx.policy.me, cx.policy.homes.said.clone());
        if planned.generation > logged.generation {
            let mine = planned.handovers.iter().filter(|it| it.source == me || it.target == me);
            let pending: Vec<_> = mine.copied().collect();
            let is_source = pending.iter().any(|handover| handover.source == me);
            let behind = if is_source { outbox_ends(cx) } else { Vec::new() };
            let (change, fences) = (Some(planned), Vec::new());
            self.change(cx, |it| {
                *it = Ownership { change, pending, behind, fences, seal: it.seal.take() }
            });
        } else if planned.generation > 0 {
            // The move is over, or has gone on without a broker that was forgotten.
            let stands = |handover: &Handover| planned.handovers.contains(handover);
            self.change(cx, |ownership| {
                ownership.pending.retain(stands);
                ownership.fences.retain(|it| stands(&Handover { source: it.broker, target: me }));
                if !planned.handovers.iter().any(|handover| handover.source == me) {
                    ownership.behind.clear();
                }
                ownership.change = Some(planned.clone());
            });
        }
        let seal = recount::due_seal(cx);
        self.change(cx, |ownership| ownership.seal = seal);
        recount::follow_seal(cx);
    }

    /// Drops the marks that this source's outboxes have passed, which frees the targets' outboxes.
    pub fn drop_passed_marks(&mut self, cx: &mut Context) {
        // A forgotten broker's destinations get a home only by the next move, which waits for this.
        let is_homeless = |to| cx.policy.forgotten.contains(&cx.policy.home_of(&to));
        let waits =
            |it: &&OutboxMark| is_behind(cx, it) && !it.destination.parse().is_ok_and(is_homeless);
        let behind = &cx.state.ownership.behind;
        let left: Vec<_> = behind.iter().filter(waits).cloned().collect();
        // Many go by halves, so that thousands of them do not make as many records.
        if left.len() < behind.len().div_ceil(2).max(behind.len().min(16)) {
            self.change(cx, |ownership| ownership.behind = left);
        }
    }

    pub fn tell_news(&mut self, cx: &mut Context) {
        let untold = std::mem::take(&mut self.untold);
        let (me, ownership) = (cx.policy.me, &cx.state.ownership);
        let Some(change) = ownership.change.as_ref().filter(|_| !untold.is_empty()) else { return };
        let takes_part = change.handovers.iter().any(|handover| handover.source == me);
        let gone = cx.state.aliases.values().filter(|it| it.queue == 0 && cx.policy.has_sites());
        let handed_on: Vec<_> = gone.map(|alias| alias.origin).collect();
        if !takes_part && !cx.policy.all_homes().contains(&me) && handed_on.is_empty() {
            return;
        }
        let is_here =
            |id| cx.state.queues.get(id).is_some_and(|it| check_serves(cx, &it.pattern).is_ok());
        let adopted = cx.state.aliases.values().filter(|alias| is_here(&alias.queue));
        let news = HomeNews {
            change: Some(change.clone()),
            settled: !awaits_any(cx),
            adopted: adopted.map(|alias| alias.origin).collect(),
            awaits: false,
            takes_edits: true,
            behind: destinations_behind(cx),
            handed_on,
        };
        for peer in untold {
            let news = HomeNews { awaits: is_pending(cx, peer, me), ..news.clone() };
            cx.after_commit(Effect::Send(peer, Body::HomeNews(news.into())));
        }
    }

    /// Takes another home's news, whose change the broker has already put in the policy. True if
    /// that reopens a handover to it.
    pub fn take_news(&mut self, cx: &mut Context, from: u32, news: &HomeNews) -> bool {
        if news.change.as_ref().map(|change| change.generation) != Some(cx.policy.generation()) {
            return false;
        }
        if cx.state.ownership.fences.iter().any(|fence| fence.broker == from) {
            let behind: BTreeSet<_> = news.behind.iter().collect();
            let stands = |it: &OutboxMark| it.broker != from || behind.contains(&it.destination);
            self.change(cx, |ownership| ownership.fences.retain(stands));
        }
        // A target that has lost its store waits for a release that it has had once.
        let handover = Handover { source: cx.policy.me, target: from };
        let is_planned = cx.policy.homes.said.handovers.contains(&handover);
        let reopens = news.awaits && is_planned && !is_pending(cx, handover.source, from);
        if reopens {
            self.change(cx, |ownership| ownership.pending.push(handover));
        }
        reopens
    }
}

/// The destinations whose outboxes here still hold messages from before the release.
pub fn destinations_behind(cx: &Context) -> Vec<String> {
    cx.state.ownership.behind.iter().map(|mark| mark.destination.clone()).collect()
}

/// Where each outbox that holds messages ends, in the order of their names.
pub fn outbox_ends(cx: &Context) -> Vec<OutboxMark> {
    let end = |Queue { created, backlog, .. }: &Queue| {
        let (destination, offset) = (created.pattern.clone(), backlog.live.end());
        (offset > 0).then_some(OutboxMark { destination, offset, broker: 0 })
    };
    cx.state.with_role(QueueRole::Outbox).filter_map(end).collect()
}

/// Whether an outbox still holds something below its mark.
pub fn is_behind(cx: &Context, mark: &OutboxMark) -> bool {
    let waiting = mark.destination.parse().ok().and_then(|to| outbox::waiting(cx, &to));
    waiting.is_some_and(|it| it.first(0..mark.offset).is_some())
}
