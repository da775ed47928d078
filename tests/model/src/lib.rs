//! The promises, as rules over a history of what clients saw. The simulator and `make chaos` both
//! write such histories, and the model knows nothing else about a run.
//!
//! [`check`] judges a round of real processes, and allows for their delays. The simulator knows
//! more, so it adds the rules of [`exact`] to [`check_safety`].

pub mod exact;
mod history;
mod index;
pub mod live;
mod origins;
pub mod progress;
mod routing;
mod stored;
#[cfg(test)]
mod tests;
mod verdict;
mod worker;

use self::index::Index;
pub use self::{
    history::*,
    verdict::{Kind, Verdict},
};

/// What must hold of any history that ends with its consumers having had all that is theirs.
pub fn check_safety(records: &[Record]) -> Verdict {
    let (index, mut verdict) = (Index::new(records), Verdict::default());
    routing::check(records, &mut verdict);
    origins::check(records, &index, &mut verdict);
    stored::check(records, &index, &mut verdict);
    live::check(&index, &mut verdict);
    worker::check(records, &index, &mut verdict);
    verdict
}

/// The same, and that every client got on after each healing.
pub fn check(records: &[Record]) -> Verdict {
    let mut verdict = check_safety(records);
    progress::check(records, &mut verdict);
    verdict
}
