//! The side of a bridge that the engine's task writes to: a queue of packets, sent as frames.

use std::{
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use spanmq_api::internal::v1::{Frame, Greeting, Packet};
use spanmq_engine::{BridgeQueue, BrokerId, QueueCaps};
use spanmq_front::OnWake;
use tokio::{
    sync::oneshot,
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
    state: Mutex<State>,
    pub closed: CancellationToken,
}

struct State {
    queue: BridgeQueue,
    stopwatch: Stopwatch,
    /// Set while the stream of frames has nothing to give.
    waiting: Option<Waker>,
}

impl BridgeWriter {
    pub fn new(is_far: bool) -> Arc<Self> {
        let (queue, stopwatch) = (BridgeQueue::new(is_far), Stopwatch::new(Instant::now()));
        let state = State { queue, stopwatch, waiting: None }.into();
        Arc::new(Self { is_far, state, closed: CancellationToken::new() })
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.waiting.take().into_iter().for_each(Waker::wake);
        change(&mut state)
    }

    pub fn push(&self, packet: Packet, caps: QueueCaps) {
        self.change(|state| state.queue.push(packet, caps));
    }

    /// Takes the stamps of a frame that has come, and gives the round trip if they measure it.
    pub fn measure(&self, frame: &Frame) -> Option<u32> {
        (frame.stamp_us != 0).then(|| self.change(|it| it.stopwatch.hear(frame, Instant::now())))?
    }

    /// The frames to write: a greeting, then packets and heartbeats until the writer closes.
    pub fn frames(self: Arc<Self>, greeting: Greeting) -> impl Stream<Item = Frame> + Send {
        let (closed, mut beats) =
            (OnWake::new(self.closed.clone().cancelled_owned()), heartbeats());
        let rest = stream::poll_fn(move |cx| {
            let State { queue, stopwatch, waiting } = &mut *self.state.lock();
            let mut frame = Frame { packets: queue.take_frame(), ..Frame::default() };
            if frame.packets.is_empty() && !stopwatch.owes_echo && beats.poll_tick(cx).is_pending()
            {
                *waiting = Some(cx.waker().clone());
                return Poll::Pending;
            }
            stopwatch.stamp(&mut frame, Instant::now());
            Poll::Ready(Some(frame))
        });
        let first = Frame { greeting: Some(greeting), ..Frame::default() };
        stream::iter([first]).chain(rest.take_until(closed))
    }
}

/// Ticks at the pace of heartbeats.
pub fn heartbeats() -> Interval {
    let mut beats = interval(HEARTBEAT);
    // A broker that was itself stopped must not count that time against its peer.
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    beats
}
