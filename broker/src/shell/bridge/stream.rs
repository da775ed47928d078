//! Both directions of one bridge's gRPC stream, with heartbeats inside it.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures::{Stream, StreamExt, stream};
use spanmq_api::internal::v1::{Frame, Greeting, Packet};
use spanmq_engine::{BridgeQueue, BrokerId, Input};
use tokio::{
    sync::{Notify, oneshot},
    time::{Interval, MissedTickBehavior, interval},
};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::{Bridge, BridgeCommand, connect::NOT_SERVING};
use crate::{
    lock::lock,
    shell::handle::{Command, Handle},
};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A bridge is down when this many heartbeat times pass with no frame.
const SILENT_BEATS: u32 = 4;

/// Where the driver puts a bridge's packets, and how it closes the bridge.
#[derive(Default)]
pub struct Pipe {
    queue: Mutex<BridgeQueue>,
    stirred: Notify,
    closed: CancellationToken,
}

impl Pipe {
    fn queue(&self) -> MutexGuard<'_, BridgeQueue> {
        lock(&self.queue)
    }

    pub fn push(&self, packet: Packet, cap_bytes: usize) {
        self.queue().push(packet, cap_bytes);
        self.stirred.notify_one();
    }

    pub fn close(&self) {
        self.closed.cancel();
        self.stirred.notify_one();
    }

    /// The frames to write: a greeting, then packets and heartbeats until the pipe closes.
    pub fn frames(self: Arc<Self>, greeting: Greeting) -> impl Stream<Item = Frame> + Send {
        let rest = stream::unfold((self, heartbeats()), |(pipe, mut beats)| async move {
            let packets = pipe.next_packets(&mut beats).await?;
            Some((Frame { greeting: None, packets }, (pipe, beats)))
        });
        stream::iter([Frame { greeting: Some(greeting), packets: Vec::new() }]).chain(rest)
    }

    async fn next_packets(&self, beats: &mut Interval) -> Option<Vec<Packet>> {
        while !self.closed.is_cancelled() {
            let packets = self.queue().take_frame();
            if !packets.is_empty() {
                return Some(packets);
            }
            tokio::select! {
                biased;
                () = self.stirred.notified() => {}
                _ = beats.tick() => return Some(packets),
            }
        }
        None
    }
}

fn heartbeats() -> Interval {
    let mut beats = interval(HEARTBEAT);
    // A broker that was itself stopped must not count that time against its peer.
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    beats
}

/// A bridge that the driver has accepted. Dropping it takes the bridge down.
pub struct Standing {
    handle: Handle,
    peer: BrokerId,
    pipe: Arc<Pipe>,
}

impl Standing {
    /// Asks the driver whether a bridge with the sender of `theirs` may stand.
    pub async fn ask(
        handle: &Handle,
        pipe: &Arc<Pipe>,
        theirs: Greeting,
        dialled_here: bool,
    ) -> Result<Self, String> {
        let standing = Self { handle: handle.clone(), peer: theirs.broker, pipe: pipe.clone() };
        let (verdict, answer) = oneshot::channel();
        let bridge = Bridge { theirs, dialled_here, pipe: pipe.clone() };
        handle.send(Command::Bridge(BridgeCommand::Greeted { bridge, verdict })).await;
        answer.await.unwrap_or_else(|_| Err(NOT_SERVING.into()))?;
        Ok(standing)
    }

    /// Passes packets to the core until the bridge ends or falls silent.
    pub async fn read(self, mut inbound: Streaming<Frame>) {
        let (mut beats, mut silent_beats) = (heartbeats(), 0);
        let mut closed = std::pin::pin!(self.pipe.closed.cancelled());
        while silent_beats < SILENT_BEATS {
            tokio::select! {
                biased;
                () = &mut closed => return,
                frame = inbound.message() => {
                    let Ok(Some(Frame { packets, .. })) = frame else { return };
                    silent_beats = 0;
                    if !packets.is_empty() {
                        let input = Input::Packets { bridge: self.peer, packets };
                        self.handle.send(Command::Input(input)).await;
                    }
                }
                _ = beats.tick() => silent_beats += 1,
            }
        }
    }
}

impl Drop for Standing {
    fn drop(&mut self) {
        let ended = BridgeCommand::Ended { peer: self.peer, pipe: self.pipe.clone() };
        self.handle.notify(Command::Bridge(ended));
    }
}
