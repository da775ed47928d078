//! The side of a bridge that the engine's task writes to: a queue of packets, sent as frames.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use spanmq_api::internal::v1::{Frame, Greeting, Packet};
use spanmq_engine::{BridgeQueue, BrokerId, QueueCaps};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, Interval, MissedTickBehavior, interval},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::stopwatch::Stopwatch;

const HEARTBEAT: Duration = Duration::from_secs(1);

pub enum BridgeCommand {
    /// Greetings have been exchanged, and the driver is to accept or refuse the bridge.
    Greeted {
        bridge: Bridge,
        verdict: oneshot::Sender<Result<(), String>>,
    },
    Ended {
        peer: BrokerId,
        writer: Arc<BridgeWriter>,
    },
}

/// A bridge as the driver holds it. Dropping it closes the stream.
pub struct Bridge {
    pub theirs: Greeting,
    /// Whose certificate the other side has shown. `None` without TLS.
    pub certified: Option<spanmq_tls::Identity>,
    pub dialled_here: bool,
    pub writer: Arc<BridgeWriter>,
    pub _close: DropGuard,
}

/// Where the driver puts a bridge's packets, and how it closes the bridge.
pub struct BridgeWriter {
    /// The bridge leads to another site.
    pub is_far: bool,
    queue: Mutex<BridgeQueue>,
    stopwatch: Mutex<Stopwatch>,
    changed: Notify,
    pub closed: CancellationToken,
}

impl BridgeWriter {
    pub fn new(is_far: bool) -> Arc<Self> {
        Arc::new(Self {
            is_far,
            queue: BridgeQueue::new(is_far).into(),
            stopwatch: Stopwatch::new(Instant::now()).into(),
            changed: Notify::new(),
            closed: CancellationToken::new(),
        })
    }

    pub fn push(&self, packet: Packet, caps: QueueCaps) {
        self.queue.lock().push(packet, caps);
        self.changed.notify_one();
    }

    /// Takes the stamps of a frame that has come, and gives the round trip if they measure it.
    pub fn measure(&self, frame: &Frame) -> Option<u32> {
        if frame.stamp_us == 0 {
            return None;
        }
        let round_trip_us = self.stopwatch.lock().hear(frame, Instant::now());
        self.changed.notify_one();
        round_trip_us
    }

    /// The frames to write: a greeting, then packets and heartbeats until the writer closes.
    pub fn frames(self: Arc<Self>, greeting: Greeting) -> impl Stream<Item = Frame> + Send {
        let closed = self.closed.clone().cancelled_owned();
        let rest = stream::unfold((self, heartbeats()), |(writer, mut beats)| async move {
            let packets = writer.next_packets(&mut beats).await;
            let mut frame = Frame { packets, ..Frame::default() };
            writer.stopwatch.lock().stamp(&mut frame, Instant::now());
            Some((frame, (writer, beats)))
        });
        let first = Frame { greeting: Some(greeting), ..Frame::default() };
        stream::iter([first]).chain(rest.take_until(closed))
    }

    /// Gives none when a heartbeat or an echo is due.
    async fn next_packets(&self, beats: &mut Interval) -> Vec<Packet> {
        loop {
            let packets = self.queue.lock().take_frame();
            if !packets.is_empty() || self.stopwatch.lock().owes_echo {
                return packets;
            }
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                _ = beats.tick() => return packets,
            }
        }
    }
}

/// Ticks at the pace of heartbeats.
pub fn heartbeats() -> Interval {
    let mut beats = interval(HEARTBEAT);
    // A broker that was itself stopped must not count that time against its peer.
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    beats
}
