//! One STOMP connection: it turns commands into streams and calls, and their events into frames.

use bytes::Bytes;
use spanmq_api::{
    Error, Reason,
    checks::{check_label, invalid},
    v1::Action,
};
use spanmq_front::session::{Event, Identity, Sending, jobs};

use super::{
    client::Client,
    codec::{Command, Frame, quoted},
    intake::Intake,
    protocol::{Link, Promise, Stomp},
    receipts::{Holds, Receipts},
    subscribing,
    subscriptions::Subscriptions,
    temporaries::Temporaries,
    transactions::Transactions,
};

pub struct Translator {
    pub client: Client,
    pub link: Link,
    pub receipts: Receipts,
    pub sending: Sending<Stomp>,
    pub subscriptions: Subscriptions,
    transactions: Transactions,
    temporaries: Temporaries,
    last_sent: u64,
}

impl Translator {
    pub fn new(client: Client, link: Link) -> Self {
        let (receipts, sending, subscriptions, transactions, temporaries, last_sent) =
            Default::default();
        Self {
            client,
            link,
            receipts,
            sending,
            subscriptions,
            transactions,
            temporaries,
            last_sent,
        }
    }

    /// Which later frames wait for this one, so that all take effect in the order that they came in.
    fn holds(&self, frame: &Frame) -> Holds {
        // A queue keeps what comes before its consumer does.
        let is_topic = |it: &str| it.contains("topic") || it.contains("Consumer.");
        let is_durable =
            || !matches!(subscribing::durable_of(frame, &self.link.client_id), Ok(None));
        match frame.command {
            Command::Connect | Command::Commit => Holds::Everything,
            Command::Unsubscribe if is_durable() => Holds::Everything,
            Command::Subscribe if frame.get("destination").is_some_and(is_topic) => Holds::Sends,
            _ => Holds::Nothing,
        }
    }

    /// An error ends the connection.
    pub fn command(&mut self, frame: &Frame, body: Bytes) -> Result<(), Error> {
        let receipt = frame.label("receipt")?.filter(|_| frame.command != Command::Connect);
        let promise = self.receipts.begin(&self.link, receipt, self.holds(frame));
        let result = self.carry_out(frame, body, &promise);
        promise.end(result.clone());
        result.or_else(|error| self.receipts.fail(error, receipt))
    }

    fn carry_out(&mut self, frame: &Frame, body: Bytes, promise: &Promise) -> Result<(), Error> {
        let transaction = || frame.label("transaction")?.ok_or_else(|| frame.lacks("transaction"));
        match frame.command {
            Command::Connect if self.client.is_connected => Err(invalid("CONNECT has come twice")),
            Command::Connect => self.connect(frame, promise),
            _ if !self.client.is_connected => {
                Err(Error::new(Reason::Unauthenticated, "the first frame must be CONNECT or STOMP"))
            }
            Command::Send => self.send(frame, body, promise),
            Command::Ack | Command::Nack => self.settle(frame, promise),
            Command::Subscribe => self.subscribe(frame, promise),
            Command::Unsubscribe => self.unsubscribe(frame, promise),
            Command::Begin => self.transactions.begin(&self.link, transaction()?),
            Command::Abort => self.transactions.abort(transaction()?, &mut self.subscriptions),
            Command::Commit => self.transactions.commit(
                transaction()?,
                (&mut self.link, &self.subscriptions),
                promise,
            ),
            Command::Disconnect => {
                self.disconnect(promise);
                Ok(())
            }
        }
    }

    /// An error ends the connection.
    pub fn event(&mut self, event: Event<Stomp>) -> Result<(), Error> {
        let Self { client, link, sending, subscriptions, .. } = self;
        match event {
            Event::Produced(response) => sending.produced(response)?,
            Event::Consumed(leg, next) => subscriptions.consumed((client, link), leg, next)?,
            Event::Committed(number, Ok(()), promise) => {
                self.transactions.committed(number, (sending, subscriptions), &promise);
                promise.end(Ok(()));
            }
            Event::Committed(_, result, promise) | Event::Done(result, promise) => {
                promise.end(result)
            }
            Event::Identified(identity, promise) => self.identified(identity, promise),
            Event::Own(promise) => self.claim(promise),
            Event::ClaimIsLate => {
                self.temporaries.keepers.do_without_claim((link, &mut subscriptions.legs));
            }
        }
        Ok(())
    }

    /// Passes on what this turn has gathered.
    pub fn flush(&mut self) {
        self.receipts.close_step();
        self.sending.flush(&mut self.link);
        let written = if self.link.is_flushed { self.client.output.written() } else { 0 };
        self.subscriptions.flush(&self.link, written, !self.client.has_left);
    }

    /// What it takes beside its streams.
    pub fn memory_bytes(&self) -> usize {
        self.receipts.memory_bytes()
            + self.subscriptions.memory_bytes()
            + self.transactions.memory_bytes()
            + self.temporaries.memory_bytes()
    }

    fn connect(&mut self, frame: &Frame, promise: &Promise) -> Result<(), Error> {
        self.client.negotiate(frame)?;
        let text = |name| frame.get(name).unwrap_or_default().to_owned();
        self.link.client_id = text("client-id");
        check_label("client-id", &self.link.client_id)?;
        self.link.log_in(text("login"), text("passcode"), promise.part());
        Ok(())
    }

    fn identified(&mut self, identity: Identity, promise: Promise) {
        match self.link.let_in(identity) {
            Ok(()) if !self.link.client_id.is_empty() => self.claim(promise),
            result => promise.end(result),
        }
    }

    fn claim(&mut self, promise: Promise) {
        let parts = (&mut self.link, &mut self.subscriptions.legs);
        self.temporaries.keepers.claim(parts, &self.client.session, promise);
    }

    fn note(&mut self, destination: &str, promise: &Promise) {
        let parts = (&self.client, &mut self.link, &mut self.subscriptions.legs);
        self.temporaries.note(parts, destination, promise);
    }

    fn send(&mut self, frame: &Frame, body: Bytes, promise: &Promise) -> Result<(), Error> {
        self.last_sent += 1;
        let Client { names, session, now_ms, .. } = &self.client;
        let id = self.subscriptions.drops_local.then(|| format!("{session}:{}", self.last_sent));
        let max_body_bytes = self.link.access.port.backend.max_body_bytes();
        let intake = Intake { names, now_ms: *now_ms, max_body_bytes, id: id.unwrap_or_default() };
        let messages = self.link.access.admit_copies(intake.messages(frame, body)?)?;
        for message in &messages {
            self.note(&message.destination, promise);
            self.note(message.options.as_ref().map_or("", |it| &it.reply_to), promise);
        }
        if let Some(transaction) = frame.get("transaction") {
            self.sending.open(&mut self.link);
            return self.transactions.send(transaction, messages);
        }
        messages.into_iter().for_each(|it| self.sending.send(it, promise.part()));
        Ok(())
    }

    fn settle(&mut self, frame: &Frame, promise: &Promise) -> Result<(), Error> {
        let action = match frame.command {
            Command::Ack => Action::Ack,
            _ if frame.flag("requeue")? == Some(true) => Action::Nack,
            _ => Action::Reject,
        };
        let (subscriptions, transaction) = (&mut self.subscriptions, frame.get("transaction"));
        let relies = promise.is_awaited() || transaction.is_some();
        let named = subscriptions.named_by(&self.client, frame, relies)?;
        if let Some(transaction) = transaction {
            return self.transactions.settle(transaction, (named, action), subscriptions);
        }
        subscriptions.settle(named.into_iter().map(|it| (it, action)), relies.then_some(promise));
        Ok(())
    }

    fn subscribe(&mut self, frame: &Frame, promise: &Promise) -> Result<(), Error> {
        let Client { names, session, output, .. } = &self.client;
        let consumer_id = format!("{session}:{}", self.subscriptions.next_number());
        let (terms, legs) =
            subscribing::read(frame, (names, output.version), (&self.link.client_id, consumer_id))?;
        legs.iter().for_each(|leg| self.note(&leg.destination, promise));
        self.subscriptions.open(&mut self.link, (terms, legs), promise)
    }

    /// With a durable subscription's name it deletes that too, whether or not it is open.
    fn unsubscribe(&mut self, frame: &Frame, promise: &Promise) -> Result<(), Error> {
        let (id, destination) = (frame.get("id"), frame.get("destination"));
        let (mut open, durable) = (
            self.subscriptions.find(id, destination),
            subscribing::durable_of(frame, &self.link.client_id)?,
        );
        if durable.is_some() {
            open.extend(self.subscriptions.numbers(|it| it.durable == durable));
        } else if open.is_empty() {
            let name = quoted(id.or(destination).ok_or_else(|| frame.lacks("id"))?);
            return Err(Error::new(Reason::NotFound, format!("there is no subscription {name}")));
        }
        open.into_iter().for_each(|number| self.subscriptions.close(number, promise));
        if let Some(name) = durable {
            let job = jobs::unsubscribe(self.link.access.clone(), name, Vec::new());
            self.link.run(self.subscriptions.legs.closing_on(|_| true), promise.part(), job);
        }
        Ok(())
    }

    /// Its receipt says that all that the client held is free for others.
    fn disconnect(&mut self, promise: &Promise) {
        let Self { link, subscriptions, temporaries, .. } = self;
        subscriptions.numbers(|_| true).into_iter().for_each(|it| subscriptions.close(it, promise));
        temporaries.keepers.remove_all((link, &mut subscriptions.legs), promise);
        self.transactions = Transactions::default();
    }
}
