//! The responses that a connection has taken, and whose bytes are not yet all in its socket. The
//! backend sends more only once it hears of them, so a client that does not read holds few.

use std::{mem::take, sync::Arc};

use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use spanmq_api::Error;

use crate::backend::{Messages, Outgoing};

type OnWritten = Box<dyn FnMut(u64) + Send>;
/// Whom to tell, and the response's cost.
type Taken = (Arc<Mutex<OnWritten>>, u64);

#[derive(Clone, Default)]
pub struct Unflushed(Arc<Mutex<Vec<Taken>>>);

impl Unflushed {
    /// Notes each of a consumer's responses as it is taken.
    pub fn watch(
        &self,
        responses: impl Stream<Item = Result<Outgoing, Error>> + Send + 'static,
        on_written: OnWritten,
    ) -> Messages<Outgoing> {
        let (all, on_written) = (self.0.clone(), Arc::new(Mutex::new(on_written)));
        responses.inspect_ok(move |it| all.lock().push((on_written.clone(), it.cost))).boxed()
    }

    /// All the output is in the socket.
    pub fn report(&self) {
        let all = take(&mut *self.0.lock());
        all.into_iter().for_each(|(on_written, cost)| on_written.lock()(cost));
    }
}
