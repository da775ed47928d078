//! Runs the relay, which takes consumers of queues and durable subscriptions, and unary calls, to
//! their homes. This side lists those consumers, and counts and traces their deliveries.

use std::collections::BTreeMap;

use spanmq_api::{
    CLAIM, Error, Lease, Pattern,
    budget::Holder,
    internal::v1::{Lane, envelope::Body},
    v1::{Client, ConsumeRequest, ConsumeResponse, DeliveryBatch, Subscribe},
};
use spanmq_home::{Counted, batch_cost, trace_step::TraceStep};

use crate::{
    client_info::{QUIT_BY_ADMIN, credit_of},
    context::{Context, Credit},
    io::{ClientId, Effect, Reply},
    network::Network,
    plan::BrokerId,
    relay::{self, Relay},
    telemetry::ids_of,
};

/// A stream's line in the list of clients, and what it consumes.
type Listed = (Client, Pattern);

pub struct StoredConsumers {
    pub relay: Relay,
    streams: BTreeMap<ClientId, Box<Listed>>,
    /// For the commits that are under way, and count only if they succeed.
    credits: BTreeMap<ClientId, Credit>,
}

impl StoredConsumers {
    pub fn new(network: &Network) -> Self {
        let relay = Relay::new(network.wiring().policy().clone(), network.incarnation());
        Self { relay, streams: BTreeMap::new(), credits: BTreeMap::new() }
    }

    /// Gives `work` the relay and its output.
    pub fn run(&mut self, cx: &mut Context, work: impl FnOnce(&mut Relay, &mut RelayOutput)) {
        work(
            &mut self.relay,
            &mut RelayOutput { cx, streams: &mut self.streams, credits: &mut self.credits },
        );
    }

    pub fn connect(&mut self, cx: &mut Context, client: ClientId, listed: Listed, to: Subscribe) {
        self.streams.insert(client, listed.into());
        let request = ConsumeRequest { subscribe: Some(to), ..ConsumeRequest::default() };
        self.run(cx, |relay, out| relay.request(client, request, out));
    }

    pub fn call(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        call: (relay::Call, String),
        deadline: u64,
    ) {
        if let relay::Call::Commit(commit) = &call.0 {
            let account = cx.grants.of(client).ok().flatten().map(|it| &it.account);
            self.credits.extend(credit_of(commit, account).map(|credit| (client, credit)));
        }
        self.run(cx, |relay, out| relay.call(client, call, deadline, out));
    }

    pub fn serves(&self, client: ClientId) -> bool {
        self.streams.contains_key(&client)
    }

    pub fn quit(&mut self, cx: &mut Context, id: &str) {
        if let Some((&client, _)) = self.streams.iter().find(|(_, it)| it.0.id == id) {
            self.run(cx, |relay, out| relay.quit(client, QUIT_BY_ADMIN.into(), out));
        }
    }

    pub fn disconnect(&mut self, cx: &mut Context, client: ClientId) {
        self.streams.remove(&client);
        self.credits.remove(&client);
        self.run(cx, |relay, out| relay.gone(client, out));
    }

    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        self.streams.values().map(|it| &it.0)
    }

    /// Leaves out the streams that only claim a client ID.
    pub fn count(&self, filter: Option<&Pattern>) -> usize {
        let is_claim = |it: &Pattern| it.literal().is_some_and(|it| it.name().starts_with(CLAIM));
        let patterns = self.streams.values().map(|it| &it.1).filter(|it| !is_claim(it));
        patterns.filter(|it| filter.is_none_or(|filter| it.overlaps(filter))).count()
    }
}

pub struct RelayOutput<'a> {
    cx: &'a mut Context,
    streams: &'a mut BTreeMap<ClientId, Box<Listed>>,
    credits: &'a mut BTreeMap<ClientId, Credit>,
}

impl RelayOutput<'_> {
    /// Traces deliveries, and returns how many there are. It counts only those from another
    /// broker's home, since this broker's counts its own.
    fn count(&mut self, client: ClientId, batches: &[DeliveryBatch]) -> u64 {
        let mut messages = 0;
        for (batch, tokens) in batches.iter().filter_map(|batch| Some((batch, batch.tokens?))) {
            messages += u64::from(tokens.count);
            self.cx.telemetry.trace.push(TraceStep::Delivered, ids_of(batch), client);
            if Lease(tokens.lease).home() != self.cx.network.me() {
                let (name, stats) = (batch.destination.as_bytes(), &mut self.cx.telemetry.stats);
                stats.add_named(name, Counted::Delivered, tokens.count.into());
            }
        }
        messages
    }
}

impl relay::Output for RelayOutput<'_> {
    fn send(&mut self, peer: BrokerId, body: Body) {
        self.cx.network.send(peer, Lane::Homes, body);
    }

    fn respond(&mut self, client: ClientId, response: ConsumeResponse, cost: u64) {
        let messages = self.count(client, &response.batches);
        if let Some((info, _)) =
            self.streams.get_mut(&client).map(Box::as_mut).filter(|_| messages > 0)
        {
            info.messages += messages;
            self.cx.telemetry.trace.note_client((client, client), info);
        }
        let memory = self.cx.budget().charge(Holder::Deliveries, None, cost as usize);
        self.cx.effects.push(Effect::Consumed { client, response: response.into(), cost, memory });
    }

    fn end(&mut self, client: ClientId, result: Result<(), Error>) {
        self.streams.remove(&client);
        self.cx.effects.close(client, result.err());
    }

    fn finish(&mut self, client: ClientId, mut result: Result<relay::Reply, Error>) {
        self.cx.credits.extend(self.credits.remove(&client).filter(|_| result.is_ok()));
        if let Ok(relay::Reply::Received(batches)) = &mut result {
            self.count(client, batches);
            for batch in batches {
                let memory =
                    self.cx.budget().charge(Holder::Deliveries, None, batch_cost(batch) as usize);
                batch.packed = memory.attach(std::mem::take(&mut batch.packed));
            }
        }
        match result.map(Reply::Home) {
            Ok(reply) => self.cx.effects.push(Effect::Answered { client, reply }),
            Err(error) => self.cx.effects.close(client, Some(error)),
        }
    }

    fn revocation(&self, client: ClientId, pattern: &Pattern) -> Option<Error> {
        self.cx.grants.revocation(client, pattern)
    }

    fn extra_bytes(&self, home: BrokerId) -> u64 {
        self.cx.network.extra_bytes_from(home) as u64
    }

    fn farthest_ms(&self) -> u64 {
        self.cx.network.farthest_ms()
    }

    fn account_of(&self, client: ClientId) -> String {
        let grants = self.cx.grants.of(client).ok().flatten();
        grants.map(|it| it.account.to_string()).unwrap_or_default()
    }

    fn now_ms(&self) -> u64 {
        self.cx.now()
    }

    fn wall_ms(&self) -> u64 {
        self.cx.wall_ms()
    }
}
