//! Three brokers in one thread. Broker 1 is the default home.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use bytes::BytesMut;
pub use spanmq_api::{
    Destination, Error, Reason, Token,
    internal::v1::{
        Append, Appended, HomeMap, Ids, Plan, PlannedBroker, Publication, Rule, WhenFull,
        envelope::Body,
    },
    packed,
    v1::{header_value::Value, *},
};
pub(crate) use spanmq_engine::relay::{self, Call, Relay, Reply};
pub(crate) use spanmq_home as home;
pub(crate) use spanmq_home::{Counted, Home, policy::Policy, trace_step::TraceStep};
pub(crate) use spanmq_store::{FakeDisk, FileLog};

pub(crate) use crate::mover;

pub const BROKERS: [u32; 3] = [1, 2, 3];

pub type Sent = (Properties, String);

#[derive(Clone, Debug)]
pub struct Got {
    pub id: String,
    pub body: String,
    pub properties: Properties,
    pub token: Token,
    pub redelivered: bool,
    pub count: u32,
    pub is_first_of_key: bool,
}

/// What a stream has been sent.
#[derive(Default)]
pub struct Stream {
    pub broker: u32,
    pub got: Vec<Got>,
    pub notices: Vec<ConsumeResponse>,
    pub end: Option<Result<(), Error>>,
    pub unread: u64,
    pub stalled: bool,
}

/// All that comes out of the brokers.
#[derive(Default)]
pub struct Seen {
    from: u32,
    now: u64,
    pub channels: BTreeMap<(u32, u32), VecDeque<Body>>,
    pub streams: BTreeMap<u64, Stream>,
    pub replies: BTreeMap<u64, Result<Reply, Error>>,
    pub appended: Vec<(u32, Appended)>,
    pub fanned_out: Vec<String>,
    pub fan_out_paused: bool,
    pub congested: BTreeSet<u32>,
    pub counts: BTreeMap<Counted, u64>,
    pub steps: Vec<(TraceStep, Ids)>,
}

pub struct Broker {
    pub disk: FakeDisk,
    pub home: Home,
    pub relay: Relay,
    policy: Policy,
}

pub struct World {
    pub plan: Plan,
    pub now: u64,
    pub brokers: BTreeMap<u32, Broker>,
    pub seen: Seen,
    pub random: fastrand::Rng,
    /// Disks run no jobs.
    pub frozen: bool,
    /// An engine may read its disk by itself, as it does for a step that needs more than is fetched.
    pub may_wait_for_disk: bool,
    /// Otherwise [`Self::run`] commits what would wait for the next message, since its clock stands.
    pub may_linger: bool,
    pub sequences: BTreeMap<String, u64>,
    cut: BTreeSet<(u32, u32)>,
    last_id: u64,
}

pub fn unpack(batch: &DeliveryBatch) -> impl Iterator<Item = Got> {
    let tokens = batch.tokens.unwrap_or_default();
    packed::items(&batch.packed).zip(0..).map(move |(item, index)| Got {
        id: spanmq_api::message_id(batch.series, batch.first_sequence + index),
        body: String::from_utf8_lossy(item.body).trim_end().to_owned(),
        properties: item.decode_properties().unwrap(),
        token: Token { lease: tokens.lease, offset: tokens.first_offset + index },
        redelivered: batch.redelivered,
        count: batch.delivery_count,
        is_first_of_key: batch.first_of_key,
    })
}

pub fn bodies(got: &[Got]) -> String {
    got.iter().map(|got| got.body.as_str()).collect::<Vec<_>>().join(" ")
}

pub fn numbers(range: std::ops::Range<u64>) -> String {
    range.map(|number| number.to_string()).collect::<Vec<_>>().join(" ")
}

pub fn tokens(got: &[Got]) -> Vec<String> {
    got.iter().map(|got| got.token.to_string()).collect()
}

pub fn ranges<'a>(got: impl IntoIterator<Item = &'a Got>) -> Vec<TokenRange> {
    let mut ranges = Vec::new();
    got.into_iter().for_each(|got| got.token.push_onto(&mut ranges));
    ranges
}

pub fn plain(words: &str) -> Vec<Sent> {
    words.split(' ').map(|word| (Properties::default(), word.to_owned())).collect()
}

pub fn with(body: &str, set: impl FnOnce(&mut Options)) -> Sent {
    let mut options = Options::default();
    set(&mut options);
    (Properties { options: Some(options), ..Properties::default() }, body.to_owned())
}

/// Has the number as its body and as the header `n`.
pub fn numbered(number: u64) -> Sent {
    let headers = [("n".to_owned(), HeaderValue::from(Value::Integer(number as i64)))];
    (Properties { headers: headers.into(), options: None }, number.to_string())
}

pub fn message(destination: &str, body: &str) -> Message {
    Message { destination: destination.into(), body: body.to_owned().into(), ..Message::default() }
}

pub fn seconds<D: TryFrom<std::time::Duration>>(seconds: u64) -> Option<D> {
    std::time::Duration::from_secs(seconds).try_into().ok()
}

pub fn rule(pattern: &str) -> Rule {
    Rule { pattern: pattern.into(), ..Rule::default() }
}

pub fn to(destination: &str, prefetch: u32) -> Subscribe {
    let (destination, durable) = destination.split_once(' ').unwrap_or((destination, ""));
    let (destination, durable) = (destination.into(), durable.into());
    Subscribe { destination, durable, prefetch: Some(prefetch), ..Subscribe::default() }
}

pub fn append(destination: &str, series: u64, first: u64, messages: &[Sent], now: u64) -> Append {
    let mut buffer = BytesMut::new();
    messages
        .iter()
        .for_each(|(properties, body)| packed::push(&mut buffer, properties, body.as_bytes()));
    let publication = Publication {
        destination: destination.to_owned().into(),
        transient: false,
        series,
        first_sequence: first,
        count: messages.len() as u32,
        published_at_ms: now,
        packed: buffer.freeze(),
    };
    Append { publication: Some(publication), floor: first, pinned: true, ..Append::default() }
}

/// Each has its first letter as its key.
pub fn keyed(words: &str) -> Vec<Sent> {
    words.split(' ').map(|word| with(word, |options| options.key = word[..1].into())).collect()
}

/// Runs a test with no restart, with one that replays records, and with one from a checkpoint.
pub fn across_restarts(rules: &[Rule], test: impl Fn(&mut World, &dyn Fn(&mut World))) {
    let restarts: [&dyn Fn(&mut World); 3] = [&|_| {}, &|world| world.crash(1), &|world| {
        world.broker(1).0.home.checkpoint();
        world.run();
        world.crash(1);
    }];
    for restart in restarts {
        test(&mut World::new(rules), restart);
    }
}

/// The same, and with a move from broker 1 in the restart's place.
pub fn across_restarts_and_a_move(rules: &[Rule], test: impl Fn(&mut World, &dyn Fn(&mut World))) {
    across_restarts(rules, &test);
    test(&mut World::new(rules), &|world| world.move_all_to(2));
}

impl Broker {
    fn set_policy(&mut self, policy: Policy, out: &mut Seen) {
        self.home.set_policy(policy.clone());
        self.relay.set_policy(policy.clone(), out);
        self.policy = policy;
    }
}

impl Seen {
    pub fn at(&mut self, broker: u32) -> &mut Self {
        self.from = broker;
        self
    }

    pub fn push(&mut self, peer: u32, body: Body) {
        self.channels.entry((self.from, peer)).or_default().push_back(body);
    }
}

impl home::Output for Seen {
    fn send(&mut self, peer: u32, body: Body) {
        self.push(peer, body);
    }

    fn has_room(&self, peer: u32) -> bool {
        !self.congested.contains(&peer)
    }

    fn may_fan_out(&mut self, _: &Destination) -> bool {
        !self.fan_out_paused
    }

    fn fan_out(&mut self, _: &Destination, publication: Publication) -> Vec<Ids> {
        let bodies =
            packed::items(&publication.packed).map(|it| String::from_utf8_lossy(it.body).into());
        self.fanned_out.extend(bodies);
        Vec::new()
    }

    fn count(&mut self, _: &Destination, what: Counted, messages: u64) {
        *self.counts.entry(what).or_default() += messages;
    }

    fn trace(&mut self, _: &Destination, step: TraceStep, ids: Ids) {
        self.steps.push((step, ids));
    }
}

impl relay::Output for Seen {
    fn send(&mut self, peer: u32, body: Body) {
        self.push(peer, body);
    }

    fn respond(&mut self, client: u64, response: ConsumeResponse, cost: u64) {
        let stream = self.streams.get_mut(&client).unwrap();
        assert!(stream.end.is_none());
        stream.unread += cost;
        stream.got.extend(response.batches.iter().flat_map(unpack));
        stream.notices.extend(response.batches.is_empty().then_some(response));
    }

    fn end(&mut self, client: u64, result: Result<(), Error>) {
        assert!(self.streams.get_mut(&client).unwrap().end.replace(result).is_none());
    }

    fn finish(&mut self, call: u64, result: Result<Reply, Error>) {
        assert!(self.replies.insert(call, result).is_none());
    }

    fn revocation(&self, _: u64, _: &spanmq_api::Pattern) -> Option<Error> {
        None
    }

    fn now_ms(&self) -> u64 {
        self.now
    }

    fn wall_ms(&self) -> u64 {
        self.now
    }
}

impl World {
    pub fn new(rules: impl Into<Vec<Rule>>) -> Self {
        Self::with_disks(rules, 64 << 20)
    }

    pub fn with_disks(rules: impl Into<Vec<Rule>>, disk_bytes: u64) -> Self {
        let brokers =
            BROKERS.map(|id| PlannedBroker { id, name: format!("b{id}"), ..Default::default() });
        let mut world = Self {
            plan: Plan {
                brokers: brokers.into(),
                default_home: 1,
                next_broker_id: 4,
                rules: rules.into(),
                ..Plan::default()
            },
            now: 1_000_000,
            brokers: BTreeMap::new(),
            seen: Seen::default(),
            random: fastrand::Rng::with_seed(1),
            frozen: false,
            may_wait_for_disk: false,
            may_linger: false,
            sequences: BTreeMap::new(),
            cut: BTreeSet::new(),
            last_id: 0,
        };
        BROKERS.into_iter().for_each(|id| world.start(id, FakeDisk::new(disk_bytes)));
        world
    }

    /// Replaces a broker by one that starts from this disk.
    pub fn start(&mut self, id: u32, disk: FakeDisk) {
        let peers: Vec<_> = self.brokers.keys().copied().filter(|peer| *peer != id).collect();
        if self.brokers.contains_key(&id) {
            peers.iter().for_each(|peer| self.cut(id, *peer));
        }
        self.seen.channels.remove(&(id, id));
        for stream in self.seen.streams.values_mut().filter(|stream| stream.broker == id) {
            stream.end.get_or_insert(Err(Error::new(Reason::Unavailable, "restarted")));
        }
        self.last_id += 1;
        let policy = Policy::new(&self.plan, id);
        let log = FileLog::open(Arc::new(disk.clone()), self.last_id).unwrap();
        let home = Home::recover(log, policy.clone()).unwrap();
        self.brokers.insert(
            id,
            Broker { disk, home, relay: Relay::new(policy.clone(), self.last_id), policy },
        );
        self.broker(id).0.home.opened(id);
        for peer in peers {
            self.cut.extend([(id, peer), (peer, id)]);
            self.join(id, peer);
        }
    }

    pub fn crash(&mut self, id: u32) {
        let disk = self.brokers[&id].disk.clone();
        disk.crash(&mut self.random);
        self.start(id, disk);
    }

    pub fn broker(&mut self, id: u32) -> (&mut Broker, &mut Seen) {
        self.seen.now = self.now;
        (self.brokers.get_mut(&id).unwrap(), self.seen.at(id))
    }

    pub fn replan(&mut self) {
        BROKERS.into_iter().for_each(|id| self.give_plan(id));
    }

    pub fn give_plan(&mut self, id: u32) {
        let mut policy = Policy::new(&self.plan, id);
        let (broker, out) = self.broker(id);
        policy.learn(&broker.policy.homes.said);
        broker.set_policy(policy, out);
    }

    /// Starts a move to the homes that `change` leaves, and tells nobody.
    pub fn begin_move(&mut self, change: impl FnOnce(&mut HomeMap)) -> bool {
        let mut homes = HomeMap::of(&self.plan);
        change(&mut homes);
        mover::begin(&mut self.plan, homes)
    }

    /// Takes the plan one step on if it can, and tells nobody.
    pub fn advance_move(&mut self) -> bool {
        mover::advance(&mut self.plan, &mut |id| Some((0, self.brokers[&id].home.holdings()?)))
    }

    pub fn finish_move(&mut self) {
        for _ in 0..200 {
            self.replan();
            self.pass(50);
            if self.plan.moving.is_none() {
                return;
            }
            self.advance_move();
        }
        panic!("the move never ends");
    }

    pub fn move_all_to(&mut self, home: u32) {
        assert!(self.begin_move(|homes| homes.default_home = home));
        self.finish_move();
    }

    pub fn is_cut(&self, a: u32, b: u32) -> bool {
        self.cut.contains(&(a, b))
    }

    pub fn cut(&mut self, a: u32, b: u32) {
        for (id, peer) in [(a, b), (b, a)] {
            if self.cut.insert((id, peer)) {
                let (now, (broker, out)) = (self.now, self.broker(id));
                broker.home.closed(peer, now);
                broker.relay.closed(peer, out);
                out.channels.remove(&(id, peer));
            }
        }
    }

    pub fn join(&mut self, a: u32, b: u32) {
        for (id, peer) in [(a, b), (b, a)] {
            if self.cut.remove(&(id, peer)) {
                let (broker, out) = self.broker(id);
                assert!(out.channels.get(&(id, peer)).is_none_or(VecDeque::is_empty));
                broker.home.opened(peer);
                broker.relay.opened(peer, out);
            }
        }
    }

    /// Carries one envelope, if there is one.
    pub fn carry(&mut self, from: u32, to: u32) -> bool {
        let Some(body) = self.seen.channels.get_mut(&(from, to)).and_then(VecDeque::pop_front)
        else {
            return false;
        };
        assert!(!self.is_cut(from, to), "{body:?} was sent on a closed channel");
        let (now, (broker, out)) = (self.now, self.broker(to));
        if let Body::HomeNews(news) = &body {
            let mut policy = broker.policy.clone();
            policy.learn(news.change.as_ref().unwrap());
            if policy.generation() > broker.policy.generation() {
                broker.set_policy(policy, out);
            }
            broker.relay.take_news(from, news, out);
        }
        let reads = broker.disk.reads();
        match body {
            Body::ToRelay(message) => broker.relay.handle(from, message, out),
            Body::Appended(appended) => out.appended.push((to, appended)),
            body => broker.home.handle(from, body, now).unwrap(),
        }
        self.assert_no_reads_since(to, reads);
        true
    }

    fn assert_no_reads_since(&self, id: u32, reads: u64) {
        let has_read = self.brokers[&id].disk.reads() != reads;
        assert!(!has_read || self.may_wait_for_disk, "the engine of {id} has read its disk");
    }

    pub fn flush(&mut self, id: u32) {
        let (now, (broker, out)) = (self.now, self.broker(id));
        let reads = broker.disk.reads();
        broker.relay.tick(out);
        broker.home.flush(now, out).unwrap();
        assert!(broker.home.end_turn() <= spanmq_home::testing::MAX_TURN_WORK);
        let reading = out
            .streams
            .iter_mut()
            .filter(|(_, it)| it.broker == id && it.unread > 0 && !it.stalled);
        let read = reading.map(|(client, stream)| (*client, std::mem::take(&mut stream.unread)));
        for (client, cost) in read.collect::<Vec<_>>() {
            broker.relay.drained(client, cost, out);
        }
        self.assert_no_reads_since(id, reads);
    }

    /// Runs a job of reading, if there is one.
    pub fn read(&mut self, id: u32) -> bool {
        let home = &mut self.broker(id).0.home;
        home.log_mut().take_read().map(|job| home.fetched(job.run())).is_some()
    }

    /// Runs one job, if there is one. A failed one takes the broker down.
    pub fn write(&mut self, id: u32) -> bool {
        let (now, log) = (self.now, self.broker(id).0.home.log_mut());
        let Some(job) = log.take_job(now) else { return false };
        if log.finish(job.run()).is_err() {
            self.crash(id);
        }
        true
    }

    fn next_deadline(&self) -> Option<u64> {
        let all = self.brokers.values().flat_map(|it| {
            [it.home.next_deadline(), it.relay.next_deadline(), it.home.log().next_deadline()]
        });
        all.flatten().min()
    }

    /// Until nothing moves, with the clock stopped.
    pub fn run(&mut self) {
        for _ in 0..100_000 {
            let mut moved = false;
            for to in BROKERS {
                for from in BROKERS {
                    while self.carry(from, to) {}
                }
                self.flush(to);
                if !self.may_linger {
                    self.broker(to).0.home.log_mut().linger(None);
                }
                moved |= self.read(to) | (!self.frozen && self.write(to));
            }
            let in_flight = self.seen.channels.values().any(|channel| !channel.is_empty());
            if !moved && !in_flight && self.next_deadline().is_none_or(|due| due > self.now) {
                return;
            }
        }
        panic!("the brokers never come to rest");
    }

    /// Wakes the brokers only at the deadlines that they ask for.
    pub fn pass(&mut self, ms: u64) {
        let end = self.now + ms;
        self.run();
        while let Some(due) = self.next_deadline().filter(|due| *due <= end) {
            self.now = due;
            self.run();
        }
        self.now = end;
    }

    pub fn home_of(&self, destination: &str) -> u32 {
        Policy::new(&self.plan, 1).home_of(&destination.parse().unwrap())
    }

    /// Publishes from broker 2, and returns the answers so far.
    pub fn publish(&mut self, destination: &str, messages: &[Sent]) -> Vec<Appended> {
        let next = self.sequences.entry(destination.into()).or_insert(1);
        let series = xxhash_rust::xxh3::xxh3_64(destination.as_bytes());
        let append = append(destination, series, *next, messages, self.now);
        *next += messages.len() as u64;
        self.send(2, self.home_of(destination), Body::Append(append))
    }

    pub fn send(&mut self, from: u32, to: u32, body: Body) -> Vec<Appended> {
        self.seen.at(from).push(to, body);
        self.run();
        self.answers()
    }

    pub fn answers(&mut self) -> Vec<Appended> {
        self.seen.appended.drain(..).map(|(_, appended)| appended).collect()
    }

    /// Sends a request, and moves nothing.
    pub fn request(&mut self, stream: u64, request: ConsumeRequest) {
        let (broker, out) = self.broker(self.seen.streams[&stream].broker);
        broker.relay.request(stream, request, out);
    }

    pub fn open(&mut self, broker: u32, subscribe: Subscribe) -> u64 {
        self.last_id += 1;
        self.seen.streams.insert(self.last_id, Stream { broker, ..Stream::default() });
        self.request(
            self.last_id,
            ConsumeRequest { subscribe: Some(subscribe), ..Default::default() },
        );
        self.last_id
    }

    pub fn subscribe(&mut self, broker: u32, subscribe: Subscribe) -> u64 {
        let stream = self.open(broker, subscribe);
        self.run();
        stream
    }

    pub fn stream(&mut self, stream: u64) -> &mut Stream {
        self.seen.streams.get_mut(&stream).unwrap()
    }

    pub fn take(&mut self, stream: u64) -> Vec<Got> {
        self.run();
        std::mem::take(&mut self.stream(stream).got)
    }

    /// Acknowledges all that comes, until nothing does.
    pub fn drain(&mut self, stream: u64) -> Vec<Got> {
        let mut all = Vec::new();
        while let got @ [_, ..] = &self.take(stream)[..] {
            assert_eq!(self.settle(stream, Action::Ack, got), 0);
            all.extend_from_slice(got);
        }
        all
    }

    /// Returns how many tokens were stale.
    pub fn settle(&mut self, stream: u64, action: Action, got: &[Got]) -> u32 {
        let settle =
            Settle { id: 1, action: action.into(), ranges: ranges(got), ..Settle::default() };
        self.request(stream, ConsumeRequest { settle: Some(settle), ..Default::default() });
        self.run();
        self.stream(stream).notices.pop().unwrap().settled.unwrap().stale
    }

    pub fn pull(&mut self, stream: u64, count: u32, no_wait: bool) {
        let pull = Some(Pull { id: 7, count, no_wait, waits_until_ms: 0 });
        self.request(stream, ConsumeRequest { pull, ..Default::default() });
    }

    pub fn quit(&mut self, stream: u64) {
        self.request(stream, ConsumeRequest { quit: Some(Quit::default()), ..Default::default() });
        self.run();
        assert_eq!(self.seen.streams.remove(&stream).unwrap().end, Some(Ok(())));
    }

    pub fn vanish(&mut self, stream: u64) {
        let id = self.seen.streams.remove(&stream).unwrap().broker;
        let (broker, out) = self.broker(id);
        broker.relay.gone(stream, out);
    }

    /// Starts a call with a minute to its deadline, and moves nothing.
    pub fn begin(&mut self, broker: u32, call: Call) -> u64 {
        self.last_id += 1;
        let (id, now, (broker, out)) = (self.last_id, self.now, self.broker(broker));
        broker.relay.call(id, (call, String::new()), now + 60_000, out);
        id
    }

    pub fn call(&mut self, call: Call) -> Result<Reply, Reason> {
        let id = self.begin(3, call);
        self.run();
        self.seen.replies.remove(&id).unwrap().map_err(|error| error.reason())
    }

    /// A unary receive that does not wait.
    pub fn receive(&mut self, name: &str, max_messages: u32) -> Vec<Got> {
        let Subscribe { destination, durable, .. } = to(name, 0);
        let request = ReceiveRequest {
            destination,
            durable,
            max_messages,
            wait: seconds(0),
            ..Default::default()
        };
        let Ok(Reply::Received(batches)) = self.call(Call::Receive(request)) else { panic!() };
        batches.iter().flat_map(unpack).collect()
    }

    pub fn ack(&mut self, got: &[Got]) -> Result<Reply, Reason> {
        self.call(Call::Ack(AckRequest { tokens: tokens(got), resent: false }))
    }

    pub fn commit(&mut self, id: &str, got: &[Got], messages: &[Message]) -> Result<Reply, Reason> {
        self.call(Call::Commit(CommitRequest {
            id: id.into(),
            tokens: tokens(got),
            messages: messages.into(),
            ..Default::default()
        }))
    }

    pub fn list(&mut self, pattern: &str) -> ListQueuesResponse {
        let call = Call::ListQueues(ListQueuesRequest {
            destination: pattern.into(),
            ..Default::default()
        });
        let Ok(Reply::Listed(listed)) = self.call(call) else { panic!() };
        listed
    }

    /// How many were redriven, and how many stayed for each reason.
    pub fn redrive(&mut self, destination: &str) -> (u64, Vec<(u64, Reason)>) {
        let request = RedriveQueueRequest { destination: destination.into(), ..Default::default() };
        let id = self.begin(3, Call::RedriveQueue(request));
        self.run();
        if !self.seen.replies.contains_key(&id) {
            self.pass(5_000);
        }
        let Some(Ok(Reply::Redriven(response))) = self.seen.replies.remove(&id) else { panic!() };
        let cause = |kept: Kept| (kept.count, Error::from(kept.refusal.unwrap()).reason());
        (response.redriven, response.kept.into_iter().map(cause).collect())
    }

    /// Depth and inflight.
    pub fn depth(&mut self, pattern: &str) -> (u64, u64) {
        self.list(pattern)
            .queues
            .iter()
            .fold((0, 0), |sum, it| (sum.0 + it.depth, sum.1 + it.inflight))
    }
}
