//! The links on which a client receives, and the deliveries that it has yet to settle. Each file
//! beside this one gives [`Consumers`] one more job.

mod credit;
mod dispatch;
mod keys;
mod settling;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use foldhash::HashMap;
use spanmq_api::{
    Token,
    v1::{Action, Delivery, Subscribe},
};
use spanmq_front::session::Legs;

use crate::{
    codec::Outcome,
    protocol::{Amqp, LinkId, Promise},
};

/// What an unsettled or waiting delivery takes, beside its bytes.
const DELIVERY_BYTES: usize = 192;

/// A delivery to the client, by its channel and its ID.
pub type DeliveryKey = (u16, u32);

/// How a link is to be served.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub is_browser: bool,
    pub is_no_local: bool,
    /// A message counts as consumed once it is sent.
    pub is_presettled: bool,
    /// For a delivery that the client settles with none.
    pub default_outcome: Option<Outcome>,
}

#[derive(Clone, Copy, PartialEq)]
enum Pulling {
    Freely,
    /// Its pull does not wait. With how many more deliveries would fill it.
    ForDrain(u32),
    /// It had nothing more for this drain.
    Dry,
    /// Until its pull is known to be withdrawn, what it brings goes back.
    Withdrawn,
    /// A browser is at its end.
    Finished,
}

/// One of a link's legs.
struct Feed {
    leg: u64,
    /// Its messages have tokens, and can be given back.
    is_stored: bool,
    pulling: Pulling,
    /// What it has subscribed with, while that gives it one message of a key at a time.
    one_by_one: Option<Box<Subscribe>>,
    /// What it has brought and the client has no room for, each with its size.
    waiting: VecDeque<(Delivery, usize)>,
}

/// A live message as it was sent. No home has it, so it is delivered again from here.
struct Copy {
    message: Vec<u8>,
    failures: u32,
}

#[derive(Default)]
struct Consumer {
    terms: Terms,
    feeds: Vec<Feed>,
    /// Live messages that the client has given back, in their first order.
    again: BTreeMap<u64, Copy>,
    is_started: bool,
    credit: u32,
    delivery_count: u32,
    /// While it drains: when that is answered though a home has not been heard.
    drain_by_ms: Option<u64>,
    held: u32,
}

enum Kept {
    Stored {
        leg: u64,
        token: Token,
    },
    /// With its place among all live messages.
    Live(u64, Copy),
}

/// An outcome that waits for a transaction.
#[derive(Clone, Copy)]
struct Enlisted {
    transaction: i64,
    outcome: Outcome,
    is_settled: bool,
}

struct Held {
    link: LinkId,
    kept: Kept,
    expires_ms: Option<i64>,
    enlisted: Option<Enlisted>,
}

#[derive(Default)]
pub struct Consumers {
    pub legs: Legs<Amqp>,
    all: HashMap<LinkId, Consumer>,
    held: BTreeMap<DeliveryKey, Held>,
    /// Those that have just settled something within a transaction.
    transacting: BTreeSet<LinkId>,
    /// The next flush looks at these.
    dirty: BTreeSet<LinkId>,
    /// The same, and they wait for room that no frame or event need announce.
    blocked: BTreeSet<LinkId>,
    drain_deadlines: BTreeSet<(u64, LinkId)>,
    waiting_bytes: usize,
    copied_bytes: usize,
    copies_made: u64,
}

pub fn is_stored(to: &Subscribe) -> bool {
    !to.durable.is_empty() || to.destination.starts_with("queue:")
}

impl Copy {
    fn bytes(&self) -> usize {
        self.message.capacity() + DELIVERY_BYTES
    }
}

impl Feed {
    /// Gives the bytes that this frees.
    fn give_back(&mut self, legs: &mut Legs<Amqp>) -> usize {
        let release = |(delivery, bytes): (Delivery, usize)| {
            legs.settle(self.leg, Action::Release, delivery.token.parse().ok());
            bytes
        };
        self.waiting.drain(..).map(release).sum()
    }
}

impl Consumers {
    /// It takes credit from now on, and gets nothing until it is started.
    pub fn add(&mut self, id: LinkId, terms: Terms) {
        self.all.insert(id, Consumer { terms, ..Consumer::default() });
    }

    pub fn add_leg(&mut self, id: LinkId, leg: u64, to: Subscribe) {
        let is_stored = is_stored(&to);
        let one_by_one = (is_stored && !to.settles_together).then(|| to.into());
        let feed =
            Feed { leg, is_stored, pulling: Pulling::Freely, one_by_one, waiting: VecDeque::new() };
        self.all.entry(id).and_modify(|it| it.feeds.push(feed));
    }

    /// Goes on without a leg that was refused, if another has this destination.
    pub fn do_without(&mut self, id: LinkId, refused: u64, other: &str) -> bool {
        let Some(Consumer { feeds, .. }) = self.all.get_mut(&id) else { return false };
        feeds.retain(|it| it.leg != refused);
        feeds.iter().filter_map(|it| self.legs.get(it.leg)).any(|leg| leg.destination == other)
    }

    pub fn start(&mut self, id: LinkId) {
        self.all.entry(id).and_modify(|it| it.is_started = true);
        self.dirty.insert(id);
    }

    /// Gives back what a link holds. Unless that is known to be unseen, the end of its legs marks it
    /// as redelivered, and charges it nothing.
    pub fn close(&mut self, id: LinkId, is_jms: bool, promise: &Promise) {
        let Some(consumer) = self.all.remove(&id) else { return };
        // A JMS client has settled whatever its program has had.
        let is_unseen = is_jms || consumer.terms.default_outcome == Some(Outcome::Released);
        let of_session = (id.session.channel, 0)..=(id.session.channel, u32::MAX);
        let own = self.held.extract_if(of_session, |_, it| it.link == id);
        for (_, held) in own.take(consumer.held as usize) {
            match held.kept {
                Kept::Live(_, copy) => self.copied_bytes -= copy.bytes(),
                Kept::Stored { leg, token } if held.enlisted.is_some() => {
                    self.legs.settle(leg, Action::Abandon, Some(token));
                }
                Kept::Stored { leg, token } => {
                    self.legs.settle(leg, Action::Release, is_unseen.then_some(token));
                }
            }
        }
        self.copied_bytes -= consumer.again.values().map(Copy::bytes).sum::<usize>();
        consumer.drain_by_ms.into_iter().for_each(|ms| _ = self.drain_deadlines.remove(&(ms, id)));
        for mut feed in consumer.feeds {
            self.waiting_bytes -= feed.give_back(&mut self.legs);
            self.legs.close(feed.leg, promise, !consumer.terms.is_browser);
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.held.len() * DELIVERY_BYTES + self.waiting_bytes + self.copied_bytes
    }
}
