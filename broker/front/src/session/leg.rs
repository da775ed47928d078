//! One Consume stream. A consumer has one for each pattern that it stands for.
//!
//! With prefetch 0 it pulls, so that its credit can grow while nothing is settled.

use spanmq_api::{
    Token,
    v1::{Action, ConsumeRequest, Pull, Quit, SessionChange, Settle},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    link::{Access, LegStream},
    promise::Promise,
    protocol::Protocol,
};

/// The pull that withdraws all others. Its answer comes after the last delivery.
const LAST_PULL: Pull = Pull { id: u64::MAX, count: 0, no_wait: true, waits_until_ms: 0 };

/// The ID of the settle whose answer ends a handing over.
pub(super) const HANDED_OVER: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Role<K> {
    Consumer(K),
    /// It takes nothing, and keeps a temporary queue in being.
    Keeper,
    /// The same for the queue that stands for the client's ID.
    Claim,
    /// It has been closed, and waits for its stream to end.
    Closing,
}

pub struct Leg<P: Protocol> {
    pub number: u64,
    pub role: Role<P::Consumer>,
    pub destination: String,
    stream: LegStream,
    /// Set once it is closing. Its token is cancelled when others need wait for it no longer.
    pub(super) ended: Option<DropGuard>,
    /// Ends when it has subscribed, and after a close when its stream has ended.
    pub promise: Option<Promise<P>>,
    /// What its latest pull has yet to bring.
    pub outstanding: u32,
    pub pull_id: u64,
    pull: Option<Pull>,
    settles: Vec<Settle>,
    /// For the settles that have an ID, in their order.
    awaited: std::collections::VecDeque<Promise<P>>,
    quits: bool,
    /// It does not quit, since another leg is to take over what it holds.
    pub(super) hands_over: bool,
}

impl<P: Protocol> Leg<P> {
    pub(super) fn new(
        (number, role): (u64, Role<P::Consumer>),
        destination: String,
        stream: LegStream,
        promise: Promise<P>,
    ) -> Self {
        let (outstanding, pull_id, pull, settles, awaited, quits) = Default::default();
        Self {
            number,
            role,
            destination,
            stream,
            ended: None,
            promise: Some(promise),
            outstanding,
            pull_id,
            pull,
            settles,
            awaited,
            quits,
            hands_over: false,
        }
    }

    pub fn pull(&mut self, pull: Pull) {
        (self.outstanding, self.pull_id) = (pull.count, self.pull_id + 1);
        self.pull = Some(Pull { id: self.pull_id, ..pull });
    }

    pub fn settle(&mut self, action: Action, token: Token) {
        if self.settles.last().is_none_or(|last| last.action() != action || last.id != 0) {
            self.settles.push(Settle { action: action.into(), ..Settle::default() });
        }
        self.settles.last_mut().into_iter().for_each(|last| token.push_onto(&mut last.ranges));
    }

    /// Ends the promise once what has just been settled is stored.
    pub fn await_settled(&mut self, promise: Promise<P>) {
        match self.settles.last_mut().filter(|last| last.id == 0) {
            Some(last) => {
                last.id = 1;
                self.awaited.push_back(promise);
            }
            None => promise.end(Ok(())),
        }
    }

    /// The same for all that it has settled, in this turn or before.
    pub fn await_all_settled(&mut self, promise: Promise<P>) {
        self.settles.push(Settle::default());
        self.await_settled(promise);
    }

    /// A paused leg brings nothing, until it goes on or is closed.
    pub fn set_paused(&self, is_paused: bool) {
        self.stream.gate.set_paused(is_paused);
    }

    /// For the leg that has a session. The promise ends once the change is stored.
    pub fn change_session(&mut self, change: SessionChange, promise: Promise<P>) {
        self.settles.push(Settle { session: Some(change.into()), ..Settle::default() });
        self.await_settled(promise);
    }

    pub(super) fn settled(&mut self, result: Result<(), P::Failure>) {
        if let Some(promise) = self.awaited.pop_front() {
            promise.end(result);
        }
    }

    /// It quits once nothing more is on its way, since a quit marks what it holds as redelivered.
    pub(super) fn close(&mut self, promise: Promise<P>, may_have_more: bool) {
        self.promise.replace(promise).into_iter().for_each(|opening| opening.end(Ok(())));
        self.role = Role::Closing;
        self.stream.gate.close();
        self.ended.get_or_insert_with(|| CancellationToken::new().drop_guard());
        match may_have_more && (self.pull_id > 0 || self.hands_over) {
            true => self.pull = Some(LAST_PULL),
            false => self.quits = true,
        }
    }

    pub(super) fn drained(&mut self, pull_id: u64) {
        match pull_id == LAST_PULL.id {
            true if self.hands_over => {
                self.settles.push(Settle { id: HANDED_OVER, ..Settle::default() })
            }
            is_last => self.quits |= is_last,
        }
    }

    pub(super) fn flush(&mut self, access: &Access) {
        let mut requests = Vec::from_iter(
            std::mem::take(&mut self.settles)
                .into_iter()
                .map(|it| ConsumeRequest { settle: Some(it), ..Default::default() }),
        );
        let (pull, quit) = (self.pull.take(), std::mem::take(&mut self.quits).then(Quit::default));
        // What is given back must not come straight back to a pull that is about to be withdrawn.
        if pull.is_some_and(|it| it.count == 0) || pull.is_some() && requests.is_empty() {
            requests.insert(0, ConsumeRequest { pull, ..Default::default() });
        } else if let Some(last) = requests.last_mut() {
            last.pull = pull;
        }
        requests.extend(quit.is_some().then(|| ConsumeRequest { quit, ..Default::default() }));
        requests
            .into_iter()
            .for_each(|request| _ = self.stream.requests.send(access.small(request)));
    }

    pub fn end(self, result: Result<(), P::Failure>) {
        self.promise
            .into_iter()
            .chain(self.awaited)
            .for_each(|promise| promise.end(result.clone()));
    }
}
