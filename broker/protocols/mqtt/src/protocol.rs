//! The types of an MQTT session.

use spanmq_api::Error;
use spanmq_front::session::{self, Protocol};

pub struct Mqtt;

pub type Link = session::Link<Mqtt>;
pub type Legs = session::Legs<Mqtt>;
pub type Leg = session::Leg<Mqtt>;
pub type Promise = session::Promise<Mqtt>;

impl Protocol for Mqtt {
    const NAME: &'static str = "MQTT";
    const IS_LEAN: bool = true;
    type Due = Due;
    type Failure = Error;
    type Event = ();
    type Consumer = Purpose;
    type Delivery = ();
}

/// What a leg is for. A number is that of a subscription.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// It holds the client's ID and its session.
    Session,
    /// It brings the messages that nothing stores for the subscription.
    Live(u64),
    /// It reads the subscription's durable one.
    Durable(u64),
    /// It brings the retained messages.
    Snapshot(u64),
    /// It tells a durable subscription's home how long to keep that, and closes.
    Notice,
}

/// What has been done, or has failed.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Due {
    /// A failure ends the connection.
    #[default]
    Nothing,
    /// The PUBLISH with this place among those that are answered.
    Published(u64),
    /// A transient message has been sent on.
    SentOn,
    /// A message at QoS 0 that is persistent.
    PublishedUnanswered,
    /// The session's oldest change that was unanswered.
    Stored,
    /// Legs of this subscription have subscribed.
    Opened(u64),
    /// The legs of a subscription that has ended have closed.
    Closed,
    /// The homes of this subscription's durable ones know that it has ended.
    Released(u64),
}

impl session::Due for Due {
    fn is_awaited(&self) -> bool {
        !matches!(self, Self::Nothing | Self::SentOn)
    }

    fn is_answered(&self) -> bool {
        *self != Self::Nothing
    }
}
