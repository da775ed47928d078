//! What the socket's loop asks of a protocol's state machine. Any error ends the connection.

use std::time::Duration;

use spanmq_api::Error;

use super::{
    frames::Frames,
    link::{Event, Link},
    promise::Outcome,
    protocol::Protocol,
};

pub trait Translator: Send {
    type Protocol: Protocol;

    /// Its way to the backend, and the bytes for its client. It only ever appends to those.
    fn ends(&mut self) -> (&mut Link<Self::Protocol>, &mut Vec<u8>);

    /// Tells it the wall clock, before each turn.
    fn set_time(&mut self, now_ms: u64);

    /// False while the client's next frames must wait.
    fn is_ready(&self) -> bool;

    fn take_frame(&mut self, frames: &mut Frames) -> Result<Taken, Error>;

    fn event(&mut self, event: Event<Self::Protocol>) -> Result<(), Error>;

    /// All the parts of a promise have ended.
    fn answer(&mut self, outcome: Outcome<Self::Protocol>) -> Result<(), Error>;

    /// Ends a turn: acts on what is overdue, and passes on what has gathered.
    fn flush(&mut self) -> Result<(), Error>;

    /// When it next needs a turn, on the wall clock.
    fn deadline_ms(&self) -> Option<u64> {
        None
    }

    /// `None` until the client has greeted.
    fn pace(&self) -> Option<Pace>;

    /// Writes something that shows that the connection is alive.
    fn keep_alive(&mut self) {}

    /// What it takes beside its streams and its output.
    fn memory_bytes(&self) -> usize;

    /// No more frames will be taken. With no error, the client has gone or said goodbye.
    fn leave(&mut self, why: Option<&Error>);

    /// After [`Self::leave`] it has turns until this is true, for a few seconds at most.
    fn is_done(&self) -> bool;

    /// Writes its last words to a client that is sent away.
    fn send_away(&mut self, why: Error);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Taken {
    /// No whole frame has come.
    Nothing,
    Frame,
    /// The client's last frame.
    Goodbye,
}

/// What a client and a server have agreed, to notice a dead connection.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// A client that is silent for this long counts as gone.
    pub max_silence: Option<Duration>,
    /// How long the server may write nothing.
    pub keep_alive: Option<Duration>,
}
