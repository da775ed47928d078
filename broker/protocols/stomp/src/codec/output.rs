//! The frames for a client.

use std::{fmt::Display, io::Write};

use super::version::Version;

#[derive(Default)]
pub struct Output {
    /// The socket's loop takes what it has written off the front.
    pub bytes: Vec<u8>,
    pub version: Version,
    /// Since the connection began.
    appended: u64,
}

/// A frame that has yet to be ended.
#[must_use]
pub struct Writer<'a> {
    output: &'a mut Output,
    start: usize,
}

impl Output {
    pub fn frame(&mut self, command: &str) -> Writer<'_> {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(command.as_bytes());
        self.bytes.push(b'\n');
        Writer { output: self, start }
    }

    pub fn heart_beat(&mut self) {
        self.bytes.push(b'\n');
        self.appended += 1;
    }

    pub fn appended(&self) -> u64 {
        self.appended
    }

    /// How many bytes are known to have gone to the socket.
    pub fn written(&self) -> u64 {
        self.appended - self.bytes.len() as u64
    }
}

impl Writer<'_> {
    pub fn header(&mut self, name: &str, value: &str) -> &mut Self {
        let Output { bytes, version, .. } = self.output;
        version.escape(name, true, bytes);
        bytes.push(b':');
        version.escape(value, false, bytes);
        bytes.push(b'\n');
        self
    }

    /// For a name and a value of ours, which need no escape.
    pub fn plain(&mut self, name: &'static str, value: impl Display) -> &mut Self {
        self.output.bytes.extend_from_slice(name.as_bytes());
        let _ = writeln!(self.output.bytes, ":{value}");
        self
    }

    pub fn optional(&mut self, name: &str, value: Option<&str>) -> &mut Self {
        value.into_iter().fold(self, |it, value| it.header(name, value))
    }

    /// A body that has a NUL needs a `content-length`.
    pub fn end(&mut self, body: &[u8]) {
        let Output { bytes, appended, .. } = self.output;
        bytes.reserve(body.len() + 2);
        bytes.push(b'\n');
        bytes.extend_from_slice(body);
        bytes.push(0);
        *appended += (bytes.len() - self.start) as u64;
    }
}
