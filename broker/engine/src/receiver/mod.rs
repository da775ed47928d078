//! The Receiver: checks, stamps and routes what producers send, and lists them.

mod flow;
mod intake;
mod partitioned;
mod producer;
mod series;

use std::collections::{BTreeMap, BTreeSet, VecDeque, hash_map::Entry};

use foldhash::HashMap;
use spanmq_api::{
    Destination, Error, Reason,
    budget::Holder,
    checks::{check_client, check_label, check_length, invalid},
    displaced,
    internal::v1::{Appended, Ids},
    v1::{Client, OpenProducer, ProduceRequest, ProducerOpened, Quit},
};
use spanmq_home::{Counted, trace_step::TraceStep};
use xxhash_rust::xxh3::xxh3_64;

pub use self::series::of_producer as series_of_producer;
use self::{
    flow::{Flow, Progress},
    intake::{CheckedBatch, Packer},
    producer::Producer,
    series::SeriesPool,
};
use crate::{
    client_info,
    context::{Context, Credit},
    fan_out::FanOut,
    io::{ClientId, Input},
    network::Network,
    plan::{BrokerId, Wiring},
    supervision::Restart,
};

/// A stream is not read while this much of it is unconfirmed.
const STREAM_WINDOW_BYTES: usize = 16 << 20;
/// While memory is short.
const SMALL_STREAM_WINDOW_BYTES: usize = 64 << 10;
const IDLE_SERIES_KEPT: usize = 1_024;
/// Destinations that one connection may have messages waiting for.
const MAX_SERIES: usize = 65_536;
/// That limit is checked only at this many series, idle or not, to spread the cost of counting.
const CHECKED_AT_SERIES: usize = MAX_SERIES + MAX_SERIES / 4;

/// An error ends the producer's stream.
type Result<T = ()> = std::result::Result<T, Error>;

/// The producers that share one address.
#[derive(Default)]
struct Connection {
    clients: BTreeSet<ClientId>,
    series: usize,
}

#[derive(Default)]
pub struct Receiver {
    producers: BTreeMap<ClientId, Box<Producer>>,
    /// The stream that has each `producer_id`.
    identities: BTreeMap<String, ClientId>,
    /// The streams that have a client ID, each after its [`client_info::key`].
    named: BTreeSet<(u64, ClientId)>,
    connections: HashMap<String, Connection>,
    /// By series.
    flows: BTreeMap<u64, Box<Flow>>,
    pool: SeriesPool,
    /// Series that take turns, a batch at a time.
    ready: VecDeque<u64>,
    blocked: Vec<u64>,
    /// Producers with a response to send, or that may be ready to end.
    dirty: BTreeSet<ClientId>,
}

impl Restart for Receiver {
    fn restart(&mut self, _: &mut Context, _: &mut FanOut) {
        *self = Self::default();
    }
}

impl Receiver {
    /// Takes what concerns a producer's stream, and ignores the rest.
    pub fn handle(&mut self, cx: &mut Context, input: Input) {
        match input {
            Input::ProducerConnected { client, address } => {
                self.connections.entry(address.clone()).or_default().clients.insert(client);
                let info = client_info::new(cx, client, address);
                let is_pinned = cx.wiring().stores_and_forwards();
                let producer = Producer { client, info, is_pinned, ..Producer::default() };
                self.producers.insert(client, producer.into());
            }
            Input::Produce { client, request } => {
                let quits = request.quit.is_some();
                let result = self.take(cx, client, *request);
                if quits || result.is_err() {
                    self.finish(client, result.err());
                }
            }
            Input::ProducerFinished { client, error } => self.finish(client, error),
            _ => {}
        }
    }

    fn take(&mut self, cx: &mut Context, client: ClientId, request: ProduceRequest) -> Result {
        let producer = self.producers.get_mut(&client).filter(|p| p.ending.is_none());
        let Some(producer) = producer else { return Ok(()) };
        let is_first = !std::mem::replace(&mut producer.has_spoken, true);
        if is_first && request.quit.is_some() {
            // Each unary Publish is such a stream, and those of one connection keep their order.
            producer.spread = Some(xxh3_64(producer.info.address.as_bytes()));
        }
        match request.open {
            Some(open) if is_first => self.open(cx, client, open)?,
            Some(_) => return Err(invalid("`open` can only be in a stream's first request")),
            None => {}
        }
        let (mut packer, max_bytes) = (Packer::default(), cx.wiring().max_body_bytes());
        // The messages before a bad one are taken.
        let result = request.messages.into_iter().try_for_each(|it| packer.push(it, max_bytes));
        packer.finish().into_iter().try_for_each(|batch| self.admit(cx, client, batch))?;
        result?;
        for batch in request.batches {
            let parts = intake::split(batch, max_bytes)?;
            parts.into_iter().try_for_each(|part| self.admit(cx, client, part))?;
        }
        Ok(())
    }

    fn open(&mut self, cx: &mut Context, client: ClientId, mut open: OpenProducer) -> Result {
        check_label("producer_id", &open.producer_id)?;
        check_length("name", &open.name)?;
        check_length("pod", &open.pod)?;
        check_client(&open.protocol, &open.client_id)?;
        check_label("pinned_to", &open.pinned_to)?;
        check_length("spread_key", &open.spread_key)?;
        let given_id = (!cx.wiring().my_site().is_empty()).then(|| open.producer_id.clone());
        if let Some(grants) = cx.grants.of(client)? {
            grants.own_id(&mut open.producer_id);
        }
        let (wiring, pinned_to) = (cx.wiring(), &open.pinned_to);
        // A pin counts only while its broker is in the plan, and still stores and forwards.
        let pin = wiring.named(pinned_to).filter(|broker| broker.store_and_forward.is_some());
        if pin.is_some_and(|broker| broker.id != wiring.me()) {
            let message =
                format!("this producer began on broker {pinned_to}, and must go back there");
            return Err(Error::new(Reason::Unavailable, message));
        }
        let is_pinned =
            wiring.stores_and_forwards() && (!open.resumed || pinned_to == wiring.my_name());
        let identity = Some(open.producer_id).filter(|id| !id.is_empty());
        if let Some(identity) = &identity {
            if let Some(&older) = self.identities.get(identity) {
                self.end(cx, older, Some(displaced()));
            }
            self.identities.insert(identity.clone(), client);
        }
        let Some(producer) = self.producers.get_mut(&client) else { return Ok(()) };
        (producer.identity, producer.is_pinned) = (identity, is_pinned);
        producer.given_id = given_id.unwrap_or_default();
        if !open.spread_key.is_empty() {
            producer.spread = Some(xxh3_64(open.spread_key.as_bytes()));
        }
        client_info::describe(&mut producer.info, &open.protocol, &open.client_id);
        if !open.client_id.is_empty() {
            self.named.insert((client_info::key(&producer.info), client));
        }
        (producer.info.name, producer.info.pod) = (open.name, open.pod);
        producer.response.opened = Some(ProducerOpened {
            broker: cx.wiring().my_name().to_owned(),
            max_body_bytes: cx.wiring().max_body_bytes() as u64,
            destination_window_bytes: partitioned::WINDOW_BYTES as u64,
            stream_window_bytes: STREAM_WINDOW_BYTES as u64 / 2,
            pinned_to: if is_pinned { cx.wiring().my_name().to_owned() } else { String::new() },
        });
        producer.flush(&mut cx.effects);
        Ok(())
    }

    /// Checks access. A denied message is queued like any other, so that outcomes keep their order.
    fn admit(&mut self, cx: &mut Context, client: ClientId, mut batch: CheckedBatch) -> Result {
        while batch.count > 0 {
            let Some(grants) = cx.grants.of(client)? else {
                return self.enqueue(cx, client, batch);
            };
            let part = batch.split_by(grants);
            self.enqueue(cx, client, part)?;
        }
        Ok(())
    }

    fn enqueue(&mut self, cx: &mut Context, client: ClientId, batch: CheckedBatch) -> Result {
        let series = self.series_for(cx, client, &batch)?;
        let Some(producer) = self.producers.get_mut(&client) else { return Ok(()) };
        let Some(flow) = self.flows.get_mut(&series) else { return Ok(()) };
        let (next, index) = (flow.next_sequence, producer.next_index);
        let (first, floor) = batch.numbers.unwrap_or((next, 0));
        if next != 0 && first != next.max(floor) {
            let to = &batch.destination;
            return Err(invalid(format!("a batch for {to} starts at {first}, not at {next}")));
        }
        producer.next_index += if batch.numbers.is_none() { batch.count.into() } else { 0 };
        if let Some(denial) = &batch.denial {
            cx.effects.audit(denial);
        } else {
            let ids = Ids::consecutive(series, first, batch.count);
            cx.telemetry.trace.note_producer(ids, client, &producer.info);
            cx.telemetry.record(Counted::Enqueued, TraceStep::Published, ids, &batch.destination);
            if batch.has_sender_ids {
                cx.telemetry.trace.note_sender_ids(ids, &batch.packed);
            }
            producer.info.messages += u64::from(batch.count);
            batch.destination.as_str().clone_into(&mut producer.info.destination);
        }
        let cost = flow.push(batch, index, cx.now(), cx.wall_ms());
        producer.held_bytes += cost;
        schedule(&mut self.ready, flow);
        Ok(())
    }

    /// The series of a batch, with a new flow if it has none.
    fn series_for(&mut self, cx: &Context, client: ClientId, batch: &CheckedBatch) -> Result<u64> {
        let Some(producer) = self.producers.get(&client) else { return Ok(0) };
        let key = (batch.destination.clone(), batch.transient, batch.numbers.is_some());
        if let Some(series) = producer.series.get(&key) {
            return Ok(*series);
        }
        self.make_room_for_series(client)?;
        let Some(producer) = self.producers.get_mut(&client) else { return Ok(0) };
        let (series, next_sequence, seed) = match (batch.numbers.is_some(), &producer.identity) {
            (true, Some(identity)) => {
                (series_of_producer(identity, &batch.destination, batch.transient), 0, 0)
            }
            (true, None) => return Err(invalid("`batches` need an `open` with a producer_id")),
            (false, _) => self.pool.lend(&cx.network, batch, producer.is_pinned),
        };
        if self.flows.contains_key(&series) {
            return Err(invalid("this producer_id collides with another; choose a new one"));
        }
        let mut flow =
            Flow::new(client, producer.is_pinned, batch, (series, next_sequence), cx.budget());
        flow.account = cx.grants.of(client)?.map(|grants| grants.account.clone());
        flow.seed = seed;
        if batch.numbers.is_some() {
            flow.producer_id.clone_from(&producer.given_id);
        }
        // A stream that numbers nothing may be lent another series later, and is the same producer.
        let own =
            if batch.numbers.is_some() { series } else { xxh3_64(producer.info.id.as_bytes()) };
        flow.spread = producer.spread.unwrap_or(own);
        self.flows.insert(series, flow.into());
        producer.series.insert(key, series);
        if let Some(connection) = self.connections.get_mut(&producer.info.address) {
            connection.series += 1;
        }
        Ok(series)
    }

    /// Drops idle series when there are many, and refuses a connection that has too many busy ones.
    fn make_room_for_series(&mut self, client: ClientId) -> Result {
        let Some(producer) = self.producers.get(&client) else { return Ok(()) };
        let connection = self.connections.get(&producer.info.address);
        if let Some(full) = connection.filter(|it| it.series >= CHECKED_AT_SERIES) {
            let clients = full.clients.clone();
            let left: usize = clients.into_iter().map(|client| self.drop_idle_series(client)).sum();
            if left >= MAX_SERIES {
                let message = format!(
                    "this connection has messages waiting for its limit of {MAX_SERIES} \
                     destinations"
                );
                return Err(Error::new(Reason::LimitReached, message));
            }
        } else if producer.series.len() >= producer.sweep_at.max(IDLE_SERIES_KEPT) {
            self.drop_idle_series(client);
        }
        Ok(())
    }

    /// Returns how many series the producer has left.
    fn drop_idle_series(&mut self, client: ClientId) -> usize {
        let Some(producer) = self.producers.get_mut(&client) else { return 0 };
        let is_idle =
            |_: &_, series: &mut u64| self.flows.get(series).is_some_and(|it| it.is_idle());
        let idle: Vec<_> = producer.series.extract_if(.., is_idle).collect();
        if let Some(connection) = self.connections.get_mut(&producer.info.address) {
            connection.series -= idle.len();
        }
        for ((_, _, numbered), series) in idle {
            if let Some(flow) = self.flows.remove(&series).filter(|_| !numbered) {
                self.pool.give_back(*flow);
            }
        }
        producer.sweep_at = 2 * producer.series.len();
        producer.series.len()
    }

    /// Ends a stream, with the error if there is one, once all its batches have their outcomes.
    fn finish(&mut self, client: ClientId, error: Option<Error>) {
        if let Some(producer) = self.producers.get_mut(&client) {
            producer.ending.get_or_insert(error);
            self.dirty.insert(client);
        }
    }

    /// Sends Quit to the producer with this ID, if there is one.
    pub fn quit(&mut self, cx: &mut Context, id: &str) {
        if let Some((&client, producer)) = self.producers.iter_mut().find(|(_, p)| p.info.id == id)
        {
            producer.response.quit = Some(Quit { reason: client_info::QUIT_BY_ADMIN.into() });
            self.end(cx, client, None);
        }
    }

    fn end(&mut self, cx: &mut Context, client: ClientId, error: Option<Error>) {
        if let Some(producer) = self.producers.get_mut(&client) {
            producer.flush(&mut cx.effects);
        }
        self.disconnect(&mut cx.network, client);
        cx.effects.close(client, error);
    }

    pub fn disconnect(&mut self, network: &mut Network, client: ClientId) {
        let Some(producer) = self.producers.remove(&client) else { return };
        if let Some(identity) = &producer.identity {
            self.identities.remove(identity);
        }
        if !producer.info.client_id.is_empty() {
            self.named.remove(&(client_info::key(&producer.info), client));
        }
        if let Entry::Occupied(mut entry) = self.connections.entry(producer.info.address) {
            let connection = entry.get_mut();
            connection.series -= producer.series.len();
            connection.clients.remove(&client);
            if connection.clients.is_empty() {
                entry.remove();
            }
        }
        for ((_, _, numbered), series) in producer.series {
            match self.flows.remove(&series) {
                Some(flow) if flow.is_idle() && !numbered => self.pool.give_back(*flow),
                Some(flow) => flow.withdraw(network),
                None => {}
            }
        }
    }

    pub fn destination_of(&self, series: u64) -> Option<&Destination> {
        Some(&self.flows.get(&series)?.destination)
    }

    /// Takes a home's answer to a series' batches.
    pub fn settle(&mut self, cx: &mut Context, appended: &Appended) {
        let Some(flow) = self.flows.get_mut(&appended.series) else { return };
        let Some(producer) = self.producers.get_mut(&flow.client) else { return };
        let extra_bytes = flow.extra_bytes(&cx.network);
        producer.extra_bytes = producer.extra_bytes.max(extra_bytes);
        for settled in flow.settle(appended, cx.now()) {
            let told = &mut producer.response.extra_window_bytes;
            *told = (*told).max(extra_bytes as u64);
            producer.report(cx, &flow.destination, settled);
        }
        self.dirty.insert(flow.client);
        schedule(&mut self.ready, flow);
    }

    /// Resends what is at a broker whose channel has `closed`, or that is no longer the home.
    pub fn resend(&mut self, wiring: &Wiring, closed: Option<BrokerId>) {
        for flow in self.flows.values_mut() {
            if flow.resend(wiring, closed) {
                schedule(&mut self.ready, flow);
            }
        }
    }

    /// Moves on all that can move. Blocked series are tried only with `retry_blocked`.
    pub fn pump(&mut self, cx: &mut Context, fan_out: &mut FanOut, retry_blocked: bool) {
        if retry_blocked {
            // They go first, so that a busy series cannot starve them of room.
            self.blocked.drain(..).rev().for_each(|series| self.ready.push_front(series));
        }
        while let Some(series) = self.ready.pop_front() {
            let Some(flow) = self.flows.get_mut(&series) else { continue };
            match flow.advance(cx, fan_out) {
                Progress::Idle => flow.scheduled = false,
                Progress::Blocked => self.blocked.push(series),
                Progress::Sent => self.ready.push_back(series),
                Progress::Settled(settled) => {
                    if let Some(producer) = self.producers.get_mut(&flow.client) {
                        producer.report(cx, &flow.destination, settled);
                    }
                    self.dirty.insert(flow.client);
                    self.ready.push_back(series);
                }
            }
        }
    }

    /// Sends the outcomes that have gathered, and ends the streams that are done.
    pub fn flush(&mut self, cx: &mut Context) {
        std::mem::take(&mut cx.credits).into_iter().for_each(|credit| self.credit(cx, credit));
        while let Some(client) = self.dirty.pop_first() {
            let Some(producer) = self.producers.get_mut(&client) else { continue };
            match producer.ending.take_if(|_| producer.held_bytes == 0) {
                Some(error) => self.end(cx, client, error),
                None => producer.flush(&mut cx.effects),
            }
        }
    }

    /// Counts a commit's messages for the newest stream of its client. Another account may use the
    /// same client ID.
    fn credit(&mut self, cx: &Context, Credit { client, account }: Credit) {
        let key = client_info::key(&client);
        let account_of = |id| cx.grants.of(id).ok().flatten().map(|it| &it.account);
        let mut streams = self.named.range((key, 0)..=(key, u64::MAX)).map(|(_, id)| *id);
        let own = streams.rfind(|id| account_of(*id) == account.as_ref());
        if let Some(info) = own.and_then(|id| self.producers.get_mut(&id)).map(|it| &mut it.info) {
            (info.messages, info.destination) =
                (info.messages + client.messages, client.destination);
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// How many more bytes may be read from a producer's stream.
    pub fn room(&self, cx: &Context, client: ClientId) -> usize {
        let (window_bytes, producer) = (stream_window(cx), self.producers.get(&client));
        let far = producer.filter(|_| window_bytes == STREAM_WINDOW_BYTES);
        (window_bytes + far.map_or(0, |it| it.extra_bytes))
            .saturating_sub(producer.map_or(0, |it| it.held_bytes))
    }

    pub fn client(&self, client: ClientId) -> Option<&Client> {
        Some(&self.producers.get(&client)?.info)
    }

    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        self.producers.values().map(|producer| &producer.info)
    }
}

/// The room of a stream that holds nothing.
pub fn stream_window(cx: &Context) -> usize {
    let is_pressed = cx.budget().is_pressed(Holder::Publishing);
    if is_pressed { SMALL_STREAM_WINDOW_BYTES } else { STREAM_WINDOW_BYTES }
}

fn schedule(ready: &mut VecDeque<u64>, flow: &mut Flow) {
    if !std::mem::replace(&mut flow.scheduled, true) {
        ready.push_back(flow.series);
    }
}
