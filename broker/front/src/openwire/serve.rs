//! Moves bytes between a client's socket and its translator, and keeps the connection alive.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use futures::{FutureExt, StreamExt};
use spanmq_api::{
    Error, Reason, budget::Holder, checks::invalid, limits::MAX_HEADER_BYTES, unavailable,
};
use tokio::{
    io::{AsyncWriteExt, ReadHalf, WriteHalf, copy, sink},
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

use super::{
    client::Client,
    codec::{Command, Frame, Greeting, Malformed},
    convert::inflate,
    exception::Exception,
    frames::{BUFFER_BYTES, Frames},
    link::{Access, Link, is_passing},
    promise::Outcome,
    siblings::Programs,
    translator::{Doorman, Translator},
};
use crate::{
    backend::Caller,
    port::{Accounts, Connection, ConnectionInfo, Port, Route, stall::STALL, warn_of},
};

const OLDEST_VERSION: i32 = 10;
const MAX_INACTIVITY_MS: u64 = 30_000;
/// Nothing more is taken on while this much waits to be written.
const WRITE_AHEAD_BYTES: usize = 64 << 10;
/// How long a connection that ends waits for its last sends and its last bytes.
const LINGER: Duration = Duration::from_secs(5);
/// How long it then waits for the client to close.
const DRAIN: Duration = Duration::from_secs(2);
/// A failover transport would come back at once, and so keep a broker that is not ready busy.
const PAUSE: Duration = Duration::from_millis(200);
/// What a connection takes is counted in steps of this.
const MEMORY_STEP_BYTES: usize = 16 << 10;

type Socket = (ReadHalf<Connection>, WriteHalf<Connection>);

struct Served {
    translator: Translator,
    frames: Frames,
    outcomes: mpsc::UnboundedReceiver<Outcome>,
    reader: ReadHalf<Connection>,
    writer: WriteHalf<Connection>,
    /// How much of the replies has been written.
    written: usize,
    /// `None` until the client has greeted. Zero if it may be silent for ever.
    max_silence: Option<Duration>,
    has_said_goodbye: bool,
}

fn wall_ms() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

fn malformed(Malformed(why): Malformed) -> Error {
    invalid(format!("an OpenWire frame is refused: {why}"))
}

/// Speaks to a client until its connection ends.
pub async fn serve(
    port: Arc<Port>,
    accounts: Arc<Accounts>,
    programs: Programs,
    connection: Connection,
) {
    let (info, (outcomes, due)) = (connection.info.clone(), mpsc::unbounded_channel());
    let caller = Caller {
        address: info.address.clone(),
        hang_up: info.hang_up.clone(),
        ..Caller::default()
    };
    let link = Link::new(Access { port: port.clone(), caller });
    let (doorman, (reader, writer)) =
        (doorman(port.clone(), accounts, info.clone()), tokio::io::split(connection));
    let mut served = Served {
        translator: Translator::new(Client::new(wall_ms(), outcomes), link, doorman, programs),
        frames: Frames::new(port.budget.clone()),
        outcomes: due,
        reader,
        writer,
        written: 0,
        max_silence: None,
        has_said_goodbye: false,
    };
    let (mut reader, mut writer) = match served.run(&port, &info).await {
        Ok(()) => {
            _ = timeout(LINGER, served.finish_sending()).await;
            served.into_socket()
        }
        Err(error) => {
            if error.reason() == Reason::InvalidRequest {
                warn_of(&info.address, &error);
            }
            served.send_away(error).await
        }
    };
    // A client writes as it closes. A closed socket would answer with a reset, which ends a whole
    // `kubectl port-forward`.
    let drain = async { writer.shutdown().await.and(copy(&mut reader, &mut sink()).await) };
    _ = timeout(DRAIN, drain).await;
}

fn doorman(port: Arc<Port>, accounts: Arc<Accounts>, info: Arc<ConnectionInfo>) -> Doorman {
    Box::new(move |identity| {
        let admitted = info.refusal.get().cloned().map_or(identity, Err).and_then(|bearer| {
            if let Route::Refuse(why) = &*port.route.borrow() {
                return Err(unavailable(why));
            }
            info.seat.admit(1, 0)?;
            bearer.iter().try_for_each(|bearer| accounts.count(&info, bearer))?;
            Ok(bearer)
        });
        admitted.inspect_err(|error| port.note_refusal(error, &info.address))
    })
}

impl Served {
    fn unwritten(&self) -> usize {
        self.translator.client.replies.0.len() - self.written
    }

    /// Dispatches stop long before this. Only the answers to a client that does not read get there.
    fn most_unwritten(&self, port: &Port) -> usize {
        WRITE_AHEAD_BYTES + 2 * port.backend.max_body_bytes().min(port.budget.largest_message())
    }

    /// Ends well when the client has gone.
    async fn run(&mut self, port: &Port, info: &ConnectionInfo) -> Result<(), Error> {
        let mut memory =
            [Holder::Clients, Holder::Deliveries].map(|holder| port.budget.charge(holder, None, 0));
        let (mut stopped, mut timer) = (pin!(port.stop.cancelled()), pin!(sleep(STALL)));
        let (mut wrote_at, mut listens_since, mut is_flushed) =
            (Instant::now(), Instant::now(), true);
        loop {
            self.translator.client.now_ms = wall_ms();
            let wants_more = self.take_turn(port)?;
            if self.has_said_goodbye {
                return Ok(());
            }
            let now = Instant::now();
            if !wants_more || self.frames.is_waiting_for_room() {
                listens_since = now;
            }
            let (keep_alive_at, silent_at) =
                self.limits(wrote_at, listens_since.max(*info.heard_at.lock()));
            if silent_at.is_some_and(|at| at <= now) {
                return Err(unavailable("the client has been silent for too long"));
            }
            let Translator { client, link, consumers, .. } = &mut self.translator;
            if keep_alive_at <= now && client.replies.0.is_empty() {
                client.replies.keep_alive();
            }
            let pull_in = consumers
                .next_deadline_ms()
                .map(|ms| Duration::from_millis(ms.saturating_sub(client.now_ms)).min(STALL));
            let due = [silent_at, pull_in.map(|it| now + it)]
                .into_iter()
                .flatten()
                .fold(keep_alive_at.max(now + PAUSE), Instant::min);
            if due < timer.deadline() || timer.is_elapsed() {
                timer.as_mut().reset(due);
            }
            let unwritten = &client.replies.0[self.written..];
            let write = async {
                match unwritten {
                    [] => self.writer.flush().await.map(|()| 0),
                    _ => self.writer.write(unwritten).await,
                }
            };
            let revoked = async { Some(link.access.caller.bearer.as_ref()?.revoked().await) };
            tokio::select! {
                biased;
                Some(error) = revoked => return Err(error),
                written = write, if !unwritten.is_empty() || !is_flushed => {
                    let Ok(written) = written else { return Ok(()) };
                    (self.written, wrote_at, is_flushed) = (self.written + written, now, written == 0);
                }
                Some(outcome) = self.outcomes.recv() => client.answer(outcome),
                Some(event) = link.events.next(), if unwritten.len() < WRITE_AHEAD_BYTES => {
                    client.now_ms = wall_ms();
                    self.translator.event(event)?;
                }
                read = self.frames.read(&mut self.reader), if wants_more => {
                    if !matches!(read, Ok(1..)) {
                        return Ok(());
                    }
                }
                () = &mut timer => {}
                () = &mut stopped => return Err(unavailable("the broker is stopping")),
            }
            let replies = &mut self.translator.client.replies.0;
            // A slow client may never catch up, so what it has read goes before that.
            if self.written > 0 && self.written >= replies.len() / 2 {
                replies.drain(..std::mem::take(&mut self.written));
                replies.shrink_to(BUFFER_BYTES.max(2 * replies.len()));
            }
            let sizes = [replies.capacity(), self.translator.memory_bytes()];
            for (memory, bytes) in memory.iter_mut().rev().zip(sizes) {
                memory.resize(bytes.saturating_sub(1) / MEMORY_STEP_BYTES * MEMORY_STEP_BYTES);
            }
        }
    }

    /// When a keep-alive is due, and when a client that was last heard then counts as gone.
    fn limits(&self, wrote_at: Instant, heard_at: Instant) -> (Instant, Option<Instant>) {
        let agreed = self.max_silence.filter(|it| !it.is_zero());
        // A client writes only if it has been silent for a while, and checks that now and then.
        let owes = self.max_silence.is_none() || self.frames.is_within_large_frame();
        let silence = if owes { Some(STALL) } else { agreed.map(|it| it * 3 / 2) };
        let keep_alive = agreed.unwrap_or(Duration::from_millis(MAX_INACTIVITY_MS)) / 3;
        (
            wrote_at + if self.max_silence.is_some() { keep_alive } else { 2 * STALL },
            silence.map(|it| heard_at + it),
        )
    }

    /// Does all that needs no wait. True if the client's next bytes are wanted.
    fn take_turn(&mut self, port: &Port) -> Result<bool, Error> {
        while self.unwritten() < WRITE_AHEAD_BYTES
            && let Some(Some(event)) = self.translator.link.events.next().now_or_never()
        {
            self.translator.event(event)?;
        }
        let mut wants_more = false;
        while !(wants_more || self.has_said_goodbye || self.translator.client.is_paused)
            && self.translator.sending.has_room(&port.budget)
            && (self.unwritten() < WRITE_AHEAD_BYTES
                || self.unwritten() < self.most_unwritten(port))
        {
            wants_more = !self.take_frame(port).map_err(malformed)??;
        }
        let Translator { client, consumers, .. } = &mut self.translator;
        consumers.expire(client);
        self.translator.flush();
        while let Ok(outcome) = self.outcomes.try_recv() {
            self.translator.client.answer(outcome);
        }
        Ok(wants_more)
    }

    /// False if no whole frame has come.
    fn take_frame(&mut self, port: &Port) -> Result<Result<bool, Error>, Malformed> {
        // A text can take half as much again in modified UTF-8. A stranger has only its own buffer.
        let most_content_bytes =
            (port.backend.max_body_bytes() * 3 / 2).min(port.budget.largest_message());
        let most_frame_bytes = most_content_bytes + 4 * MAX_HEADER_BYTES;
        let is_stranger = self.translator.client.connection.is_empty();
        let Some(frame) =
            self.frames.take(if is_stranger { BUFFER_BYTES } else { most_frame_bytes })?
        else {
            return Ok(Ok(false));
        };
        if self.max_silence.is_none() {
            let Greeting { version, max_inactivity_ms, .. } = Greeting::read(frame)?;
            if version < OLDEST_VERSION {
                return Err(Malformed(
                    format!("its version is {version}, and the oldest here is {OLDEST_VERSION}")
                        .into(),
                ));
            }
            self.max_silence =
                Some(Duration::from_millis(max_inactivity_ms.min(MAX_INACTIVITY_MS)));
            self.translator.client.replies.greeting(MAX_INACTIVITY_MS, most_frame_bytes);
            return Ok(Ok(true));
        }
        let (mut frame, mut window_bytes) = (Frame::read(frame)?, 0);
        if let Command::Send(message) = &mut frame.command
            && !is_stranger
        {
            window_bytes = message.window_bytes();
            inflate(message, most_content_bytes)?;
        }
        self.has_said_goodbye = matches!(frame.command, Command::Shutdown);
        Ok(self.translator.command(frame, window_bytes).map(|()| true))
    }

    /// What a client sent before it left still counts.
    async fn finish_sending(&mut self) {
        self.translator.consumers = Default::default();
        while !self.translator.sending.is_idle()
            && let Some(event) = self.translator.link.events.next().await
            && self.translator.event(event).is_ok()
        {}
    }

    fn into_socket(self) -> Socket {
        (self.reader, self.writer)
    }

    /// A client that reconnects by itself is told nothing of trouble that passes.
    async fn send_away(self, why: Error) -> Socket {
        let Self {
            translator: Translator { mut client, link, .. },
            reader,
            mut writer,
            written,
            ..
        } = self;
        drop(link);
        let comes_back = client.reconnects && is_passing(&why);
        if !comes_back && self.max_silence.is_some() {
            client.replies.error(Exception::from(why).throwable());
        }
        let _ = timeout(LINGER, async {
            writer.write_all(&client.replies.0[written..]).await.and(writer.flush().await)
        })
        .await;
        sleep(PAUSE).await;
        (reader, writer)
    }
}
