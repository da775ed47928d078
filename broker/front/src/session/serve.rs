//! Moves bytes between a client's socket and its translator, and keeps the connection alive.

use std::{
    io::ErrorKind,
    pin::pin,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use futures::{FutureExt, StreamExt, channel::mpsc};
use spanmq_api::{
    Error, Reason,
    budget::{Holder, Reservation},
    unavailable,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf, copy, sink},
    time::{Instant, sleep, timeout},
};

use super::{
    frames::{BUFFER_BYTES, Frames},
    link::{Access, Doorman, Link, is_passing},
    promise::Outcome,
    protocol::Protocol,
    translator::{Taken, Translator},
    unflushed::Unflushed,
};
use crate::{
    backend::Caller,
    port::{Accounts, ConnectionInfo, Port, Route, stall::STALL, warn_of},
};

/// Nothing more is taken on while this much waits to be written.
const WRITE_AHEAD_BYTES: usize = 64 << 10;
/// How long a connection that ends waits for its last sends, and then for its last bytes.
const LINGER: Duration = Duration::from_secs(5);
/// How long a connection that has said all waits for the client to close.
const DRAIN: Duration = Duration::from_secs(2);
/// A client that reconnects would come back at once, and so keep a broker that is not ready busy.
const PAUSE: Duration = Duration::from_millis(200);
/// What a connection takes is counted in steps of this.
const MEMORY_STEP_BYTES: usize = 16 << 10;
const LEAN_STEP_BYTES: usize = 512;
/// What an idle connection of a lean protocol takes, beside its streams and TLS.
const LEAN_CONNECTION_BYTES: usize = 4 << 10;
/// The message of the error that ends a connection for that reason.
pub const SILENT: &str = "the client has been silent for too long";

/// A client's socket, or a WebSocket on it.
pub trait Wire: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Wire for T {}

/// A connection whose protocol is known.
pub struct Accepted {
    pub port: Arc<Port>,
    pub accounts: Arc<Accounts>,
    pub info: Arc<ConnectionInfo>,
    pub wire: Box<dyn Wire>,
}

struct Served<T: Translator> {
    translator: T,
    frames: Frames,
    outcomes: mpsc::UnboundedReceiver<Outcome<T::Protocol>>,
    reader: ReadHalf<Box<dyn Wire>>,
    writer: WriteHalf<Box<dyn Wire>>,
    /// How much of the output has been written.
    written: usize,
    has_said_goodbye: bool,
}

fn wall_ms() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// Speaks to a client until its connection ends. Its translator is made of a link and the time.
pub async fn serve<T: Translator>(
    Accepted { port, accounts, info, wire }: Accepted,
    translator: impl FnOnce(Link<T::Protocol>, u64) -> T,
) {
    let (outcomes, due) = mpsc::unbounded();
    let caller = Caller {
        address: info.address.clone(),
        hang_up: info.hang_up.clone(),
        is_local: info.is_local.load(std::sync::atomic::Ordering::Relaxed),
        ..Caller::default()
    };
    let doorman = doorman(port.clone(), accounts, info.clone(), T::Protocol::IS_LEAN);
    let access = Access { port: port.clone(), caller, unflushed: Unflushed::default() };
    let link = Link::new(access, doorman, outcomes);
    let (reader, writer) = tokio::io::split(wire);
    let mut served = Served {
        translator: translator(link, wall_ms()),
        frames: Frames::new(port.budget.clone()),
        outcomes: due,
        reader,
        writer,
        written: 0,
        has_said_goodbye: false,
    };
    let why = served.run(&port, &info).await.err();
    // Not every protocol can tell its client, and not every client shows what it is told.
    if let Some(error) = why.as_ref().filter(|it| is_worth_a_warning(it)) {
        warn_of(&info.address, error);
    }
    // Boxed, so that an open connection does not keep the room for its end.
    served.end(why).boxed().await;
}

/// A client writes as it closes. A closed socket would answer with a reset, which loses what the client
/// has yet to read, and ends a whole `kubectl port-forward`.
pub async fn close(mut wire: impl Wire) {
    let drain = async { wire.shutdown().await.and(copy(&mut wire, &mut sink()).await) };
    let _ = timeout(DRAIN, drain).await;
}

fn is_worth_a_warning(end: &Error) -> bool {
    end.message() == SILENT || !is_passing(end) && end.reason() != Reason::Quit
}

fn doorman(
    port: Arc<Port>,
    accounts: Arc<Accounts>,
    info: Arc<ConnectionInfo>,
    is_lean: bool,
) -> Doorman {
    Box::new(move |identity| {
        let admitted = info.refusal.get().cloned().map_or(identity, Err).and_then(|bearer| {
            if let Route::Refuse(why) = &*port.route.borrow() {
                return Err(unavailable(why));
            }
            info.seat.admit(1, 0)?;
            if is_lean {
                info.seat.shrink_to(LEAN_CONNECTION_BYTES);
            }
            bearer.iter().try_for_each(|bearer| accounts.count(&info, bearer))?;
            Ok(bearer)
        });
        admitted.inspect_err(|error| port.note_refusal(error, &info.address))
    })
}

/// Deliveries stop long before this. Only the answers to a client that does not read get there.
fn most_unwritten(port: &Port) -> usize {
    WRITE_AHEAD_BYTES + 2 * port.largest_body()
}

impl<T: Translator> Served<T> {
    fn unwritten(&mut self) -> usize {
        self.translator.ends().1.len() - self.written
    }

    /// Ends well when the client has gone.
    async fn run(&mut self, port: &Port, info: &ConnectionInfo) -> Result<(), Error> {
        let mut memory =
            [Holder::Clients, Holder::Deliveries].map(|holder| port.budget.charge(holder, None, 0));
        let (mut stopped, mut timer) = (pin!(port.stop.cancelled()), pin!(sleep(STALL)));
        let (mut wrote_at, mut listens_since) = (Instant::now(), Instant::now());
        loop {
            let now_ms = wall_ms();
            self.translator.set_time(now_ms);
            self.report_if_flushed();
            let wants_more = self.take_turn(port)?;
            if self.has_said_goodbye {
                return Ok(());
            }
            // Not every response has output.
            self.report_if_flushed();
            self.count_memory(&mut memory);
            let now = Instant::now();
            if !wants_more || self.frames.is_waiting_for_room() {
                listens_since = now;
            }
            let (keep_alive_at, silent_at) =
                self.limits(wrote_at, listens_since.max(*info.heard_at.lock()));
            if silent_at.is_some_and(|at| at <= now) {
                return Err(unavailable(SILENT));
            }
            if keep_alive_at.is_some_and(|at| at <= now) && self.unwritten() == 0 {
                self.translator.keep_alive();
            }
            let own_at = (self.translator.deadline_ms())
                .map(|ms| now + Duration::from_millis(ms.saturating_sub(now_ms)).min(STALL));
            let keep_alive_at = keep_alive_at.map(|at| if at > now { at } else { now + PAUSE });
            let due = [silent_at, own_at, keep_alive_at].into_iter().flatten().min();
            if let Some(due) = due.filter(|due| *due < timer.deadline() || timer.is_elapsed()) {
                timer.as_mut().reset(due);
            }
            let (link, output) = self.translator.ends();
            let unwritten = &output[self.written..];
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
                written = write, if !unwritten.is_empty() || !link.is_flushed => {
                    let written = match written {
                        Ok(written) => written,
                        Err(error) if error.kind() == ErrorKind::TimedOut => return Ok(()),
                        Err(_) => return timeout(STALL, self.take_rest(port).boxed()).await.unwrap_or(Ok(())),
                    };
                    (self.written, wrote_at, link.is_flushed) = (self.written + written, now, written == 0);
                }
                Some(outcome) = self.outcomes.next() => self.translator.answer(outcome)?,
                Some(event) = link.events.next(), if unwritten.len() < WRITE_AHEAD_BYTES => {
                    self.translator.set_time(wall_ms());
                    self.translator.event(event)?;
                }
                read = self.frames.read(&mut self.reader), if wants_more => {
                    if !matches!(read, Ok(1..)) {
                        return Ok(());
                    }
                }
                () = &mut timer, if due.is_some() => {}
                () = &mut stopped => return Err(unavailable("the broker is stopping")),
            }
            let output = self.translator.ends().1;
            // A slow client may never catch up, so what it has read goes before that.
            if self.written > 0 && self.written >= output.len() / 2 {
                output.drain(..std::mem::take(&mut self.written));
                let kept = if T::Protocol::IS_LEAN { 0 } else { BUFFER_BYTES };
                output.shrink_to(kept.max(2 * output.len()));
            }
        }
    }

    fn report_if_flushed(&mut self) {
        let (link, output) = self.translator.ends();
        if link.is_flushed && output.len() == self.written {
            link.access.unflushed.report();
        }
    }

    /// Charges what it holds beyond what its seat stands for, to the clients and to the deliveries.
    fn count_memory(&mut self, memory: &mut [Reservation; 2]) {
        let (step, input) = match T::Protocol::IS_LEAN {
            true => (LEAN_STEP_BYTES, self.frames.own_bytes()),
            false => (MEMORY_STEP_BYTES, 0),
        };
        let sizes = [self.translator.memory_bytes() + input, self.translator.ends().1.capacity()];
        for (memory, bytes) in memory.iter_mut().zip(sizes) {
            memory.resize(bytes.saturating_sub(1) / step * step);
        }
    }

    /// A client that closes with something unread breaks the next write, while its last frames may
    /// still be in the socket. This takes them. The output stays, so none of it counts as written.
    async fn take_rest(&mut self, port: &Port) -> Result<(), Error> {
        let mut memory = port.budget.charge(Holder::Deliveries, None, 0);
        while self.unwritten() < most_unwritten(port) {
            memory.resize(self.unwritten());
            self.translator.set_time(wall_ms());
            let wants_more = self.take_turn(port)?;
            if self.has_said_goodbye {
                break;
            }
            tokio::select! {
                biased;
                read = self.frames.read(&mut self.reader), if wants_more => {
                    if !matches!(read, Ok(1..)) {
                        break;
                    }
                }
                Some(event) = self.translator.ends().0.events.next() => self.translator.event(event)?,
                else => break,
            }
        }
        Ok(())
    }

    /// When a keep-alive is due, and when a client that was last heard then counts as gone.
    fn limits(&self, wrote_at: Instant, heard_at: Instant) -> (Option<Instant>, Option<Instant>) {
        let pace = self.translator.pace();
        let silence = match pace.filter(|_| !self.frames.is_within_large_frame()) {
            Some(pace) => pace.max_silence,
            None => Some(STALL),
        };
        (
            pace.and_then(|it| wrote_at.checked_add(it.keep_alive?)),
            silence.and_then(|it| heard_at.checked_add(it)),
        )
    }

    /// Does all that needs no wait. True if the client's next bytes are wanted.
    fn take_turn(&mut self, port: &Port) -> Result<bool, Error> {
        while self.unwritten() < WRITE_AHEAD_BYTES
            && let Some(Some(event)) = self.translator.ends().0.events.next().now_or_never()
        {
            self.translator.event(event)?;
        }
        loop {
            let mut taken = Taken::Frame;
            while taken == Taken::Frame
                && self.translator.is_ready()
                && (self.unwritten() < WRITE_AHEAD_BYTES || self.unwritten() < most_unwritten(port))
            {
                taken = self.translator.take_frame(&mut self.frames)?;
            }
            self.has_said_goodbye = taken == Taken::Goodbye;
            // An answer may let the next frames in.
            if !self.flush()? || taken != Taken::Frame {
                return Ok(taken == Taken::Nothing);
            }
        }
    }

    /// Flushes until no promise ends by it. True if any has.
    fn flush(&mut self) -> Result<bool, Error> {
        let mut has_answered = false;
        loop {
            self.translator.flush()?;
            let Ok(first) = self.outcomes.try_recv() else { return Ok(has_answered) };
            self.translator.answer(first)?;
            while let Ok(outcome) = self.outcomes.try_recv() {
                self.translator.answer(outcome)?;
            }
            has_answered = true;
        }
    }

    /// What a client sent before it left still counts. Gives the first error meanwhile.
    async fn finish(&mut self, first_error: &mut Option<Error>) {
        loop {
            if let Err(error) = self.flush() {
                first_error.get_or_insert(error);
            }
            if self.translator.is_done() {
                return;
            }
            let Some(event) = self.translator.ends().0.events.next().await else { return };
            self.translator.set_time(wall_ms());
            if let Err(error) = self.translator.event(event) {
                first_error.get_or_insert(error);
                return;
            }
        }
    }

    async fn end(mut self, mut why: Option<Error>) {
        let is_sent_away = why.is_some();
        self.translator.leave(why.as_ref());
        let _ = timeout(LINGER, self.finish(&mut why)).await;
        let Self { mut translator, frames, reader, mut writer, written, .. } = self;
        why.into_iter().for_each(|why| translator.send_away(why));
        let output = std::mem::take(translator.ends().1);
        drop((translator, frames));
        let write = async { writer.write_all(&output[written..]).await.and(writer.flush().await) };
        let _ = timeout(LINGER, write).await;
        if is_sent_away {
            sleep(PAUSE).await;
        }
        close(reader.unsplit(writer)).await;
    }
}
