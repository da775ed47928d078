//! Finds where a frame ends, and looks at each byte once however the frame is cut.

use bytes::Bytes;
use memchr::{memchr, memchr2};
use spanmq_api::{Error, Reason, checks::invalid, limits::MAX_HEADER_BYTES};
use spanmq_front::session::Size;

/// A command and its headers. Escapes can make a message's headers three times as long.
pub const MAX_HEAD_BYTES: usize = 4 * MAX_HEADER_BYTES;
/// More than fit in a message.
const MAX_HEADERS: usize = 10_000;
/// How many bytes of heart-beats are passed over at a time.
const MAX_BLANK_BYTES: usize = 1_024;

/// A frame whose lines are still to be read.
pub struct RawFrame {
    /// The command and the headers. It is empty for heart-beats.
    pub head: Bytes,
    pub body: Bytes,
}

/// How far the next frame has been looked at.
#[derive(Default)]
pub struct Scanner {
    seen: usize,
    line_start: usize,
    lines: usize,
    content_length: Option<usize>,
    body_start: Option<usize>,
}

impl Scanner {
    /// The size of the frame that `unread` begins with. Line ends between frames count as one.
    pub fn size(&mut self, unread: &[u8]) -> Result<Size, Error> {
        let blank = unread.iter().take(MAX_BLANK_BYTES).take_while(|it| b"\r\n".contains(it));
        if let bytes @ 1.. = blank.count() {
            return Ok(Size::Exactly(bytes));
        }
        let Some(body_start) = self.scan_head(unread)? else { return Ok(Size::Unknown) };
        if let Some(length) = self.content_length {
            return Ok(Size::Exactly(body_start.saturating_add(length).saturating_add(1)));
        }
        let end = memchr(0, &unread[self.seen..]).map(|at| self.seen + at);
        self.seen = end.unwrap_or(unread.len());
        Ok(end.map_or(Size::Unknown, |end| Size::Exactly(end + 1)))
    }

    fn scan_head(&mut self, unread: &[u8]) -> Result<Option<usize>, Error> {
        while self.body_start.is_none() {
            let end = memchr2(b'\n', 0, &unread[self.seen..]).map(|at| self.seen + at);
            self.seen = end.map_or(unread.len(), |end| end + 1);
            if self.seen > MAX_HEAD_BYTES || self.lines > MAX_HEADERS + 1 {
                let message = format!(
                    "a frame has at most {MAX_HEADERS} headers, with {MAX_HEAD_BYTES} bytes in all"
                );
                return Err(Error::new(Reason::HeadersTooLarge, message));
            }
            let Some(end) = end else { break };
            if unread[end] == 0 {
                return Err(invalid("a frame ends before the empty line that follows its headers"));
            }
            let line = &unread[std::mem::replace(&mut self.line_start, self.seen)..end];
            self.lines += 1;
            match (line, line.strip_prefix(b"content-length:")) {
                (b"" | b"\r", _) => self.body_start = Some(self.seen),
                (_, Some(value)) if self.content_length.is_none() => {
                    let length = str::from_utf8(value).ok().and_then(|it| it.trim().parse().ok());
                    let malformed = || invalid("content-length is no number of bytes");
                    self.content_length = Some(length.ok_or_else(malformed)?);
                }
                _ => {}
            }
        }
        Ok(self.body_start)
    }

    /// Takes the frame whose size has been found, and starts on the next.
    pub fn split(&mut self, mut frame: Bytes) -> Result<RawFrame, Error> {
        let Some(body_start) = std::mem::take(self).body_start else {
            return Ok(RawFrame { head: Bytes::new(), body: Bytes::new() });
        };
        let head = frame.split_to(body_start);
        if frame.last() != Some(&0) {
            return Err(invalid(
                "no NUL follows a body of its content-length, which counts bytes and not characters",
            ));
        }
        frame.truncate(frame.len() - 1);
        Ok(RawFrame { head, body: frame })
    }
}

/// The size of the first of some whole frames that this crate has written.
pub fn first_frame_bytes(frames: &[u8]) -> usize {
    match Scanner::default().size(frames) {
        Ok(Size::Exactly(bytes)) => bytes.min(frames.len()),
        _ => frames.len(),
    }
}
