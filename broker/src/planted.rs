//! Broken promises, for `make chaos-planted` to show that its checker catches them. Without the
//! feature `planted-faults`, none can be turned on.

use std::{env, sync::LazyLock};

#[derive(Clone, Copy)]
pub enum Planted {
    /// A home confirms a message before its log has committed it.
    ConfirmBeforeSync,
    /// A home takes a resent message for a new one.
    NoResendRecords,
    /// A waiting pull is not declared again after the home's restart.
    ForgottenPull,
}

impl Planted {
    #[inline]
    pub fn is_on(self) -> bool {
        static CHOSEN: LazyLock<String> =
            LazyLock::new(|| env::var("SPANMQ_PLANTED_FAULT").unwrap_or_default());
        let name = match self {
            Self::ConfirmBeforeSync => "confirm-before-sync",
            Self::NoResendRecords => "no-resend-records",
            Self::ForgottenPull => "forgotten-pull",
        };
        cfg!(feature = "planted-faults") && *CHOSEN == name
    }
}
