//! The relay: speaks to the homes for this broker's consumers of queues and durable subscriptions,
//! and for its unary calls.
//!
//! It keeps what each consumer wants as a value, and declares that whole to the home after every
//! reset of the channel. There are no commands to replay, and so none to forget.

mod calls;
mod commit;
mod consumer;
mod consumers;
mod io;
mod listing;
mod part_calls;
mod parts;
mod routes;
mod shared;

use spanmq_api::{
    Error,
    internal::v1::{HomeNews, Parting, ToRelay},
    v1::{ConsumeRequest, ConsumeResponse, Quit},
};
use spanmq_home::{deadlines::Deadlines, policy::Policy};

pub use self::io::{Call, Output, Reply};
use self::{
    calls::Calls,
    consumers::Consumers,
    part_calls::PartCalls,
    routes::Routes,
    shared::{Caller, Handles, Shared, Timer},
};

pub struct Relay {
    consumers: Consumers,
    calls: Calls,
    part_calls: PartCalls,
    routes: Routes,
    handles: Handles,
    timers: Deadlines<Timer>,
}

impl Relay {
    /// `incarnation` must differ for each relay that this broker makes.
    pub fn new(policy: Policy, incarnation: u64) -> Self {
        let (consumers, calls, part_calls, timers) = Default::default();
        let handles = Handles { incarnation, ..Handles::default() };
        Self { consumers, calls, part_calls, routes: Routes::new(policy), handles, timers }
    }

    fn parts<'a>(
        &'a mut self,
        out: &'a mut dyn Output,
    ) -> (&'a mut Consumers, &'a mut Calls, Shared<'a>) {
        let Self { consumers, calls, routes, handles, timers, .. } = self;
        (consumers, calls, Shared { routes, handles, timers, now_ms: out.now_ms(), out })
    }

    fn with_part_calls<T>(
        &mut self,
        out: &mut dyn Output,
        work: impl FnOnce(&mut PartCalls, &mut Shared) -> T,
    ) -> T {
        let Self { part_calls, routes, handles, timers, .. } = self;
        work(part_calls, &mut Shared { routes, handles, timers, now_ms: out.now_ms(), out })
    }

    /// Takes a request of a stream whose first one subscribes to a queue or has a durable name.
    pub fn request(&mut self, stream: u64, request: ConsumeRequest, out: &mut dyn Output) {
        let (consumers, _, cx) = &mut self.parts(out);
        if let Err(error) = consumers.request(cx, Caller::Stream(stream), request) {
            consumers.end(cx, Caller::Stream(stream), Err(error));
        }
    }

    /// Says that a stream's responses of this cost have been written out.
    pub fn drained(&mut self, stream: u64, cost: u64, out: &mut dyn Output) {
        let (consumers, _, cx) = &mut self.parts(out);
        consumers.drained(cx, stream, cost);
    }

    /// Says that the client of a stream or a call has gone. A stream's deliveries are kept for a
    /// grace, since it did not quit.
    pub fn gone(&mut self, client: u64, out: &mut dyn Output) {
        let (consumers, calls, cx) = &mut self.parts(out);
        consumers.remove(cx, Caller::Stream(client), Parting::Vanished);
        consumers.remove(cx, Caller::Call(client), Parting::Received);
        calls.remove(cx, client);
        self.with_part_calls(out, |calls, cx| calls.remove(cx, client));
    }

    /// Sends a client away for good, and hands back its deliveries at no cost.
    pub fn quit(&mut self, stream: u64, reason: String, out: &mut dyn Output) {
        let (consumers, _, cx) = &mut self.parts(out);
        if consumers.remove(cx, Caller::Stream(stream), Parting::Quit) {
            let quit = Some(Quit { reason });
            cx.out.respond(stream, ConsumeResponse { quit, ..ConsumeResponse::default() }, 0);
            cx.out.end(stream, Ok(()));
        }
    }

    /// Ends a stream with `error`, once it has settled what it holds or has had the time to.
    pub fn wind_down(&mut self, stream: u64, error: Error, out: &mut dyn Output) {
        let (consumers, _, cx) = &mut self.parts(out);
        consumers.wind_down(cx, Caller::Stream(stream), error);
    }

    /// Ends with one [`Output::finish`], by `deadline_ms` at the latest, unless its client goes.
    /// The call comes with its account, which is empty in a network that asks for no tokens.
    pub fn call(&mut self, id: u64, call: (Call, String), deadline_ms: u64, out: &mut dyn Output) {
        let started = part_calls::request_of(&self.routes.policy, &call.0).and_then(|request| {
            let Some(request) = request else {
                let (consumers, calls, cx) = &mut self.parts(out);
                return calls.start(cx, consumers, id, call, deadline_ms);
            };
            self.with_part_calls(out, |calls, cx| {
                calls.start(cx, id, (request, call.1), deadline_ms)
            })
        });
        if let Err(error) = started {
            out.finish(id, Err(error));
        }
    }

    pub fn set_policy(&mut self, policy: Policy, out: &mut dyn Output) {
        self.routes.set_policy(policy);
        let (consumers, calls, cx) = &mut self.parts(out);
        consumers.replan(cx);
        calls.reroute_all(cx);
        self.with_part_calls(out, PartCalls::advance_all);
    }

    /// Takes a home's word on the tokens that it has adopted. The change of homes that the news
    /// tells of must have come first, with a policy.
    pub fn take_news(&mut self, from: u32, news: &HomeNews, out: &mut dyn Output) {
        self.routes.take_news(from, news);
        let (_, calls, cx) = &mut self.parts(out);
        calls.reroute_all(cx);
    }

    /// Takes a home's answer.
    pub fn handle(&mut self, from: u32, message: ToRelay, out: &mut dyn Output) {
        let caller = self.handles.owners.get(&message.handle).copied();
        if let Some(Caller::Call(id)) = caller
            && self.part_calls.contains(id)
        {
            let Some(answer) = message.answer else { return };
            return self.with_part_calls(out, |calls, cx| calls.answered(cx, id, from, answer));
        }
        let (consumers, calls, cx) = &mut self.parts(out);
        match caller.zip(message.answer) {
            Some((Caller::Call(id), answer)) if calls.contains(id) => {
                calls.answered(cx, id, from, answer);
            }
            Some((caller, answer)) => {
                consumers.answered(cx, caller, (from, message.handle), answer);
                consumers.leave_if_settled(cx, caller);
            }
            None => {}
        }
    }

    pub fn opened(&mut self, peer: u32, out: &mut dyn Output) {
        if self.routes.open_peers.insert(peer) {
            let (consumers, calls, cx) = &mut self.parts(out);
            consumers.redeclare_at(cx, peer);
            calls.opened(peer, cx.out);
            self.with_part_calls(out, PartCalls::advance_all);
        }
    }

    pub fn closed(&mut self, peer: u32, out: &mut dyn Output) {
        self.routes.open_peers.remove(&peer);
        let (consumers, calls, cx) = &mut self.parts(out);
        consumers.redeclare_at(cx, peer);
        calls.closed(cx, peer);
        self.with_part_calls(out, |calls, cx| calls.closed(cx, peer));
    }

    pub fn tick(&mut self, out: &mut dyn Output) {
        let Self { consumers, calls, part_calls, routes, handles, timers } = self;
        let cx = &mut Shared { routes, handles, timers, now_ms: out.now_ms(), out };
        while let Some(timer) = cx.timers.pop_due(cx.now_ms) {
            match timer {
                Timer::Redeclare(caller) => consumers.declare(cx, caller),
                Timer::Reroute(id) if part_calls.contains(id) => part_calls.advance(cx, id),
                Timer::GiveUp(Caller::Call(id)) if part_calls.contains(id) => {
                    part_calls.give_up(cx, id)
                }
                Timer::Reroute(id) => calls.reroute(cx, id),
                Timer::GiveUp(Caller::Call(id)) if calls.contains(id) => calls.timed_out(cx, id),
                Timer::GiveUp(caller) => consumers.timed_out(cx, caller),
            }
        }
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.timers.next()
    }
}
