//! Consumers of queues and durable subscriptions, and unary calls. The relay takes them to
//! their homes.

use std::collections::BTreeMap;

use spanmq_api::{
    Error, Pattern,
    internal::v1::{HomeNews, Ids, Lane, ToRelay, envelope::Body},
    v1::{Client, ConsumeRequest, ConsumeResponse, DeliveryBatch, Subscribe},
};
use spanmq_home::{Lease, trace_step::TraceStep};

use crate::{
    BrokerId, ClientId, Effect, Reply, client_info,
    context::Context,
    relay::{self, Call, Relay},
    stats::Count,
};

type Streams = BTreeMap<ClientId, (Client, Pattern)>;

pub struct Stored {
    relay: Relay,
    streams: Streams,
}

impl Stored {
    pub fn new(cx: &Context) -> Self {
        Self { relay: Relay::new(cx.policy(), cx.network.incarnation()), streams: Streams::new() }
    }

    fn run(&mut self, cx: &mut Context, work: impl FnOnce(&mut Relay, u64, &mut Output)) {
        work(&mut self.relay, cx.now(), &mut Output { cx, streams: &mut self.streams });
    }

    pub fn connect(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        info: Client,
        pattern: Pattern,
        to: Subscribe,
    ) {
        self.streams.insert(client, (info, pattern));
        self.request(
            cx,
            client,
            ConsumeRequest { subscribe: Some(to), ..ConsumeRequest::default() },
        );
    }

    pub fn serves(&self, client: ClientId) -> bool {
        self.streams.contains_key(&client)
    }

    pub fn request(&mut self, cx: &mut Context, client: ClientId, request: ConsumeRequest) {
        self.run(cx, |relay, now, out| relay.request(client, request, now, out));
    }

    pub fn wind_down(&mut self, cx: &mut Context, client: ClientId, error: Error) {
        self.run(cx, |relay, now, out| relay.wind_down(client, error, now, out));
    }

    pub fn drained(&mut self, cx: &mut Context, client: ClientId, cost: u64) {
        self.run(cx, |relay, _, out| relay.drained(client, cost, out));
    }

    pub fn call(&mut self, cx: &mut Context, client: ClientId, mut call: Call, deadline: u64) {
        match cx.check_call(client, &mut call) {
            Ok(account) => {
                let clock_step = cx.network.clock_step();
                self.run(cx, |relay, now, out| {
                    relay.clock_step = clock_step;
                    relay.call(client, (call, account), deadline, now, out)
                });
            }
            Err(error) => cx.close(client, Some(error)),
        }
    }

    pub fn quit(&mut self, cx: &mut Context, id: &str) {
        if let Some((&client, _)) = self.streams.iter().find(|(_, (info, _))| info.id == id) {
            self.run(cx, |relay, _, out| {
                relay.quit(client, client_info::QUIT_BY_ADMIN.into(), out)
            });
        }
    }

    pub fn disconnect(&mut self, cx: &mut Context, client: ClientId) {
        match self.streams.remove(&client) {
            Some(_) => self.run(cx, |relay, _, out| relay.gone(client, out)),
            None => self.run(cx, |relay, _, out| relay.cancel(client, out)),
        }
    }

    pub fn replan(&mut self, cx: &mut Context) {
        self.run(cx, |relay, _, out| {
            relay.expel(out, |out, client, pattern| out.cx.revocation(client, pattern));
            relay.set_policy(out.cx.policy(), out);
        });
    }

    pub fn opened(&mut self, cx: &mut Context, broker: BrokerId) {
        self.run(cx, |relay, _, out| relay.opened(broker, out));
    }

    pub fn closed(&mut self, cx: &mut Context, broker: BrokerId) {
        self.run(cx, |relay, _, out| relay.closed(broker, out));
    }

    pub fn received(&mut self, cx: &mut Context, from: BrokerId, message: ToRelay) {
        self.run(cx, |relay, now, out| relay.handle(from, message, now, out));
    }

    pub fn take_news(&mut self, cx: &mut Context, from: BrokerId, news: &HomeNews) {
        self.run(cx, |relay, _, out| relay.take_news(from, news, out));
    }

    pub fn tick(&mut self, cx: &mut Context) {
        self.run(cx, |relay, now, out| relay.tick(now, out));
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.relay.next_deadline()
    }

    pub fn clients(&self) -> impl Iterator<Item = &Client> {
        self.streams.values().map(|(info, _)| info)
    }

    pub fn count(&self, filter: Option<&Pattern>) -> usize {
        let Some(filter) = filter else { return self.streams.len() };
        self.streams.values().filter(|(_, pattern)| pattern.overlaps(filter)).count()
    }
}

struct Output<'a> {
    cx: &'a mut Context,
    streams: &'a mut Streams,
}

impl Output<'_> {
    /// A home counts what it dispatches until it is confirmed; here it is only passed on.
    fn count(&mut self, client: ClientId, batches: &[DeliveryBatch]) -> u64 {
        let mut messages = 0;
        for (batch, tokens) in batches.iter().filter_map(|batch| Some((batch, batch.tokens?))) {
            messages += u64::from(tokens.count);
            let ids =
                Ids { series: batch.series, first: batch.first_sequence, count: tokens.count };
            self.cx.network.trail_mut().delivered(TraceStep::Delivered, ids, client);
            if Lease(tokens.lease).home() != self.cx.network.me()
                && let Ok(destination) = batch.destination.parse()
            {
                self.cx.network.stats_mut().add(&destination, Count::Delivered, tokens.count);
            }
        }
        messages
    }
}

impl relay::Output for Output<'_> {
    fn send(&mut self, peer: BrokerId, body: Body) {
        self.cx.network.send(peer, Lane::Homes, body);
    }

    fn respond(&mut self, client: ClientId, response: ConsumeResponse, cost: u64) {
        let messages = self.count(client, &response.batches);
        self.streams.entry(client).and_modify(|(info, _)| info.messages += messages);
        self.cx.effects.push(Effect::Consumed { client, response: response.into(), cost });
    }

    fn end(&mut self, client: ClientId, result: Result<(), Error>) {
        self.streams.remove(&client);
        self.cx.close(client, result.err());
    }

    fn finish(&mut self, client: ClientId, result: Result<relay::Reply, Error>) {
        if let Ok(relay::Reply::Received(batches)) = &result {
            self.count(client, batches);
        }
        match result {
            Ok(reply) => {
                self.cx.effects.push(Effect::Answered { client, reply: Reply::Home(reply) })
            }
            Err(error) => self.cx.close(client, Some(error)),
        }
    }
}
