//! Plans with leaves, and single calls on them.

use std::time::Duration;

use spanmq_api::{
    Error, Token,
    internal::v1::{Access, Grant, Lane, Plan, PlannedSite, envelope::Body},
    packed,
    v1::{Message, ProduceRequest, Properties, ReceiveRequest},
};
use spanmq_engine::{BrokerId, ClientId, Effect, Input, Reply, relay};

use super::world::World;

/// It may log in at every site that [`assign`] makes.
pub const USER: &str = "user:app";
pub const ALL: &[&str] = &["queue:>", "topic:>"];

pub fn grant(account: &str, publish: &[&str], consume: &[&str]) -> Grant {
    let owned = |patterns: &[&str]| patterns.iter().map(|it| (*it).into()).collect();
    let (publish, consume) = (owned(publish), owned(consume));
    Grant { service_account: account.into(), publish, consume, ..Grant::default() }
}

/// Puts each broker but the first at a site of its own, which is a leaf if it has only one bridge.
pub fn assign(plan: &mut Plan) {
    plan.sites.clear();
    for broker in plan.brokers.iter_mut().filter(|it| it.id > 1) {
        broker.site = format!("s{}", broker.id);
        let is_transit = plan.bridges.iter().filter_map(|it| it.peer_of(broker.id)).count() > 1;
        plan.sites.push(PlannedSite {
            name: broker.site.clone(),
            is_transit,
            ..Default::default()
        });
    }
    let sites = plan.sites.iter().map(|site| site.name.clone()).collect();
    let grants = vec![Grant { sites, ..grant(USER, ALL, ALL) }];
    plan.access = Some(Access { grants, ..Access::default() });
}

/// A broker, and an account that is its client.
pub type Caller = (BrokerId, &'static str);

pub struct Received {
    pub token: String,
    pub properties: Properties,
}

impl World {
    pub fn forge(&mut self, (from, to): (BrokerId, BrokerId), lane: Lane, body: Body) {
        self.engine(from).unwrap().forge(to, lane, body);
        self.wait(100);
    }

    pub fn wait(&mut self, ms: u64) {
        self.pass(ms, |_| {});
    }

    pub fn open(
        &mut self,
        (broker, account): Caller,
        first: impl FnOnce(ClientId) -> Input,
    ) -> ClientId {
        self.account = account;
        self.connect(broker, first).unwrap()
    }

    pub fn reply_to(&mut self, client: ClientId) -> Result<Reply, Error> {
        let mut effects = Vec::new();
        self.until("the call was answered", |world| {
            effects = world.receive(client);
            !effects.is_empty()
        });
        self.disconnect(client);
        match effects.remove(0) {
            Effect::Answered { reply, .. } => Ok(reply),
            Effect::Close { error: Some(error), .. } => Err(error),
            other => panic!("{other:?}"),
        }
    }

    pub fn call_as(&mut self, by: Caller, call: relay::Call) -> Result<relay::Reply, Error> {
        let (call, deadline) = (call.into(), self.now + 10_000);
        let client = self.open(by, |client| Input::Call { client, call, deadline });
        let Reply::Home(reply) = self.reply_to(client)? else { panic!("another reply") };
        Ok(reply)
    }

    /// Takes one response from a queue, and holds it.
    pub fn take(&mut self, by: Caller, queue: &str) -> Vec<Received> {
        let (destination, wait) = (queue.into(), Duration::from_millis(300).try_into().ok());
        let request = ReceiveRequest { destination, wait, max_messages: 100, ..Default::default() };
        let reply = self.call_as(by, relay::Call::Receive(request)).unwrap();
        let relay::Reply::Received(batches) = reply else { panic!("{reply:?}") };
        let each = batches.iter().flat_map(|batch| {
            let tokens = batch.tokens.unwrap();
            packed::items(&batch.packed).zip(tokens.first_offset..).map(move |(item, offset)| {
                Received {
                    token: Token { lease: tokens.lease, offset }.to_string(),
                    properties: item.decode_properties().unwrap(),
                }
            })
        });
        each.collect()
    }

    /// Sends a message, and does not wait for its outcome.
    pub fn start_publishing(&mut self, by: Caller, message: Message) -> ClientId {
        let client =
            self.open(by, |client| Input::ProducerConnected { client, address: String::new() });
        let request = ProduceRequest { messages: vec![message], ..Default::default() }.into();
        self.send(client, Input::Produce { client, request });
        client
    }

    pub fn outcome_for(&mut self, client: ClientId) -> Option<Result<(), Error>> {
        let Effect::Produced { mut response, .. } = self.receive(client).pop()? else { panic!() };
        Some(response.outcomes.pop()?.refusal.map_or(Ok(()), |it| Err(it.into())))
    }

    pub fn publish_as(&mut self, by: Caller, message: Message) -> Result<(), Error> {
        let (client, mut outcome) = (self.start_publishing(by, message), None);
        self.until("the message had its outcome", |world| {
            outcome = world.outcome_for(client);
            outcome.is_some()
        });
        self.disconnect(client);
        outcome.unwrap()
    }
}
