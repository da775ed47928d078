//! Reads the frames of one bridge, and notices when they stop.

use std::sync::Arc;

use spanmq_api::internal::v1::{Frame, Greeting};
use spanmq_engine::{BrokerId, Input};
use spanmq_tls::Identity;
use tokio::sync::oneshot;
use tonic::Streaming;

use crate::inbox::{Bridge, BridgeCommand, BridgeWriter, Command, EngineHandle, heartbeats};

pub const NOT_SERVING: &str = "it is starting, or is a replica that does not lead";

/// A bridge is down when this many heartbeat times pass with no frame.
const SILENT_BEATS: u32 = 4;

/// A bridge that the driver has accepted. Dropping it takes the bridge down.
pub struct BridgeReader {
    engine: EngineHandle,
    peer: BrokerId,
    writer: Arc<BridgeWriter>,
}

impl BridgeReader {
    /// Asks the driver to accept a bridge with the sender of `theirs`.
    pub async fn register(
        engine: &EngineHandle,
        writer: &Arc<BridgeWriter>,
        theirs: Greeting,
        certified: Option<Identity>,
        dialled_here: bool,
    ) -> Result<Self, String> {
        let reader = Self { engine: engine.clone(), peer: theirs.broker, writer: writer.clone() };
        let (verdict, answer) = oneshot::channel();
        let _close = writer.closed.clone().drop_guard();
        let bridge = Bridge { theirs, certified, dialled_here, writer: writer.clone(), _close };
        engine.send(Command::Bridge(BridgeCommand::Greeted { bridge, verdict })).await;
        answer.await.unwrap_or_else(|_| Err(NOT_SERVING.into()))?;
        Ok(reader)
    }

    /// Passes packets to the engine until the bridge ends or falls silent.
    pub async fn read(self, mut inbound: Streaming<Frame>) {
        let (mut beats, mut silent_beats) = (heartbeats(), 0);
        let mut closed = std::pin::pin!(self.writer.closed.cancelled());
        while silent_beats < SILENT_BEATS {
            tokio::select! {
                biased;
                () = &mut closed => return,
                frame = inbound.message() => {
                    let Ok(Some(Frame { packets, .. })) = frame else { return };
                    silent_beats = 0;
                    if !packets.is_empty() {
                        let input = Input::Packets { bridge: self.peer, packets };
                        self.engine.send(Command::Input(input)).await;
                    }
                }
                _ = beats.tick() => silent_beats += 1,
            }
        }
    }
}

impl Drop for BridgeReader {
    fn drop(&mut self) {
        let ended = BridgeCommand::Ended { peer: self.peer, writer: self.writer.clone() };
        self.engine.notify(Command::Bridge(ended));
    }
}
