//! What a leg's responses pass through: it can hold them back, and ends them if a close is overdue.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Poll, Waker, ready},
    time::Duration,
};

use futures::{Stream, StreamExt, future::BoxFuture, stream};
use parking_lot::Mutex;
use spanmq_api::Error;
use tokio::time::{Sleep, sleep};

use crate::backend::{Messages, Outgoing};

/// How long a consumer that has closed waits for its home.
const CLOSE_WITHIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Gate(Mutex<State>);

#[derive(Default)]
struct State {
    /// The responses stay with the backend, as for a client that does not read.
    is_paused: bool,
    overdue: Option<Pin<Box<Sleep>>>,
    waker: Option<Waker>,
}

enum Responses {
    Opening(BoxFuture<'static, Result<Messages<Outgoing>, Error>>),
    Open(Messages<Outgoing>),
    Ended,
}

impl Gate {
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.lock();
        change(&mut state);
        state.waker.take().into_iter().for_each(Waker::wake);
    }

    pub fn set_paused(&self, is_paused: bool) {
        if self.0.lock().is_paused != is_paused {
            self.change(|state| state.is_paused = is_paused);
        }
    }

    /// Gives the stream a while to end by itself.
    pub fn close(&self) {
        self.change(|state| {
            state.is_paused = false;
            state.overdue.get_or_insert_with(|| Box::pin(sleep(CLOSE_WITHIN)));
        });
    }

    /// The responses that `opening` gives. They end with an error or with `None`.
    pub fn pass(
        self: Arc<Self>,
        opening: BoxFuture<'static, Result<Messages<Outgoing>, Error>>,
    ) -> impl Stream<Item = Option<Result<Outgoing, Error>>> {
        let mut responses = Responses::Opening(opening);
        stream::poll_fn(move |cx| {
            let mut state = self.0.lock();
            state.waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
            let is_overdue =
                state.overdue.as_mut().is_some_and(|it| it.as_mut().poll(cx).is_ready());
            let is_paused = state.is_paused;
            drop(state);
            let next = loop {
                match &mut responses {
                    Responses::Ended => return Poll::Ready(None),
                    _ if is_overdue => break None,
                    _ if is_paused => return Poll::Pending,
                    Responses::Open(open) => break ready!(open.poll_next_unpin(cx)),
                    Responses::Opening(opening) => match ready!(opening.as_mut().poll(cx)) {
                        Ok(open) => responses = Responses::Open(open),
                        Err(error) => break Some(Err(error)),
                    },
                }
            };
            if !matches!(next, Some(Ok(_))) {
                responses = Responses::Ended;
            }
            Poll::Ready(Some(next))
        })
    }
}
