//! What a consumer asks for.

use spanmq_api::{Kind, Pattern, Selector, limits::MAX_FRAME_BYTES, v1::Subscribe};

use crate::{Error, Start, unique_id::unique_id};

/// What to receive. A string converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Subscription(pub(crate) Subscribe);

impl Subscription {
    /// A queue, a topic, or a topic pattern in which `*` stands for one word and a final `>` for
    /// one or more.
    pub fn new(destination: impl Into<String>) -> Self {
        Self(Subscribe { destination: destination.into(), ..Subscribe::default() })
    }

    /// Takes only the messages for which a JMS selector is true, such as `region = 'eu'`.
    pub fn selector(mut self, selector: impl Into<String>) -> Self {
        self.0.selector = selector.into();
        self
    }

    /// Names a subscription to topics that keeps messages while nobody reads. Consumers that give
    /// the same pattern and name share it like a queue.
    pub fn durable(mut self, name: impl Into<String>) -> Self {
        self.0.durable = name.into();
        self
    }

    /// Starts among the messages that topics retain, and goes on with new ones. Such a reader comes
    /// back where it was after a lost connection. With [`durable`](Self::durable), this is where a
    /// new subscription starts; one that exists stays where it is.
    pub fn start(mut self, start: Start) -> Self {
        self.0.start = Some(start.into());
        self
    }

    /// How many deliveries may be unsettled; the default is 32. With 0, each receive fetches one.
    pub fn prefetch(mut self, deliveries: u32) -> Self {
        self.0.prefetch = Some(deliveries);
        self
    }

    /// How many deliveries of one key may be unsettled; the default is 1. With more, a failure can
    /// be passed by the later ones that the application has received already.
    pub fn key_window(mut self, deliveries: u32) -> Self {
        self.0.key_window = deliveries;
        self
    }

    /// For a consumer that collects deliveries before it settles any, as for one
    /// [`Transaction`](crate::Transaction), and so could not wait for a key's turn. Its key window
    /// is its prefetch unless it sets one. A transacted consumer always has this.
    pub fn settles_together(mut self, together: bool) -> Self {
        self.0.settles_together = together;
        self
    }

    /// A key that this consumer is given stays with it, also while it holds none of that key: until
    /// it goes, or until a message is the [`last_of_key`](crate::Message::last_of_key). After a
    /// restart or a failover of the home, it keeps only the keys that it holds messages of.
    pub fn sticky_keys(mut self, sticky: bool) -> Self {
        self.0.sticky_keys = sticky;
        self
    }

    /// While any consumer of a queue is exclusive, the oldest such gets every message. One with a
    /// higher priority takes over, once the one before it has settled all that it holds.
    pub fn exclusive(mut self, exclusive: bool) -> Self {
        self.0.exclusive = exclusive;
        self
    }

    /// It gets stored messages only while no consumer with a higher priority takes them. The
    /// default is 0.
    pub fn priority(mut self, priority: i8) -> Self {
        self.0.priority = priority.into();
        self
    }

    /// Has a live subscriber settle its deliveries, and so keep to its prefetch. Nothing is
    /// delivered to it again: a nack only makes room for the next message.
    pub fn confirm(mut self, confirm: bool) -> Self {
        self.0.confirm = confirm;
        self
    }

    /// Checks it, and makes it one new consumer's own. Also says whether its messages are stored.
    pub(crate) fn into_wire(self, name: &str) -> Result<(Subscribe, bool), Error> {
        let pattern: Pattern = self.0.destination.parse()?;
        Selector::check_syntax(&self.0.selector)?;
        let is_stored = pattern.kind() == Kind::Queue || !self.0.durable.is_empty();
        let subscribe = Subscribe {
            destination: pattern.to_string(),
            name: name.to_owned(),
            consumer_id: unique_id(),
            packed: true,
            max_response_bytes: MAX_FRAME_BYTES as u64,
            ..self.0
        };
        Ok((subscribe, is_stored))
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for Subscription {
    fn from(destination: &T) -> Self {
        Self::new(destination.as_ref())
    }
}

impl From<String> for Subscription {
    fn from(destination: String) -> Self {
        Self::new(destination)
    }
}
