//! What holds memory, and how a budget is shared out among those.

const MIB: usize = 1 << 20;

/// Whose budget it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Broker,
    Sidecar,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Broker => "broker",
            Self::Sidecar => "sidecar",
        }
    }

    /// What the program takes with no load. A broker's includes its trace.
    pub(super) fn base_bytes(self) -> usize {
        match self {
            Self::Broker => 40 * MIB,
            Self::Sidecar => 16 * MIB,
        }
    }

    /// What a budget needs beside its messages, and how many of the largest it must have room
    /// for. One is copied on its way through, and others go the other way.
    fn needs(self) -> (usize, usize) {
        match self {
            Self::Broker => (64 * MIB, 12),
            Self::Sidecar => (24 * MIB, 3),
        }
    }

    /// The least budget for bodies of this size.
    pub fn least_budget(self, max_body_bytes: usize) -> usize {
        let (fixed, copies) = self.needs();
        fixed + copies * max_body_bytes
    }

    pub(super) fn largest_message(self, limit: usize) -> usize {
        let (fixed, copies) = self.needs();
        // With room for all that goes around a body.
        limit.saturating_sub(fixed) / copies + 2 * MIB
    }
}

/// What memory is held for. The first five last for as long as what they stand for. The others
/// hold messages on their way, and share what those leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Holder {
    /// Connections, streams and subscriptions.
    Clients,
    /// Connections that have yet to make a call that is let in.
    Strangers,
    /// Queues, and the index of their backlogs.
    Queues,
    /// Idempotency keys, resend records and the outcomes of commits.
    Repeats,
    /// What is on its way to other brokers.
    Bridges,
    /// What clients have sent ahead on streams that are held back.
    Unread,
    /// Messages, from when they are read until they are confirmed.
    Publishing,
    /// All other requests. They have an allowance of their own, so that draining always works.
    Requests,
    /// Deliveries and answers that a client has yet to read, and subscribers' buffers.
    Deliveries,
    /// Messages at their home that wait for room, for the log or for their fan-out.
    Storing,
    /// What has been read from the log, or lately written to it.
    Cache,
    /// Replies that are kept for their requesters.
    Replies,
}

impl Holder {
    pub const ALL: [Self; 12] = [
        Self::Clients,
        Self::Strangers,
        Self::Queues,
        Self::Repeats,
        Self::Bridges,
        Self::Unread,
        Self::Publishing,
        Self::Requests,
        Self::Deliveries,
        Self::Storing,
        Self::Cache,
        Self::Replies,
    ];
    pub(super) const LASTING: usize = 5;

    /// As in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Clients => "clients",
            Self::Strangers => "strangers",
            Self::Queues => "queues",
            Self::Repeats => "repeats",
            Self::Bridges => "bridges",
            Self::Unread => "unread",
            Self::Publishing => "publishing",
            Self::Requests => "requests",
            Self::Deliveries => "deliveries",
            Self::Storing => "storing",
            Self::Cache => "cache",
            Self::Replies => "replies",
        }
    }

    /// The percentage that it may have, and the most that would be of any use. For a holder that
    /// lasts, it is of the budget. For another, it is of what those leave.
    pub(super) fn share(self) -> (usize, usize) {
        match self {
            Self::Clients => (50, usize::MAX),
            Self::Strangers => (10, usize::MAX),
            Self::Queues | Self::Repeats => (45, usize::MAX),
            Self::Bridges => (25, usize::MAX),
            Self::Unread => (22, usize::MAX),
            Self::Publishing => (20, 1_024 * MIB),
            Self::Requests => (4, 256 * MIB),
            Self::Deliveries => (18, 1_024 * MIB),
            Self::Storing => (12, 192 * MIB),
            Self::Cache => (8, 64 * MIB),
            Self::Replies => (7, 64 * MIB),
        }
    }
}

/// Tells apart those who share a holder's allowance, such as destinations.
pub type User = u64;

/// A budget, now.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub limit: usize,
    /// What the system says that the process has. Zero if that is unknown.
    pub resident: usize,
    /// Each holder, with what it holds and what it may.
    pub holders: Vec<(Holder, usize, usize)>,
    /// Requests and deliveries that wait for room.
    pub waiting: usize,
    /// How many connections, streams and requests have been refused for want of room.
    pub refusals: u64,
}
