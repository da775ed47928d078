//! Polls a part of a task only when that part has been woken. A busy task would otherwise take the
//! locks of all its other parts, such as stop signals and timers, for each message.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::{FutureExt, future::BoxFuture};

/// Stands before one part of a task.
#[derive(Default)]
pub struct Gate(Option<Arc<Signal>>);

/// A future behind a [`Gate`].
pub struct OnWake<'a>(BoxFuture<'a, ()>, Gate);

struct Signal {
    is_woken: AtomicBool,
    task: Waker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        self.task.wake_by_ref();
    }
}

impl Gate {
    /// Has the next poll go through.
    pub fn open(&mut self) {
        self.0.iter().for_each(|signal| signal.is_woken.store(true, SeqCst));
    }

    pub fn poll<T>(
        &mut self,
        cx: &mut Context,
        part: impl FnOnce(&mut Context) -> Poll<T>,
    ) -> Poll<T> {
        match self.waker(cx.waker()) {
            Some(waker) => part(&mut Context::from_waker(&waker)),
            None => Poll::Pending,
        }
    }

    /// `None` if the part has not been woken.
    fn waker(&mut self, task: &Waker) -> Option<Waker> {
        let signal = match self.0.as_ref().filter(|signal| signal.task.will_wake(task)) {
            Some(signal) if !signal.is_woken.load(SeqCst) => return None,
            Some(signal) => {
                signal.is_woken.store(false, SeqCst);
                signal
            }
            None => self.0.insert(Signal { is_woken: false.into(), task: task.clone() }.into()),
        };
        Some(signal.clone().into())
    }
}

impl<'a> OnWake<'a> {
    pub fn new(future: impl Future<Output = ()> + Send + 'a) -> Self {
        Self(future.boxed(), Gate::default())
    }
}

impl Future for OnWake<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<()> {
        let Self(future, gate) = &mut *self;
        gate.poll(cx, |cx| future.poll_unpin(cx))
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, sync::atomic::AtomicUsize};

    use futures::{channel::oneshot, poll};

    use super::*;

    #[tokio::test]
    async fn it_is_polled_once_until_it_is_woken_and_follows_its_task() {
        let ((sender, mut receiver), polls) = (oneshot::channel(), Arc::new(AtomicUsize::new(0)));
        let counted = polls.clone();
        let mut future = OnWake::new(poll_fn(move |cx| {
            counted.fetch_add(1, SeqCst);
            receiver.poll_unpin(cx).map(Result::unwrap)
        }));
        assert!(poll!(&mut future).is_pending());
        let waiting = tokio::spawn(async move {
            for _ in 0..3 {
                assert!(poll!(&mut future).is_pending());
            }
            sender.send(()).unwrap();
            future.await;
            polls.load(SeqCst)
        });
        assert_eq!(waiting.await.unwrap(), 3);
    }
}
