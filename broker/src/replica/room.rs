//! A group is as full as the disks of its majority, whichever disk its leader has.

use std::time::Duration;

use tokio::time::timeout;

use crate::process::{Process, blocking};

/// A disk that hangs must not hold a probe up.
const ANSWER_WITHIN: Duration = Duration::from_millis(100);

/// This replica's free space beyond the reserve.
pub async fn room_bytes(process: &Process) -> Option<u64> {
    let disk = process.disk.clone();
    let space = timeout(ANSWER_WITHIN, blocking(move || disk.space())).await.ok()?.ok()?;
    Some(space.free_bytes.saturating_sub(space.reserve_bytes()))
}

/// How much less room than `own` the roomiest majority has, of `others` and this one. All write
/// the same bytes, so this stays true while the disks fill. `None` if too few have answered.
pub fn shortfall_bytes(
    own: u64,
    others: impl Iterator<Item = Option<u64>>,
    replicas: usize,
) -> Option<u64> {
    let mut rooms: Vec<_> = others.map(|room| room.unwrap_or(own)).chain([own]).collect();
    rooms.sort_unstable_by(|a, b| b.cmp(a));
    Some(own.saturating_sub(*rooms.get(replicas / 2)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_small_disk_of_three_counts_only_while_another_is_away() {
        let of = |others: &[u64]| shortfall_bytes(100, others.iter().copied().map(Some), 3);
        assert_eq!(
            [of(&[10, 500]), of(&[10, 30]), of(&[10]), of(&[])],
            [Some(0), Some(70), Some(90), None]
        );
    }
}
