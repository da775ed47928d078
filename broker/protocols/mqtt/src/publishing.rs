//! What a client publishes, from its PUBLISH to the answer.
//!
//! In a session that lasts, a message at QoS 2 is noted there before it is sent on. A repeat through
//! any broker then gets the same idempotency key, or is known to be confirmed.

use std::collections::{BTreeMap, VecDeque};

use prost::Message as _;
use spanmq_api::{Destination, Error, Reason, v1::Message};
use spanmq_front::session::{Sending, is_passing};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    client::Client,
    codec::{Publish, Step, Version, Violation, codes},
    convert,
    entries::{Arrival, Kept},
    names,
    protocol::{Due, Link, Mqtt},
    session::{Mark, Session},
};

/// Topic aliases that a client may use.
pub const MAX_ALIASES: u16 = 10;
/// A client is not read while this much waits for its session's home, or this many answers wait.
const MAX_UNSENT_BYTES: usize = 256 << 10;
const MAX_ANSWERS: usize = 8_192;
/// What each of those takes beside its bytes.
const ITEM_BYTES: usize = 128;

/// A PUBACK or a PUBREC. They go out in the order of their messages.
struct Answer {
    step: Step,
    id: u16,
    outcome: Option<Result<(), Error>>,
    /// It waits until the session has stored this.
    after: Mark,
}

#[derive(Default)]
pub struct Publishing {
    pub sending: Sending<Mqtt>,
    aliases: Vec<String>,
    /// The last topic, with its destination.
    last: Option<(String, Destination)>,
    /// Each waits until the session has stored its mark.
    unsent: VecDeque<(Mark, Message, Due)>,
    unsent_bytes: usize,
    answers: VecDeque<Answer>,
    /// How many have gone out.
    answered: u64,
    /// By their packet IDs.
    arrivals: BTreeMap<u16, Arrival>,
    /// The PUBCOMPs that wait for the session, and whether each is for a known message.
    releases: VecDeque<(Mark, u16, bool)>,
    /// Persistent messages at QoS 0 that are unconfirmed. A transient one would pass them.
    unconfirmed_at_0: usize,
    /// Transient messages that the broker has yet to send on. A persistent one would pass them.
    unsent_on: usize,
}

impl Publishing {
    pub fn restore(&mut self, id: u16, arrival: Arrival) {
        self.arrivals.insert(id, arrival);
    }

    pub fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.sending.is_idle()
    }

    pub fn has_room(&self, client: &Client) -> bool {
        self.unsent_bytes < MAX_UNSENT_BYTES
            && self.answers.len() + self.releases.len() < MAX_ANSWERS
            && self.sending.has_room(&client.link.access.port.budget)
    }

    /// Gives a message the topic of its alias, or the alias its topic.
    pub fn resolve_alias(&mut self, publish: &mut Publish) -> Result<(), Violation> {
        let Some(alias) = publish.properties.as_ref().and_then(|it| it.alias) else {
            return Ok(());
        };
        if !(1..=MAX_ALIASES).contains(&alias) {
            return Err(Violation::new(
                codes::BAD_ALIAS,
                format!("a topic alias is from 1 to {MAX_ALIASES}"),
            ));
        }
        self.aliases.resize(MAX_ALIASES.into(), String::new());
        match &mut self.aliases[usize::from(alias) - 1] {
            known if !publish.topic.is_empty() => known.clone_from(&publish.topic),
            known if !known.is_empty() => publish.topic.clone_from(known),
            _ => {
                return Err(Violation::new(
                    codes::PROTOCOL_ERROR,
                    "its topic alias stands for no topic",
                ));
            }
        }
        Ok(())
    }

    fn convert(&mut self, mut publish: Publish, sender: u64) -> Result<Message, Error> {
        let topic = std::mem::take(&mut publish.topic);
        let known = self.last.take().filter(|(last, _)| *last == topic).map(|(_, to)| to);
        let to = known.map_or_else(|| names::destination(&topic), Ok)?;
        let (_, to) = self.last.insert((topic, to));
        convert::message(publish, to, sender, self.unconfirmed_at_0 == 0)
    }

    /// `sender` marks the message for No Local, unless it is zero. An error ends the connection.
    pub fn publish(
        &mut self,
        client: &mut Client,
        publish: Publish,
        sender: u64,
    ) -> Result<(), Error> {
        let (qos, id) = (publish.qos, publish.id);
        if qos == 0 {
            let message = self.convert(publish, sender)?;
            self.unconfirmed_at_0 += usize::from(!message.transient);
            let due = if message.transient { Due::SentOn } else { Due::PublishedUnanswered };
            self.send(client, Mark::default(), message, due);
            return Ok(());
        }
        let step = if qos == 1 { Step::Ack } else { Step::Rec };
        let mut answer = Answer { step, id, outcome: None, after: Mark::default() };
        let arrival = (qos == 2).then(|| self.arrive(client, &publish));
        match self.convert(publish, sender) {
            Ok(_) if arrival.is_some_and(|it| it.is_confirmed) => answer.outcome = Some(Ok(())),
            Ok(mut message) => {
                let mut mark = Mark::default();
                if let Some(Arrival { nonce, .. }) = arrival.filter(|it| it.nonce != 0) {
                    let key = format!("{:016x}{nonce:016x}", client.session.id);
                    message.options.get_or_insert_default().idempotency_key = key;
                    mark = client.session.mark();
                }
                let place = self.answered + self.answers.len() as u64;
                self.send(client, mark, message, Due::Published(place));
            }
            Err(error) => {
                self.answers.push_back(answer);
                return self.confirm(
                    client,
                    self.answered + self.answers.len() as u64 - 1,
                    Err(error),
                );
            }
        }
        self.answers.push_back(answer);
        Ok(())
    }

    /// What is known of a message at QoS 2. With another content under a known ID, it is from a
    /// client that has lost its own state.
    fn arrive(&mut self, client: &mut Client, publish: &Publish) -> Arrival {
        let digest = xxh3_64_with_seed(&publish.payload, xxh3_64(publish.topic.as_bytes()));
        if let Some(known) = self.arrivals.get(&publish.id).filter(|it| it.digest == digest) {
            // With no key, it was sent on this connection, whose answers are in order.
            return Arrival { is_confirmed: known.is_confirmed || known.nonce == 0, ..*known };
        }
        let nonce = if client.session.is_lasting() { fastrand::u64(1..) } else { 0 };
        let arrival = Arrival { nonce, digest, is_confirmed: false };
        self.arrivals.insert(publish.id, arrival);
        client.session.set(publish.id.into(), Kept::Arrival(arrival));
        arrival
    }

    fn send(&mut self, client: &Client, mark: Mark, message: Message, due: Due) {
        if self.unsent.is_empty() && self.may_go(&client.session, mark, due) {
            return self.pass_on(&client.link, message, due);
        }
        self.unsent_bytes += message.encoded_len() + ITEM_BYTES;
        self.unsent.push_back((mark, message, due));
    }

    fn may_go(&self, session: &Session, mark: Mark, due: Due) -> bool {
        session.has_stored(mark) && (due != Due::PublishedUnanswered || self.unsent_on == 0)
    }

    fn pass_on(&mut self, link: &Link, message: Message, due: Due) {
        self.unsent_on += usize::from(due == Due::SentOn);
        self.sending.send(message, link.promise(due));
    }

    pub fn note_sent_on(&mut self) {
        self.unsent_on -= 1;
    }

    pub fn confirm_unanswered(&mut self) {
        self.unconfirmed_at_0 -= 1;
    }

    /// Takes a message's outcome. Where no answer can say it, the connection ends.
    pub fn confirm(
        &mut self,
        client: &mut Client,
        place: u64,
        outcome: Result<(), Error>,
    ) -> Result<(), Error> {
        let Some(answer) = self.answers.get_mut(place.wrapping_sub(self.answered) as usize) else {
            return Ok(());
        };
        match &outcome {
            // The client sends it again when it is back.
            Err(error) if is_passing(error) || error.reason() == Reason::OutcomeUnknown => {
                return outcome;
            }
            _ if answer.step == Step::Ack => {}
            Ok(()) => {
                if let Some(arrival) = self.arrivals.get_mut(&answer.id) {
                    arrival.is_confirmed = true;
                    client.session.set(answer.id.into(), Kept::Arrival(*arrival));
                }
            }
            Err(_) => {
                self.arrivals.remove(&answer.id);
                client.session.remove(answer.id.into());
                answer.after = client.session.mark();
            }
        }
        answer.outcome = Some(outcome);
        Ok(())
    }

    /// Takes a PUBREL. The client may use its ID again after the PUBCOMP, so the session forgets it first.
    pub fn release(&mut self, client: &mut Client, id: u16) {
        let is_known = self.arrivals.remove(&id).is_some();
        if is_known {
            client.session.remove(id.into());
        }
        self.releases.push_back((client.session.mark(), id, is_known));
    }

    /// Sends on and answers all that need wait no longer. An error ends the connection.
    pub fn flush(&mut self, client: &mut Client) -> Result<(), Error> {
        let Client { link, session, replies, .. } = client;
        while self.unsent.front().is_some_and(|it| self.may_go(session, it.0, it.2))
            && let Some((_, message, due)) = self.unsent.pop_front()
        {
            self.unsent_bytes -= message.encoded_len() + ITEM_BYTES;
            self.pass_on(link, message, due);
        }
        self.sending.flush(link);
        while let Some((_, id, is_known)) =
            self.releases.pop_front_if(|it| session.has_stored(it.0))
        {
            // Paho releases a message that was refused, and tells its program only the PUBCOMP's code.
            if is_known || replies.version != Version::V5 {
                replies.step(Step::Comp, id);
            } else {
                let why = Error::new(
                    Reason::NotFound,
                    "the message with this packet ID was refused, or has been released already",
                );
                replies.refuse_publish(Step::Comp, id, codes::UNKNOWN_PACKET_ID, &why);
            }
        }
        let is_due = |it: &mut Answer| it.outcome.is_some() && session.has_stored(it.after);
        while let Some(Answer { step, id, outcome, .. }) = self.answers.pop_front_if(is_due) {
            self.answered += 1;
            match outcome {
                Some(Err(error)) if replies.version == Version::V5 => {
                    replies.refuse_publish(step, id, codes::of_publish(&error), &error);
                }
                // Before MQTT 5 an answer can only confirm, and none may follow this one.
                Some(Err(error)) => {
                    self.answers.clear();
                    return Err(error);
                }
                _ => replies.step(step, id),
            }
        }
        if self.answers.is_empty() && self.releases.is_empty() && self.unsent.is_empty() {
            (self.answers, self.releases, self.unsent) = Default::default();
        }
        Ok(())
    }

    pub fn memory_bytes(&self) -> usize {
        let items = self.answers.capacity() + self.releases.capacity() + self.arrivals.len();
        size_of::<Self>()
            + self.unsent_bytes
            + items * ITEM_BYTES
            + self.aliases.iter().map(String::capacity).sum::<usize>()
    }
}
