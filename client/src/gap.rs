//! The notice that stands in for live messages which may be missing.

use spanmq_api::v1;

/// A notice that a live subscriber may have missed messages.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// For programs.
    pub reason: GapReason,
    /// For people.
    pub detail: String,
}

/// Why messages may be missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GapReason {
    /// The subscriber fell behind for longer than the destination's `slowAfter`.
    Slow,
    /// Another broker restarted, left, or was out of reach.
    Network,
    /// A message came after a later one from its producer, and was dropped.
    Late,
    /// This client lost its connection. It is subscribed again by the time this is received.
    Reconnected,
    /// Messages were no longer retained by the time that a reader came to them.
    Retention,
    /// A reason that this build does not know.
    Other,
}

impl GapReason {
    /// The name in the gRPC API, without its prefix: `SLOW`, `NETWORK` and so on.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Slow => "SLOW",
            Self::Network => "NETWORK",
            Self::Late => "LATE",
            Self::Reconnected => "RECONNECTED",
            Self::Retention => "RETENTION",
            Self::Other => "OTHER",
        }
    }
}

impl Gap {
    pub(crate) fn from_wire(gap: v1::Gap) -> Self {
        let reason = match gap.reason() {
            v1::GapReason::Slow => GapReason::Slow,
            v1::GapReason::Network => GapReason::Network,
            v1::GapReason::Late => GapReason::Late,
            v1::GapReason::Reconnected => GapReason::Reconnected,
            v1::GapReason::Retention => GapReason::Retention,
            v1::GapReason::Unspecified => GapReason::Other,
        };
        Self { reason, detail: gap.detail }
    }
}
