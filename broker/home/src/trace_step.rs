//! The steps that `spanmq trace` shows.

/// Something that happens to a message at one broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceStep {
    Published,
    Refused,
    Forwarded,
    Received,
    Stored,
    Posted,
    /// Of a topic message that no durable subscription wants, a home logs only the number.
    Numbered,
    Duplicate,
    Late,
    Unwanted,
    Delivered,
    /// One copy for all of a pod's subscribers.
    HandedToSidecar,
    Acknowledged,
    Released,
    TakenBack,
    Nacked,
    TimedOut,
    Abandoned,
    Suspected,
    Rejected,
    DeadLettered,
    Redriven,
    Expired,
    ExpiredAndDropped,
    LetterDropped,
    Purged,
    Deleted,
    Removed,
    Moved,
    MovedToQueue,
    Unretained,
    Dropped,
}

impl TraceStep {
    /// Its event in the API, and the detail that tells it from others of that event.
    pub fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Published => ("published", ""),
            Self::Refused => ("refused", "its producer was told why"),
            Self::Forwarded => ("forwarded", ""),
            Self::Received => ("received", ""),
            Self::Stored => ("stored", ""),
            Self::Posted => ("stored", "in the outbox"),
            Self::Numbered => ("stored", "only its number, as there is no durable subscription"),
            Self::Duplicate => ("duplicate", "a resend or a repeated idempotency key, dropped"),
            Self::Late => ("duplicate", "it came after a later one, so live subscribers got a Gap"),
            Self::Unwanted => ("unwanted", "it was sent to no live subscriber"),
            Self::Delivered => ("delivered", ""),
            Self::HandedToSidecar => ("delivered", "to a sidecar, for its pod's subscribers"),
            Self::Acknowledged => ("acknowledged", ""),
            Self::Released => ("returned", "handed back"),
            Self::TakenBack => ("returned", "an administrator released it"),
            Self::Nacked => ("returned", "nacked"),
            Self::TimedOut => ("returned", "not acknowledged within ackTimeout, or its hold time"),
            Self::Abandoned => ("returned", "its consumer was lost"),
            Self::Suspected => ("returned", "it was lost with others, and goes out alone next"),
            Self::Rejected => ("returned", "rejected"),
            Self::DeadLettered => ("dead-lettered", ""),
            Self::Redriven => ("redriven", ""),
            Self::Expired => ("expired", "its ttl ran out"),
            Self::ExpiredAndDropped => ("expired", "its ttl ran out, and it was dropped"),
            Self::LetterDropped => {
                ("dropped", "expired messages are kept for 7 days, within a tenth of the disk")
            }
            Self::Purged => ("purged", ""),
            Self::Deleted => ("purged", "its queue or subscription was deleted"),
            Self::Removed => ("removed", "by an administrator"),
            Self::MovedToQueue => ("moved", "to another queue, by an administrator"),
            Self::Moved => ("moved", "to its destination's new home"),
            Self::Unretained => ("dropped", "the rule that retained it was changed or taken out"),
            Self::Dropped => ("dropped", "for room, as whenFull is DropOldest"),
        }
    }
}
