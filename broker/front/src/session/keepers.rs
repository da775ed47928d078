//! The legs that keep a connection's temporary queues in being, and the claim to its client ID.

use std::{collections::BTreeMap, time::Duration};

use futures::FutureExt;
use spanmq_api::v1::Subscribe;
use tokio::time::{sleep, timeout};

use super::{
    jobs,
    leg::Role,
    legs::{Legs, Source},
    link::{Event, Link},
    promise::Promise,
    protocol::Protocol,
};
use crate::jms::names;

/// After this a connection goes on, though its client ID has yet to be found unique.
const CLAIM_WITHIN: Duration = Duration::from_secs(5);
/// A temporary queue goes by itself in the end, so nobody waits long for that.
const DELETE_WITHIN: Duration = Duration::from_secs(2);

/// The rest of a connection.
type Parts<'a, P> = (&'a mut Link<P>, &'a mut Legs<P>);

/// By their queues.
#[derive(Default)]
pub struct Keepers(BTreeMap<String, u64>);

impl Keepers {
    /// Claims the link's client ID for the `connection` with this unique name. False if there is no
    /// room to. Otherwise the leg brings the answer, or [`Event::ClaimIsLate`] comes first.
    pub fn claim<P: Protocol>(
        &mut self,
        (link, legs): Parts<P>,
        connection: &str,
        promise: Promise<P>,
    ) -> bool {
        let queue = names::claim(&link.client_id);
        let is_open = self.attach((link, legs), Role::Claim, (queue, connection), promise);
        if is_open {
            link.start(sleep(CLAIM_WITHIN).map(|()| Event::ClaimIsLate));
        }
        is_open
    }

    /// Ends the promise of a claim that is unanswered, if it is. A refusal will then end the connection.
    pub fn do_without_claim<P: Protocol>(&self, (link, legs): Parts<P>) -> bool {
        let leg = self.0.get(&names::claim(&link.client_id)).and_then(|leg| legs.get_mut(*leg));
        leg.and_then(|leg| leg.promise.take()).map(|promise| promise.end(Ok(()))).is_some()
    }

    /// Makes a temporary queue, unless it has done so.
    pub fn keep<P: Protocol>(
        &mut self,
        parts: Parts<P>,
        (queue, connection): (String, &str),
        promise: &Promise<P>,
    ) {
        if !self.0.contains_key(&queue) {
            self.attach(parts, Role::Keeper, (queue, connection), promise.part());
        }
    }

    /// Leaves a temporary queue to go by itself, once it has no consumer.
    pub fn release<P: Protocol>(&mut self, legs: &mut Legs<P>, queue: &str, promise: &Promise<P>) {
        self.0.remove(queue).into_iter().for_each(|leg| legs.close(leg, promise, false));
    }

    /// Attaches to a temporary queue, and takes nothing from it. False if there is no room to.
    fn attach<P: Protocol>(
        &mut self,
        (link, legs): Parts<P>,
        role: Role<P::Consumer>,
        (queue, connection): (String, &str),
        promise: Promise<P>,
    ) -> bool {
        let to = Subscribe {
            destination: queue.clone(),
            consumer_id: connection.into(),
            sole: role == Role::Claim,
            ..Subscribe::default()
        };
        let leg = legs.open(link, (role, Source::Consume(None)), to, promise);
        leg.map(|leg| self.0.insert(queue, leg)).is_some()
    }

    /// Gives up the claim, and deletes the temporary queues.
    pub fn remove_all<P: Protocol>(&mut self, (link, legs): Parts<P>, promise: &Promise<P>) {
        // A claim's queue is empty, and is left to expire.
        if let Some(claim) = self.0.remove(&names::claim(&link.client_id)) {
            legs.close(claim, promise, false);
        }
        for queue in Vec::from_iter(self.0.keys().cloned()) {
            self.delete_queue((link, legs), queue, promise);
        }
    }

    /// Deletes any queue, once the legs that are closing on it have ended.
    pub fn delete_queue<P: Protocol>(
        &mut self,
        (link, legs): Parts<P>,
        queue: String,
        promise: &Promise<P>,
    ) {
        let keeper = self.0.remove(&queue).inspect(|leg| legs.close(*leg, promise, false));
        let (access, after) = (link.access.clone(), legs.closing_on(|it| it == queue));
        link.run(after, promise.part(), async move {
            let deleted = jobs::delete(&access, queue, String::new());
            if keeper.is_none() {
                return deleted.await;
            }
            let _ = timeout(DELETE_WITHIN, deleted).await;
            Ok(())
        });
    }
}
