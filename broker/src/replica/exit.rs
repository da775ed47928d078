//! Why a process ceases to be what it was: a lone broker, a member, or a replica that waits.

use spanmq_engine::Fatal;
use spanmq_store::StoreError;

use super::decide::Transition;

pub enum Exit {
    Stopped,
    Transition(Transition),
    Damaged(String),
    Failed(String),
}

impl From<StoreError> for Exit {
    fn from(error: StoreError) -> Self {
        if error.is_damage() {
            Self::Damaged(error.to_string())
        } else {
            Self::Failed(error.to_string())
        }
    }
}

impl From<Fatal> for Exit {
    fn from(fatal: Fatal) -> Self {
        match fatal {
            Fatal::Store(error) => error.into(),
            other => Self::Failed(other.to_string()),
        }
    }
}
