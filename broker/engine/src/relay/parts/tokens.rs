//! Sends each piece of a settle to the part that has its tokens, or keeps it until there is one.

use spanmq_api::{
    internal::v1::to_home::Request,
    v1::{Action, Settle, TokenRange},
};
use spanmq_home::to_home;

use super::{
    settles::Piece,
    state::{Orphans, Parts},
};
use crate::relay::{consumer::Consumer, shared::Shared};

/// How long a settle waits for a home that is away. The client is then told that its tokens are
/// stale, or the answers of every other home would wait behind it. It is still sent if it can be.
pub const AWAY_MS: u64 = 5_000;
/// How often the tokens that have no part are looked at.
const REVIEW_MS: u64 = 250;

impl Parts {
    /// Takes over the settles that the consumer has been given.
    pub(super) fn take_settles(&mut self, cx: &mut Shared, consumer: &mut Consumer) {
        while let Some((settle, from_client)) = consumer.state.pop_settle() {
            settle.given_up().iter().for_each(|range| self.count_off(range));
            for piece in self.settles.cut(settle, from_client) {
                let is_unknown = !self.origins.contains_key(&piece.origin)
                    && !self.orphans.contains_key(&piece.origin);
                match is_unknown && self.surveys.all_have_answered() {
                    true => self.settles.finish(piece, None),
                    false => self.route(cx, piece),
                }
            }
        }
    }

    pub(super) fn route(&mut self, cx: &mut Shared, mut piece: Piece) {
        let handle = self.origins.get(&piece.origin);
        if let Some((handle, part)) = handle.and_then(|it| Some((*it, self.parts.get_mut(it)?))) {
            cx.out.send(part.home, to_home(handle, Request::Settle(piece.settle.clone())));
            piece.settle.resent = true;
            return part.settling.push_back(Some(piece));
        }
        let orphans = self.orphans.entry(piece.origin).or_insert(Orphans::new(cx.now_ms));
        if orphans.since_ms + AWAY_MS <= cx.now_ms {
            self.settles.answer(&mut piece, None);
        }
        orphans.pieces.push_back(piece);
    }

    /// A part answers for an origin from now on.
    pub(super) fn adopt(&mut self, cx: &mut Shared, origin: u64, handle: u64) {
        self.origins.insert(origin, handle);
        let pieces = self.orphans.remove(&origin).into_iter().flat_map(|it| it.pieces);
        pieces.for_each(|piece| self.route(cx, piece));
    }

    /// Hands back, at no cost, deliveries that the client will not see.
    pub(super) fn release(&mut self, cx: &mut Shared, handle: u64, ranges: Vec<TokenRange>) {
        let Some(part) = self.parts.get_mut(&handle) else { return };
        let release = Settle { action: Action::Release.into(), ranges, ..Settle::default() };
        cx.out.send(part.home, to_home(handle, Request::Settle(release)));
        part.settling.push_back(None);
        part.credit.releasing += 1;
    }

    /// Takes a home's answer to the oldest settle of a part.
    pub(super) fn settled(&mut self, consumer: &mut Consumer, handle: u64, stale: u32) {
        let Some(part) = self.parts.get_mut(&handle) else { return };
        match part.settling.pop_front() {
            Some(Some(piece)) => {
                piece.settle.given_up().iter().for_each(|range| consumer.held.remove(range));
                self.settles.finish(piece, Some(stale));
            }
            Some(None) => part.credit.releasing -= 1,
            None => {}
        }
    }

    /// Stops waiting for tokens that have long had no part. If every home has been heard, they are
    /// gone for good. Says when to look again.
    pub(super) fn review_orphans(&mut self, now_ms: u64, consumer: &mut Consumer) -> Option<u64> {
        if !self.orphans.is_empty() && self.review_at_ms <= now_ms {
            self.review_at_ms = now_ms + REVIEW_MS;
            let are_gone = self.surveys.all_have_answered();
            let mut revoked = Vec::new();
            self.orphans.retain(|origin, orphans| {
                if now_ms < orphans.since_ms + AWAY_MS {
                    return true;
                }
                let waiting = orphans.pieces.range_mut(orphans.overdue..);
                waiting.for_each(|piece| self.settles.answer(piece, None));
                orphans.overdue = orphans.pieces.len();
                if are_gone {
                    orphans.pieces.drain(..).for_each(|piece| self.settles.finish(piece, None));
                    revoked.extend(consumer.held.ranges_from(*origin));
                }
                !are_gone
            });
            self.revoke(consumer, revoked);
        }
        (!self.orphans.is_empty()).then_some(self.review_at_ms)
    }

    pub(super) fn revoke(&mut self, consumer: &mut Consumer, ranges: Vec<TokenRange>) {
        ranges.iter().for_each(|range| self.count_off(range));
        consumer.revoke(ranges);
    }
}
