//! Locks that outlive a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No code of the application runs under these locks, so a poisoned one is still sound.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
