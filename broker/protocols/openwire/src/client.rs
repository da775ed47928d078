//! Who a connection's client is, and what is written to it.

use std::collections::VecDeque;

use foldhash::HashSet;
use spanmq_front::{jms::ReadCollection, session::Outcome};

use super::{
    codec::{ConsumerKey, JmsDestination, JmsMessage, Replies},
    protocol::OpenWire,
};

/// A client looks through all that it has been told of, at each send to one.
const MAX_ANNOUNCED: usize = 4_096;
const ANNOUNCED_BYTES: usize = 256;

pub struct Client {
    /// The ID of its JMS connection. Empty until it has been let in.
    pub connection: String,
    /// It has a `failover:` transport.
    pub reconnects: bool,
    pub has_reconnected: bool,
    /// Its next commands wait until it is known whether it may be here.
    pub is_paused: bool,
    pub has_left: bool,
    /// The wall clock, as of this turn.
    pub now_ms: u64,
    pub replies: Replies,
    pub read_collection: ReadCollection,
    /// The consumer by which it hears of temporary destinations.
    pub advisories: Option<ConsumerKey>,
    announced: HashSet<JmsDestination>,
    /// The same, oldest first.
    announcements: VecDeque<JmsDestination>,
    last_dispatch: i64,
}

impl Client {
    pub fn new(now_ms: u64, read_collection: ReadCollection) -> Self {
        Self {
            connection: String::new(),
            reconnects: false,
            has_reconnected: false,
            is_paused: false,
            has_left: false,
            now_ms,
            replies: Replies::default(),
            read_collection,
            advisories: None,
            announced: HashSet::default(),
            announcements: VecDeque::new(),
            // Above those of its earlier connections, which it may still name.
            last_dispatch: (now_ms << 12) as i64,
        }
    }

    /// It may try again, with another ID or password.
    pub fn refuse(&mut self) {
        self.connection.clear();
        self.is_paused = false;
    }

    pub fn answer(&mut self, (due, failure): Outcome<OpenWire>) {
        if self.has_left {
            return;
        }
        let failure = failure.as_ref().map(|it| it.throwable());
        due.response.into_iter().for_each(|command| self.replies.response(command, failure));
        due.window.iter().for_each(|(producer, bytes)| self.replies.producer_ack(producer, *bytes));
        let unheard = failure.filter(|_| due.response.is_none() || due.may_be_replayed);
        unheard.into_iter().for_each(|failure| self.replies.error(failure));
    }

    pub fn next_dispatch(&mut self) -> i64 {
        self.last_dispatch += 1;
        self.last_dispatch
    }

    pub fn dispatch(&mut self, to: ConsumerKey, message: Option<&JmsMessage>) {
        if let Some(reply_to) =
            message.and_then(|it| it.reply_to.as_ref()).filter(|it| it.is_temporary())
        {
            self.announce(reply_to);
        }
        self.replies.dispatch((&self.connection, to), message);
    }

    /// A client sends to another's temporary destination only once it has been told of it.
    pub fn announce(&mut self, temporary: &JmsDestination) {
        let is_own =
            temporary.name.strip_prefix(&self.connection).is_some_and(|rest| rest.starts_with(':'));
        let Some(to) = self.advisories.filter(|_| !is_own && !self.announced.contains(temporary))
        else {
            return;
        };
        self.replies.advisory((&self.connection, to), temporary, false);
        self.announced.insert(temporary.clone());
        self.announcements.push_back(temporary.clone());
        if self.announcements.len() > MAX_ANNOUNCED
            && let Some(oldest) = self.announcements.pop_front()
        {
            self.retract(&oldest);
        }
    }

    pub fn retract(&mut self, temporary: &JmsDestination) {
        if let Some(to) = self.advisories.filter(|_| self.announced.remove(temporary)) {
            self.replies.advisory((&self.connection, to), temporary, true);
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.announcements.len() * ANNOUNCED_BYTES
    }
}
