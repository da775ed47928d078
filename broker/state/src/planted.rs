//! Broken promises, for the simulator and `make chaos-planted` to show that their checkers catch
//! them. Outside the tests, none can be turned on without the feature `planted-faults`.

use std::{env, sync::LazyLock};

/// `SPANMQ_PLANTED_FAULT` names one with dashes, as in `confirm-before-sync`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Planted {
    /// A home confirms a message before its log has committed it.
    ConfirmBeforeSync,
    /// A home takes a resent message for a new one.
    NoResendRecords,
    /// A waiting pull is not declared again after the home's restart.
    ForgottenPull,
    /// A consumer gets a key's next message before it has settled the one before.
    NoKeyWindow,
    /// All that a vanished consumer held is charged a failure.
    ChargeAll,
    /// A delayed message goes out at once.
    NoDelay,
    /// A consumer gets what its selector does not match.
    NoSelector,
    /// A standby gets messages beside the active exclusive consumer.
    NoExclusive,
    /// An expired message is dropped.
    LostExpired,
    /// A message that has failed for good is dropped.
    LostDeadLetter,
    /// A redriven message is dropped.
    LostRedrive,
}

#[cfg(feature = "testing")]
thread_local! {
    /// For the brokers that a simulation runs on this thread.
    pub static SIMULATED: std::cell::Cell<Option<Planted>> = const { std::cell::Cell::new(None) };
}

impl Planted {
    #[inline]
    pub fn is_on(self) -> bool {
        static CHOSEN: LazyLock<String> =
            LazyLock::new(|| env::var("SPANMQ_PLANTED_FAULT").unwrap_or_default().replace('-', ""));
        #[cfg(feature = "testing")]
        if SIMULATED.get() == Some(self) {
            return true;
        }
        cfg!(feature = "planted-faults") && CHOSEN.eq_ignore_ascii_case(&format!("{self:?}"))
    }
}
