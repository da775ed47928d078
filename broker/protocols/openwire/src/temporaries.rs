//! What lasts as long as a connection: its temporary destinations, and the claim to its client ID.

use spanmq_api::{Error, Kind, Reason};
use spanmq_front::{jms::names, session::Keepers};

use super::{
    client::Client,
    codec::{JmsDestination, JmsKind},
    consumers::Consumers,
    exception::Exception,
    protocol::{Link, Promise},
    siblings::{Programs, Sibling},
};

/// On one connection.
const MAX_TEMPORARIES: usize = 10_000;
const TEMPORARY_BYTES: usize = 256;

pub struct Temporaries {
    programs: Programs,
    sibling: Option<Sibling>,
    count: usize,
    keepers: Keepers,
}

/// The rest of a connection.
pub struct Parts<'a> {
    pub client: &'a mut Client,
    pub link: &'a mut Link,
    pub consumers: &'a mut Consumers,
}

impl Temporaries {
    pub fn new(programs: Programs) -> Self {
        Self { programs, sibling: None, count: 0, keepers: Keepers::default() }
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
    pub fn claim(&mut self, Parts { client, link, consumers }: Parts, promise: Promise) {
        if !self.keepers.claim((link, &mut consumers.legs), &client.connection, promise) {
            client.refuse();
        }
    }

    pub fn claim_is_late(&self, Parts { client, link, consumers }: Parts) {
        client.is_paused &= !self.keepers.do_without_claim((link, &mut consumers.legs));
    }

    /// Only a temporary queue needs making. All others come with their first use.
    pub fn add(
        &mut self,
        parts: Parts,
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
        if added.kind == JmsKind::TempQueue {
            let queue = (destination.to_string(), &*parts.client.connection);
            self.keepers.keep((parts.link, &mut parts.consumers.legs), queue, promise);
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
        parts: Parts,
        removed: &JmsDestination,
        promise: &Promise,
    ) -> Result<(), Exception> {
        let queues =
            names::destinations(removed)?.into_iter().filter(|it| it.kind() == Kind::Queue);
        for queue in queues {
            self.keepers.delete_queue(
                (parts.link, &mut parts.consumers.legs),
                queue.to_string(),
                promise,
            );
        }
        if removed.is_temporary() {
            self.tell(removed, true, promise);
        }
        Ok(())
    }

    pub fn remove_all(&mut self, parts: Parts, promise: &Promise) {
        self.keepers.remove_all((parts.link, &mut parts.consumers.legs), promise);
        if let Some(sibling) = self.sibling.take() {
            sibling.own().iter().for_each(|own| self.count = sibling.tell(own, true, promise));
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.count * TEMPORARY_BYTES
    }
}
