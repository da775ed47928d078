//! An open connection: it turns frames into streams and calls, and their events into frames.

use bytes::Bytes;
use spanmq_front::{jms::lacks, session::Sending};

use crate::{
    codec::{
        Attach, Binary, Control, Described, Flow, Frame, List, Outcome, Performative, Raw,
        descriptors::{DECLARED, REJECTED, TRANSACTIONAL_STATE},
    },
    coordinator::Coordinator,
    failure::{Failure, ILLEGAL_STATE, RESOURCE_LIMIT_EXCEEDED, ROLLBACK, UNKNOWN_TRANSACTION},
    links::Links,
    message::{Intake, Sections},
    peer::Peer,
    producers::{Arrival, Target},
    protocol::{Amqp, Due, Link, LinkId, Promise, Sent},
};

/// A link keeps parts of its attach.
const MAX_ATTACH_BYTES: usize = 16 << 10;

pub struct Translator {
    pub peer: Peer,
    pub link: Link,
    pub links: Links,
    pub sending: Sending<Amqp>,
    coordinator: Coordinator,
}

impl Translator {
    pub fn new(peer: Peer, link: Link) -> Self {
        let (links, sending, coordinator) = Default::default();
        Self { peer, link, links, sending, coordinator }
    }

    /// Whether a frame must wait for an answer to an earlier one. A client may use a channel or a
    /// handle again at once, and may leave without waiting for its commit.
    pub fn must_wait(&self, Frame { channel, performative }: &Frame) -> bool {
        match performative {
            Performative::Begin(_) => self.peer.is_going(*channel, None),
            Performative::Attach(it) => self.peer.is_going(*channel, Some(it.handle)),
            Performative::Detach { .. } | Performative::End => {
                self.coordinator.is_committing(Some(*channel))
            }
            Performative::Close => self.coordinator.is_committing(None),
            _ => false,
        }
    }

    /// Takes a frame that was read from these bytes. An error ends the connection.
    pub fn frame(&mut self, frame: Frame, bytes: &Bytes) -> Result<(), Failure> {
        let (Self { peer, link, links, .. }, channel) = (&mut *self, frame.channel);
        match frame.performative {
            Performative::Transfer(transfer) => {
                let id = peer.transferred(channel, transfer.handle)?;
                let parts = (peer, &*link.access.port);
                if let Some(arrival) = links.producers.transfer(parts, id, (&transfer, bytes))? {
                    self.arrived(arrival);
                }
            }
            Performative::Disposition(it) => {
                match (peer.session_id(channel)?, it.state.transaction) {
                    _ if !it.is_of_receiver => {}
                    (session, None) => links.consumers.dispose((peer, link), session, &it),
                    (_, Some(id)) => {
                        self.coordinator.dispose(&mut self.links.consumers, channel, &it, id)
                    }
                }
            }
            Performative::Flow(flow) => self.flow(channel, &flow)?,
            Performative::Begin(begin) => peer.begin(channel, &begin, &link.access.port.budget)?,
            Performative::Attach(attach) => self.attach(channel, &attach, bytes.len())?,
            Performative::Detach { handle, closes } => {
                let id = peer.link_on(channel, handle)?;
                self.detach(id, Some(closes));
            }
            Performative::End => {
                peer.end(channel)?.into_iter().for_each(|id| self.detach(id, None))
            }
            _ => return Err(Failure::breach(ILLEGAL_STATE, "the connection is open already")),
        }
        Ok(())
    }

    fn attach(&mut self, channel: u16, attach: &Attach, bytes: usize) -> Result<(), Failure> {
        if bytes > MAX_ATTACH_BYTES {
            let why = format!("an attach has {bytes} bytes and the limit is {MAX_ATTACH_BYTES}");
            return Err(Failure::breach(RESOURCE_LIMIT_EXCEEDED, why));
        }
        let id = self.peer.attach(channel, (attach, bytes), &self.link.access.port.budget)?;
        self.links.attach((&mut self.peer, &mut self.link), id, attach);
        if !attach.receives {
            self.sending.open(&mut self.link);
        }
        Ok(())
    }

    fn flow(&mut self, channel: u16, flow: &Flow) -> Result<(), Failure> {
        self.peer.flowed(channel, flow)?;
        let Some(handle) = flow.handle else { return Ok(()) };
        let id = self.peer.link_on(channel, handle)?;
        if flow.is_transactional {
            self.refuse(id, &lacks("acquisition of messages within a transaction").into());
        } else if !self.links.consumers.flow(&mut self.peer, id, flow) && flow.wants_echo {
            self.links.producers.echo(id, &mut self.peer);
        }
        Ok(())
    }

    /// `closes` is as in the client's detach, if it has sent one.
    fn detach(&mut self, id: LinkId, closes: Option<bool>) {
        if self.peer.detach(id, closes) {
            self.end_link(id, closes == Some(true), Due::Detach(id));
        }
    }

    fn refuse(&mut self, id: LinkId, failure: &Failure) {
        if self.peer.refuse(id, failure) {
            self.end_link(id, false, Due::Nothing);
        }
    }

    fn end_link(&mut self, id: LinkId, closes: bool, due: Due) {
        let promise = self.link.promise(due);
        self.coordinator.detached(&mut self.links.consumers, id);
        self.links.end((&mut self.peer, &mut self.link), id, closes, &promise);
        promise.end(Ok(()));
    }

    /// Lets go of all that the connection has, for a client that closes it.
    pub fn close(&mut self, promise: &Promise) {
        self.peer.links().into_iter().for_each(|id| self.detach(id, None));
        let Links { keepers, consumers, .. } = &mut self.links;
        keepers.remove_all((&mut self.link, &mut consumers.legs), promise);
    }

    fn arrived(&mut self, Arrival { sent, transaction, message }: Arrival) {
        let target = match self.links.producers.target(sent.link) {
            Some(Target::Fixed(destination)) => Some(destination),
            Some(Target::Relay) | None => None,
            Some(Target::Coordinator) => {
                let result = message.and_then(|message| self.control(sent, &message));
                return result.unwrap_or_else(|failure| self.conclude(sent, Some(&failure)));
            }
        };
        let intake = Intake {
            now_ms: self.peer.now_ms as i64,
            max_body_bytes: self.link.access.port.backend.max_body_bytes(),
            sender: self.peer.sender,
            is_jms: self.peer.is_jms,
        };
        let messages = message.and_then(|message| intake.messages(&message, target));
        match (messages.and_then(|it| Ok(self.link.access.admit_copies(it)?)), transaction) {
            (messages, Some(id)) => {
                let result = self.coordinator.send(id, messages);
                self.conclude_within(sent, id, result.err());
            }
            (Err(failure), None) => self.conclude(sent, Some(&failure)),
            (Ok(messages), None) => {
                let promise = self.link.promise(Due::Outcome(sent));
                messages.into_iter().for_each(|it| self.sending.send(it, promise.part()));
                promise.end(Ok(()));
            }
        }
    }

    /// Unless it fails, it sees to the outcome.
    fn control(&mut self, sent: Sent, message: &[u8]) -> Result<(), Failure> {
        let control = Sections::read(message).and_then(|it| Control::read(it.value()));
        match control.map_err(Failure::of_message)? {
            Control::Declare { is_global: true } => return Err(lacks("XA transactions").into()),
            Control::Declare { .. } => {
                let id = self.coordinator.declare(&self.link, sent.link)?.to_be_bytes();
                self.peer.settle(sent, &Described(DECLARED, List(&[&Binary(&id)])));
                self.links.producers.answered(sent.link, &mut self.peer);
            }
            Control::Discharge { id, fails: true } => {
                self.coordinator.roll_back(&mut self.links.consumers, id)?;
                self.conclude(sent, None);
            }
            Control::Discharge { id, fails: false } => {
                let due = Due::Commit(sent, id);
                self.coordinator.commit((&mut self.link, &self.links.consumers), id, due)?;
            }
        }
        Ok(())
    }

    /// Gives a delivery its outcome. One that the client has settled can fail only with its link.
    fn conclude(&mut self, sent: Sent, failure: Option<&Failure>) {
        match failure {
            None => self.peer.accept(sent),
            Some(failure) if sent.is_settled => self.refuse(sent.link, failure),
            Some(failure) => {
                let error = failure.encoded(self.peer.max_frame_bytes);
                self.peer.settle(sent, &Described(REJECTED, List(&[&Raw(&error)])));
            }
        }
        self.links.producers.answered(sent.link, &mut self.peer);
    }

    /// The same within a transaction, whose commit repeats a failure.
    fn conclude_within(&mut self, sent: Sent, id: i64, failure: Option<Failure>) {
        if let Some(unknown) = failure.as_ref().filter(|it| it.condition == UNKNOWN_TRANSACTION) {
            return self.conclude(sent, Some(unknown));
        }
        let error = failure.map(|it| it.encoded(self.peer.max_frame_bytes)).unwrap_or_default();
        let (id, rejected) =
            (Binary(&id.to_be_bytes()), Described(REJECTED, List(&[&Raw(&error)])));
        let fields = List(&[&id, if error.is_empty() { &Outcome::Accepted } else { &rejected }]);
        self.peer.settle(sent, &Described(TRANSACTIONAL_STATE, fields));
        self.links.producers.answered(sent.link, &mut self.peer);
    }

    pub fn committed(&mut self, id: i64, result: Result<(), Failure>, promise: Promise) {
        let parts = (&mut self.peer, &mut self.links.consumers, &mut self.sending);
        self.coordinator.committed(parts, (id, result.is_ok()), &promise);
        promise.end(result);
    }

    pub fn answer(&mut self, due: Due, failure: Option<Failure>) {
        match (due, &failure) {
            (Due::Outcome(sent), failure) => self.conclude(sent, failure.as_ref()),
            (Due::Attach(id), Some(failure)) => self.refuse(id, failure),
            (Due::Attach(id), None) if self.peer.reply(id).is_some() => {
                self.peer.attached(id);
                self.links.start(&mut self.peer, id);
            }
            (Due::Detach(id), failure) => self.peer.detached(id, failure.as_ref()),
            (Due::Settlement(session, ids, outcome), None) => {
                self.peer.settle_own(session, ids, outcome)
            }
            (Due::Commit(sent, id), failure) => {
                self.coordinator.ended(&mut self.links.consumers, id);
                // A client takes any rejection for a rollback, and this one may have been committed.
                let is_in_doubt = failure.as_ref().is_some_and(|it| it.condition != ROLLBACK);
                self.conclude(
                    Sent { is_settled: sent.is_settled || is_in_doubt, ..sent },
                    failure.as_ref(),
                );
            }
            _ => {}
        }
    }

    /// Passes on what this turn has gathered.
    pub fn flush(&mut self) -> Result<(), Failure> {
        self.sending.flush(&mut self.link);
        self.links.consumers.widen_keys(&mut self.link, self.peer.now_ms);
        self.links.consumers.flush(&mut self.peer, &self.link);
        self.peer.flush()
    }

    /// What it takes beside its streams, its sessions and its links.
    pub fn memory_bytes(&self) -> usize {
        self.peer.memory_bytes()
            + self.links.consumers.memory_bytes()
            + self.coordinator.memory_bytes()
    }
}
