//! A connection's way to the [`Backend`](crate::Backend): its streams and calls, and the events that
//! they come back as.

use std::sync::Arc;

use futures::{
    FutureExt, Stream, StreamExt,
    channel::mpsc::{UnboundedSender, unbounded},
    future::{BoxFuture, join_all},
    stream::{self, BoxStream, SelectAll},
};
use spanmq_api::{
    Error, Reason,
    budget::{Holder, Reservation, Reserved},
    unavailable,
    v1::{ConsumeRequest, ConsumeResponse, Message, ProduceRequest, ProduceResponse, Subscribe},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;

use super::{
    gate::Gate,
    promise::{Outcome, Promise},
    protocol::Protocol,
    unflushed::Unflushed,
};
use crate::{
    backend::{Bearer, Caller, Deliveries, Login, Messages, Outgoing, STREAM_BYTES},
    call::{Call, Reply},
    port::Port,
    unpack::{Format, in_format},
};

/// What a stream of a lean protocol takes, from the port to its home.
const LEAN_STREAM_BYTES: usize = 2 << 10;

/// The way into a stream. Unlike tokio's channel, it keeps no room for requests while it is idle.
pub struct Requests<T>(UnboundedSender<Box<Reserved<T>>>);

impl<T> Requests<T> {
    /// False if the stream has ended.
    pub fn send(&self, request: Reserved<T>) -> bool {
        self.0.unbounded_send(request.into()).is_ok()
    }
}

pub type Identity = Result<Option<Bearer>, Error>;
/// Lets an identified client in, or says why not.
pub type Doorman = Box<dyn Fn(Identity) -> Identity + Send>;

pub enum Event<P: Protocol> {
    /// For [`Link::let_in`].
    Identified(Identity, Promise<P>),
    /// The home of the client ID's claim has not answered in time.
    ClaimIsLate,
    /// `None` when the stream has ended.
    Produced(Option<Result<ProduceResponse, Error>>),
    /// The same, of the leg with this number.
    Consumed(u64, Option<Result<Outgoing, Error>>),
    Committed(i64, Result<(), P::Failure>, Promise<P>),
    Done(Result<(), P::Failure>, Promise<P>),
    Own(P::Event),
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Access {
    pub port: Arc<Port>,
    pub caller: Caller,
    pub(super) unflushed: Unflushed,
}

impl Access {
    /// The memory for one more stream or call.
    pub fn admit(&self) -> Result<Reservation, Error> {
        self.admit_bytes(STREAM_BYTES)
    }

    fn admit_stream<P: Protocol>(&self) -> Result<Reservation, Error> {
        self.admit_bytes(if P::IS_LEAN { LEAN_STREAM_BYTES } else { STREAM_BYTES })
    }

    fn admit_bytes(&self, bytes: usize) -> Result<Reservation, Error> {
        self.port.budget.admit(Holder::Clients, bytes, "another consumer, transaction or call")
    }

    /// Refuses a send to a composite destination if its copies together would not fit.
    pub fn admit_copies(&self, copies: Vec<Message>) -> Result<Vec<Message>, Error> {
        let (budget, bytes) = (&self.port.budget, copies.first().map_or(0, |it| it.body.len()));
        if copies.len() < 2 || copies.len() * bytes <= budget.largest_message() {
            return Ok(copies);
        }
        let (count, budget) = (copies.len(), budget.describe());
        let message = format!("{count} copies of {bytes} bytes are too much at once: {budget}");
        Err(Error::new(Reason::BodyTooLarge, message))
    }

    /// A request that is too small to wait for room.
    pub fn small<T>(&self, value: T) -> Reserved<T> {
        Reserved { value, memory: self.port.budget.charge(Holder::Requests, None, size_of::<T>()) }
    }

    pub async fn call(&self, call: Call) -> Result<Reply, Error> {
        self.port.backend.call(self.caller.clone(), self.small(call)).await
    }

    /// A consumer's responses, each of a size that there is room for.
    pub fn consume(
        &self,
        requests: Messages<Reserved<ConsumeRequest>>,
    ) -> Result<Messages<Outgoing>, Error> {
        let Deliveries { responses, on_written } =
            self.port.backend.clone().open_consumer(self.caller.clone(), requests)?;
        let format =
            Format::of(&Subscribe { max_response_bytes: u64::MAX, ..Subscribe::default() });
        let responses = in_format(responses, Arc::new(format.into()), self.port.budget.clone());
        Ok(self.unflushed.watch(responses, on_written))
    }
}

/// One stream of a consumer, as the rest of its connection sees it.
pub struct LegStream {
    pub requests: Requests<ConsumeRequest>,
    pub gate: Arc<Gate>,
}

pub struct Link<P: Protocol> {
    pub access: Access,
    pub events: SelectAll<BoxStream<'static, Event<P>>>,
    /// The client's own name for itself, for the lists of clients.
    pub client_id: String,
    /// That of its consumers, by which they outrank those of the client's earlier connections.
    pub generation: u64,
    /// Whether all that has been written is in the socket.
    pub is_flushed: bool,
    doorman: Doorman,
    outcomes: UnboundedSender<Outcome<P>>,
}

fn channel<T: Send + 'static>() -> (Requests<T>, Messages<Reserved<T>>) {
    let (sender, receiver) = unbounded();
    (Requests(sender), receiver.map(|request| Ok(*request)).boxed())
}

/// Ends with an error or with `None`.
fn to_the_end<T>(
    items: impl Stream<Item = Result<T, Error>> + Unpin,
) -> impl Stream<Item = Option<Result<T, Error>>> {
    stream::unfold(Some(items), |items| async {
        let mut items = items?;
        let next = items.next().await;
        let goes_on = matches!(next, Some(Ok(_)));
        Some((next, goes_on.then_some(items)))
    })
}

impl<P: Protocol> Link<P> {
    pub(super) fn new(
        access: Access,
        doorman: Doorman,
        outcomes: UnboundedSender<Outcome<P>>,
    ) -> Self {
        let (events, client_id, generation) = Default::default();
        Self { access, events, client_id, generation, is_flushed: true, doorman, outcomes }
    }

    /// Its translator is told when all the parts of this have ended.
    pub fn promise(&self, due: P::Due) -> Promise<P> {
        Promise::new(due, &self.outcomes)
    }

    /// An [`Event::Identified`] follows.
    pub fn log_in(&mut self, user: String, password: String, promise: Promise<P>) {
        let Access { port, caller, .. } = &self.access;
        let (port, login) =
            (port.clone(), Login { user, password, address: caller.address.clone() });
        let is_local = caller.is_local;
        self.start(async move {
            let identity = match is_local {
                true => port.backend.identify_local(crate::Standing::Admitted),
                false => port.backend.log_in(&login).await,
            };
            Event::Identified(identity, promise)
        });
    }

    /// Makes a client of a stranger, if there is room for it and for its account.
    pub fn let_in(&mut self, identity: Identity) -> Result<(), Error> {
        self.access.caller.bearer = (self.doorman)(identity)?;
        Ok(())
    }

    pub fn start(&mut self, job: impl Future<Output = Event<P>> + Send + 'static) {
        self.events.push(job.into_stream().boxed());
    }

    /// Runs a job once the streams of `after` have ended, and ends the promise with its result.
    pub fn run(
        &mut self,
        after: Vec<CancellationToken>,
        promise: Promise<P>,
        job: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) {
        match self.access.admit() {
            Err(error) => promise.end(Err(error.into())),
            Ok(memory) => self.start(async move {
                join_all(after.iter().map(CancellationToken::cancelled)).await;
                let (result, _held) = (job.await, memory);
                Event::Done(result.map_err(Into::into), promise)
            }),
        }
    }

    /// What is sent there comes back as events.
    pub fn listen(&mut self) -> mpsc::UnboundedSender<P::Event> {
        let (sender, news) = mpsc::unbounded_channel();
        self.events.push(UnboundedReceiverStream::new(news).map(Event::Own).boxed());
        sender
    }

    pub(super) fn open_producer(&mut self) -> Result<Requests<ProduceRequest>, Error> {
        let (Access { port, caller, .. }, (sender, requests)) = (&self.access, channel());
        let memory = self.access.admit_stream::<P>()?;
        let responses = port.backend.clone().open_producer(caller.clone(), requests)?;
        let event = move |response| (Event::Produced(response), &memory).0;
        self.events.push(to_the_end(responses).map(event).boxed());
        Ok(sender)
    }

    /// Has `open` make a leg's stream, once those of `after` have ended.
    pub(super) fn open_leg(
        &mut self,
        number: u64,
        after: Vec<CancellationToken>,
        open: impl FnOnce(
            Messages<Reserved<ConsumeRequest>>,
        ) -> BoxFuture<'static, Result<Messages<Outgoing>, Error>>
        + Send
        + 'static,
    ) -> Result<LegStream, Error> {
        let (memory, (sender, requests)) = (self.access.admit_stream::<P>()?, channel());
        let (gate, opening) = (Arc::<Gate>::default(), async move {
            join_all(after.iter().map(CancellationToken::cancelled)).await;
            open(requests).await
        });
        let event = move |response| (Event::Consumed(number, response), &memory).0;
        self.events.push(gate.clone().pass(opening.boxed()).map(event).boxed());
        Ok(LegStream { requests: sender, gate })
    }
}

/// Whether the client should connect again, as it would after a restart of its broker. Its last
/// connection may outrank this one, if that was to a broker whose clock is ahead.
pub fn is_passing(error: &Error) -> bool {
    matches!(error.reason(), Reason::Unavailable | Reason::Superseded)
}

pub fn ended_early() -> Error {
    unavailable("the broker has ended a stream")
}

pub fn notice(response: ConsumeResponse) -> Outgoing {
    Outgoing { response: response.into(), cost: 0, memory: None }
}
