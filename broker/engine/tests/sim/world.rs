//! Brokers, the wires between them, and a clock that the test moves.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use spanmq_api::framing::unpack_envelopes;
use spanmq_api::{
    Error, Reason,
    internal::v1::{Greeting, Packet, Plan, envelope::Body},
    publication,
    v1::Counters,
};
use spanmq_engine::{
    Actor, BridgeQueue, BrokerId, ClientId, Effect, Failure, Fatal, Input, Supervisor, greeting,
};
use spanmq_home::access::Account;
use spanmq_model::Event;

use super::{
    distance::{Distance, Work},
    history::History,
    leaves,
    node::Node,
};

const START_MS: u64 = 1_800_000_000_000;
const MAX_TURN_WORK: u64 = spanmq_home::testing::MAX_TURN_WORK;
const STEP_MS: u64 = 2;
const PATIENCE_MS: u64 = 120_000;

/// One direction of a bridge.
struct Wire {
    /// What the far end said, and whether the near end dialled.
    greeting: (Greeting, bool),
    queue: BridgeQueue,
    in_flight: VecDeque<(u64, Vec<Packet>)>,
    /// Set between sites, if the world has a distance. It is busy until the time.
    long: Option<(Distance, u64)>,
}

struct Connection {
    broker: BrokerId,
    served_by: Option<Actor>,
    inbox: Vec<Effect>,
}

pub struct World {
    pub now: u64,
    pub rng: fastrand::Rng,
    /// The share of packets that vanish.
    pub loss: f64,
    pub max_delay_ms: u64,
    /// How often each message, by series and number, went from one broker to the next.
    pub crossings: BTreeMap<(u64, u64, BrokerId, BrokerId), u32>,
    /// Of all the fragments that have gone onto a bridge.
    pub payload_bytes: u64,
    pub bundles: u64,
    /// Keepalives lose the word that their sender reads bundles, as through an earlier release.
    pub hides_bundles: bool,
    /// How many refusals of an append have gone onto a bridge.
    pub refusals: u32,
    /// Whose the next clients are, if the plan has an access part.
    pub account: &'static str,
    /// What brokers have logged as refused.
    pub denials: Vec<Error>,
    /// If set, it gets each envelope that goes onto a bridge, with the broker at the other end.
    pub tap: Option<Vec<(BrokerId, Body)>>,
    pub history: History,
    pub restarts: Vec<Failure>,
    /// Failures that a supervisor gave up on.
    pub exits: Vec<Failure>,
    /// Connections that their clients have left without a word.
    pub abandoned: Vec<ClientId>,
    nodes: BTreeMap<BrokerId, Node>,
    wires: BTreeMap<(BrokerId, BrokerId), Wire>,
    cut: BTreeSet<(BrokerId, BrokerId)>,
    silenced: BTreeSet<BrokerId>,
    distance: Option<Distance>,
    connections: BTreeMap<ClientId, Connection>,
    next_client: ClientId,
}

impl World {
    /// Starts every broker of the plan, and waits until they all reach each other.
    pub fn new(seed: u64, plan: &Plan) -> Self {
        Self::apart(seed, plan, None)
    }

    /// The same, with a distance between sites.
    pub fn apart(seed: u64, plan: &Plan, distance: impl Into<Option<Distance>>) -> Self {
        let mut world = Self {
            now: START_MS,
            rng: fastrand::Rng::with_seed(seed),
            loss: 0.0,
            max_delay_ms: 4,
            crossings: BTreeMap::new(),
            payload_bytes: 0,
            bundles: 0,
            hides_bundles: false,
            refusals: 0,
            account: leaves::USER,
            denials: Vec::new(),
            tap: None,
            history: History::default(),
            restarts: Vec::new(),
            exits: Vec::new(),
            abandoned: Vec::new(),
            nodes: BTreeMap::new(),
            wires: BTreeMap::new(),
            cut: BTreeSet::new(),
            silenced: BTreeSet::new(),
            distance: distance.into(),
            connections: BTreeMap::new(),
            next_client: 0,
        };
        plan.brokers.iter().for_each(|broker| world.give_plan(broker.id, plan));
        world.until("the brokers reach each other", |world| {
            world.is_whole() && world.all_route_by(plan)
        });
        world
    }

    pub fn record(&mut self, event: Event) {
        self.history.record(self.now - START_MS, event);
    }

    /// The time of the next record.
    pub fn now_us(&self) -> u64 {
        self.history.now_us(self.now - START_MS)
    }

    pub fn brokers(&self) -> Vec<BrokerId> {
        self.nodes.keys().copied().collect()
    }

    pub fn any_broker(&mut self) -> BrokerId {
        self.rng.choice(self.brokers()).unwrap()
    }

    pub fn engine(&mut self, broker: BrokerId) -> Option<&mut Supervisor> {
        self.nodes.get_mut(&broker)?.engine.as_mut()
    }

    pub fn work(&self, broker: BrokerId) -> Work {
        self.nodes[&broker].work
    }

    pub fn counters(&mut self, broker: BrokerId) -> Counters {
        self.engine(broker).unwrap().report().counters.unwrap()
    }

    pub fn all_engines(&self, test: impl Fn(&Supervisor) -> bool) -> bool {
        self.nodes.values().all(|node| node.engine.as_ref().is_some_and(&test))
    }

    /// Whether each broker's tree is the plan's.
    pub fn all_route_by(&self, plan: &Plan) -> bool {
        self.all_engines(|engine| {
            let tree = engine.wiring().tree();
            tree == plan.bridges || plan.bridges.iter().all(|bridge| tree.contains(bridge))
        })
    }

    pub fn is_whole(&self) -> bool {
        self.all_engines(|engine| engine.report().reachable as usize == self.nodes.len() - 1)
    }

    /// A broker that is new starts now; one that is down finds the plan when it starts.
    pub fn give_plan(&mut self, broker: BrokerId, plan: &Plan) {
        let Some(node) = self.nodes.get_mut(&broker) else {
            self.nodes.insert(broker, Node::new(broker, plan.clone()));
            return self.start(broker);
        };
        node.plan = plan.clone();
        let wiring = node.wiring();
        let is_dropped = |((near, _), wire): &(&(BrokerId, BrokerId), &Wire)| {
            *near == broker && greeting::check(&wiring, &wire.greeting.0, wire.greeting.1).is_err()
        };
        let dropped: Vec<_> = self.wires.iter().filter(is_dropped).map(|(ends, _)| *ends).collect();
        dropped.into_iter().for_each(|(near, far)| self.drop_bridge(near, far));
        self.feed(broker, Input::Plan(wiring.into()));
    }

    /// Ends a broker for good, with its disk.
    pub fn remove(&mut self, broker: BrokerId) {
        self.crash(broker);
        self.nodes.remove(&broker);
    }

    pub fn start(&mut self, broker: BrokerId) {
        self.nodes.get_mut(&broker).unwrap().start(self.now);
    }

    pub fn crash(&mut self, broker: BrokerId) {
        if !self.nodes.get_mut(&broker).unwrap().crash(&mut self.rng) {
            return;
        }
        self.brokers().into_iter().for_each(|peer| self.drop_bridge(broker, peer));
        self.dismiss(|connection| connection.broker == broker);
    }

    /// Takes a bridge down with all that is on it, and keeps it down until [`Self::mend`].
    pub fn cut(&mut self, a: BrokerId, b: BrokerId) {
        self.cut.extend([(a, b), (b, a)]);
        self.drop_bridge(a, b);
    }

    /// Stalls a broker's bridges until [`Self::mend`], with no word to either end.
    pub fn silence(&mut self, broker: BrokerId) {
        self.silenced.insert(broker);
    }

    /// Lets bridges come up again, and brokers notice the connections that were abandoned.
    pub fn mend(&mut self) {
        self.cut.clear();
        self.silenced.clear();
        std::mem::take(&mut self.abandoned).into_iter().for_each(|client| self.disconnect(client));
    }

    fn drop_bridge(&mut self, a: BrokerId, b: BrokerId) {
        for (near, peer) in [(a, b), (b, a)] {
            if self.wires.remove(&(near, peer)).is_some() {
                self.feed(near, Input::Bridge { peer, up: false });
            }
        }
    }

    /// Opens a stream or call, unless the broker is down.
    pub fn connect(
        &mut self,
        broker: BrokerId,
        first: impl FnOnce(ClientId) -> Input,
    ) -> Option<ClientId> {
        self.engine(broker)?;
        self.next_client += 1;
        let (client, input) = (self.next_client, first(self.next_client));
        let served_by = match input {
            Input::ProducerConnected { .. } => Some(Actor::Receiver),
            Input::ConsumerConnected { .. } => Some(Actor::Sender),
            _ => None,
        };
        self.connections.insert(client, Connection { broker, served_by, inbox: Vec::new() });
        if self.engine(broker)?.wiring().access().is_some() {
            let account = Account::new(self.account).unwrap();
            self.feed(broker, Input::Identified { client, account });
        }
        self.feed(broker, input);
        Some(client)
    }

    /// Does nothing once the stream has ended.
    pub fn send(&mut self, client: ClientId, input: Input) {
        let is_open = |c: &&Connection| !matches!(c.inbox.last(), Some(Effect::Close { .. }));
        if let Some(connection) = self.connections.get(&client).filter(is_open) {
            self.feed(connection.broker, input);
        }
    }

    pub fn disconnect(&mut self, client: ClientId) {
        self.send(client, Input::Disconnected { client });
        self.connections.remove(&client);
    }

    pub fn receive(&mut self, client: ClientId) -> Vec<Effect> {
        let inbox = self.connections.get_mut(&client).map(|c| std::mem::take(&mut c.inbox));
        let inbox = inbox.unwrap_or_default();
        if matches!(inbox.last(), Some(Effect::Close { .. })) {
            self.connections.remove(&client);
        }
        inbox
    }

    fn dismiss(&mut self, chosen: impl Fn(&Connection) -> bool) {
        for (client, connection) in self.connections.iter_mut().filter(|(_, c)| chosen(c)) {
            let error = Some(Error::new(Reason::Unavailable, "dismissed"));
            connection.inbox.push(Effect::Close { client: *client, error });
        }
    }

    pub fn feed(&mut self, broker: BrokerId, input: Input) {
        self.turn(broker, |engine, now| engine.handle(input, now));
        self.nodes.entry(broker).and_modify(|node| node.has_input = true);
    }

    fn turn<T>(
        &mut self,
        broker: BrokerId,
        work: impl FnOnce(&mut Supervisor, u64) -> Result<T, Fatal>,
    ) -> Option<T> {
        let now = self.now;
        let engine = self.engine(broker)?;
        let has_sites = engine.wiring().policy().has_sites();
        let (outcome, effects) = (work(engine, now), engine.take_effects());
        self.nodes.get_mut(&broker)?.work.steps += 1;
        for effect in effects {
            match effect {
                Effect::Denied(error) if has_sites => self.denials.push(error),
                Effect::Denied(error) => panic!("nothing is refused without sites: {error}"),
                Effect::Restarted(failure) => {
                    assert!(failure.cause.ends_with("a planted fault"), "{failure}");
                    self.dismiss(|c| c.broker == broker && c.served_by == Some(failure.actor));
                    self.restarts.push(failure);
                }
                Effect::Produced { client, .. }
                | Effect::Consumed { client, .. }
                | Effect::Answered { client, .. }
                | Effect::Close { client, .. } => {
                    if let Some(connection) = self.connections.get_mut(&client) {
                        connection.inbox.push(effect);
                    }
                }
            }
        }
        match outcome {
            Ok(done) => return Some(done),
            Err(Fatal::GaveUp(failure)) => self.exits.push(failure),
            Err(fatal) => panic!("{fatal}"),
        }
        self.crash(broker);
        None
    }

    pub fn step(&mut self) {
        self.now += STEP_MS;
        if self.rng.u8(..8) == 0 {
            self.dial();
        }
        for (from, to) in self.wires.keys().copied().collect::<Vec<_>>() {
            let now = self.now;
            while let Some(wire) = self.wires.get_mut(&(from, to))
                && !self.silenced.contains(&from)
                && !self.silenced.contains(&to)
                && let Some((_, packets)) = wire.in_flight.pop_front_if(|(due, _)| *due <= now)
            {
                packets.iter().for_each(|it| self.nodes.get_mut(&to).unwrap().work.count(it));
                self.feed(to, Input::Packets { bridge: from, packets });
            }
        }
        for broker in self.brokers() {
            let (node, now) = (self.nodes.get_mut(&broker).unwrap(), self.now);
            if let Some((_, job)) = node.job.take_if(|(due, _)| *due <= now) {
                self.feed(broker, Input::Written(job.run()));
            }
            let read = self.nodes.get_mut(&broker).unwrap().read.take_if(|(due, _)| *due <= now);
            read.into_iter().for_each(|(_, job)| self.feed(broker, Input::Fetched(job.run())));
            let node = self.nodes.get_mut(&broker).unwrap();
            let is_due =
                node.engine.as_ref().is_some_and(|engine| engine.next_deadline() <= self.now);
            if std::mem::take(&mut node.has_input) || is_due {
                if let Some(job) = self.turn(broker, Supervisor::poll).flatten() {
                    let due = now + self.rng.u64(..=self.max_delay_ms);
                    self.nodes.get_mut(&broker).unwrap().job = Some((due, job));
                }
                let node = self.nodes.get_mut(&broker).unwrap();
                if let Some(job) = node.engine.as_mut().and_then(Supervisor::take_read) {
                    node.read = Some((now + self.rng.u64(..=self.max_delay_ms), job));
                }
                let work = node.engine.as_ref().map_or(0, Supervisor::last_work);
                assert!(work <= MAX_TURN_WORK, "a turn of broker {broker} did {work}");
                self.queue_packets(broker);
            }
        }
        for wire in self.wires.values_mut() {
            if let Some((distance, free_at_us)) = &mut wire.long {
                wire.in_flight.extend(distance.send(
                    &mut wire.queue,
                    free_at_us,
                    (self.now, STEP_MS),
                ));
                continue;
            }
            let mut frame = wire.queue.take_frame();
            frame.retain(|_| self.rng.f64() >= self.loss);
            if !frame.is_empty() {
                wire.in_flight.push_back((self.now + self.rng.u64(..=self.max_delay_ms), frame));
            }
        }
    }

    fn queue_packets(&mut self, broker: BrokerId) {
        let node = self.nodes.get_mut(&broker).unwrap();
        let Some(engine) = &mut node.engine else { return };
        let caps = engine.queue_caps();
        for (peer, mut packet) in engine.drain_packets() {
            packet.targets.iter_mut().for_each(|it| it.takes_bundles &= !self.hides_bundles);
            node.work.count(&packet);
            self.payload_bytes += packet.payload.len() as u64;
            let envelopes =
                unpack_envelopes(packet.payload.clone().into(), true).unwrap_or_default();
            let is_bundle = unpack_envelopes(packet.payload.clone().into(), false).is_none();
            self.bundles += u64::from(is_bundle && !envelopes.is_empty());
            for body in envelopes.into_iter().filter_map(|it| it.body) {
                self.tap.iter_mut().for_each(|tap| tap.push((peer, body.clone())));
                let publication = match body {
                    Body::Publication(publication) => Some(publication),
                    Body::Append(append) => append.publication,
                    Body::Appended(answer) => {
                        self.refusals += u32::from(answer.refusal.is_some());
                        None
                    }
                    _ => None,
                };
                for p in publication.iter() {
                    for sequence in (p.first_sequence..publication::end(p)).take(p.packed.len()) {
                        *self.crossings.entry((p.series, sequence, broker, peer)).or_default() += 1;
                    }
                }
            }
            if let Some(wire) = self.wires.get_mut(&(broker, peer)) {
                wire.queue.push(packet, caps);
            }
        }
    }

    fn dial(&mut self) {
        let planned = self.nodes.iter().flat_map(|(id, n)| {
            n.plan
                .bridges
                .iter()
                .chain(&n.plan.spares)
                .chain(&n.plan.avoided)
                .filter(|l| l.from == *id)
        });
        for (from, to) in planned.map(|link| (link.from, link.to)).collect::<Vec<_>>() {
            if self.wires.contains_key(&(from, to)) || self.cut.contains(&(from, to)) {
                continue;
            }
            let engine = |broker| self.nodes.get(&broker).and_then(|node| node.engine.as_ref());
            let (Some(dialler), Some(acceptor)) = (engine(from), engine(to)) else { continue };
            let hello = greeting::greet(dialler.wiring(), dialler.incarnation(), to);
            let answer = greeting::greet(acceptor.wiring(), acceptor.incarnation(), from);
            if greeting::check(acceptor.wiring(), &hello, false).is_err() {
                continue;
            }
            let long = self.distance.filter(|_| dialler.wiring().is_far(to)).map(|it| (it, 0));
            for (near, peer, greeting) in [(from, to, (answer, true)), (to, from, (hello, false))] {
                let wire = Wire {
                    greeting,
                    queue: BridgeQueue::new(long.is_some()),
                    in_flight: VecDeque::new(),
                    long,
                };
                self.wires.insert((near, peer), wire);
            }
            self.feed(from, Input::Bridge { peer: to, up: true });
            self.feed(to, Input::Bridge { peer: from, up: true });
            if let Some(us) = long.map(|(it, _)| it.round_trip_ms as u32 * 1_000) {
                self.feed(from, Input::RoundTrip { peer: to, us });
                self.feed(to, Input::RoundTrip { peer: from, us });
            }
        }
    }

    /// Steps until `done`, which may also act, says so.
    pub fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = self.now + PATIENCE_MS;
        while !done(self) {
            assert!(self.now < deadline, "it never happened that {what}");
            self.step();
        }
    }

    pub fn pass(&mut self, ms: u64, mut each_step: impl FnMut(&mut Self)) {
        let end = self.now + ms;
        self.until("the time passed", |world| {
            each_step(world);
            world.now >= end
        });
    }
}
