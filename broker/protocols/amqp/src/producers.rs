//! The links on which a client sends: their credit, and the joining of a message's frames.

use bytes::Bytes;
use foldhash::HashMap;
use spanmq_api::{
    Error, Reason,
    budget::{Holder, Reservation, new_user},
    limits::MAX_HEADER_BYTES,
};
use spanmq_front::{
    jms::{JmsDestination, lacks},
    port::Port,
};

use crate::{
    codec::Transfer,
    failure::{Failure, ILLEGAL_STATE, INVALID_FIELD, TRANSFER_LIMIT_EXCEEDED},
    peer::Peer,
    protocol::{LinkId, Sent},
};

/// A link's credit and its messages that have no outcome yet, together.
const WINDOW: u32 = 1_024;
/// A connection's unfinished messages take at most as much as so many of the largest.
const MAX_UNFINISHED_MESSAGES: usize = 4;

pub enum Target {
    Fixed(JmsDestination),
    /// Each message names its own.
    Relay,
    Coordinator,
}

/// A whole delivery, or why it is refused.
pub struct Arrival {
    pub sent: Sent,
    pub transaction: Option<i64>,
    pub message: Result<Bytes, Failure>,
}

struct Unfinished {
    sent: Sent,
    transaction: Option<i64>,
    /// After a failure the rest is read and thrown away.
    so_far: Result<(Vec<u8>, Reservation), Failure>,
}

struct Producer {
    target: Target,
    delivery_count: u32,
    credit: u32,
    unanswered: u32,
    unfinished: Option<Box<Unfinished>>,
}

#[derive(Default)]
pub struct Producers {
    all: HashMap<LinkId, Producer>,
    unfinished_bytes: usize,
}

pub fn max_message_bytes(port: &Port) -> usize {
    port.largest_body() + MAX_HEADER_BYTES
}

impl Unfinished {
    fn bytes(&self) -> usize {
        self.so_far.as_ref().map_or(0, |(bytes, _)| bytes.len())
    }

    /// `others` is what the connection's other unfinished messages take.
    fn append(&mut self, payload: &[u8], others: usize, most: usize) -> Result<(), Error> {
        let Ok((bytes, memory)) = &mut self.so_far else { return Ok(()) };
        let needed = bytes.len() + payload.len();
        if needed > most {
            let message = format!("the message has over {most} bytes; see limits.maxBodyBytes");
            return Err(Error::new(Reason::BodyTooLarge, message));
        }
        let most_together = MAX_UNFINISHED_MESSAGES * most;
        if others + needed > most_together {
            let message =
                format!("a connection's unfinished messages have at most {most_together} bytes");
            return Err(Error::new(Reason::LimitReached, message));
        }
        if needed > memory.bytes() {
            let room = (2 * memory.bytes()).clamp(needed, most);
            memory.try_resize(room, "so large a message")?;
            bytes.reserve_exact(room - bytes.len());
        }
        bytes.extend_from_slice(payload);
        Ok(())
    }
}

impl Producer {
    /// Gives credit in few frames.
    fn top_up(&mut self, id: LinkId, peer: &mut Peer) {
        if self.credit + self.unanswered <= WINDOW - WINDOW / 4 {
            self.credit = WINDOW - self.unanswered;
            peer.flow(id, (self.delivery_count, self.credit, false));
        }
    }

    /// Takes the first frame of a delivery.
    fn begin(&mut self, link: LinkId, transfer: &Transfer) -> Result<Sent, Failure> {
        let no_id = || Failure::breach(INVALID_FIELD, "a delivery has no ID");
        let no_credit = || Failure::breach(TRANSFER_LIMIT_EXCEEDED, "its link has no credit");
        let delivery_id = transfer.delivery_id.ok_or_else(no_id)?;
        self.credit = self.credit.checked_sub(1).ok_or_else(no_credit)?;
        self.delivery_count = self.delivery_count.wrapping_add(1);
        self.unanswered += 1;
        Ok(Sent { link, delivery_id, is_settled: transfer.is_settled })
    }
}

impl Producers {
    /// It has no credit until it is started.
    pub fn add(&mut self, id: LinkId, target: Target, delivery_count: u32) {
        let producer =
            Producer { target, delivery_count, credit: 0, unanswered: 0, unfinished: None };
        self.all.insert(id, producer);
    }

    pub fn start(&mut self, id: LinkId, peer: &mut Peer) {
        self.all.get_mut(&id).into_iter().for_each(|it| it.top_up(id, peer));
    }

    pub fn remove(&mut self, id: LinkId) {
        let unfinished = self.all.remove(&id).and_then(|it| it.unfinished);
        self.unfinished_bytes -= unfinished.map_or(0, |it| it.bytes());
    }

    pub fn target(&self, id: LinkId) -> Option<&Target> {
        self.all.get(&id).map(|it| &it.target)
    }

    pub fn echo(&self, id: LinkId, peer: &mut Peer) {
        if let Some(producer) = self.all.get(&id).filter(|_| peer.reply(id).is_none()) {
            peer.flow(id, (producer.delivery_count, producer.credit, false));
        }
    }

    /// One of a link's deliveries has had its outcome.
    pub fn answered(&mut self, id: LinkId, peer: &mut Peer) {
        if let Some(producer) = self.all.get_mut(&id) {
            producer.unanswered -= 1;
            producer.top_up(id, peer);
        }
    }

    /// Takes a transfer that was read from `frame`. What it gives must be [`Self::answered`]. An
    /// error ends the connection.
    pub fn transfer(
        &mut self,
        (peer, port): (&mut Peer, &Port),
        id: LinkId,
        (transfer, frame): (&Transfer, &Bytes),
    ) -> Result<Option<Arrival>, Failure> {
        // The client may not have heard yet that its link is refused.
        let Some(producer) = self.all.get_mut(&id) else { return Ok(None) };
        let mut unfinished = match producer.unfinished.take() {
            Some(it) if transfer.delivery_id.is_none_or(|id| id == it.sent.delivery_id) => it,
            Some(_) => {
                return Err(Failure::breach(ILLEGAL_STATE, "its link has an unfinished delivery"));
            }
            None => {
                let (sent, transaction) = (producer.begin(id, transfer)?, transfer.transaction);
                let format = match transfer.format {
                    0 => Ok(()),
                    other => Err(lacks(&format!("message format {other:#x}")).into()),
                };
                if !transfer.has_more && !transfer.is_aborted {
                    let message = format.map(|()| frame.slice_ref(transfer.payload));
                    return Ok(Some(Arrival { sent, transaction, message }));
                }
                let memory = port.budget.charge(Holder::Publishing, Some(new_user()), 0);
                let so_far = format.map(|()| (Vec::new(), memory));
                Box::new(Unfinished { sent, transaction, so_far })
            }
        };
        self.unfinished_bytes -= unfinished.bytes();
        if transfer.is_aborted {
            self.answered(id, peer);
            return Ok(None);
        }
        unfinished.sent.is_settled |= transfer.is_settled;
        unfinished.transaction = unfinished.transaction.or(transfer.transaction);
        let most = max_message_bytes(port);
        if let Err(error) = unfinished.append(transfer.payload, self.unfinished_bytes, most) {
            unfinished.so_far = Err(error.into());
        }
        if transfer.has_more {
            self.unfinished_bytes += unfinished.bytes();
            producer.unfinished = Some(unfinished);
            return Ok(None);
        }
        let Unfinished { sent, transaction, so_far } = *unfinished;
        let message = so_far.map(|(bytes, _)| bytes.into_boxed_slice().into());
        Ok(Some(Arrival { sent, transaction, message }))
    }
}
