//! Warns that this replica's volume is filling up, while there is still time to act.

use std::{sync::Arc, time::Duration};

use spanmq_store::{Disk, Space};
use tokio::time::sleep;

use crate::{process::blocking, status::SharedStatus};

const LOOK_EVERY: Duration = Duration::from_secs(5);
/// A tenth of a large disk that the broker shares would be no cause for alarm.
const MAX_MARGIN_BYTES: u64 = 10 << 30;

pub async fn watch_for_ever(disk: Arc<dyn Disk>, status: SharedStatus) -> String {
    let mut was_nearly_full = false;
    loop {
        let disk = disk.clone();
        // The log has its own answer to a disk that fails.
        if let Ok(space) = blocking(move || disk.space()).await
            && is_nearly_full(space, was_nearly_full) != was_nearly_full
        {
            was_nearly_full = !was_nearly_full;
            let free_mib = space.free_bytes >> 20;
            match was_nearly_full {
                true => tracing::warn!(free_mib, "the volume is nearly full"),
                false => tracing::info!(free_mib, "the volume has room again"),
            }
            status.send_modify(|status| status.volume_nearly_full = was_nearly_full);
        }
        sleep(LOOK_EVERY).await;
    }
}

/// It takes a quarter more room to end than to begin, so that the warning does not come and go.
fn is_nearly_full(space: Space, was: bool) -> bool {
    let margin = MAX_MARGIN_BYTES.min(space.total_bytes / 10);
    space.free_bytes < space.reserve_bytes() + margin + if was { margin / 4 } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warning_comes_before_the_reserve_and_goes_later_than_it_came() {
        let at = |free_mib: u64, total_mib: u64, was| {
            is_nearly_full(Space { free_bytes: free_mib << 20, total_bytes: total_mib << 20 }, was)
        };
        assert_eq!([1_064, 1_063].map(|free| at(free, 10_000, false)), [false, true]);
        assert_eq!([1_313, 1_314].map(|free| at(free, 10_000, true)), [true, false]);
        assert_eq!([35, 34].map(|free| at(free, 100, false)), [false, true]);
        assert!(!at(11_000, 1_000_000, false));
    }
}
