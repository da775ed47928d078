//! What lasts as long as a connection: its temporary destinations, and the claim to its client ID.

use std::{collections::BTreeMap, time::Duration};

use futures::FutureExt;
use spanmq_api::{Error, Kind, Reason, v1::Subscribe};
use tokio::time::{sleep, timeout};

use super::{
    client::Client,
    codec::{JmsDestination, JmsKind},
    consumers::{Consumers, Source},
    exception::Exception,
    jobs,
    leg::Role,
    link::{Event, Link},
    names,
    promise::Promise,
    siblings::{Programs, Sibling},
};

/// After this a connection goes on, though its client ID has yet to be found unique.
const CLAIM_WITHIN: Duration = Duration::from_secs(5);
/// A temporary queue goes by itself in the end, so nobody waits long for that.
const DELETE_WITHIN: Duration = Duration::from_secs(2);
/// On one connection.
const MAX_TEMPORARIES: usize = 10_000;
const TEMPORARY_BYTES: usize = 256;

pub struct Temporaries {
    programs: Programs,
    sibling: Option<Sibling>,
    count: usize,
    /// The legs that keep its temporary queues and its claim in being, by their queues.
    keepers: BTreeMap<String, u64>,
}

/// The rest of a connection.
pub struct Parts<'a> {
    pub client: &'a mut Client,
    pub link: &'a mut Link,
    pub consumers: &'a mut Consumers,
}

impl Temporaries {
    pub fn new(programs: Programs) -> Self {
        Self { programs, sibling: None, count: 0, keepers: BTreeMap::new() }
    }

    /// Tells the client of what its program's other connections have made, and will make.
    pub fn watch(&mut self, Parts { client, link, .. }: Parts) {
        let account = link.access.caller.bearer.as_ref().map(|it| it.account.clone());
        let sibling = self
            .sibling
            .get_or_insert_with(|| self.programs.join(account, &client.connection, link.listen()));
        sibling.others().iter().for_each(|temporary| client.announce(temporary));
    }

    /// Its commands wait until the claim is answered.
    pub fn claim(&mut self, mut parts: Parts, promise: Promise) {
        let queue = names::claim(&parts.client.id);
        match self.keep(&mut parts, Role::Claim, queue, promise) {
            true => parts.link.start(sleep(CLAIM_WITHIN).map(|()| Event::ClaimIsLate)),
            false => parts.client.refuse(),
        }
    }

    pub fn claim_is_late(&self, Parts { client, consumers, .. }: Parts) {
        if let Some(&leg) = self.keepers.get(&names::claim(&client.id)) {
            consumers.do_without(client, leg);
        }
    }

    /// Attaches to a temporary queue, and takes nothing from it. False if there is no room to.
    fn keep(&mut self, parts: &mut Parts, role: Role, queue: String, promise: Promise) -> bool {
        let to = Subscribe {
            destination: queue.clone(),
            consumer_id: parts.client.connection.clone(),
            sole: role == Role::Claim,
            ..parts.client.subscription()
        };
        let leg = parts.consumers.open_leg(parts.link, (role, Source::Consume(None)), to, promise);
        leg.map(|leg| self.keepers.insert(queue, leg)).is_some()
    }

    /// Only a temporary queue needs making. All others come with their first use.
    pub fn add(
        &mut self,
        mut parts: Parts,
        added: &JmsDestination,
        promise: &Promise,
    ) -> Result<(), Exception> {
        let destinations = names::destinations(added)?;
        let ([destination], true) = (&destinations[..], added.is_temporary()) else {
            return Ok(());
        };
        if self.count >= MAX_TEMPORARIES {
            let message = format!(
                "this connection has its limit of {MAX_TEMPORARIES} temporary destinations"
            );
            return Err(Error::new(Reason::LimitReached, message).into());
        }
        if added.kind == JmsKind::TempQueue && !self.keepers.contains_key(destination.as_str()) {
            self.keep(&mut parts, Role::Keeper, destination.to_string(), promise.part());
        }
        if self.sibling.is_none() {
            self.watch(parts);
        }
        self.tell(added, false, promise);
        Ok(())
    }

    fn tell(&mut self, about: &JmsDestination, is_gone: bool, promise: &Promise) {
        self.count = self.sibling.as_ref().map_or(0, |it| it.tell(about, is_gone, promise));
    }

    pub fn remove(
        &mut self,
        mut parts: Parts,
        removed: &JmsDestination,
        promise: &Promise,
    ) -> Result<(), Exception> {
        let queues =
            names::destinations(removed)?.into_iter().filter(|it| it.kind() == Kind::Queue);
        queues.for_each(|queue| self.delete_queue(&mut parts, queue.to_string(), promise));
        if removed.is_temporary() {
            self.tell(removed, true, promise);
        }
        Ok(())
    }

    pub fn remove_all(&mut self, mut parts: Parts, promise: &Promise) {
        // A claim's queue is empty, and is left to expire.
        if let Some(claim) = self.keepers.remove(&names::claim(&parts.client.id)) {
            parts.consumers.close_leg(claim, promise, false);
        }
        Vec::from_iter(self.keepers.keys().cloned())
            .into_iter()
            .for_each(|queue| self.delete_queue(&mut parts, queue, promise));
        if let Some(sibling) = self.sibling.take() {
            sibling.own().iter().for_each(|own| self.count = sibling.tell(own, true, promise));
        }
    }

    fn delete_queue(
        &mut self,
        Parts { link, consumers, .. }: &mut Parts,
        queue: String,
        promise: &Promise,
    ) {
        let keeper =
            self.keepers.remove(&queue).inspect(|leg| consumers.close_leg(*leg, promise, false));
        let (access, after) = (link.access.clone(), consumers.closing_on(|it| it == queue));
        link.run(after, promise.part(), async move {
            let deleted = jobs::delete(&access, queue, String::new());
            if keeper.is_none() {
                return deleted.await;
            }
            let _ = timeout(DELETE_WITHIN, deleted).await;
            Ok(())
        });
    }

    pub fn memory_bytes(&self) -> usize {
        self.count * TEMPORARY_BYTES
    }
}
