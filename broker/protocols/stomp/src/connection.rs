//! A client's socket as frames: their limits, when each may be taken, and the connection's end.

use spanmq_api::{Error, Reason, checks::invalid};
use spanmq_front::session::{
    self, Accepted, BUFFER_BYTES, Event, Frames, Outcome, Pace, Taken, is_passing,
};

use super::{
    client::Client,
    codec::{Command, Frame, MAX_HEAD_BYTES, RawFrame, Scanner},
    protocol::{Due, Link, Stomp},
    receipts::Holds,
    translator::Translator,
};

/// What the next frame waits for.
#[derive(Clone, Copy)]
enum Wait {
    /// So that a client gets what it sends to a topic that it has just subscribed to.
    Subscribed,
    /// The same, and for the earlier sends, which a commit or a browser must not pass.
    Sent,
}

struct Connection {
    translator: Translator,
    scanner: Scanner,
    waiting: Option<(Wait, RawFrame)>,
    is_disconnecting: bool,
    /// What is under way will not be answered.
    is_cut_short: bool,
}

/// Speaks to a client until its connection ends.
pub async fn serve(accepted: Accepted) {
    let connection = |link, now_ms| Connection {
        translator: Translator::new(Client::new(now_ms), link),
        scanner: Scanner::default(),
        waiting: None,
        is_disconnecting: false,
        is_cut_short: false,
    };
    session::serve(accepted, connection).await;
}

impl Connection {
    fn next(&mut self, frames: &mut Frames) -> Result<Option<RawFrame>, Error> {
        let Translator { client, link, .. } = &self.translator;
        let (port, size) = (&link.access.port, self.scanner.size(frames.unread())?);
        let taken = if client.is_connected {
            let most = port.largest_body();
            (frames.take(size, most + MAX_HEAD_BYTES)).map_err(|why| {
                Error::new(Reason::BodyTooLarge, format!("a frame is refused: {why}"))
            })
        } else {
            (frames.take(size, BUFFER_BYTES))
                .map_err(|why| invalid(format!("the first STOMP frame is refused: {why}")))
        };
        taken?.map(|frame| self.scanner.split(frame)).transpose()
    }

    fn is_over(&self, wait: Wait) -> bool {
        let Translator { receipts, sending, .. } = &self.translator;
        !receipts.is_holding(Holds::Sends)
            && (matches!(wait, Wait::Subscribed) || sending.is_idle())
    }
}

impl session::Translator for Connection {
    type Protocol = Stomp;

    fn ends(&mut self) -> (&mut Link, &mut Vec<u8>) {
        (&mut self.translator.link, &mut self.translator.client.output.bytes)
    }

    fn set_time(&mut self, now_ms: u64) {
        self.translator.client.now_ms = now_ms;
    }

    fn is_ready(&self) -> bool {
        let Translator { client, receipts, sending, link, .. } = &self.translator;
        if self.is_disconnecting {
            // A connection's end has little time to write, and a slow client may need more.
            return receipts.is_idle() && client.output.bytes.is_empty();
        }
        !receipts.is_holding(Holds::Everything)
            && self.waiting.as_ref().is_none_or(|it| self.is_over(it.0))
            && receipts.has_room()
            && sending.has_room(&link.access.port.budget)
    }

    fn take_frame(&mut self, frames: &mut Frames) -> Result<Taken, Error> {
        if self.is_disconnecting {
            return Ok(Taken::Goodbye);
        }
        let waited = self.waiting.take().map(|it| Ok(Some(it.1)));
        let Some(raw) = waited.unwrap_or_else(|| self.next(frames))? else {
            return Ok(Taken::Nothing);
        };
        if raw.head.is_empty() {
            return Ok(Taken::Frame);
        }
        let client = &self.translator.client;
        let frame = match (client.is_connected, client.output.version) {
            (true, version) => Frame::read(&raw.head, version)?.trimmed_for(version),
            (false, _) => Frame::read_first(&raw.head)?,
        };
        let wait = match frame.command {
            Command::Send => Some(Wait::Subscribed),
            Command::Commit => Some(Wait::Sent),
            Command::Subscribe => frame.get("browser").map(|_| Wait::Sent),
            _ => None,
        };
        if let Some(wait) = wait.filter(|it| !self.is_over(*it)) {
            self.waiting = Some((wait, raw));
            return Ok(Taken::Frame);
        }
        self.is_disconnecting = frame.command == Command::Disconnect;
        self.translator.command(&frame, raw.body).map(|()| Taken::Frame)
    }

    fn event(&mut self, event: Event<Stomp>) -> Result<(), Error> {
        self.translator.event(event)
    }

    fn answer(&mut self, (due, failure): Outcome<Stomp>) -> Result<(), Error> {
        let Translator { client, receipts, .. } = &mut self.translator;
        let Due::Step { number, .. } = due else { return Ok(()) };
        // The only step of a stranger is its CONNECT.
        if !client.is_connected && failure.is_none() {
            client.welcome();
        }
        receipts.end(number, failure, &mut client.output)
    }

    fn flush(&mut self) -> Result<(), Error> {
        self.translator.flush();
        Ok(())
    }

    fn pace(&self) -> Option<Pace> {
        self.translator.client.pace()
    }

    fn keep_alive(&mut self) {
        self.translator.client.output.heart_beat();
    }

    fn memory_bytes(&self) -> usize {
        let waiting = self.waiting.as_ref().map_or(0, |(_, it)| it.head.len() + it.body.len());
        self.translator.memory_bytes() + waiting
    }

    fn leave(&mut self, why: Option<&Error>) {
        self.is_cut_short = why.is_some_and(|it| is_passing(it) || it.reason() == Reason::Quit);
        (self.translator.client.has_left, self.waiting) = (true, None);
    }

    /// Its consumers then vanish, so what they hold becomes suspects.
    fn is_done(&self) -> bool {
        self.is_cut_short || self.translator.receipts.is_idle()
    }

    fn send_away(&mut self, why: Error) {
        let Translator { client, receipts, .. } = &mut self.translator;
        client.refuse(&why, receipts.failed_with(&why));
    }
}
