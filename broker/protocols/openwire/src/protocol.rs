//! The types of an OpenWire session.

use spanmq_front::session::{self, Protocol};

use super::{
    codec::{ConsumerKey, ProducerId},
    exception::Exception,
    siblings::News,
};

pub struct OpenWire;

pub type Link = session::Link<OpenWire>;
pub type Promise = session::Promise<OpenWire>;

impl Protocol for OpenWire {
    const NAME: &'static str = "OpenWire";
    type Due = Due;
    type Failure = Exception;
    type Event = News;
    type Consumer = ConsumerKey;
    /// With the number of its dispatch.
    type Delivery = (ConsumerKey, i64);

    fn rolled_back(cause: Exception) -> Exception {
        cause.rolled_back()
    }
}

/// What a client waits for. If it waits for nothing, a failure goes to its exception listener.
#[derive(Default)]
pub struct Due {
    /// The ID of a command.
    pub response: Option<i32>,
    /// Room in a producer's window.
    pub window: Option<(ProducerId, usize)>,
    /// A client ignores the responses to what it replays after a failover.
    pub may_be_replayed: bool,
}

impl session::Due for Due {
    fn is_awaited(&self) -> bool {
        self.response.is_some()
    }

    fn is_answered(&self) -> bool {
        self.response.is_some() || self.window.is_some()
    }
}
