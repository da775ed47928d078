//! What a home tells the other brokers of a move, so that they follow it with no operator.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::{Handover, HomeNews, envelope::Body};
use spanmq_store::StoreError;

use crate::{Home, effects::Effect};

impl Home {
    pub(super) fn tell_news(&mut self) {
        let untold = std::mem::take(&mut self.moves.untold);
        let (me, ownership) = (self.policy.me, &self.state.ownership);
        let Some(change) = ownership.change.as_ref().filter(|_| !untold.is_empty()) else { return };
        let takes_part = change.handovers.iter().any(|handover| handover.source == me);
        if !takes_part && !self.policy.all_homes().contains(&me) {
            return;
        }
        let is_here =
            |id| self.state.queues.get(id).is_some_and(|it| self.check_serves(&it.pattern).is_ok());
        let adopted = self.state.aliases.values().filter(|alias| is_here(&alias.queue));
        let news = HomeNews {
            change: Some(change.clone()),
            settled: !self.awaits_any(),
            adopted: adopted.map(|alias| alias.origin).collect(),
            awaits: false,
            behind: self.destinations_behind(),
        };
        for peer in untold {
            let news = HomeNews { awaits: self.is_pending(peer, me), ..news.clone() };
            self.after_commit(Effect::Send(peer, Body::HomeNews(news.into())));
        }
    }

    pub(super) fn destinations_behind(&self) -> Vec<String> {
        self.state.ownership.behind.iter().map(|mark| mark.destination.clone()).collect()
    }

    /// The broker has given this home the change itself, with a policy.
    pub(crate) fn take_news(&mut self, from: u32, news: &HomeNews) -> Result<(), StoreError> {
        if news.change.as_ref().map(|change| change.generation) != Some(self.policy.generation()) {
            return Ok(());
        }
        if self.state.ownership.fences.iter().any(|fence| fence.broker == from) {
            let behind: BTreeSet<_> = news.behind.iter().collect();
            self.own(|it| {
                it.fences.retain(|it| it.broker != from || behind.contains(&it.destination))
            });
        }
        // A target that has lost its store waits for a release that it has had once.
        let handover = Handover { source: self.policy.me, target: from };
        if news.awaits
            && !self.is_pending(handover.source, from)
            && self.policy.homes.said.handovers.contains(&handover)
        {
            self.own(|ownership| ownership.pending.push(handover));
            self.reassign()?;
        }
        Ok(())
    }
}
