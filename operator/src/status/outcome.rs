//! What came of applying a spec, from which the conditions follow.

use spanmq_control::planner::PendingChange;

/// The reason and message of a condition.
#[derive(Clone, Debug, PartialEq)]
pub struct Cause(pub &'static str, pub String);

impl Cause {
    /// "WHAT: a, b", or `None` if there are no `names`.
    pub fn listing(reason: &'static str, what: &str, names: &[String]) -> Option<Self> {
        (!names.is_empty()).then(|| Self(reason, format!("{what}: {}", names.join(", "))))
    }

    pub fn connecting() -> Self {
        Self("Connecting", "not every broker reaches every other yet".into())
    }
}

/// How far the spec has been carried out.
pub enum Outcome {
    /// Not at all. Whatever was running has been left alone.
    Refused(Cause),
    /// Not at all, since a second cluster has yet to learn what to run.
    Joining(Cause),
    /// No further than it was, until a person takes the pause off.
    Paused,
    Applied(Outstanding),
}

/// What is not as an applied spec has it.
#[derive(Default)]
pub struct Outstanding {
    /// Brokers whose pods are not ready, or are being replaced.
    pub rolling: Vec<String>,
    /// Brokers that a rollout has yet to finish, among them those that only wait their turn.
    pub outdated: Vec<String>,
    /// A move or a removal.
    pub pending: Option<PendingChange>,
    /// Only another site holds it up.
    pub is_pending_elsewhere: bool,
    /// Something else that is on its way.
    pub awaited: Option<Cause>,
    /// A part of the spec that cannot be carried out, and does not hinder the rest.
    pub shortfall: Option<Cause>,
}
