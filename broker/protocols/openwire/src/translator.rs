//! One JMS connection: it turns commands into streams and calls, and their events into replies.

use foldhash::HashSet;
use futures::FutureExt;
use spanmq_api::{
    Error, Reason,
    checks::{check_label, invalid},
};
use spanmq_front::{
    jms::{
        lacks, names,
        subscribing::{Subscriptions, durable_name},
    },
    session::{Event, Identity, Role, Sending, Source, Transactions, is_passing, jobs, taken_back},
};

use super::{
    client::Client,
    codec::{
        Ack, Command, ConsumerInfo, ConsumerKey, Frame, JmsDestination, JmsMessage, ProducerId,
        Removed, TransactionId, TransactionStep,
    },
    consumers::{Consumer, Consumers},
    convert::Intake,
    exception::Exception,
    protocol::{Due, Link, OpenWire, Promise},
    replay::Replay,
    siblings::Programs,
    subscribing,
    temporaries::{Parts, Temporaries},
};

/// How the IDs begin that a client makes up, which are unique already.
const MADE_UP: &str = "ID:";
const MAX_WINDOWS: usize = 65_536;
const WINDOW_BYTES: usize = 128;

pub struct Translator {
    pub client: Client,
    pub link: Link,
    pub sending: Sending<OpenWire>,
    pub consumers: Consumers,
    transactions: Transactions<OpenWire>,
    replay: Replay,
    /// The producers that wait for room in a window.
    windows: HashSet<ProducerId>,
    temporaries: Temporaries,
}

impl Translator {
    pub fn new(client: Client, link: Link, programs: Programs) -> Self {
        let (sending, consumers, transactions, replay, windows) = Default::default();
        let temporaries = Temporaries::new(programs);
        Self { client, link, sending, consumers, transactions, replay, windows, temporaries }
    }

    fn temporaries<T>(&mut self, act: impl FnOnce(&mut Temporaries, Parts) -> T) -> T {
        let Self { client, link, consumers, temporaries, .. } = self;
        act(temporaries, Parts { client, link, consumers })
    }

    /// An error ends the connection.
    pub fn command(
        &mut self,
        Frame { awaits, command }: Frame,
        window_bytes: usize,
    ) -> Result<(), Error> {
        let window = match &command {
            Command::Send(it) if awaits.is_none() => self.windows.get(&it.id.producer),
            _ => None,
        };
        let is_replayed = matches!(
            command,
            Command::Connect { .. } | Command::AddConsumer(_) | Command::AddDestination(_)
        );
        let has_reconnected = self.client.has_reconnected
            || matches!(command, Command::Connect { has_reconnected: true, .. });
        let promise = self.link.promise(Due {
            response: awaits.filter(|_| !matches!(command, Command::KeepAlive)),
            window: window.map(|producer| (producer.clone(), window_bytes)),
            may_be_replayed: is_replayed && has_reconnected,
        });
        self.replay.note(&command);
        let mut result = Ok(());
        match command {
            Command::KeepAlive if awaits.is_some() => self.client.replies.keep_alive(),
            Command::KeepAlive | Command::Notice | Command::Shutdown => {}
            Command::Unsupported(feature) => result = Err(lacks(feature).into()),
            Command::Connect {
                connection,
                client_id,
                user,
                password,
                reconnects,
                has_reconnected,
            } => {
                (self.client.reconnects, self.client.has_reconnected) =
                    (reconnects, has_reconnected);
                self.link.generation = if has_reconnected { self.client.now_ms } else { 0 };
                result = self.connect(connection, client_id, (user, password), &promise);
            }
            _ if self.client.connection.is_empty() => {
                result =
                    Err(Error::new(Reason::Unauthenticated, "this connection has not been let in")
                        .into());
            }
            Command::Send(message) => result = self.send(*message, &promise),
            Command::Ack(ack) => self.acknowledge(&ack, &promise)?,
            Command::Pull { consumer, timeout_ms } => {
                let until_ms = match timeout_ms {
                    0 => u64::MAX,
                    _ => self.client.now_ms.saturating_add_signed(timeout_ms),
                };
                self.consumers.pull(&mut self.client, consumer, until_ms)?;
            }
            Command::Transaction(id, TransactionStep::Begin) => {
                result = self.transactions.begin(&self.link, id)
            }
            Command::Transaction(id, TransactionStep::Rollback) => {
                self.replay.take_doubt(id);
                self.transactions.roll_back(id);
            }
            Command::Transaction(id, TransactionStep::Commit) => {
                if let Some(why) = self.replay.take_doubt(id) {
                    // The commit reports it.
                    let _ = self.transactions.acknowledge(id, Err::<[_; 0], _>(why));
                }
                let token_of = |(key, dispatch): &_| self.consumers.token_of(*key, *dispatch);
                self.transactions.commit(&mut self.link, id, token_of, promise.part());
            }
            Command::AddConsumer(info) => result = self.add_consumer(&info, &promise),
            Command::SetPrefetch(key, prefetch) => self.consumers.set_prefetch(key, prefetch),
            Command::AddProducer { id, destination, has_window } => {
                result = self.add_producer(id, destination.as_ref(), has_window);
            }
            Command::AddDestination(added) => {
                result = self.temporaries(|it, parts| it.add(parts, &added, &promise))
            }
            Command::RemoveDestination(gone) => {
                result = self.temporaries(|it, parts| it.remove(parts, &gone, &promise))
            }
            Command::Unsubscribe(name) => result = self.unsubscribe(&name, &promise),
            Command::Remove { removed, last_delivered } => {
                self.remove(&removed, last_delivered, &promise)
            }
        }
        promise.end(result);
        Ok(())
    }

    /// An error ends the connection.
    pub fn event(&mut self, event: Event<OpenWire>) -> Result<(), Error> {
        match event {
            Event::Produced(response) => self.sending.produced(response)?,
            Event::Consumed(leg, next) => {
                self.consumers.consumed((&mut self.client, &self.link), leg, next)?
            }
            Event::Committed(id, result, promise) => {
                let acknowledged =
                    self.transactions.committed(id, result.is_ok(), &mut self.sending, &promise);
                // The client delivers again by itself what a failed one has acknowledged.
                for (key, dispatch) in acknowledged.into_iter().filter(|_| result.is_ok()) {
                    self.consumers.finish(key, dispatch, None);
                }
                promise.end(result);
            }
            Event::Done(result, promise) => promise.end(result),
            Event::Identified(bearer, promise) => self.identified(bearer, promise)?,
            Event::ClaimIsLate => self.temporaries(|it, parts| it.claim_is_late(parts)),
            Event::Own(news) if news.is_gone => self.client.retract(&news.about),
            Event::Own(news) => self.client.announce(&news.about),
        }
        Ok(())
    }

    /// Passes on what this turn has gathered.
    pub fn flush(&mut self) {
        self.consumers.expire(&mut self.client);
        self.sending.flush(&mut self.link);
        self.consumers.flush(&self.link);
    }

    /// What it takes beside its streams.
    pub fn memory_bytes(&self) -> usize {
        let parts = [
            self.client.memory_bytes(),
            self.consumers.memory_bytes(),
            self.transactions.memory_bytes(),
            self.temporaries.memory_bytes(),
        ];
        parts.iter().sum::<usize>() + self.windows.len() * WINDOW_BYTES
    }

    fn connect(
        &mut self,
        connection: String,
        id: String,
        (user, password): (String, String),
        promise: &Promise,
    ) -> Result<(), Exception> {
        if !self.client.connection.is_empty() || connection.is_empty() {
            // A failover transport may send it both as a replay and as a repeat.
            let is_repeat = !connection.is_empty() && connection == self.client.connection;
            return if is_repeat {
                Ok(())
            } else {
                Err(invalid("a socket carries one JMS connection").into())
            };
        }
        check_label("connection's ID", &connection)?;
        check_label("client ID", &id).map_err(|error| Exception::from(error).of_client_id())?;
        (self.client.connection, self.link.client_id, self.client.is_paused) =
            (connection, id, true);
        self.link.log_in(user, password, promise.part());
        Ok(())
    }

    fn identified(&mut self, bearer: Identity, promise: Promise) -> Result<(), Error> {
        match self.link.let_in(bearer) {
            Ok(()) => {}
            Err(error) if is_passing(&error) && self.client.reconnects => return Err(error),
            Err(error) => {
                self.client.refuse();
                promise.end(Err(error.into()));
                return Ok(());
            }
        }
        if self.link.client_id.starts_with(MADE_UP) || self.link.client_id.is_empty() {
            self.client.is_paused = false;
            promise.end(Ok(()));
        } else {
            self.temporaries(|it, parts| it.claim(parts, promise));
        }
        Ok(())
    }

    fn send(&mut self, message: JmsMessage, promise: &Promise) -> Result<(), Exception> {
        let (transaction, now_ms) = (message.transaction, self.client.now_ms as i64);
        let session = message.id.producer.session;
        let max_body_bytes = self.link.access.port.backend.max_body_bytes();
        let messages =
            Intake { now_ms, max_body_bytes, may_resend: self.client.reconnects }.messages(message);
        let messages = messages.and_then(|it| Ok(self.link.access.admit_copies(it)?));
        if let Some(TransactionId::Local(id)) = transaction {
            let added = self.transactions.send(id, messages);
            if added.is_ok() {
                self.replay.sent(id, || self.consumers.has_any_of(session));
            }
            return if promise.is_awaited() { added } else { Ok(()) };
        }
        messages?.into_iter().for_each(|message| self.sending.send(message, promise.part()));
        Ok(())
    }

    fn acknowledge(&mut self, ack: &Ack, promise: &Promise) -> Result<(), Error> {
        if let Some(((dispatches, is_whole), id)) =
            self.consumers.acknowledge(&mut self.client, ack, promise)?.zip(ack.transaction)
        {
            self.replay.take_doubt(id);
            let named = dispatches.into_iter().map(|dispatch| (ack.consumer, dispatch));
            // Its commit reports a failure.
            let _ =
                self.transactions.acknowledge(id, is_whole.then_some(named).ok_or_else(taken_back));
        }
        Ok(())
    }

    fn add_producer(
        &mut self,
        id: ProducerId,
        to: Option<&JmsDestination>,
        has_window: bool,
    ) -> Result<(), Exception> {
        to.map(names::destinations).transpose()?;
        check_label("connection's ID", &id.connection)?;
        if has_window && self.windows.len() == MAX_WINDOWS {
            let message =
                format!("this connection has its limit of {MAX_WINDOWS} producers with a window");
            return Err(Error::new(Reason::LimitReached, message).into());
        }
        self.windows.extend(has_window.then_some(id));
        self.sending.open(&mut self.link);
        Ok(())
    }

    fn add_consumer(&mut self, info: &ConsumerInfo, promise: &Promise) -> Result<(), Exception> {
        let key = info.key;
        if subscribing::is_for_temporary_advisories(info) {
            self.client.advisories = Some(key);
            self.temporaries(Temporaries::watch);
            return Ok(());
        }
        if self.consumers.by_key.contains_key(&key) {
            return Ok(());
        }
        let durable = Some(&info.subscription).filter(|it| !it.is_empty());
        let durable = durable.map(|it| durable_name(&self.link.client_id, it)).transpose()?;
        let Subscriptions { legs, shown_as } =
            subscribing::subscriptions(&self.client, info, durable.as_deref())?;
        let (access, kept) = (self.link.access.clone(), legs.clone());
        let replace = durable.map(|name| jobs::unsubscribe(access, name, kept).boxed().shared());
        let mut consumer = Consumer::new(info, shown_as);
        let wanted = legs.len();
        for to in legs {
            let job = replace.clone().filter(|_| !to.durable.is_empty()).map(FutureExt::boxed);
            let source = if info.is_browser { Source::Browse } else { Source::Consume(job) };
            consumer.legs.extend(self.consumers.legs.open(
                &mut self.link,
                (Role::Consumer(key), source),
                to,
                promise.part(),
            ));
        }
        let is_whole = consumer.legs.len() == wanted;
        self.consumers.by_key.insert(key, consumer);
        match is_whole {
            true => self.consumers.set_prefetch(key, info.prefetch),
            false => self.consumers.close(key, -1, promise),
        }
        Ok(())
    }

    fn unsubscribe(&mut self, name: &str, promise: &Promise) -> Result<(), Exception> {
        let job = jobs::unsubscribe(
            self.link.access.clone(),
            durable_name(&self.link.client_id, name)?,
            Vec::new(),
        );
        self.link.run(self.consumers.legs.closing_on(|_| true), promise.part(), job);
        Ok(())
    }

    /// A session or a connection takes its consumers with it, and the client does not name those.
    fn remove(&mut self, removed: &Removed, last_delivered: i64, promise: &Promise) {
        let of_sessions = |first, last| {
            ConsumerKey { session: first, number: i64::MIN }..=ConsumerKey {
                session: last,
                number: i64::MAX,
            }
        };
        let keys = match removed {
            Removed::Producer(id) => {
                self.windows.remove(id);
                return;
            }
            Removed::Consumer(key) => *key..=*key,
            Removed::Session(id) => of_sessions(*id, *id),
            Removed::Connection => of_sessions(i64::MIN, i64::MAX),
        };
        self.client.advisories.take_if(|key| keys.contains(key));
        for key in Vec::from_iter(self.consumers.by_key.range(keys).map(|(key, _)| *key)) {
            self.consumers.close(key, last_delivered, promise);
        }
        match removed {
            Removed::Session(id) => self.windows.retain(|producer| producer.session != *id),
            Removed::Connection => {
                self.temporaries(|it, parts| it.remove_all(parts, promise));
                self.consumers.legs.await_closing(&mut self.link, promise.part());
                self.sending.after_all(promise.part());
                (self.transactions, self.windows) = Default::default();
                self.client.refuse();
            }
            _ => {}
        }
    }
}
