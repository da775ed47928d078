//! A local consumer of a queue or a durable subscription. It has an upstream stream of its own, so
//! the home shares messages out as if it were connected directly, and its tokens are the home's.

use std::{collections::VecDeque, error::Error as _, sync::Arc, time::Duration};

use futures::{FutureExt, Stream, StreamExt};
use spanmq_api::{
    Error, Reason, check_tokens,
    checks::invalid,
    limits::{DEFAULT_RESPONSE_BYTES, MAX_PREFETCH},
    parse_tokens,
    v1::{Action, ConsumeRequest, ConsumeResponse, Pull, Quit, Settle, Settled, Subscribe},
};
use tokio::time::Instant;
use tonic::Status;

use super::{
    Shared,
    holdings::Holding,
    identity::Identity,
    link::{self, Event, Link},
    replies::Replies,
    sleep_until, stopping,
};
use crate::shell::unreadable;

/// Past this many ranges without an answer, the consumer's requests are not read.
const MAX_UNANSWERED_RANGES: usize = MAX_PREFETCH as usize;
/// How long a quit waits for a broker to take it.
const QUIT_PATIENCE: Duration = Duration::from_secs(30);

struct Unanswered {
    /// With an ID of this sidecar's, so that every one is answered.
    settle: Settle,
    /// Unset for one that the sidecar made.
    client_id: Option<u64>,
}

/// All that the consumer wants and holds.
struct Consumer<'a> {
    subscribe: Subscribe,
    identity: Arc<Identity>,
    link: Link<ConsumeRequest>,
    replies: &'a mut Replies<ConsumeResponse>,
    has_subscribed: bool,
    /// As the client asked. Upstream is always packed.
    is_packed: bool,
    holding: Holding<'a>,
    unanswered: VecDeque<Unanswered>,
    unanswered_ranges: usize,
    last_id: u64,
    /// What is left of the latest.
    pull: Pull,
    /// When to give up on a quit, and how the local stream ends after it.
    quit: Option<(Instant, Result<(), Error>)>,
}

pub(super) async fn serve(
    shared: &Shared,
    subscribe: Subscribe,
    mut requests: impl Stream<Item = Result<ConsumeRequest, Status>> + Unpin,
    replies: &mut Replies<ConsumeResponse>,
) -> Result<(), Error> {
    let mut consumer = Consumer::new(shared, subscribe, replies)?;
    let mut is_reading = true;
    consumer.declare(None);
    loop {
        let Consumer { link, replies, unanswered, unanswered_ranges, quit, .. } = &mut consumer;
        // A client that has gone without a quit vanishes upstream too, after its last settles.
        if replies.is_gone() && !is_reading && unanswered.is_empty() && quit.is_none() {
            return Ok(());
        }
        let has_room = !link.is_backed_up() && *unanswered_ranges < MAX_UNANSWERED_RANGES;
        // A stop must not pass off a crash as a clean quit.
        let may_quit = quit.is_none() && !replies.is_gone();
        let may_read = !replies.is_full() || quit.is_some();
        tokio::select! {
            event = link.next(may_read) => {
                if consumer.follow(event?) {
                    break;
                }
            }
            request = requests.next(), if is_reading && has_room && quit.is_none() => match request {
                Some(Ok(request)) => consumer.take(request)?,
                Some(Err(status)) if status.source().is_none() => return Err(unreadable(&status)),
                // The client has closed its side, or its connection has gone.
                _ => is_reading = false,
            },
            passed = replies.pass_on() => {
                if passed.is_err() {
                    return Ok(());
                }
            }
            () = shared.parting.cancelled(), if may_quit => {
                consumer.take_last(&mut requests, is_reading)?;
                consumer.quit(None, Err(stopping()));
            }
            () = sleep_until(quit.as_ref().map(|(deadline, _)| *deadline)) => {
                return Err(Error::new(Reason::Unavailable, "the sidecar reached no broker in time"));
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
        shared: &'a Shared,
        mut subscribe: Subscribe,
        replies: &'a mut Replies<ConsumeResponse>,
    ) -> Result<Self, Error> {
        let identity = Arc::new(Identity::new(&subscribe.consumer_id, subscribe.generation)?);
        subscribe.consumer_id.clone_from(&identity.consumer_id);
        let is_packed = std::mem::replace(&mut subscribe.packed, true);
        subscribe.max_response_bytes =
            subscribe.max_response_bytes.max(DEFAULT_RESPONSE_BYTES as u64);
        let mut holding = shared.holdings.add_consumer();
        std::mem::take(&mut subscribe.held).iter().for_each(|range| holding.insert(range));
        Ok(Self {
            subscribe,
            identity,
            link: Link::closed(&shared.upstream),
            replies,
            has_subscribed: false,
            is_packed,
            holding,
            unanswered: VecDeque::new(),
            unanswered_ranges: 0,
            last_id: 0,
            pull: Pull::default(),
            quit: None,
        })
    }

    fn declare(&mut self, cause: Option<Error>) {
        let subscribe = Subscribe { held: self.holding.ranges(), ..self.subscribe.clone() };
        let identity = self.identity.clone();
        self.link.open(cause, move || {
            let generation = identity.next_generation();
            let subscribe = Some(Subscribe { generation, ..subscribe.clone() });
            ConsumeRequest { subscribe, ..Default::default() }
        });
    }

    /// What follows a declaration. A quit travels with the last settle, as it first did.
    fn repeat(&mut self) {
        let settles = self.unanswered.iter_mut().map(|Unanswered { settle, .. }| {
            let request = ConsumeRequest { settle: Some(settle.clone()), ..Default::default() };
            settle.resent = true;
            request
        });
        let mut requests: Vec<_> = settles.collect();
        let mut last = requests.pop().unwrap_or_default();
        last.pull = Some(self.pull).filter(|pull| pull.count > 0 || pull.no_wait);
        last.quit = self.quit.as_ref().map(|_| Quit::default());
        requests.extend((last != ConsumeRequest::default()).then_some(last));
        requests.into_iter().for_each(|request| self.link.send(request));
    }

    /// True once the stream has ended.
    fn follow(&mut self, event: Event<ConsumeResponse>) -> bool {
        match event {
            Event::Opened(response) => {
                self.repeat();
                return self.read(response);
            }
            Event::Response(response) => return self.read(response),
            Event::Written => {}
            Event::Ended if self.quit.is_some() => return true,
            Event::Ended => self.declare(Some(link::ended())),
            Event::Broken(cause) => self.declare(Some(cause)),
        }
        false
    }

    /// True if the broker has told the consumer to quit.
    fn read(&mut self, mut response: ConsumeResponse) -> bool {
        if response.subscribed.is_some() && std::mem::replace(&mut self.has_subscribed, true) {
            response.subscribed = None;
        }
        if self.quit.is_some() {
            response.batches.clear();
        }
        for tokens in response.batches.iter().filter_map(|batch| batch.tokens) {
            self.holding.insert(&tokens);
            self.pull.count = self.pull.count.saturating_sub(tokens.count);
        }
        if !response.revoked.is_empty() {
            self.holding.remove(&response.revoked);
            response.revoked.retain(|_| self.is_packed);
        }
        if self.pull.no_wait && response.drained.is_some_and(|drained| drained.id == self.pull.id) {
            self.pull = Pull::default();
        }
        response.settled = response.settled.and_then(|settled| self.answered(settled));
        let has_quit = response.quit.is_some();
        if has_quit {
            // The home has given these to others.
            self.replies.take_back(|waiting| !waiting.batches.is_empty());
        }
        if response != ConsumeResponse::default() {
            self.replies.push(response);
        }
        has_quit
    }

    /// The home answers in order. Returns what the client is to hear.
    fn answered(&mut self, settled: Settled) -> Option<Settled> {
        let first = self.unanswered.pop_front_if(|first| first.settle.id == settled.id)?;
        self.unanswered_ranges -= first.settle.ranges.len() + 1;
        if first.settle.action() != Action::Extend {
            self.holding.remove(&first.settle.ranges);
        }
        let id = first.client_id.filter(|id| *id != 0 || settled.stale > 0)?;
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
        if pull.is_some() && self.subscribe.prefetch != Some(0) {
            return Err(invalid("a pull needs prefetch 0"));
        }
        if quit.is_some() {
            self.quit(settle, Ok(()));
        } else if settle.is_some() || pull.is_some() {
            self.pull = pull.unwrap_or(self.pull);
            let client_id = settle.as_ref().map(|settle| settle.id);
            self.send(ConsumeRequest { settle, pull, ..Default::default() }, client_id);
        }
        Ok(())
    }

    /// Takes the requests that have already arrived, so that a stop overtakes no acknowledgement.
    fn take_last(
        &mut self,
        requests: &mut (impl Stream<Item = Result<ConsumeRequest, Status>> + Unpin),
        is_reading: bool,
    ) -> Result<(), Error> {
        while is_reading
            && self.quit.is_none()
            && self.unanswered_ranges < MAX_UNANSWERED_RANGES
            && let Some(Some(Ok(request))) = requests.next().now_or_never()
        {
            self.take(ConsumeRequest { pull: None, ..request })?;
        }
        Ok(())
    }

    fn send(&mut self, mut request: ConsumeRequest, client_id: Option<u64>) {
        if let Some(settle) = &mut request.settle {
            self.last_id += 1;
            settle.id = self.last_id;
            self.unanswered_ranges += settle.ranges.len() + 1;
            let settle = Settle { resent: settle.resent || self.link.is_open(), ..settle.clone() };
            self.unanswered.push_back(Unanswered { settle, client_id });
        }
        self.link.send(request);
    }

    /// What never left the sidecar goes back unmarked. Releases travel with the quit, or the home
    /// would hand those deliveries straight back.
    fn quit(&mut self, mut last: Option<Settle>, end: Result<(), Error>) {
        if self.quit.is_some() {
            return;
        }
        let unseen = self.replies.take_back(|waiting| !waiting.batches.is_empty());
        let mut unseen =
            unseen.iter().flat_map(|it| &it.batches).filter_map(|it| it.tokens).peekable();
        let mut client_id = last.as_ref().map(|settle| settle.id);
        if unseen.peek().is_some() {
            if let Some(other) = last.take_if(|settle| settle.action() != Action::Release) {
                self.send(
                    ConsumeRequest { settle: Some(other), ..Default::default() },
                    client_id.take(),
                );
            }
            let release = || Settle { action: Action::Release.into(), ..Default::default() };
            last.get_or_insert_with(release).ranges.extend(unseen);
        }
        (self.quit, self.pull) = (Some((Instant::now() + QUIT_PATIENCE, end)), Pull::default());
        let quit = Some(Quit::default());
        self.send(ConsumeRequest { settle: last, quit, ..Default::default() }, client_id);
    }

    /// Such a quit need not wait for a connection.
    fn has_nothing_to_hand_back(&self) -> bool {
        self.quit.is_some()
            && !self.link.is_open()
            && self.unanswered.is_empty()
            && self.holding.is_empty()
    }
}
