//! A client's socket as frames: its greeting, their limits, and the connection's end.

use std::time::Duration;

use bytes::Buf;
use spanmq_api::{Error, checks::invalid, limits::MAX_HEADER_BYTES};
use spanmq_front::{
    jms::ReadCollection,
    session::{
        self, Accepted, BUFFER_BYTES, Event, Frames, Outcome, Pace, Size, Taken, is_passing,
    },
};

use super::{
    client::Client,
    codec::{Command, Frame, Greeting, Malformed},
    convert::inflate,
    exception::Exception,
    protocol::{Link, OpenWire},
    siblings::Programs,
    translator::Translator,
};

const OLDEST_VERSION: i32 = 10;
const MAX_INACTIVITY_MS: u64 = 30_000;
const LENGTH_BYTES: usize = 4;

struct Connection {
    translator: Translator,
    /// `None` until the client has greeted. Zero if it may be silent for ever.
    max_inactivity_ms: Option<u64>,
    is_sent_away: bool,
}

/// Speaks to a client until its connection ends.
pub async fn serve(accepted: Accepted, programs: Programs, read_collection: ReadCollection) {
    let connection = |link, now_ms| Connection {
        translator: Translator::new(Client::new(now_ms, read_collection), link, programs),
        max_inactivity_ms: None,
        is_sent_away: false,
    };
    session::serve(accepted, connection).await;
}

impl Connection {
    fn take(&mut self, frames: &mut Frames) -> Result<Result<Taken, Error>, Malformed> {
        let port = &self.translator.link.access.port;
        // A text can take half as much again in modified UTF-8. A stranger has only its own buffer.
        let most_content_bytes =
            (port.backend.max_body_bytes() * 3 / 2).min(port.budget.largest_message());
        let most_frame_bytes = most_content_bytes + 4 * MAX_HEADER_BYTES;
        let is_stranger = self.translator.client.connection.is_empty();
        let size = frames.unread().first_chunk().map_or(Size::Unknown, |length| {
            Size::Exactly(LENGTH_BYTES + u32::from_be_bytes(*length) as usize)
        });
        let frame = frames.take(size, if is_stranger { BUFFER_BYTES } else { most_frame_bytes });
        let Some(mut frame) = frame.map_err(|why| Malformed(why.into()))? else {
            return Ok(Ok(Taken::Nothing));
        };
        frame.advance(LENGTH_BYTES);
        if self.max_inactivity_ms.is_none() {
            let Greeting { version, max_inactivity_ms, .. } = Greeting::read(frame)?;
            if version < OLDEST_VERSION {
                return Err(Malformed(
                    format!("its version is {version}, and the oldest here is {OLDEST_VERSION}")
                        .into(),
                ));
            }
            self.max_inactivity_ms = Some(max_inactivity_ms.min(MAX_INACTIVITY_MS));
            self.translator.client.replies.greeting(MAX_INACTIVITY_MS, most_frame_bytes);
            return Ok(Ok(Taken::Frame));
        }
        let (mut frame, mut window_bytes) = (Frame::read(frame)?, 0);
        if let Command::Send(message) = &mut frame.command
            && !is_stranger
        {
            window_bytes = message.window_bytes();
            inflate(message, most_content_bytes)?;
        }
        let is_last = matches!(frame.command, Command::Shutdown);
        let taken = if is_last { Taken::Goodbye } else { Taken::Frame };
        Ok(self.translator.command(frame, window_bytes).map(|()| taken))
    }
}

impl session::Translator for Connection {
    type Protocol = OpenWire;

    fn ends(&mut self) -> (&mut Link, &mut Vec<u8>) {
        (&mut self.translator.link, &mut self.translator.client.replies.0)
    }

    fn set_time(&mut self, now_ms: u64) {
        self.translator.client.now_ms = now_ms;
    }

    fn is_ready(&self) -> bool {
        let Translator { client, sending, link, .. } = &self.translator;
        !client.is_paused && sending.has_room(&link.access.port.budget)
    }

    fn take_frame(&mut self, frames: &mut Frames) -> Result<Taken, Error> {
        self.take(frames)
            .map_err(|Malformed(why)| invalid(format!("an OpenWire frame is refused: {why}")))?
    }

    fn event(&mut self, event: Event<OpenWire>) -> Result<(), Error> {
        self.translator.event(event)
    }

    fn answer(&mut self, outcome: Outcome<OpenWire>) -> Result<(), Error> {
        self.translator.client.answer(outcome);
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Error> {
        self.translator.flush();
        Ok(())
    }

    fn deadline_ms(&self) -> Option<u64> {
        self.translator.consumers.next_deadline_ms()
    }

    fn pace(&self) -> Option<Pace> {
        let agreed = Some(self.max_inactivity_ms?).filter(|ms| *ms > 0);
        Some(Pace {
            // A client writes only if it has been silent for a while, and checks that now and then.
            max_silence: agreed.map(|ms| Duration::from_millis(ms) * 3 / 2),
            keep_alive: Some(Duration::from_millis(agreed.unwrap_or(MAX_INACTIVITY_MS)) / 3),
        })
    }

    fn keep_alive(&mut self) {
        self.translator.client.replies.keep_alive();
    }

    fn memory_bytes(&self) -> usize {
        self.translator.memory_bytes()
    }

    /// What the client waits for stays unanswered, so that it sends that again if it comes back.
    fn leave(&mut self, why: Option<&Error>) {
        self.is_sent_away = why.is_some();
        self.translator.client.has_left = true;
        self.translator.consumers = Default::default();
    }

    fn is_done(&self) -> bool {
        self.is_sent_away || self.translator.sending.is_idle()
    }

    /// A client that reconnects by itself is told nothing of trouble that passes, and nor is one that has
    /// yet to say whether it does.
    fn send_away(&mut self, why: Error) {
        let client = &mut self.translator.client;
        let comes_back = (client.reconnects || client.connection.is_empty()) && is_passing(&why);
        if !comes_back && self.max_inactivity_ms.is_some() {
            client.replies.error(Exception::from(why).throwable());
        }
    }
}
