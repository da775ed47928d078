//! The edge broker's side of queues and durable subscriptions. It is sans-IO.
//!
//! It keeps what each consumer wants as a value, and declares that whole to the home after every
//! reset of the channel. There are no commands to replay, and so none to forget.

mod calls;
mod consumer;
mod routes;
mod streams;
mod transaction;
mod wind_down;

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Error, Reason,
    checks::made_up_by,
    internal::v1::{HomeNews, ToHome, ToRelay, envelope::Body, to_home::Request},
    v1::{
        AckRequest, BackUpRequest, BackUpResponse, BrowseQueueRequest, CommitRequest,
        CommitResponse, ConsumeResponse, DeleteQueueRequest, DeliveryBatch, ExtendRequest,
        ListQueuesRequest, ListQueuesResponse, NackRequest, PurgeQueueRequest, ReceiveRequest,
        RedriveQueueRequest, RedriveQueueResponse, RestoreRequest,
    },
};
use spanmq_home::{clock_step::ClockStep, deadlines::Deadlines, policy::Policy};

/// Where a relay's effects go.
pub trait Output {
    /// On the homes lane.
    fn send(&mut self, peer: u32, body: Body);
    /// Give `cost` back to [`Relay::drained`] once the response has been written out.
    fn respond(&mut self, client: u64, response: ConsumeResponse, cost: u64);
    /// Ends a stream, after its responses.
    fn end(&mut self, client: u64, result: Result<(), Error>);
    fn finish(&mut self, call: u64, result: Result<Reply, Error>);
}

/// A unary call.
#[derive(Clone, Debug)]
pub enum Call {
    Receive(ReceiveRequest),
    Ack(AckRequest),
    Nack(NackRequest),
    Extend(ExtendRequest),
    Commit(CommitRequest),
    ListQueues(ListQueuesRequest),
    BrowseQueue(BrowseQueueRequest),
    PurgeQueue(PurgeQueueRequest),
    RedriveQueue(RedriveQueueRequest),
    DeleteQueue(DeleteQueueRequest),
    BackUp(BackUpRequest),
    Restore(RestoreRequest),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Received(Vec<DeliveryBatch>),
    /// For `Ack`, `Nack` and `Extend`.
    Settled,
    Committed(CommitResponse),
    Redriven(RedriveQueueResponse),
    Listed(ListQueuesResponse),
    Browsed {
        batches: Vec<DeliveryBatch>,
        cursor: u64,
    },
    /// How many messages were purged, redriven, deleted or restored.
    Affected(u64),
    BackedUp(BackUpResponse),
}

/// How soon a home that is not serving a destination yet is asked again.
const MOVING_MS: u64 = 25;

/// Streams and calls are numbered apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Client {
    Stream(u64),
    Call(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Redeclare(Client),
    Reroute(u64),
    GiveUp(Client),
}

pub struct Relay {
    /// For the timestamps of a commit's messages.
    pub clock_step: ClockStep,
    policy: Policy,
    /// Keeps the names that this relay makes up apart from those of its earlier runs.
    incarnation: u64,
    open_peers: BTreeSet<u32>,
    adoptions: routes::Adoptions,
    consumers: BTreeMap<Client, consumer::Consumer>,
    calls: BTreeMap<u64, calls::Pending>,
    calls_bytes: usize,
    used_ids: transaction::UsedIds,
    /// Each declaration has a new handle, so that answers to an earlier one fall away.
    handles: BTreeMap<u64, Client>,
    last_handle: u64,
    timers: Deadlines<Timer>,
}

fn send(out: &mut impl Output, home: u32, handle: u64, request: Request) {
    out.send(home, Body::ToHome(ToHome { handle, request: Some(request), ..ToHome::default() }));
}

impl Relay {
    /// `incarnation` must differ for each relay that this broker makes. The channel to the broker
    /// itself counts as open.
    pub fn new(policy: Policy, incarnation: u64) -> Self {
        Self {
            clock_step: ClockStep::default(),
            open_peers: [policy.me].into(),
            policy,
            incarnation,
            adoptions: routes::Adoptions::default(),
            consumers: BTreeMap::new(),
            calls: BTreeMap::new(),
            calls_bytes: 0,
            used_ids: transaction::UsedIds::default(),
            handles: BTreeMap::new(),
            last_handle: 0,
            timers: Deadlines::default(),
        }
    }

    pub fn set_policy(&mut self, policy: Policy, out: &mut impl Output) {
        self.policy = policy;
        self.adoptions.keep_to(&self.policy);
        for client in self.consumers.keys().copied().collect::<Vec<_>>() {
            self.declare(client, out);
        }
        self.reroute_all(out);
    }

    /// The broker has given this relay the change itself, with a policy.
    pub fn take_news(&mut self, from: u32, news: &HomeNews, out: &mut impl Output) {
        self.adoptions.take(from, news);
        self.reroute_all(out);
    }

    pub fn handle(&mut self, from: u32, message: ToRelay, now_ms: u64, out: &mut impl Output) {
        let (Some(&client), Some(answer)) = (self.handles.get(&message.handle), message.answer)
        else {
            return;
        };
        match client {
            _ if self.consumers.contains_key(&client) => {
                self.consumer_answered(client, answer, now_ms, out);
                self.leave_if_settled(client, now_ms, out);
            }
            Client::Call(call) => self.call_answered(call, from, answer, now_ms, out),
            Client::Stream(_) => {}
        }
    }

    pub fn opened(&mut self, peer: u32, out: &mut impl Output) {
        if !self.open_peers.insert(peer) {
            return;
        }
        for client in self.consumers_at(peer) {
            self.declare(client, out);
        }
        self.send_calls(peer, out);
    }

    pub fn closed(&mut self, peer: u32, out: &mut impl Output) {
        self.open_peers.remove(&peer);
        for client in self.consumers_at(peer) {
            self.unlink(client);
            self.declare(client, out);
        }
        self.calls_cut_off(peer, out);
        self.reroute_all(out);
    }

    pub fn tick(&mut self, now_ms: u64, out: &mut impl Output) {
        while let Some(timer) = self.timers.pop_due(now_ms) {
            match timer {
                Timer::Redeclare(client) => self.declare(client, out),
                Timer::Reroute(call) => self.reroute(call, out),
                Timer::GiveUp(Client::Call(call)) if self.calls.contains_key(&call) => {
                    self.call_timed_out(call, out);
                }
                Timer::GiveUp(client) if self.is_winding_down(client) => {
                    self.leave(client, now_ms, out);
                }
                Timer::GiveUp(client) => self.consumer_timed_out(client, now_ms, out),
            }
        }
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.timers.next()
    }

    fn new_handle(&mut self, client: Client) -> u64 {
        self.last_handle += 1;
        self.handles.insert(self.last_handle, client);
        self.last_handle
    }

    /// A name that no client can give, and that no other relay makes.
    fn made_up_name(&mut self) -> String {
        self.last_handle += 1;
        format!("{}{}-{}", made_up_by(self.policy.me), self.incarnation, self.last_handle)
    }

    fn out_of_reach(&self, home: u32) -> Error {
        let message = format!("broker {}, the home, is out of reach", self.policy.name(home));
        Error::new(Reason::Unavailable, message)
    }
}
