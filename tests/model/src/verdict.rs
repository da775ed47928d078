//! The ways in which a history can break a promise.

use std::{collections::BTreeMap, fmt};

/// Of each kind, in a report.
const EXAMPLES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Failure,
    Misrouted,
    DuplicatesCounted,
    DoubleCopy,
    Lost,
    StoredTwice,
    Phantom,
    Reordered,
    Unmarked,
    Resurrected,
    CommittedTwice,
    TokenReused,
    SilentLoss,
    Stalled,
    Stuck,
    Overdue,
    KeyPassed,
    Overcharged,
    Vanished,
    WronglyDead,
    Early,
    Unselected,
    TwoActive,
    TooLittle,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Failure => "a process or a client failed",
            Self::Misrouted => "P1, not one crossing of each bridge on the way",
            Self::DuplicatesCounted => "P1, duplicates with no fault",
            Self::DoubleCopy => "P1, a second copy for a live subscriber",
            Self::Lost => "P2, confirmed and lost",
            Self::StoredTwice => "P2, stored twice",
            Self::Phantom => "P2, delivered though not published there",
            Self::Reordered => "P3, out of order",
            Self::Unmarked => "P4, delivered again with no mark",
            Self::Resurrected => "P4, delivered after a confirmed acknowledgement",
            Self::CommittedTwice => "P4, acknowledged by two commits",
            Self::TokenReused => "P4, delivered twice under one token",
            Self::SilentLoss => "P5, missed with no gap",
            Self::Stalled => "P6, no progress after healing",
            Self::Stuck => "P6, never drained",
            Self::Overdue => "P6, a call outlived its deadline",
            Self::KeyPassed => "P8, passed by a later message of its key",
            Self::Overcharged => "P8, charged for a message that was not begun",
            Self::Vanished => "P9, neither acknowledged nor a dead letter",
            Self::WronglyDead => "P9, a dead letter for a reason that it was not given",
            Self::Early => "delivered before its delay was over",
            Self::Unselected => "delivered against a selector",
            Self::TwoActive => "two exclusive consumers were active at once",
            Self::TooLittle => "too little happened to judge by",
        })
    }
}

/// The violations, by kind.
#[derive(Debug, Default)]
pub struct Verdict(pub(crate) BTreeMap<Kind, Vec<String>>);

impl Verdict {
    pub(crate) fn add(&mut self, kind: Kind, detail: String) {
        self.0.entry(kind).or_default().push(detail);
    }

    pub fn is_clean(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.0.contains_key(&kind)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (kind, details) in &self.0 {
            writeln!(f, "  {kind}: {}", details.len())?;
            details.iter().take(EXAMPLES).try_for_each(|detail| writeln!(f, "    {detail}"))?;
        }
        Ok(())
    }
}

/// A time in the history, for people.
pub(crate) fn time(at_us: u64) -> String {
    format!("{:.3} s", at_us as f64 / 1e6)
}
