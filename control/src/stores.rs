//! Tells a broker's store from an empty or an older one in its place.

use spanmq_api::internal::v1::{KnownStore, Loss, OpenStore, Plan, PlannedBroker};

use crate::plan::may_hold_messages;

/// Records in `plan` the verdict on each store that is `reported`, by its broker's name.
pub fn judge_all<'a>(plan: &mut Plan, reported: impl Fn(&str) -> Option<&'a OpenStore>) {
    let judge = |it: &PlannedBroker| Some(judge_broker(plan, it, reported(&it.name)?));
    let verdicts = Vec::from_iter(plan.brokers.iter().map(judge));
    for (broker, verdict) in plan.brokers.iter_mut().zip(verdicts) {
        broker.store = verdict.or(broker.store);
    }
}

/// As [`judge`], but a broker that has held nothing has lost nothing.
pub(crate) fn judge_broker(plan: &Plan, broker: &PlannedBroker, open: &OpenStore) -> KnownStore {
    let known = judge(broker.store, open);
    if known.loss() == Loss::None || may_hold_messages(plan, broker) {
        known
    } else {
        judge(None, open)
    }
}

/// What is known once `open` has been reported. Progress alone changes nothing, or each write
/// would make a plan.
fn judge(known: Option<KnownStore>, open: &OpenStore) -> KnownStore {
    let OpenStore { id, opening, committed, tenure, .. } = *open;
    let sound = KnownStore { id, opening, committed, tenure, loss: Loss::None.into() };
    let Some(known) = known else { return sound };
    let loss = match known.loss() {
        _ if is_deposed(open, known.tenure) => return known,
        Loss::None if known.opening == opening => return known,
        _ if open.loss_accepted => return sound,
        _ if known.opening == opening => return known,
        // Each opening writes, so a copy that was restarted often enough would look whole.
        Loss::Older => Loss::Older,
        _ if known.id != id => Loss::Replaced,
        _ if open.found < known.committed => Loss::Older,
        _ => return sound,
    };
    KnownStore { opening, tenure, loss: loss.into(), ..known }
}

/// Whether `open` was reported by an earlier leader than the one with `tenure`.
pub fn is_deposed(open: &OpenStore, tenure: u64) -> bool {
    (1..tenure).contains(&open.tenure)
}

/// Whether `open` is the known opening of a sound store, so that its progress can be believed.
pub fn is_same_opening(known: &KnownStore, open: &OpenStore) -> bool {
    (known.id, known.opening, known.loss()) == (open.id, open.opening, Loss::None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(id: u64, opening: u64, found: u64) -> OpenStore {
        OpenStore { id, opening, found, committed: found + 10, ..OpenStore::default() }
    }

    /// The verdict on each opening, after a first one that committed up to 50.
    fn verdicts<const N: usize>(openings: [OpenStore; N]) -> [Loss; N] {
        let mut known = judge(None, &open(7, 1, 40));
        openings.map(|open| {
            known = judge(Some(known), &open);
            assert_eq!(judge(Some(known), &OpenStore { committed: 999, ..open }), known);
            known.loss()
        })
    }

    #[test]
    fn a_restart_that_finds_all_that_was_committed_is_no_loss() {
        assert_eq!(verdicts([open(7, 1, 40), open(7, 2, 50), open(7, 3, 90)]), [Loss::None; 3]);
    }

    #[test]
    fn another_store_is_a_loss_until_the_right_one_returns() {
        let seen = verdicts([open(8, 2, 0), open(8, 3, 99), open(7, 4, 50)]);
        assert_eq!(seen, [Loss::Replaced, Loss::Replaced, Loss::None]);
        assert_eq!(verdicts([open(8, 2, 0), open(7, 3, 49)]), [Loss::Replaced, Loss::Older]);
    }

    #[test]
    fn a_deposed_leaders_late_report_is_no_older_copy() {
        let led = |tenure, open| OpenStore { tenure, ..open };
        let known = judge(None, &led(4, open(7, 2, 90)));
        assert_eq!(judge(Some(known), &led(3, open(7, 1, 40))), known);
        let verdict = |open| judge(Some(known), &open).loss();
        assert_eq!(verdict(led(5, open(7, 3, 40))), Loss::Older);
        assert_eq!(verdict(led(0, open(7, 3, 40))), Loss::Older);
        assert_eq!(verdict(led(5, open(8, 3, 0))), Loss::Replaced);
        assert_eq!(verdict(led(3, open(8, 3, 0))), Loss::None);
    }

    #[test]
    fn an_older_copy_is_a_loss_until_it_is_accepted() {
        let accepted = OpenStore { loss_accepted: true, ..open(7, 3, 59) };
        let seen = verdicts([open(7, 2, 49), open(7, 3, 59), accepted, open(7, 4, 69)]);
        assert_eq!(seen, [Loss::Older, Loss::Older, Loss::None, Loss::None]);
    }
}
