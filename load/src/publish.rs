//! One producer's part in the load of one destination.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    task::{spawn_blocking, yield_now},
    time::timeout,
};

use crate::{
    ends::Sink,
    load::Load,
    run::{NUMBER_BITS, PATIENCE, Run, STAMP_BYTES, STRIDE},
};

/// The publishers together stay within this of the slowest consumers. A broker that has no
/// back-pressure of its own could otherwise be measured only by what it drops.
const LEAD_BYTES: usize = 4 << 20;

/// The publishers of a destination take their numbers in turn, so all must run in one task.
pub async fn all<S: Sink>(run: Arc<Run>, load: &Load, mut sink: S) -> Result<(), S::Error> {
    let (mut body, (place, places)) = (vec![b'x'; load.size], run.place);
    let lead = ((LEAD_BYTES / load.size) as u64 / places).max(2);
    // What fell due during a stall is still sent, or the stall would not count against it.
    let end = load.duration.saturating_add(load.rate.map_or(Duration::ZERO, |_| PATIENCE));
    'run: while let Some(left) = end.checked_sub(run.start.elapsed()) {
        let (progress, next) = (run.progress.notified(), run.issued.load(Relaxed));
        let slowest = run.reached.iter().map(|reached| reached.load(Relaxed)).min();
        let room = (slowest.unwrap_or(next) + lead).saturating_sub(next);
        // If all of the lead was lost, nothing would ever arrive: then patience runs out.
        if room == 0 && timeout(PATIENCE.min(left), progress).await.is_ok() {
            continue;
        }
        for _ in 0..room.clamp(1, STRIDE) {
            let (number, now) = (run.issued.load(Relaxed), run.start.elapsed());
            let turn = (number * places + place) as f64;
            let due =
                load.rate.map_or(now, |rate| Duration::from_secs_f64(turn / rate.get() as f64));
            if due >= load.duration || load.is_stopped.load(Relaxed) {
                break 'run;
            }
            run.issued.store(number + 1, Relaxed);
            if due > now {
                // The runtime's timer would add up to a millisecond to every latency.
                let _ = spawn_blocking(move || std::thread::sleep(due - now)).await;
            }
            body[..8].copy_from_slice(&(run.tag << NUMBER_BITS | number).to_le_bytes());
            body[8..STAMP_BYTES].copy_from_slice(&(due.as_nanos() as u64).to_le_bytes());
            sink.publish(&body).await?;
        }
        yield_now().await;
    }
    sink.finish().await
}
