//! A client's socket as frames: their limits, the events that come back, and the connection's end.

use bytes::Bytes;
use spanmq_api::{Error, Reason};
use spanmq_front::{
    Outgoing,
    jms::ReadCollection,
    session::{
        self, Accepted, BUFFER_BYTES, Brought, Event, Frames, Outcome, Pace, Role, Size, Taken,
    },
};

use crate::{
    codec::{
        Frame, Malformed, Performative,
        descriptors::CLOSE,
        replies::{AMQP_HEADER, EMPTY_FRAME},
    },
    failure::{DECODE_ERROR, FRAMING_ERROR, Failure},
    handshake::{Awaited, Handshake, MAX_FRAME_BYTES},
    peer::Peer,
    protocol::{Amqp, Due, Link},
    translator::Translator,
};

#[derive(Clone, Copy, PartialEq)]
enum Leaving {
    /// Until what it held has been let go.
    Begun,
    LetGo,
    Done,
}

struct Connection {
    translator: Translator,
    handshake: Handshake,
    /// A frame that waits for an answer to an earlier one, and whether any has come since.
    waiting: Option<(Bytes, bool)>,
    /// The condition of the error that ends the connection, where its reason does not tell it.
    failure: Option<Failure>,
    /// The client has sent its `close`.
    is_closing: bool,
    leaving: Option<Leaving>,
}

/// Speaks to a client until its connection ends.
pub async fn serve(accepted: Accepted, read_collection: ReadCollection) {
    let connection = |link, now_ms| Connection {
        translator: Translator::new(Peer::new(now_ms, read_collection), link),
        handshake: Handshake::default(),
        waiting: None,
        failure: None,
        is_closing: false,
        leaving: None,
    };
    session::serve(accepted, connection).await;
}

impl Connection {
    fn fail(&mut self, failure: Failure) -> Error {
        self.failure.get_or_insert(failure).error.clone()
    }

    fn take(&mut self, frames: &mut Frames) -> Result<Taken, Failure> {
        let awaited = self.handshake.awaited;
        let is_header = matches!(awaited, Awaited::FirstHeader | Awaited::SecondHeader);
        let size = match frames.unread().first_chunk() {
            _ if is_header => Size::Exactly(AMQP_HEADER.len()),
            Some(size) => Size::Exactly(u32::from_be_bytes(*size) as usize),
            None => Size::Unknown,
        };
        // A stranger has only its own buffer.
        let most_bytes = if awaited == Awaited::Nothing { MAX_FRAME_BYTES } else { BUFFER_BYTES };
        let next = match self.waiting.take() {
            Some((bytes, _)) => Some(bytes),
            None => {
                frames.take(size, most_bytes).map_err(|why| Failure::breach(FRAMING_ERROR, why))?
            }
        };
        let Some(bytes) = next else { return Ok(Taken::Nothing) };
        if is_header {
            return self
                .handshake
                .header(&mut self.translator.peer.output, &bytes)
                .map(|()| Taken::Frame);
        }
        let condition = if bytes.len() < EMPTY_FRAME.len() { FRAMING_ERROR } else { DECODE_ERROR };
        let frame =
            Frame::read(&bytes).map_err(|Malformed(why)| Failure::breach(condition, why))?;
        match frame.performative {
            Performative::Empty => {}
            early if awaited != Awaited::Nothing => {
                self.handshake.frame(&mut self.translator, early)?
            }
            _ if self.translator.must_wait(&frame) => self.waiting = Some((bytes.clone(), false)),
            Performative::Close => {
                self.is_closing = true;
                return Ok(Taken::Goodbye);
            }
            _ => self.translator.frame(frame, &bytes)?,
        }
        Ok(Taken::Frame)
    }

    fn consumed(
        &mut self,
        number: u64,
        next: Option<Result<Outgoing, Error>>,
    ) -> Result<(), Error> {
        let Translator { peer, link, links, .. } = &mut self.translator;
        match links.consumers.legs.consumed(number, next)? {
            Brought::Nothing | Brought::Claimed => {}
            Brought::Response(id, Outgoing { response, memory: _held, .. }, is_drained) => {
                let parts = (peer, &link.access.port.budget);
                links.consumers.brought(parts, (id, number), response.deliveries, is_drained);
            }
            Brought::Refused(leg, error) => match leg.role {
                Role::Consumer(id) => links.refused(id, (number, *leg), error),
                _ if error.reason() == Reason::QueueInUse => {
                    let taken = format!(
                        "the client ID {:?} is in use by another connection",
                        link.client_id
                    );
                    leg.end(Err(Failure::of_container(Error::new(Reason::QueueInUse, taken))));
                }
                _ => leg.end(Err(error.into())),
            },
        }
        Ok(())
    }
}

impl session::Translator for Connection {
    type Protocol = Amqp;

    fn ends(&mut self) -> (&mut Link, &mut Vec<u8>) {
        (&mut self.translator.link, &mut self.translator.peer.output)
    }

    fn set_time(&mut self, now_ms: u64) {
        self.translator.peer.now_ms = now_ms;
    }

    fn is_ready(&self) -> bool {
        let Translator { sending, link, .. } = &self.translator;
        !matches!(
            self.handshake.awaited,
            Awaited::SaslLogin { .. } | Awaited::Login | Awaited::Claim
        ) && self.waiting.as_ref().is_none_or(|(_, may_try)| *may_try)
            && sending.has_room(&link.access.port.budget)
    }

    fn take_frame(&mut self, frames: &mut Frames) -> Result<Taken, Error> {
        self.take(frames).map_err(|failure| self.fail(failure))
    }

    fn event(&mut self, event: Event<Amqp>) -> Result<(), Error> {
        let Translator { peer, link, links, sending, .. } = &mut self.translator;
        match event {
            Event::Produced(response) => sending.produced(response)?,
            Event::Consumed(number, next) => self.consumed(number, next)?,
            Event::Committed(id, result, promise) => self.translator.committed(id, result, promise),
            Event::Done(result, promise) => promise.end(result),
            Event::Own(found) => links.found((peer, link), found),
            Event::ClaimIsLate => {
                _ = links.keepers.do_without_claim((link, &mut links.consumers.legs))
            }
            Event::Identified(identity, promise) => {
                self.handshake.identified(&mut self.translator, identity, promise)?;
            }
        }
        Ok(())
    }

    fn answer(&mut self, (due, failure): Outcome<Amqp>) -> Result<(), Error> {
        self.waiting.iter_mut().for_each(|(_, may_try)| *may_try = true);
        match (due, failure) {
            (Due::Open, None) => self.handshake.opened(&mut self.translator.peer),
            (Due::Open, Some(failure)) => return Err(self.fail(failure)),
            (Due::Leave, _) => self.leaving = Some(Leaving::LetGo),
            (due, failure) => self.translator.answer(due, failure),
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Error> {
        self.translator.flush().map_err(|failure| self.fail(failure))?;
        let peer = &mut self.translator.peer;
        if self.leaving == Some(Leaving::LetGo) && !(self.is_closing && peer.has_links()) {
            self.leaving = Some(Leaving::Done);
            if self.is_closing {
                peer.frame(0, CLOSE, &[]);
            }
        }
        Ok(())
    }

    fn deadline_ms(&self) -> Option<u64> {
        self.translator.links.consumers.deadline_ms(self.translator.peer.now_ms)
    }

    fn pace(&self) -> Option<Pace> {
        // Nothing may come before our `open`.
        self.handshake.pace.filter(|_| self.handshake.awaited == Awaited::Nothing)
    }

    fn keep_alive(&mut self) {
        self.translator.peer.output.extend(EMPTY_FRAME);
    }

    fn memory_bytes(&self) -> usize {
        self.translator.memory_bytes()
    }

    /// A `close` is answered once all that the client has sent and settled is stored.
    fn leave(&mut self, why: Option<&Error>) {
        // A frame that is refused does not undo those before it. Other trouble is the backend's.
        if why.is_some_and(|it| it.reason() != Reason::InvalidRequest) {
            self.leaving = Some(Leaving::Done);
            return;
        }
        let promise = self.translator.link.promise(Due::Leave);
        self.translator.sending.after_all(promise.part());
        match self.is_closing {
            true => self.translator.close(&promise),
            false => self.translator.links.consumers.abandon(&promise),
        }
        self.leaving = Some(Leaving::Begun);
        promise.end(Ok(()));
    }

    fn is_done(&self) -> bool {
        self.leaving == Some(Leaving::Done)
    }

    fn send_away(&mut self, why: Error) {
        let failure = self.failure.take().unwrap_or_else(|| why.into()).of_connection();
        self.handshake.refuse(&mut self.translator.peer, &failure);
    }
}
