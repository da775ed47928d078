//! A connection's one Produce stream, and who waits for each message on it.

use std::collections::BTreeMap;

use prost::Message as _;
use spanmq_api::{
    Error, Reason,
    budget::{Budget, Holder, Reserved, user_named},
    v1::{Message, OpenProducer, ProduceRequest, ProduceResponse},
};

use super::{
    link::{Link, Requests, ended_early, is_passing},
    promise::Promise,
    protocol::Protocol,
};

/// A connection is not read while this much is unconfirmed.
const WINDOW_BYTES: usize = 2 << 20;
/// While memory is short.
const SMALL_WINDOW_BYTES: usize = 32 << 10;
/// What a message takes beside its bytes, until it has an outcome.
pub const MESSAGE_OVERHEAD_BYTES: usize = 512;

pub struct Sending<P: Protocol> {
    stream: Option<Requests<ProduceRequest>>,
    unsent: Vec<Message>,
    unsent_bytes: usize,
    /// By their place in the stream, each with its size and whether it is transient.
    unconfirmed: BTreeMap<u64, (Promise<P>, usize, bool)>,
    unconfirmed_bytes: usize,
    /// How much wider the window is, for a home that is far.
    extra_bytes: usize,
    next_index: u64,
    /// These end once nothing is unconfirmed.
    after_all: Vec<Promise<P>>,
}

impl<P: Protocol> Default for Sending<P> {
    fn default() -> Self {
        let (stream, unsent, unsent_bytes, unconfirmed, unconfirmed_bytes, next_index, after_all) =
            Default::default();
        Self {
            stream,
            unsent,
            unsent_bytes,
            unconfirmed,
            unconfirmed_bytes,
            extra_bytes: 0,
            next_index,
            after_all,
        }
    }
}

impl<P: Protocol> Sending<P> {
    pub fn send(&mut self, message: Message, promise: Promise<P>) {
        let bytes = message.encoded_len() + MESSAGE_OVERHEAD_BYTES;
        self.unconfirmed.insert(self.next_index, (promise, bytes, message.transient));
        self.next_index += 1;
        self.unconfirmed_bytes += bytes;
        self.unsent_bytes += bytes;
        self.unsent.push(message);
    }

    pub fn is_idle(&self) -> bool {
        self.unconfirmed.is_empty()
    }

    pub fn has_room(&self, budget: &Budget) -> bool {
        self.unconfirmed_bytes < SMALL_WINDOW_BYTES
            || self.unconfirmed_bytes < WINDOW_BYTES + self.extra_bytes
                && !budget.is_pressed(Holder::Publishing)
    }

    pub fn after_all(&mut self, promise: Promise<P>) {
        self.after_all.push(promise);
        self.end_waiters();
    }

    fn end_waiters(&mut self) {
        if self.is_idle() {
            self.after_all.drain(..).for_each(|promise| promise.end(Ok(())));
        }
    }

    /// Opens the stream, if need be. That puts the client in the list of clients, also if it sends
    /// only in transactions.
    pub fn open(&mut self, link: &mut Link<P>) {
        if self.stream.is_none() {
            self.stream = link.open_producer().map_err(|error| self.fail_all(&error)).ok();
            let (protocol, client_id) = (P::NAME.into(), link.client_id.clone());
            let open = Some(OpenProducer { protocol, client_id, ..Default::default() });
            if let Some(to) = &self.stream {
                let _ = to.send(link.access.small(ProduceRequest { open, ..Default::default() }));
            }
        }
    }

    /// Passes on what has gathered, as one request.
    pub fn flush(&mut self, link: &mut Link<P>) {
        let Some(first) = self.unsent.first() else { return };
        let (user, bytes) =
            (user_named(&first.destination), std::mem::take(&mut self.unsent_bytes));
        let memory = link.access.port.budget.charge(Holder::Publishing, Some(user), bytes);
        let value =
            ProduceRequest { messages: std::mem::take(&mut self.unsent), ..Default::default() };
        self.open(link);
        self.stream
            .iter()
            .zip([Reserved { value, memory }])
            .for_each(|(to, request)| _ = to.send(request));
    }

    /// An error ends the connection, and leaves what is unconfirmed unanswered.
    pub fn produced(
        &mut self,
        response: Option<Result<ProduceResponse, Error>>,
    ) -> Result<(), Error> {
        let response = match response.ok_or_else(ended_early)? {
            Ok(response) => response,
            Err(error) if is_passing(&error) => return Err(error),
            Err(error) => {
                self.fail_all(&error);
                return Ok(());
            }
        };
        self.extra_bytes = self.extra_bytes.max(response.extra_window_bytes as usize);
        for outcome in response.outcomes {
            let Some((promise, bytes, is_transient)) = self.unconfirmed.remove(&outcome.index)
            else {
                continue;
            };
            self.unconfirmed_bytes -= bytes;
            // A message that is not persistent may be lost in a failure.
            let may_be_lost = is_transient && !promise.is_awaited();
            let refusal = outcome.refusal.map(Error::from);
            let refusal =
                refusal.filter(|it| !may_be_lost || it.reason() != Reason::OutcomeUnknown);
            promise.end(refusal.map_or(Ok(()), |it| Err(it.into())));
        }
        self.end_waiters();
        response.quit.map_or(Ok(()), |quit| Err(Error::new(Reason::Quit, quit.reason)))
    }

    /// A stream that ends with a refusal has taken nothing that has no outcome.
    fn fail_all(&mut self, error: &Error) {
        let Self { unconfirmed, after_all, .. } = std::mem::take(self);
        unconfirmed.into_values().for_each(|(promise, ..)| promise.end(Err(error.clone().into())));
        after_all.into_iter().for_each(|promise| promise.end(Ok(())));
    }
}
