//! One client's connection: it hands each packet and each event to its part.

use std::time::Duration;

use spanmq_api::{
    Error, Reason,
    checks::invalid,
    limits::MAX_HEADER_BYTES,
    unavailable,
    v1::{self, SessionTerms},
};
use spanmq_front::{
    Outgoing,
    session::{
        self, Accepted, BUFFER_BYTES, Brought, Event, Frames, Outcome, Pace, Taken, is_passing,
    },
};

use crate::{
    client::Client,
    codec::{Connect, Packet, Step, Violation, codes, size_of_next},
    deliveries::{Deliveries, MAX_WINDOW},
    entries::{Entry, Kept},
    greeting::{self, Greeting},
    protocol::{Due, Link, Mqtt, Purpose},
    publishing::{MAX_ALIASES, Publishing},
    requests::{Asked, PATIENCE_MS, Request},
    subscriptions::{self, Subscriptions},
};

/// What a client is asked to leave unanswered at most. One that sends more is only slowed.
const RECEIVE_MAXIMUM: u16 = 20;
/// How long a CONNECT that needs its session waits for the home.
const CONNECT_WITHIN_MS: u64 = 30_000;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// No CONNECT has come.
    New,
    LoggingIn,
    Connecting,
    Open,
    /// With whether it waits for its messages' outcomes.
    Leaving(bool),
}

/// Why a packet ends its connection.
enum Fault {
    Violation(Violation),
    Refusal(Error),
}

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Refusal(error)
    }
}

struct Connection {
    client: Client,
    phase: Phase,
    /// Set until the CONNACK.
    greeting: Option<Greeting>,
    has_accepted: bool,
    /// As the CONNECT gave them.
    terms: SessionTerms,
    /// As a DISCONNECT has changed it.
    new_expiry_ms: Option<u64>,
    keep_alive_seconds: u16,
    /// From the first message on.
    publishing: Option<Box<Publishing>>,
    subscriptions: Subscriptions,
    deliveries: Deliveries,
    request: Option<Box<Request>>,
    /// The next packet, which waits for the request's answer, and its size.
    parked: Option<(Box<Packet>, usize)>,
    /// The code of the violation that ends it.
    violation: Option<u8>,
}

/// Speaks to a client until its connection ends.
pub fn serve(accepted: Accepted) -> impl Future<Output = ()> + Send {
    session::serve(accepted, |link, now_ms| {
        let (legs, session, replies) = Default::default();
        let (publishing, subscriptions, deliveries, request, parked, violation) =
            Default::default();
        let (greeting, has_accepted, terms, new_expiry_ms, keep_alive_seconds) = Default::default();
        Connection {
            client: Client { link, legs, session, replies, now_ms },
            phase: Phase::New,
            greeting,
            has_accepted,
            terms,
            new_expiry_ms,
            keep_alive_seconds,
            publishing,
            subscriptions,
            deliveries,
            request,
            parked,
            violation,
        }
    })
}

impl Connection {
    fn take(&mut self, frames: &mut Frames) -> Result<Taken, Fault> {
        if let Some((packet, _)) = self.parked.take() {
            return self.act(*packet);
        }
        let port = &self.client.link.access.port;
        let most_bytes = match self.phase {
            // A stranger has only its own buffer.
            Phase::New => BUFFER_BYTES,
            _ => port.largest_body() + 2 * MAX_HEADER_BYTES,
        };
        let frame = frames.take(size_of_next(frames.unread())?, most_bytes);
        let Some(frame) = frame.map_err(|why| Violation::new(codes::TOO_LARGE, why))? else {
            return Ok(Taken::Nothing);
        };
        if self.phase == Phase::New {
            let connect = Connect::read(frame, &mut self.client.replies.version)?;
            return self.connect(connect).map(|()| Taken::Frame);
        }
        let (bytes, packet) = (frame.len(), Packet::read(frame, self.client.replies.version)?);
        let may_pass = self.phase == Phase::Open
            && (self.request.is_none() || matches!(packet, Packet::Step { .. } | Packet::Ping));
        if may_pass {
            return self.act(packet);
        }
        self.parked = Some((packet.into(), bytes));
        Ok(Taken::Frame)
    }

    fn connect(&mut self, mut connect: Connect) -> Result<(), Fault> {
        let Client { link, replies, .. } = &mut self.client;
        replies.maximum_packet = connect.properties.maximum_packet;
        replies.wants_no_problems = connect.properties.wants_no_problems;
        self.phase = Phase::LoggingIn;
        self.greeting = Some(greeting::check(&mut connect, replies.version)?);
        self.terms = greeting::terms(&mut connect, replies.version)?;
        self.deliveries.window =
            connect.properties.receive_maximum.map_or(MAX_WINDOW, |it| it.min(MAX_WINDOW)).into();
        (self.keep_alive_seconds, link.client_id) = (connect.keep_alive_seconds, connect.client_id);
        link.log_in(connect.user, connect.password, link.promise(Due::Nothing));
        Ok(())
    }

    fn open_session(&mut self) -> Result<(), Error> {
        let Client { link, legs, session, now_ms, .. } = &mut self.client;
        let Some(greeting) = self.greeting.as_mut().filter(|_| self.phase == Phase::LoggingIn)
        else {
            return Ok(());
        };
        session.open((link, legs), self.terms.clone(), greeting.starts_anew)?;
        let can_do_without = greeting.starts_anew && !session.is_lasting() && !session.has_will();
        greeting.late_at_ms =
            Some(*now_ms + if can_do_without { PATIENCE_MS } else { CONNECT_WITHIN_MS });
        self.phase = Phase::Connecting;
        Ok(())
    }

    /// Goes on from what the session's home has kept, and clears up after an earlier session.
    fn resume(&mut self, kept: v1::Session) -> Result<(), Error> {
        let Self { client, subscriptions, publishing, deliveries, .. } = self;
        let is_present = std::mem::replace(&mut client.session.id, kept.id) != kept.id;
        client.session.generation = kept.generation;
        let (mut keys, mut releases) = (Vec::new(), 0);
        for (key, Entry { session, kept: entry }) in crate::session::read(kept.entries) {
            match (entry, session == kept.id) {
                (Some(Kept::Subscription(entry)), true) => {
                    subscriptions.set(client, key, entry).map(|()| keys.push(key))?
                }
                (Some(Kept::Arrival(arrival)), true) => {
                    publishing.get_or_insert_default().restore(key as u16, arrival)
                }
                (Some(Kept::Flight(entry)), true) => deliveries.flights().restore(key, entry),
                (Some(Kept::Subscription(entry)), false) => {
                    subscriptions::release(client, key, &entry);
                    releases += 1;
                }
                _ => client.session.remove(key),
            }
        }
        if let Some(greeting) = self.greeting.as_mut().filter(|it| it.late_at_ms.is_some()) {
            (greeting.is_present, greeting.late_at_ms) = (is_present, None);
            self.request = Some(Request::connect(client, keys, releases).into());
        }
        Ok(())
    }

    /// A client that would keep nothing at the home goes on while that is out of reach. Its ID is
    /// claimed when the home is back.
    fn do_without_session(&mut self) -> Result<(), Error> {
        let Client { session, now_ms, .. } = &self.client;
        let Some(greeting) = &mut self.greeting else { return Ok(()) };
        if greeting.late_at_ms.take_if(|at_ms| *at_ms <= *now_ms).is_some() {
            if !greeting.starts_anew || session.is_lasting() || session.has_will() {
                return Err(unavailable("the home of this client's session does not answer"));
            }
            self.request = Some(Request::connect(&self.client, Vec::new(), 0).into());
        }
        Ok(())
    }

    /// Whether all that the client has published has its outcome.
    fn has_published(&self) -> bool {
        self.publishing.as_ref().is_none_or(|it| it.is_idle())
    }

    fn advance_request(&mut self) -> Result<(), Error> {
        let has_published = self.has_published();
        let Self { client, subscriptions, .. } = self;
        let Some(request) =
            self.request.take_if(|it| it.advance(client, subscriptions, has_published))
        else {
            return Ok(());
        };
        if let Some(Greeting { is_present, is_id_assigned, .. }) = self.greeting.take() {
            let assigned = is_id_assigned.then_some(&*client.link.client_id);
            if !client.replies.accept(is_present, (MAX_ALIASES, RECEIVE_MAXIMUM), assigned) {
                return Err(invalid(
                    "an MQTT client's Maximum Packet Size is too small for a CONNACK",
                ));
            }
            (self.phase, self.has_accepted) = (Phase::Open, true);
        }
        request.finish(client, subscriptions);
        Ok(())
    }

    fn act(&mut self, packet: Packet) -> Result<Taken, Fault> {
        let Self { client, subscriptions, publishing, deliveries, .. } = self;
        match packet {
            Packet::Publish(mut publish) => {
                let publishing = publishing.get_or_insert_default();
                publishing.resolve_alias(&mut publish)?;
                let sender = if subscriptions.has_no_local() { client.session.id } else { 0 };
                publishing.publish(client, publish, sender)?;
            }
            Packet::Step { step: Step::Rel, id, .. } => {
                publishing.get_or_insert_default().release(client, id)
            }
            Packet::Step { step, id, code } => deliveries.flights().step(client, step, id, code)?,
            Packet::Subscribe { id, subscription_id, filters } => {
                self.request =
                    Some(Request::subscribe(client, id, subscription_id, filters).into());
            }
            Packet::Unsubscribe { id, filters } => {
                self.request = Some(
                    Request::unsubscribe((client, subscriptions, deliveries), id, &filters).into(),
                );
            }
            Packet::Ping => client.replies.pong(),
            Packet::Disconnect { code, session_expiry } => {
                return self.disconnect(code, session_expiry).map(|()| Taken::Goodbye);
            }
        }
        Ok(Taken::Frame)
    }

    fn disconnect(&mut self, code: u8, session_expiry: Option<u32>) -> Result<(), Fault> {
        let mut terms = std::mem::take(&mut self.terms);
        self.new_expiry_ms =
            session_expiry.map(greeting::expiry_ms).filter(|ms| *ms != terms.expiry_ms);
        if self.new_expiry_ms.take_if(|_| terms.expiry_ms == 0).is_some() {
            let why = "it gives an expiry to a session that had none";
            return Err(Violation::new(codes::PROTOCOL_ERROR, why).into());
        }
        if terms.will.take_if(|_| code == codes::SUCCESS).is_some() || self.new_expiry_ms.is_some()
        {
            let expiry_ms = self.new_expiry_ms.unwrap_or(terms.expiry_ms);
            self.client.session.set_terms(SessionTerms { expiry_ms, ..terms });
        }
        Ok(())
    }

    fn consumed(&mut self, leg: u64, next: Option<Result<Outgoing, Error>>) -> Result<(), Error> {
        let (purpose, Outgoing { response, .. }, is_drained) =
            match self.client.legs.consumed(leg, next)? {
                Brought::Response(purpose, outgoing, is_drained) => (purpose, outgoing, is_drained),
                Brought::Refused(leg, error) => {
                    leg.end(Err(error));
                    return Ok(());
                }
                Brought::Nothing | Brought::Claimed => return Ok(()),
            };
        let Self { client, subscriptions, deliveries, .. } = self;
        match (purpose, response.subscribed, response.settled) {
            (Purpose::Session, Some(subscribed), _) => {
                let old = || {
                    Error::new(
                        Reason::Unsupported,
                        "the session's home is of a release that has no sessions",
                    )
                };
                return self.resume(*subscribed.session.ok_or_else(old)?);
            }
            (Purpose::Notice, Some(_), _) => client.close_legs([leg], Due::Nothing),
            (Purpose::Durable(_), _, Some(settled)) if settled.id != 0 => {
                deliveries.flights().settled(client, leg, settled.stale > 0)
            }
            _ => {}
        }
        subscriptions.take_in(
            (client, deliveries),
            (leg, purpose),
            response.deliveries,
            is_drained == Some(true),
        );
        Ok(())
    }

    /// A SUBSCRIBE reports a refusal. A session that comes back loses a subscription only to the
    /// access rules.
    fn opened(&mut self, key: u64, failure: Option<Error>) -> Result<(), Error> {
        let mut request = self.request.as_mut().filter(|it| it.makes(key));
        request.iter_mut().for_each(|it| it.awaited = it.awaited.saturating_sub(1));
        let Some(error) = failure else { return Ok(()) };
        let request = request.filter(|it| {
            !matches!(it.asked, Asked::Connect) || error.reason() == Reason::PermissionDenied
        });
        let Some(request) = request else { return Err(error) };
        request.refuse(key, error);
        self.subscriptions.end(&mut self.client, &mut self.deliveries, key, Due::Nothing);
        Ok(())
    }
}

impl session::Translator for Connection {
    type Protocol = Mqtt;

    fn ends(&mut self) -> (&mut Link, &mut Vec<u8>) {
        (&mut self.client.link, &mut self.client.replies.bytes)
    }

    fn set_time(&mut self, now_ms: u64) {
        self.client.now_ms = now_ms;
    }

    fn is_ready(&self) -> bool {
        let may_unpark = self.phase == Phase::Open && self.request.is_none();
        self.phase != Phase::LoggingIn
            && (self.parked.is_none() || may_unpark)
            && self.publishing.as_ref().is_none_or(|it| it.has_room(&self.client))
    }

    fn take_frame(&mut self, frames: &mut Frames) -> Result<Taken, Error> {
        self.take(frames).map_err(|fault| match fault {
            Fault::Refusal(error) => error,
            Fault::Violation(Violation { code, why }) => {
                self.violation = Some(code);
                invalid(format!("an MQTT packet is refused: {why}"))
            }
        })
    }

    fn event(&mut self, event: Event<Mqtt>) -> Result<(), Error> {
        match event {
            Event::Produced(response) => {
                self.publishing.get_or_insert_default().sending.produced(response)
            }
            Event::Consumed(leg, next) => self.consumed(leg, next),
            Event::Identified(identity, promise) => {
                promise.end(Ok(()));
                self.client.link.let_in(identity).and_then(|()| self.open_session())
            }
            Event::ClaimIsLate | Event::Committed(..) | Event::Done(..) | Event::Own(()) => Ok(()),
        }
    }

    fn answer(&mut self, (due, failure): Outcome<Mqtt>) -> Result<(), Error> {
        let Self { client, publishing, request, .. } = self;
        let mut count_for = |is_its: fn(&Asked) -> bool| {
            let request = request.as_mut().filter(|it| is_its(&it.asked));
            request.into_iter().for_each(|it| it.awaited = it.awaited.saturating_sub(1));
        };
        match due {
            Due::Published(place) => {
                return publishing.get_or_insert_default().confirm(
                    client,
                    place,
                    failure.map_or(Ok(()), Err),
                );
            }
            Due::Opened(key) => return self.opened(key, failure),
            Due::SentOn => publishing.get_or_insert_default().note_sent_on(),
            Due::PublishedUnanswered => publishing.get_or_insert_default().confirm_unanswered(),
            Due::Stored if failure.is_none() => client.session.note_stored(),
            Due::Closed => count_for(|it| matches!(it, Asked::Unsubscribe { .. })),
            Due::Released(key) => {
                count_for(|it| matches!(it, Asked::Connect));
                // Otherwise the next connection tries again.
                if !failure.as_ref().is_some_and(is_passing) {
                    client.session.remove(key);
                }
                return Ok(());
            }
            Due::Nothing | Due::Stored => {}
        }
        failure.map_or(Ok(()), Err)
    }

    fn flush(&mut self) -> Result<(), Error> {
        let result = match self.phase {
            Phase::Leaving(_) => Ok(()),
            _ => self.do_without_session().and_then(|()| self.advance_request()),
        };
        let Self { client, subscriptions, publishing, deliveries, .. } = self;
        let result = result.and(publishing.as_mut().map_or(Ok(()), |it| it.flush(client)));
        if self.phase == Phase::Open {
            deliveries.flush(client);
            subscriptions.prepare_pulls(client, deliveries);
        }
        let Client { link, legs, session, .. } = client;
        session.flush(link, legs, matches!(self.phase, Phase::Leaving(_)));
        // The will comes after all that the client has published.
        if matches!(self.phase, Phase::Leaving(waits) if !waits || publishing.as_ref().is_none_or(|it| it.is_idle()))
        {
            session.close(link, legs);
        }
        legs.flush(link, |purpose, leg| subscriptions.pull(deliveries, purpose, leg));
        result
    }

    fn deadline_ms(&self) -> Option<u64> {
        // A packet that has waited needs a turn, which the writing of an answer would give it.
        let unpark = (self.parked.is_some() && self.is_ready()).then_some(0);
        let request =
            self.request.as_ref().map(|it| it.late_at_ms).filter(|ms| *ms > self.client.now_ms);
        unpark
            .filter(|_| self.client.replies.bytes.is_empty())
            .or(request)
            .or(self.greeting.as_ref().and_then(|it| it.late_at_ms))
    }

    fn pace(&self) -> Option<Pace> {
        let limit = Duration::from_millis(u64::from(self.keep_alive_seconds) * 1500);
        let max_silence = Some(limit).filter(|it| !it.is_zero() && self.has_accepted);
        (self.phase != Phase::New).then_some(Pace { max_silence, keep_alive: None })
    }

    fn memory_bytes(&self) -> usize {
        let parts = [
            self.client.session.memory_bytes(),
            self.publishing.as_ref().map_or(0, |it| it.memory_bytes()),
            self.subscriptions.memory_bytes(),
            self.deliveries.memory_bytes(),
            self.request.as_ref().map_or(0, |it| it.memory_bytes()),
            self.parked.as_ref().map_or(0, |(_, bytes)| 2 * bytes),
        ];
        parts.iter().sum()
    }

    fn leave(&mut self, why: Option<&Error>) {
        // A client that was never accepted leaves no will.
        if !self.has_accepted && self.terms.will.take().is_some() {
            self.client.session.set_terms(std::mem::take(&mut self.terms));
        }
        (self.phase, self.request, self.greeting) =
            (Phase::Leaving(!why.is_some_and(is_passing)), None, None);
        self.subscriptions.close(&mut self.client, self.new_expiry_ms);
    }

    fn is_done(&self) -> bool {
        self.client.legs.is_empty() && (self.phase == Phase::Leaving(false) || self.has_published())
    }

    /// For a violation the code is all, and the log has the words. A CONNECT that cannot be read
    /// gets no answer.
    fn send_away(&mut self, why: Error) {
        let replies = &mut self.client.replies;
        match (self.violation, self.has_accepted) {
            (Some(code), true) => replies.disconnect(code, None),
            (None, true) => replies.disconnect(codes::of_disconnect(&why), Some(&why)),
            (Some(codes::MALFORMED | codes::PROTOCOL_ERROR), false) => {}
            (Some(code), false) => replies.refuse(code, None),
            (None, false) => replies.refuse(codes::of_connect(&why), Some(&why)),
        }
    }
}
