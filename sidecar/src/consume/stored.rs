//! A local consumer of a queue or a durable subscription, or a reader. It has an upstream stream of
//! its own, so the home shares messages out as if it were connected directly, and its tokens are the
//! home's. A reader comes back at its cursor.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::OptionFuture};
use spanmq_api::{
    ConsumerState, Error, check_tokens,
    checks::invalid,
    limits::{DEFAULT_RESPONSE_BYTES, MAX_PREFETCH},
    packed, parse_tokens, unavailable,
    v1::{Action, ConsumeRequest, ConsumeResponse, Settle, Settled, Subscribe},
};
use spanmq_client::internal::stream_ended;
use spanmq_front::Messages;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::{
    held::{HeldByConsumer, HeldByConsumers},
    identity::ConsumerIdentity,
    responses::Responses,
    shutdown::stopping,
    upstream::{ConsumeStream, StreamEvent, Upstream},
};

/// Past this many ranges without an answer, the consumer's requests are not read.
const MAX_UNANSWERED_RANGES: usize = MAX_PREFETCH as usize;
/// How long a quit waits for a broker to take it.
const QUIT_PATIENCE: Duration = Duration::from_secs(30);

/// All that the consumer wants and holds.
struct Consumer<'a> {
    /// Each settle has an ID of this sidecar's, so that every one is answered. Beside it is the
    /// client's ID, unless the sidecar made the settle.
    state: ConsumerState<Option<u64>>,
    identity: Arc<ConsumerIdentity>,
    stream: ConsumeStream,
    responses: &'a mut Responses<ConsumeResponse>,
    has_subscribed: bool,
    /// As the client asked. Upstream is always packed.
    is_packed: bool,
    held: HeldByConsumer<'a>,
    last_id: u64,
    /// When to give up on a quit, and how the local stream ends after it.
    quit: Option<(Instant, Result<(), Error>)>,
}

/// Whether a response has deliveries, or a cursor that may lie past some.
fn is_progress(response: &ConsumeResponse) -> bool {
    !response.batches.is_empty() || !response.cursor.is_empty() && response.subscribed.is_none()
}

/// Runs until the consumer quits or is refused. At `stop` it quits on the client's behalf.
pub async fn serve(
    upstream: &Upstream,
    all: &HeldByConsumers,
    stop: &CancellationToken,
    subscribe: Subscribe,
    mut requests: Messages<ConsumeRequest>,
    responses: &mut Responses<ConsumeResponse>,
) -> Result<(), Error> {
    let mut consumer = Consumer::new(upstream, all.add_consumer(), subscribe, responses)?;
    let mut is_reading = true;
    consumer.declare(None);
    loop {
        let Consumer { stream, responses, state, quit, .. } = &mut consumer;
        // A client that has gone without a quit vanishes upstream too, after its last settles.
        if responses.is_gone() && !is_reading && state.settles().is_empty() && quit.is_none() {
            return Ok(());
        }
        let has_room = !stream.is_backed_up() && state.settle_backlog() < MAX_UNANSWERED_RANGES;
        // A stop must not pass off a crash as a clean quit.
        let may_quit = quit.is_none() && !responses.is_gone();
        let may_read = !responses.is_full() || quit.is_some();
        tokio::select! {
            event = stream.next(may_read) => {
                if consumer.handle(event?) {
                    break;
                }
            }
            request = requests.next(), if is_reading && has_room && quit.is_none() => match request {
                Some(request) => consumer.take(request?)?,
                None => is_reading = false,
            },
            passed = responses.pass_on() => {
                if passed.is_err() {
                    return Ok(());
                }
            }
            () = stop.cancelled(), if may_quit => {
                consumer.take_last(&mut requests, is_reading)?;
                consumer.quit(None, Err(stopping()));
            }
            Some(()) = OptionFuture::from(quit.as_ref().map(|(at, _)| sleep_until(*at))) => {
                return Err(unavailable("the sidecar reached no broker in time"));
            }
        }
        if consumer.has_nothing_to_hand_back() {
            break;
        }
    }
    consumer.quit.map_or(Ok(()), |(_, end)| end)
}

impl<'a> Consumer<'a> {
    fn new(
        upstream: &Upstream,
        mut held: HeldByConsumer<'a>,
        mut subscribe: Subscribe,
        responses: &'a mut Responses<ConsumeResponse>,
    ) -> Result<Self, Error> {
        let identity =
            Arc::new(ConsumerIdentity::new(&subscribe.consumer_id, subscribe.generation)?);
        subscribe.consumer_id.clone_from(&identity.consumer_id);
        let is_packed = std::mem::replace(&mut subscribe.packed, true);
        subscribe.max_response_bytes =
            subscribe.max_response_bytes.max(DEFAULT_RESPONSE_BYTES as u64);
        std::mem::take(&mut subscribe.held).iter().for_each(|range| held.insert(range));
        Ok(Self {
            state: ConsumerState::new(subscribe),
            identity,
            stream: upstream.consume_stream(),
            responses,
            has_subscribed: false,
            is_packed,
            held,
            last_id: 0,
            quit: None,
        })
    }

    fn declare(&mut self, cause: Option<Error>) {
        let subscribe = self.state.declare(self.held.ranges());
        let identity = self.identity.clone();
        self.stream.open(cause, move || {
            let generation = identity.next_generation();
            let subscribe = Some(Subscribe { generation, ..subscribe.clone() });
            ConsumeRequest { subscribe, ..Default::default() }
        });
    }

    /// Sends what the open stream has not carried yet.
    fn write(&mut self) {
        while self.stream.is_open()
            && let Some(request) = self.state.next_request(true)
        {
            self.stream.send(request);
        }
    }

    /// True once the stream has ended.
    fn handle(&mut self, event: StreamEvent<ConsumeResponse>) -> bool {
        match event {
            StreamEvent::Opened(response) => {
                self.write();
                return self.read(response);
            }
            StreamEvent::Response(response) => return self.read(response),
            StreamEvent::Written => {}
            StreamEvent::NoRoom(error) => self.quit(None, Err(error)),
            StreamEvent::Ended if self.quit.is_some() => return true,
            StreamEvent::Ended => self.declare(Some(stream_ended())),
            StreamEvent::Broken(cause) => self.declare(Some(cause)),
        }
        false
    }

    /// True if the broker has told the consumer to quit.
    fn read(&mut self, mut response: ConsumeResponse) -> bool {
        if response.subscribed.is_some() && std::mem::replace(&mut self.has_subscribed, true) {
            (response.subscribed, response.knows_start) = (None, false);
        }
        if self.quit.is_some() {
            response.batches.clear();
            response.cursor.clear();
        }
        self.state.follow(&response);
        for batch in response.batches.iter().filter(|batch| batch.tokens.is_none()) {
            if self.state.pulls() {
                self.state.spend_pull(packed::items(&batch.packed).count() as u32);
            }
        }
        for tokens in response.batches.iter().filter_map(|batch| batch.tokens) {
            self.held.insert(&tokens);
            self.state.spend_pull(tokens.count);
        }
        if !response.revoked.is_empty() {
            self.held.remove(&response.revoked);
            response.revoked.retain(|_| self.is_packed);
        }
        let pull = self.state.pull();
        if pull.no_wait && response.drained.is_some_and(|drained| drained.id == pull.id) {
            self.state.end_pull();
        }
        response.settled = response.settled.and_then(|settled| self.answered(settled));
        let has_quit = response.quit.is_some();
        if has_quit {
            // The home has given these to others.
            self.responses.take_back(is_progress);
        }
        if response != ConsumeResponse::default() {
            self.responses.push(response);
        }
        has_quit
    }

    /// The home answers in order. Returns what the client is to hear.
    fn answered(&mut self, settled: Settled) -> Option<Settled> {
        let (settle, client_id) = self.state.answer_settle(settled.id)?;
        self.held.remove(settle.given_up());
        let id = client_id.filter(|id| *id != 0 || settled.stale > 0)?;
        Some(Settled { id, ..settled })
    }

    fn take(&mut self, request: ConsumeRequest) -> Result<(), Error> {
        let ConsumeRequest { subscribe, mut settle, pull, quit, members, .. } = request;
        if subscribe.is_some() || !members.is_empty() {
            return Err(invalid("only the first request may subscribe"));
        }
        if let Some(settle) = &mut settle {
            settle.ranges.extend(parse_tokens(&std::mem::take(&mut settle.tokens))?);
            check_tokens(&settle.ranges)?;
        }
        if pull.is_some() && !self.state.pulls() {
            return Err(invalid("a pull needs prefetch 0"));
        }
        if quit.is_some() {
            self.quit(settle, Ok(()));
        } else {
            settle.into_iter().for_each(|settle| self.push_settle(Some(settle.id), settle));
            pull.into_iter().for_each(|pull| self.state.set_pull(pull));
            self.write();
        }
        Ok(())
    }

    /// Takes the requests that have already arrived, so that a stop overtakes no acknowledgement.
    fn take_last(
        &mut self,
        requests: &mut Messages<ConsumeRequest>,
        is_reading: bool,
    ) -> Result<(), Error> {
        while is_reading
            && self.quit.is_none()
            && self.state.settle_backlog() < MAX_UNANSWERED_RANGES
            && let Some(Some(Ok(request))) = requests.next().now_or_never()
        {
            self.take(ConsumeRequest { pull: None, ..request })?;
        }
        Ok(())
    }

    fn push_settle(&mut self, client_id: Option<u64>, settle: Settle) {
        self.last_id += 1;
        self.state.push_settle(Settle { id: self.last_id, ..settle }, client_id);
    }

    /// What never left the sidecar goes back unmarked. Releases travel with the quit, or the home
    /// would hand those deliveries straight back.
    fn quit(&mut self, mut last: Option<Settle>, end: Result<(), Error>) {
        if self.quit.is_some() {
            return;
        }
        let unseen = self.responses.take_back(is_progress);
        let mut unseen =
            unseen.iter().flat_map(|it| &it.batches).filter_map(|it| it.tokens).peekable();
        let mut client_id = last.as_ref().map(|settle| settle.id);
        if unseen.peek().is_some() {
            if let Some(other) = last.take_if(|settle| settle.action() != Action::Release) {
                self.push_settle(client_id.take(), other);
            }
            let release = || Settle { action: Action::Release.into(), ..Default::default() };
            last.get_or_insert_with(release).ranges.extend(unseen);
        }
        last.into_iter().for_each(|settle| self.push_settle(client_id, settle));
        self.quit = Some((Instant::now() + QUIT_PATIENCE, end));
        self.state.end_pull();
        self.state.quit();
        self.write();
    }

    /// Such a quit need not wait for a connection.
    fn has_nothing_to_hand_back(&self) -> bool {
        self.quit.is_some()
            && !self.stream.is_open()
            && self.state.settles().is_empty()
            && self.held.is_empty()
    }
}
