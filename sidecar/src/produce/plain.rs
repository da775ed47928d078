//! Messages without numbers. The Rust client's producer numbers, packs and resends them.

use std::{
    collections::VecDeque,
    future::poll_fn,
    task::{Context, Poll},
};

use foldhash::HashMap;
use futures::{FutureExt, future::BoxFuture};
use prost::Message as _;
use spanmq_api::{
    Destination, Error,
    checks::check_transient,
    v1::{Message, OpenProducer, Outcome, ProduceResponse, ProducerOpened, Properties},
};
use spanmq_client::{Receipt, internal::ProxyProducer};

use super::event::ProduceEvent;
use crate::upstream::Upstream;

/// What a message takes beside its own bytes, until its outcome has been read.
const MESSAGE_OVERHEAD_BYTES: usize = 192;
/// Keeps a response under what generated stubs read, even when each outcome is a refusal.
const OUTCOMES_PER_RESPONSE: usize = 4_096;

/// What the client's producer leaves to the broker, which would end the upstream stream for it.
pub fn check(message: &Message, destination: &Destination) -> Result<(), Error> {
    if !message.transient || message.options.is_none() {
        return Ok(());
    }
    check_transient(
        destination,
        &Properties { options: message.options.clone(), ..Default::default() },
    )
}

fn cost(message: &Message) -> usize {
    message.encoded_len() + MESSAGE_OVERHEAD_BYTES
}

enum State {
    Opening(BoxFuture<'static, Result<(ProxyProducer, ProducerOpened), Error>>),
    Open(ProxyProducer),
}

/// The plain half of a stream.
pub struct Plain {
    state: State,
    /// The client sent `open`, and has no answer yet.
    owes_opened: bool,
    unconfirmed: Unconfirmed,
}

/// The messages that have no outcome yet.
#[derive(Default)]
struct Unconfirmed {
    unsent: VecDeque<Message>,
    /// In order for each destination and mode, none of which waits for another.
    sent: HashMap<(Destination, bool), VecDeque<Sent>>,
    last_destination: Option<Destination>,
    next_index: u64,
    bytes: usize,
}

struct Sent {
    receipt: Receipt,
    index: u64,
    cost: usize,
}

impl Plain {
    pub fn open(upstream: &Upstream, labels: OpenProducer, owes_opened: bool) -> Self {
        let state =
            State::Opening(ProxyProducer::open(upstream.connection.clone(), labels).boxed());
        Self { state, owes_opened, unconfirmed: Unconfirmed::default() }
    }

    /// Zero when nothing is owed.
    pub fn bytes(&self) -> usize {
        self.unconfirmed.bytes + usize::from(self.owes_opened)
    }

    pub fn take(&mut self, messages: Vec<Message>) {
        self.unconfirmed.bytes += messages.iter().map(cost).sum::<usize>();
        self.unconfirmed.unsent.extend(messages);
    }

    /// An error ends the stream at once. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Result<ProduceEvent, Error> {
        let producer = match &mut self.state {
            State::Open(producer) => producer,
            State::Opening(opening) => {
                let (producer, opened) = opening.await?;
                self.state = State::Open(producer);
                let response = ProduceResponse { opened: Some(opened), ..Default::default() };
                let is_owed = std::mem::take(&mut self.owes_opened);
                return Ok(if is_owed {
                    ProduceEvent::Respond(response)
                } else {
                    ProduceEvent::Progress
                });
            }
        };
        loop {
            let room = producer.room();
            let has_ended = producer.ended().now_or_never().is_some();
            if !has_ended && let Err(error) = self.unconfirmed.send(producer) {
                self.unconfirmed.bytes -=
                    self.unconfirmed.unsent.drain(..).map(|it| cost(&it)).sum::<usize>();
                return Ok(ProduceEvent::Refuse(error));
            }
            let is_held_back = !self.unconfirmed.unsent.is_empty();
            tokio::select! {
                biased;
                outcomes = poll_fn(|cx| self.unconfirmed.poll_outcomes(cx)) => {
                    return Ok(ProduceEvent::Respond(ProduceResponse { outcomes, ..Default::default() }));
                }
                quit = producer.ended() => {
                    let quit = Some(quit?);
                    return Ok(ProduceEvent::Respond(ProduceResponse { quit, ..Default::default() }));
                }
                () = room, if is_held_back => {}
            }
        }
    }
}

impl Unconfirmed {
    /// Up to the first message that is bad, or that there is no room for.
    fn send(&mut self, producer: &ProxyProducer) -> Result<(), Error> {
        while let Some(message) = self.unsent.front() {
            let destination = match &self.last_destination {
                Some(last) if last.as_str() == message.destination => last.clone(),
                _ => self.last_destination.insert(message.destination.parse()?).clone(),
            };
            check(message, &destination)?;
            let Some(receipt) = producer.try_send(message)? else { break };
            let sent = Sent { receipt, index: self.next_index, cost: cost(message) };
            self.sent.entry((destination, message.transient)).or_default().push_back(sent);
            self.next_index += 1;
            self.unsent.pop_front();
        }
        Ok(())
    }

    fn poll_outcomes(&mut self, cx: &mut Context) -> Poll<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        self.sent.retain(|_, line| {
            while outcomes.len() < OUTCOMES_PER_RESPONSE
                && let Some(first) = line.front_mut()
                && let Poll::Ready(result) = first.receipt.poll_outcome(cx)
            {
                let mut outcome = Outcome { index: first.index, ..Default::default() };
                match result {
                    Ok(it) => {
                        (outcome.id, outcome.duplicate) = (it.id.to_string(), it.is_duplicate)
                    }
                    Err(error) => outcome.refusal = Some(error.into()),
                }
                outcomes.push(outcome);
                self.bytes -= first.cost;
                line.pop_front();
            }
            !line.is_empty()
        });
        if outcomes.is_empty() { Poll::Pending } else { Poll::Ready(outcomes) }
    }
}
