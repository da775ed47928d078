//! The client at the other end: its sessions, and what is written to it. Each file beside this one
//! gives [`Peer`] one more job.

mod handles;
mod transfers;

use bytes::Bytes;
use foldhash::HashMap;
use spanmq_api::budget::{Budget, Holder, Reservation};
use spanmq_front::jms::ReadCollection;

use crate::{
    codec::{
        Begin, Encode, Outcome, SettleMode,
        descriptors::{BEGIN, DISPOSITION, END},
        replies::{self, TransferHead},
    },
    failure::{FRAME_SIZE_TOO_SMALL, FRAMING_ERROR, Failure, ILLEGAL_STATE},
    protocol::{LinkId, SessionId},
};

/// On one connection, as are the links.
pub const MAX_SESSIONS: u16 = 4_096;
const MAX_LINKS: u32 = 10_000;
/// The least that a peer must take.
pub const MIN_FRAME_BYTES: usize = 512;
/// Links have credit, so a session need not hold anything back.
const WINDOW: u32 = i32::MAX as u32;
const SESSION_BYTES: usize = 512;

/// The answer to an attach.
pub struct Reply {
    name: String,
    /// The client's role.
    receives: bool,
    settle_mode: SettleMode,
    settles_second: bool,
    clients_end: Vec<u8>,
    /// The encoded source or target. Empty refuses the link.
    pub our_end: Vec<u8>,
    pub max_message_bytes: Option<u64>,
}

enum Phase {
    Attaching(Box<Reply>),
    Attached,
    /// It has been sent a detach, and frames for it are ignored until it answers.
    Refused,
    /// With the `closed` of the client's detach. `None` if it goes with its session.
    Detaching(Option<bool>),
}

struct Handle {
    id: LinkId,
    phase: Phase,
    _memory: Reservation,
}

struct Session {
    id: SessionId,
    handles: HashMap<u32, Handle>,
    /// These count frames.
    next_incoming_id: u32,
    next_outgoing_id: u32,
    /// How many more the client takes.
    window: u32,
    next_delivery_id: u32,
    /// The rest of a delivery that the window has cut off.
    unfinished: Option<(TransferHead, Bytes)>,
    is_ending: bool,
    _memory: Reservation,
}

pub struct Peer {
    pub output: Vec<u8>,
    /// The wall clock, as of this turn.
    pub now_ms: u64,
    pub max_frame_bytes: usize,
    /// It has asked that its container ID be unique, as JMS clients do.
    pub is_jms: bool,
    /// Stands for it as the sender of its messages.
    pub sender: u64,
    pub read_collection: ReadCollection,
    /// Our channels and handles are the same as the client's.
    sessions: HashMap<u16, Session>,
    links: u32,
    serial: u64,
    unfinished_bytes: usize,
    /// Consecutive deliveries that are yet to be told as accepted.
    accepted: Option<(u16, u32, u32)>,
    has_left_out_a_frame: bool,
}

impl Peer {
    pub fn new(now_ms: u64, read_collection: ReadCollection) -> Self {
        Self {
            output: Vec::new(),
            now_ms,
            max_frame_bytes: MIN_FRAME_BYTES,
            is_jms: false,
            sender: fastrand::u64(1..),
            read_collection,
            sessions: HashMap::default(),
            links: 0,
            serial: 0,
            unfinished_bytes: 0,
            accepted: None,
            has_left_out_a_frame: false,
        }
    }

    pub fn frame(&mut self, channel: u16, descriptor: u64, fields: &[&dyn Encode]) {
        self.write_accepted();
        let start = self.output.len();
        replies::frame(&mut self.output, channel, descriptor, fields);
        if self.output.len() - start > self.max_frame_bytes {
            self.output.truncate(start);
            self.has_left_out_a_frame = true;
        }
    }

    fn write_accepted(&mut self) {
        if let Some((channel, first, last)) = self.accepted.take() {
            let fields: [&dyn Encode; _] = [&true, &first, &last, &true, &Outcome::Accepted];
            replies::frame(&mut self.output, channel, DISPOSITION, &fields);
        }
    }

    pub fn flush(&mut self) -> Result<(), Failure> {
        self.write_accepted();
        if std::mem::take(&mut self.has_left_out_a_frame) {
            let why = format!("its answer is over the max-frame-size of {}", self.max_frame_bytes);
            return Err(Failure::breach(FRAME_SIZE_TOO_SMALL, why));
        }
        Ok(())
    }

    pub fn memory_bytes(&self) -> usize {
        self.unfinished_bytes
    }

    pub fn begin(&mut self, channel: u16, begin: &Begin, budget: &Budget) -> Result<(), Failure> {
        if channel >= MAX_SESSIONS {
            let why = format!("its channel is {channel}, and the limit is {MAX_SESSIONS} sessions");
            return Err(Failure::breach(FRAMING_ERROR, why));
        }
        if begin.is_reply || self.sessions.contains_key(&channel) {
            return Err(Failure::breach(ILLEGAL_STATE, "it begins a session that is not new"));
        }
        self.serial += 1;
        let session = Session {
            _memory: budget.admit(Holder::Clients, SESSION_BYTES, "another session")?,
            id: SessionId { channel, serial: self.serial },
            handles: HashMap::default(),
            next_incoming_id: begin.next_outgoing_id,
            next_outgoing_id: 0,
            window: begin.incoming_window,
            next_delivery_id: 0,
            unfinished: None,
            is_ending: false,
        };
        self.sessions.insert(channel, session);
        self.frame(channel, BEGIN, &[&channel, &0_u32, &WINDOW, &WINDOW, &(MAX_LINKS - 1)]);
        Ok(())
    }

    fn session_on(&mut self, channel: u16) -> Result<&mut Session, Failure> {
        let session = self.sessions.get_mut(&channel).filter(|it| !it.is_ending);
        session.ok_or_else(|| Failure::breach(ILLEGAL_STATE, "its channel has no session"))
    }

    pub fn session_id(&mut self, channel: u16) -> Result<SessionId, Failure> {
        self.session_on(channel).map(|it| it.id)
    }

    fn has(&self, id: SessionId) -> bool {
        self.sessions.get(&id.channel).is_some_and(|it| it.id == id)
    }

    /// Whether the client has given up this channel or handle, and has yet to hear so.
    pub fn is_going(&self, channel: u16, handle: Option<u32>) -> bool {
        self.sessions.get(&channel).is_some_and(|session| match handle {
            None => session.is_ending,
            Some(handle) => (session.handles.get(&handle))
                .is_some_and(|it| matches!(it.phase, Phase::Detaching(_))),
        })
    }

    /// Gives the links that are to be detached first. It is answered once they have been.
    pub fn end(&mut self, channel: u16) -> Result<Vec<LinkId>, Failure> {
        let session = self.session_on(channel)?;
        session.is_ending = true;
        let links = Vec::from_iter(session.handles.values().map(|it| it.id));
        self.end_if_empty(channel);
        Ok(links)
    }

    fn end_if_empty(&mut self, channel: u16) {
        if self.sessions.get(&channel).is_some_and(|it| it.is_ending && it.handles.is_empty()) {
            self.sessions.remove(&channel);
            self.frame(channel, END, &[]);
        }
    }

    pub fn links(&self) -> Vec<LinkId> {
        self.sessions.values().flat_map(|it| it.handles.values()).map(|it| it.id).collect()
    }

    pub fn has_links(&self) -> bool {
        self.links > 0
    }
}
