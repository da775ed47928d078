//! Moves messages over one connection to ActiveMQ, which is told of each only after its commit.

use std::{
    collections::{BTreeMap, HashMap},
    io, mem,
    time::{Duration, SystemTime},
};

use prost::Message as _;
use spanmq_api::{Error, counted, unix_ms, v1};
use spanmq_openwire::activemq::{Connection, Event, Handle, Queued, queue_here};
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use super::{
    census::Census,
    errors::{Broken, is_about_the_message, is_passing, with_reason},
    journal::{Digest, Journal, RecordId, digest_of},
    tally::Tally,
};
use crate::{connect::DEFAULT_TIMEOUT, output::note, signals::StopSignals};

/// What is gathered for commits, over all queues. A larger message goes by itself.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_MESSAGES: usize = 1_000;
/// Spent records are removed in bulk while messages flow.
const SPENT_RECORDS: usize = 8;
/// ActiveMQ keeps each refused message in memory while the import is connected.
const MAX_REFUSED: usize = 10_000;
const TICK: Duration = Duration::from_millis(200);
/// For how long ActiveMQ may show messages and hand over none.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(2);

pub enum Ending {
    /// Nothing more can be moved.
    Drained,
    /// By a signal.
    Stopped,
}

enum QueueState {
    Consumed(i32),
    /// It cannot be moved for now. With `--follow`, it is tried again at this time.
    Parked(Instant),
    /// There is no such queue here, for this reason.
    Unmovable(String),
}

struct Entry {
    handle: Handle,
    digest: Digest,
    /// `None` if an earlier run has moved it.
    message: Option<v1::Message>,
}

pub struct Session<'a> {
    source: Connection,
    journal: Journal,
    tally: &'a mut Tally,
    max_body_bytes: usize,
    follows: bool,
    queues: BTreeMap<String, QueueState>,
    /// The queue of each consumer.
    consumers: HashMap<i32, String>,
    batches: BTreeMap<String, Vec<Entry>>,
    batched_bytes: usize,
    batched_messages: usize,
    /// By the request that acknowledges their messages.
    acknowledging: HashMap<i32, Option<RecordId>>,
    census: Option<Census>,
    is_census_due: bool,
    last_progress: Instant,
}

impl<'a> Session<'a> {
    pub fn new(
        source: Connection,
        journal: Journal,
        tally: &'a mut Tally,
        max_body_bytes: usize,
        follows: bool,
    ) -> Self {
        Self {
            source,
            journal,
            tally,
            max_body_bytes,
            follows,
            queues: BTreeMap::new(),
            consumers: HashMap::new(),
            batches: BTreeMap::new(),
            batched_bytes: 0,
            batched_messages: 0,
            acknowledging: HashMap::new(),
            census: None,
            is_census_due: true,
            last_progress: Instant::now(),
        }
    }

    pub fn add_queue(&mut self, name: String) {
        if self.queues.contains_key(&name) {
            return;
        }
        match queue_here(&name) {
            Ok(_) => self.consume(name),
            Err(why) => {
                if self.follows {
                    note(format_args!("spanmq: {name} is not followed: {why}"));
                }
                self.queues.insert(name, QueueState::Unmovable(why));
            }
        }
        self.note_progress();
    }

    pub async fn run(mut self, stop: &mut StopSignals) -> Result<Ending, Broken> {
        let ending = self.work(stop).await;
        if !matches!(ending, Err(Broken::Source(_))) {
            let left = timeout(DEFAULT_TIMEOUT, self.leave()).await;
            if ending.is_ok() {
                left.map_err(io::Error::from)??;
                self.journal.tidy(1).await?;
            }
            _ = timeout(RETRY_AFTER, self.source.close()).await;
        }
        ending
    }

    async fn work(&mut self, stop: &mut StopSignals) -> Result<Ending, Broken> {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.is_census_due || self.follows {
            tokio::select! {
                biased;
                () = stop.requested() => return Ok(Ending::Stopped),
                _ = ticks.tick() => self.tick().await?,
                event = self.source.next() => self.handle(event?).await?,
                // A batch is whatever has come, so no message waits for a timer.
                () = async {}, if !self.batches.is_empty() => self.commit_all().await?,
            }
        }
        Ok(Ending::Drained)
    }

    /// Waits for the acknowledgements that are under way, and hands all else back.
    async fn leave(&mut self) -> io::Result<()> {
        let last = self.source.disconnect();
        loop {
            match self.source.next().await? {
                Event::Answer(request, _) if request == last => return Ok(()),
                Event::Answer(request, Ok(())) => {
                    self.journal.spend(self.acknowledging.remove(&request).flatten());
                }
                _ => {}
            }
        }
    }

    async fn handle(&mut self, event: Event) -> Result<(), Broken> {
        match event {
            Event::Queue(name) => self.add_queue(name),
            Event::Message(queued) if self.consumers.contains_key(&queued.handle.consumer) => {
                self.take(queued).await?;
            }
            Event::Message(Queued { handle, .. }) => {
                if let Some(census) = &mut self.census
                    && census.has_browser(handle.consumer)
                {
                    self.source.pass_over(&handle);
                    if !self.tally.of(handle.queue()).refused.contains(&digest_of(&handle)) {
                        census.count(&handle);
                    }
                }
            }
            Event::EndOfBrowse(browser) => {
                self.census.as_mut().and_then(|census| census.end(browser));
                self.source.cancel(browser);
            }
            Event::Answer(request, Ok(())) => {
                self.journal.spend(self.acknowledging.remove(&request).flatten());
                self.journal.tidy(SPENT_RECORDS).await?;
            }
            Event::Answer(request, Err(why)) => {
                let browsed = self.census.as_mut().and_then(|census| census.end(request));
                let queue = self.consumers.remove(&request).or(browsed);
                self.park(&queue.ok_or_else(|| io::Error::other(why.clone()))?, why);
            }
        }
        Ok(())
    }

    async fn take(&mut self, queued: Queued) -> Result<(), Broken> {
        self.note_progress();
        let (handle, now_ms) = (queued.handle.clone(), unix_ms(SystemTime::now().into()));
        let digest = digest_of(&handle);
        let is_new = !self.journal.has(&digest);
        let message = match is_new.then(|| queued.convert(now_ms, self.max_body_bytes)).transpose()
        {
            Ok(message) => message,
            Err(why) => {
                self.refuse(&handle, &why);
                return Ok(());
            }
        };
        let bytes = message.as_ref().map_or(0, v1::Message::encoded_len);
        if self.batched_bytes + bytes > BATCH_BYTES || self.batched_messages >= BATCH_MESSAGES {
            self.commit_all().await?;
        }
        // That may have parked the queue.
        if let Some(queue) = self.consumers.get(&handle.consumer) {
            self.batches.entry(queue.clone()).or_default().push(Entry { handle, digest, message });
            self.batched_bytes += bytes;
            self.batched_messages += 1;
        }
        Ok(())
    }

    async fn commit_all(&mut self) -> Result<(), Error> {
        (self.batched_bytes, self.batched_messages) = (0, 0);
        for (queue, entries) in mem::take(&mut self.batches) {
            self.commit(&queue, &entries).await?;
            self.note_progress();
        }
        Ok(())
    }

    /// A batch that is refused is halved, until one message shows the cause.
    async fn commit(&mut self, queue: &str, mut rest: &[Entry]) -> Result<(), Error> {
        let mut most = rest.len();
        while rest.first().is_some_and(|it| self.consumers.contains_key(&it.handle.consumer)) {
            let (part, after) = rest.split_at(most.min(rest.len()));
            let messages = part.iter().filter_map(|it| Some((&it.digest, it.message.as_ref()?)));
            match self.journal.commit(queue, messages).await {
                Ok((record, new)) => {
                    let request = self.source.acknowledge(part.iter().map(|it| &it.handle));
                    self.acknowledging.extend(request.map(|request| (request, record)));
                    let tally = self.tally.of(queue);
                    tally.moved += new;
                    tally.skipped += part.len() as u64 - new;
                    tally.problem = None;
                    for entry in part {
                        tally.refused.remove(&entry.digest);
                    }
                    (rest, most) = (after, 2 * part.len());
                }
                Err(error) if is_passing(&error) => return Err(error),
                Err(_) if part.len() > 1 => most = part.len() / 2,
                Err(error) if is_about_the_message(&error) => {
                    self.refuse(&part[0].handle, &with_reason(&error));
                    rest = after;
                }
                // Later messages must not pass this one.
                Err(error) => self.park(queue, with_reason(&error)),
            }
        }
        Ok(())
    }

    fn refuse(&mut self, handle: &Handle, why: &str) {
        self.tally.refuse(handle, why);
        self.source.pass_over(handle);
        if self.tally.of(handle.queue()).refused.len() >= MAX_REFUSED {
            self.park(handle.queue(), format!("{MAX_REFUSED} of its messages have been refused"));
        }
    }

    fn consume(&mut self, queue: String) {
        let consumer = self.source.consume(&queue);
        self.consumers.insert(consumer, queue.clone());
        self.queues.insert(queue, QueueState::Consumed(consumer));
    }

    fn park(&mut self, queue: &str, why: String) {
        self.tally.leave(queue, why);
        self.batches.remove(queue);
        let Some(state) = self.queues.get_mut(queue) else { return };
        if let QueueState::Consumed(consumer) = *state {
            *state = QueueState::Parked(Instant::now() + RETRY_AFTER);
            if self.consumers.remove(&consumer).is_some() {
                self.source.cancel(consumer);
            }
        }
    }

    fn note_progress(&mut self) {
        self.last_progress = Instant::now();
        self.census.iter_mut().for_each(|census| census.is_void = true);
    }

    async fn tick(&mut self) -> Result<(), Error> {
        let (now, quiet) = (Instant::now(), self.last_progress.elapsed());
        let is_due = |state: &_| matches!(state, QueueState::Parked(at) if *at <= now);
        let due = self.queues.iter().filter(|(_, state)| self.follows && is_due(state));
        for queue in Vec::from_iter(due.map(|(queue, _)| queue.clone())) {
            if self.tally.of(&queue).refused.len() < MAX_REFUSED {
                self.consume(queue);
            }
        }
        if let Some(census) = self.census.take_if(|census| census.is_over()) {
            self.conclude(&census, quiet);
        } else if quiet >= TICK && self.batches.is_empty() && self.acknowledging.is_empty() {
            if self.is_census_due && self.census.is_none() {
                self.census = Some(Census::begin(&mut self.source, self.queues.keys()));
            }
            self.journal.tidy(1).await?;
        }
        Ok(())
    }

    fn conclude(&mut self, census: &Census, quiet: Duration) {
        let is_awaited = self.consumers.values().any(|queue| census.found(queue) > 0);
        if census.is_void || is_awaited && quiet < PATIENCE {
            return;
        }
        for (queue, state) in &self.queues {
            let why = match state {
                _ if census.found(queue) == 0 => continue,
                QueueState::Parked(_) => continue,
                QueueState::Unmovable(why) => why,
                QueueState::Consumed(_) => {
                    "another consumer holds them, owns their group or is exclusive, or the queue \
                     is paused"
                }
            };
            let count = counted(census.found(queue), "message");
            self.tally.leave(queue, format!("{why} (at least {count})"));
        }
        let is_consumed =
            |queue: &str| matches!(self.queues.get(queue), Some(QueueState::Consumed(_)));
        self.journal.spend_old(|queue| is_consumed(queue) && census.found(queue) == 0);
        self.is_census_due = false;
        if self.follows {
            note("following");
        }
    }
}
