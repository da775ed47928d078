//! Cuts a consumer's settles into a piece for each origin of tokens, and puts the answers together
//! in the order of the settles.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Lease,
    v1::{Settle, Settled, TokenRange},
};

/// The tokens of one origin in a settle.
pub struct Piece {
    pub origin: u64,
    pub settle: Settle,
    /// The number of its settle, until that has been given this piece's answer.
    number: Option<u64>,
}

/// A settle whose answer the client has yet to get.
struct Unanswered {
    answer: Settled,
    from_client: bool,
    pieces: usize,
}

#[derive(Default)]
pub struct Settles {
    unanswered: VecDeque<Unanswered>,
    first_number: u64,
    /// Of all the pieces that are left.
    ranges: usize,
}

impl Settles {
    pub fn backlog(&self) -> usize {
        self.ranges + self.unanswered.len()
    }

    pub fn is_empty(&self) -> bool {
        self.unanswered.is_empty()
    }

    pub fn cut(&mut self, settle: Settle, from_client: bool) -> Vec<Piece> {
        let Settle { id, action, ranges, resent, hold, .. } = settle;
        self.ranges += ranges.len();
        let mut by_origin = BTreeMap::<_, Vec<TokenRange>>::new();
        for range in ranges {
            by_origin.entry(Lease(range.lease).origin()).or_default().push(range);
        }
        let number = Some(self.first_number + self.unanswered.len() as u64);
        let (answer, pieces) = (Settled { id, stale: 0 }, by_origin.len());
        self.unanswered.push_back(Unanswered { answer, from_client, pieces });
        let piece = |(origin, ranges)| {
            let settle = Settle { action, ranges, resent, hold, ..Settle::default() };
            Piece { origin, settle, number }
        };
        by_origin.into_iter().map(piece).collect()
    }

    /// Answers for a piece, unless that has been done. With no count, all its tokens are stale.
    pub fn answer(&mut self, piece: &mut Piece, stale: Option<u32>) {
        let index = piece.number.take().map(|number| (number - self.first_number) as usize);
        if let Some(settle) = index.and_then(|index| self.unanswered.get_mut(index)) {
            let all = || piece.settle.ranges.iter().map(|range| range.count).sum();
            settle.answer.stale = settle.answer.stale.saturating_add(stale.unwrap_or_else(all));
            settle.pieces -= 1;
        }
    }

    /// The same for a piece that is not to be sent again.
    pub fn finish(&mut self, mut piece: Piece, stale: Option<u32>) {
        self.answer(&mut piece, stale);
        self.ranges -= piece.settle.ranges.len();
    }

    /// The next answer that the client is to hear.
    pub fn next_answer(&mut self) -> Option<Settled> {
        while let Some(settle) = self.unanswered.pop_front_if(|it| it.pieces == 0) {
            self.first_number += 1;
            if settle.from_client && settle.answer != Settled::default() {
                return Some(settle.answer);
            }
        }
        None
    }
}
