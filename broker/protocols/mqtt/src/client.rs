//! What every part of a connection works with: its client's bytes, its streams and its session.

use crate::{
    codec::Replies,
    protocol::{Due, Legs, Link, Promise},
    session::Session,
};

pub struct Client {
    pub link: Link,
    pub legs: Legs,
    pub session: Session,
    pub replies: Replies,
    pub now_ms: u64,
}

impl Client {
    /// Has `work` add parts to a promise, which is due once those have ended.
    pub fn promising(&mut self, due: Due, work: impl FnOnce(&mut Self, &Promise)) {
        let promise = self.link.promise(due);
        work(self, &promise);
        promise.end(Ok(()));
    }

    pub fn close_legs(&mut self, legs: impl IntoIterator<Item = u64>, due: Due) {
        self.promising(due, |client, promise| {
            legs.into_iter().for_each(|leg| client.legs.close(leg, promise, false));
        });
    }
}
