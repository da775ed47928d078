//! Polls a task again at once when it has woken itself. Through the runtime it would wait behind
//! other tasks, and wake another thread for nothing.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::task::AtomicWaker;

/// After so many polls in a row, other tasks have their turn.
const MOST_POLLS: usize = 3;
const IDLE: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;

#[derive(Default)]
struct Signal {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, SeqCst) == IDLE {
            self.task.wake();
        }
    }
}

pub fn poll_with_reruns(
    mut poll: impl FnMut(&mut Context) -> Poll<()>,
) -> impl Future<Output = ()> {
    let signal = Arc::new(Signal::default());
    let waker = Waker::from(signal.clone());
    poll_fn(move |task| {
        signal.task.register(task.waker());
        for _ in 0..MOST_POLLS {
            signal.state.store(POLLING, SeqCst);
            let polled = poll(&mut Context::from_waker(&waker));
            if polled.is_ready()
                || signal.state.compare_exchange(POLLING, IDLE, SeqCst, SeqCst).is_ok()
            {
                return polled;
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    })
}
