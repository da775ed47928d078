//! Reads the frames of one bridge, and notices when they stop.

use std::sync::Arc;

use spanmq_api::internal::v1::{Frame, Greeting};
use spanmq_engine::{BrokerId, Input, slack_ms};
use spanmq_front::OnWake;
use spanmq_tls::Identity;
use tokio::sync::oneshot;

use super::codec::Inbound;
use crate::inbox::{Bridge, BridgeCommand, BridgeWriter, Command, EngineHandle, heartbeats};

pub const NOT_SERVING: &str = "it is starting, or is a replica that does not lead";

/// A bridge is down when this many heartbeat times pass with no frame, and more between sites.
const SILENT_BEATS: u32 = 4;
/// Stands for the round trip to another site, until that has been measured.
const ASSUMED_ROUND_TRIP_US: u32 = 300_000;
/// A round trip is news only if it has changed by this much, and by an eighth.
const NEWS_US: u32 = 200;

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

    fn most_silent_beats(&self, round_trip_us: u32) -> u32 {
        let round_trip_ms = if self.writer.is_far { u64::from(round_trip_us) / 1_000 } else { 0 };
        SILENT_BEATS + (slack_ms(round_trip_ms) as u32 + 500) / 1_000
    }

    /// Passes packets to the engine until the bridge ends or falls silent.
    pub async fn read(self, mut inbound: Inbound) {
        let (mut beats, mut silent_beats) = (heartbeats(), 0);
        let mut closed = OnWake::new(self.writer.closed.cancelled());
        let (mut most_beats, mut told_us) = (self.most_silent_beats(ASSUMED_ROUND_TRIP_US), None);
        while silent_beats < most_beats {
            tokio::select! {
                biased;
                () = &mut closed => return,
                frame = inbound.message::<Frame>() => {
                    let Ok(Some(frame)) = frame else { return };
                    silent_beats = 0;
                    if let Some(us) = self.writer.measure(&frame)
                        && told_us.is_none_or(|told| us.abs_diff(told) >= NEWS_US.max(told / 8))
                    {
                        (most_beats, told_us) = (self.most_silent_beats(us), Some(us));
                        let input = Input::RoundTrip { peer: self.peer, us };
                        self.engine.send(Command::Input(input)).await;
                    }
                    if !frame.packets.is_empty() {
                        let input = Input::Packets { bridge: self.peer, packets: frame.packets };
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
