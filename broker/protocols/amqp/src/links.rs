//! Makes producers and consumers of a client's links, and ends them with what they own.

use foldhash::{HashMap, HashSet};
use futures::FutureExt;
use spanmq_api::{Error, Kind, Reason, checks::invalid};
use spanmq_front::{
    jms::names,
    session::{self, Event, Keepers, Leg, Role, jobs},
};
use xxhash_rust::xxh3::xxh3_128;

use crate::{
    addresses,
    codec::{Attach, SettleMode, Terminus, Value, filters_of},
    consumers::{Consumers, Terms, is_stored},
    failure::Failure,
    peer::Peer,
    producers::{Producers, Target, max_message_bytes},
    protocol::{Amqp, Due, Found, Link, LinkId, Promise},
    subscribing::{Named, Source, subscription_name},
};

/// What goes with a link.
enum Owned {
    TemporaryQueue(String),
    /// It goes if the link is closed, and stays if that is only detached.
    Subscription {
        name: String,
        is_shared: bool,
    },
    /// Until it has been found.
    Sought(String, Terms),
}

#[derive(Default)]
pub struct Links {
    pub producers: Producers,
    pub consumers: Consumers,
    pub keepers: Keepers,
    owned: HashMap<LinkId, Owned>,
    /// The durable subscriptions that have one consumer, on this connection.
    taken: HashSet<String>,
    last_generation: u64,
}

/// The rest of a connection.
type Parts<'a> = (&'a mut Peer, &'a mut Link);

fn claim_of(subscription: &str) -> String {
    names::claim(&format!("amqp-link.{:032x}", xxh3_128(subscription.as_bytes())))
}

impl Links {
    /// It is answered when the promise ends.
    pub fn attach(&mut self, (peer, link): Parts, id: LinkId, attach: &Attach) {
        let promise = link.promise(Due::Attach(id));
        let result = self.open((peer, link), id, attach, &promise);
        promise.end(result.map_err(Failure::from));
    }

    fn open(
        &mut self,
        (peer, link): Parts,
        id: LinkId,
        attach: &Attach,
        promise: &Promise,
    ) -> Result<(), Error> {
        let Some(mut end) = (if attach.receives { attach.source } else { attach.target }) else {
            return match attach.receives {
                true => self.seek(link, id, attach, promise),
                false => Err(invalid("a link that sends needs a target")),
            };
        };
        let dynamic = end.is_dynamic.then(|| addresses::dynamic(end.capabilities));
        if let Some(address) = &dynamic {
            (end.address, end.is_durable) = (Some(address.as_str()), false);
            self.make_temporary(link, id, address, promise)?;
        }
        let Some(reply) = peer.reply(id) else { return Ok(()) };
        if attach.receives {
            let source = Source::read(&link.client_id, attach, &end)?;
            reply.our_end = end.as_source();
            self.consumers.add(id, source.terms);
            return self.subscribe((peer, link), id, source, promise);
        }
        reply.our_end = end.as_target();
        reply.max_message_bytes = Some(max_message_bytes(&link.access.port) as u64);
        let target = match end.address.filter(|it| !it.is_empty()) {
            _ if end.is_coordinator => Target::Coordinator,
            None => Target::Relay,
            Some(address) => {
                let to =
                    addresses::checked(address, addresses::kind_by_capability(end.capabilities))?;
                names::destinations(&to).map(|_| Target::Fixed(to))?
            }
        };
        self.producers.add(id, target, attach.delivery_count);
        Ok(())
    }

    /// Only a queue needs making.
    fn make_temporary(
        &mut self,
        link: &mut Link,
        id: LinkId,
        address: &str,
        promise: &Promise,
    ) -> Result<(), Error> {
        let named = names::destinations(&addresses::destination(address, None))?;
        if let Some(queue) = named.first().filter(|it| it.kind() == Kind::Queue) {
            let parts = (link, &mut self.consumers.legs);
            self.keepers.keep(parts, (queue.to_string(), address), promise);
            self.owned.insert(id, Owned::TemporaryQueue(queue.to_string()));
        }
        Ok(())
    }

    fn subscribe(
        &mut self,
        (peer, link): Parts,
        id: LinkId,
        source: Source,
        promise: &Promise,
    ) -> Result<(), Error> {
        let legs = source.legs(peer.is_jms)?;
        if let Some(Named { name, is_shared: false, .. }) = &source.named {
            self.take_over((peer, link), name)?;
        }
        // A subscription whose topic or selector has changed begins anew.
        let replace = source.named.as_ref().map(|it| {
            jobs::unsubscribe(link.access.clone(), it.name.clone(), legs.clone()).boxed().shared()
        });
        if let Some(Named { name, is_durable: true, is_shared }) = source.named {
            self.owned.insert(id, Owned::Subscription { name, is_shared });
        }
        for to in legs {
            let job = replace.clone().filter(|_| is_stored(&to)).map(FutureExt::boxed);
            let from = match source.terms.is_browser {
                true => session::Source::Browse,
                false => session::Source::Consume(job),
            };
            let leg = self.consumers.legs.open(
                link,
                (Role::Consumer(id), from),
                to.clone(),
                promise.part(),
            );
            if let Some(leg) = leg {
                self.consumers.add_leg(id, leg, to);
            }
        }
        Ok(())
    }

    /// A durable subscription that is not shared has one consumer. A later one ends the connection
    /// of an earlier one, which may be dead, by taking its place on a claim. The consumers themselves
    /// have different IDs, so that what a crash leaves behind becomes suspects.
    fn take_over(&mut self, (peer, link): Parts, name: &str) -> Result<(), Error> {
        if !self.taken.insert(name.into()) {
            let message = format!("the subscription {name:?} has a consumer on this connection");
            return Err(Error::new(Reason::QueueInUse, message));
        }
        // The connection of a JMS client is the only one of its container.
        if !peer.is_jms {
            let promise = link.promise(Due::Nothing);
            self.last_generation = peer.now_ms.max(self.last_generation + 1);
            link.generation = self.last_generation;
            self.keepers.keep((link, &mut self.consumers.legs), (claim_of(name), "link"), &promise);
            link.generation = 0;
            promise.end(Ok(()));
        }
        Ok(())
    }

    /// A link with no source asks for the durable subscription of its name.
    fn seek(
        &mut self,
        link: &mut Link,
        id: LinkId,
        attach: &Attach,
        promise: &Promise,
    ) -> Result<(), Error> {
        let is_global = attach.desired.has_symbol("global");
        let is_shared = is_global || attach.desired.has_symbol("shared");
        let name =
            subscription_name((!is_global).then_some(&link.client_id), attach.name, is_shared)?;
        let terms =
            Terms { is_presettled: attach.settle_mode == SettleMode::Settled, ..Terms::default() };
        let (access, memory, promise) = (link.access.clone(), link.access.admit()?, promise.part());
        self.consumers.add(id, terms);
        self.owned.insert(id, Owned::Sought(name.clone(), terms));
        link.start(async move {
            let (queues, _held) = (jobs::subscriptions(&access, &name, true).await, memory);
            Event::Own(Found { link: id, queues, promise })
        });
        Ok(())
    }

    pub fn found(&mut self, (peer, link): Parts, Found { link: id, queues, promise }: Found) {
        let result = queues.and_then(|queues| {
            let Some((reply, Owned::Sought(name, terms))) =
                peer.reply(id).zip(self.owned.remove(&id))
            else {
                return Ok(());
            };
            let topics = queues.iter().map(|it| it.name.replacen(':', "://", 1));
            let address = Vec::from_iter(topics).join(",");
            let selector = queues.into_iter().next().map(|it| it.selector).unwrap_or_default();
            let filters = filters_of(&selector);
            let filters = Value::all(&filters).next().unwrap_or_default();
            let end = Terminus {
                address: Some(&address),
                is_durable: true,
                filters,
                ..Terminus::default()
            };
            reply.our_end = end.as_source();
            // Nothing says whether it is shared, so this link takes it from no other.
            let named = Some(Named { name, is_shared: true, is_durable: true });
            self.subscribe(
                (peer, link),
                id,
                Source { address, kind: None, selector, terms, named, settles_together: false },
                &promise,
            )
        });
        promise.end(result.map_err(Failure::from));
    }

    /// One of a link's legs could not subscribe.
    pub fn refused(&mut self, id: LinkId, (number, leg): (u64, Leg<Amqp>), error: Error) {
        // `a.>` stands for `a` too, but a rule for `a.>` is enough to consume it.
        let is_spare = self.consumers.do_without(id, number, &format!("{}.>", leg.destination))
            && error.reason() == Reason::PermissionDenied;
        leg.end(if is_spare { Ok(()) } else { Err(error.into()) });
    }

    pub fn start(&mut self, peer: &mut Peer, id: LinkId) {
        self.producers.start(id, peer);
        self.consumers.start(id);
    }

    pub fn end(&mut self, (peer, link): Parts, id: LinkId, closes: bool, promise: &Promise) {
        self.producers.remove(id);
        self.consumers.close(id, peer.is_jms, promise);
        match self.owned.remove(&id) {
            Some(Owned::TemporaryQueue(queue)) => {
                self.keepers.delete_queue((link, &mut self.consumers.legs), queue, promise);
            }
            Some(Owned::Subscription { name, is_shared }) => {
                if !is_shared {
                    self.taken.remove(&name);
                    self.keepers.release(&mut self.consumers.legs, &claim_of(&name), promise);
                }
                if closes {
                    let job = jobs::unsubscribe(link.access.clone(), name, Vec::new());
                    link.run(self.consumers.legs.closing_on(|_| true), promise.part(), job);
                }
            }
            Some(Owned::Sought(..)) | None => {}
        }
    }
}
