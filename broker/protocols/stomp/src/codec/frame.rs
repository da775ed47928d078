//! A client's frame: its command and its headers.

use std::{borrow::Cow, str::FromStr};

use spanmq_api::{Error, checks::invalid, limits::MAX_NAME_BYTES};

use super::version::Version;

/// What a client calls a subscription, a transaction or a receipt. These are kept or sent back.
const MAX_LABEL_BYTES: usize = 1_024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    Send,
    Ack,
    Nack,
    Subscribe,
    Unsubscribe,
    Begin,
    Commit,
    Abort,
    Connect,
    Disconnect,
}

impl Command {
    fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"SEND" => Self::Send,
            b"ACK" => Self::Ack,
            b"NACK" => Self::Nack,
            b"SUBSCRIBE" => Self::Subscribe,
            b"UNSUBSCRIBE" => Self::Unsubscribe,
            b"BEGIN" => Self::Begin,
            b"COMMIT" => Self::Commit,
            b"ABORT" => Self::Abort,
            b"CONNECT" | b"STOMP" => Self::Connect,
            b"DISCONNECT" => Self::Disconnect,
            _ => return None,
        })
    }
}

/// Whether a connection's first line that is not empty is a client's command, and nothing else.
pub fn begins_with_command(first: &[u8]) -> bool {
    let first = first.trim_ascii_start();
    let end = first.iter().position(|it| b"\r\n".contains(it));
    end.is_some_and(|end| Command::named(&first[..end]).is_some())
}

/// A client's text, for an error.
pub fn quoted(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(MAX_NAME_BYTES)])
}

pub struct Frame<'a> {
    pub command: Command,
    /// In their order. Of several with one name, the first counts.
    pub headers: Vec<(Cow<'a, str>, Cow<'a, str>)>,
}

impl<'a> Frame<'a> {
    pub fn read(head: &'a [u8], version: Version) -> Result<Self, Error> {
        let head = str::from_utf8(head).map_err(|_| invalid("a frame's headers are not UTF-8"))?;
        let mut lines = head.lines().take_while(|line| !line.is_empty());
        let name = lines.next().unwrap_or_default();
        let command = Command::named(name.as_bytes())
            .ok_or_else(|| invalid(format!("{} is no command of STOMP", quoted(name))))?;
        let mut headers = Vec::with_capacity(8);
        for line in lines {
            // An error is logged, so it quotes no value, which could be a password.
            let (name, value) = (line.split_once(':').filter(|it| !it.0.is_empty()))
                .ok_or_else(|| invalid(format!("a header of {name} is not NAME:VALUE")))?;
            let header = version.unescape(name).zip(version.unescape(value));
            headers.push(header.ok_or_else(|| {
                invalid(format!("the header {} has a backslash that escapes nothing", quoted(name)))
            })?);
        }
        Ok(Self { command, headers })
    }

    /// Reads a stranger's frame, which names its own version. A CONNECT has no escapes. Clients
    /// differ on whether a STOMP has, so one is read with them if it can be.
    pub fn read_first(head: &'a [u8]) -> Result<Self, Error> {
        let plain = Self::read(head, Version::V10)?;
        let version = plain.version().unwrap_or_default();
        let unescaped = head.starts_with(b"STOMP").then(|| Self::read(head, version).ok());
        Ok(unescaped.flatten().unwrap_or(plain).trimmed_for(version))
    }

    /// The highest that a CONNECT accepts. `None` if that is none of ours.
    pub fn version(&self) -> Option<Version> {
        self.text("accept-version").map_or(Some(Version::V10), Version::among)
    }

    /// The examples of 1.0 have a space after each colon, so there it is no part of the value.
    pub fn trimmed_for(mut self, version: Version) -> Self {
        for (_, value) in self.headers.iter_mut().filter(|_| version == Version::V10) {
            if let Cow::Borrowed(text) = value {
                *text = text.trim_matches(' ');
            }
        }
        self
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|it| it.0 == name).map(|it| &*it.1)
    }

    /// The same, but one that is empty counts as missing.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name).filter(|it| !it.is_empty())
    }

    pub fn require(&self, name: &str) -> Result<&str, Error> {
        self.get(name).ok_or_else(|| self.lacks(name))
    }

    pub fn lacks(&self, name: &str) -> Error {
        let command = format!("{:?}", self.command).to_uppercase();
        invalid(format!("{command} needs the header {name}"))
    }

    pub fn label(&self, name: &str) -> Result<Option<&str>, Error> {
        match self.get(name) {
            Some(label) if label.len() > MAX_LABEL_BYTES => {
                Err(invalid(format!("the header {name} has at most {MAX_LABEL_BYTES} bytes")))
            }
            label => Ok(label),
        }
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Error> {
        self.parse(name, "a whole number in its range", |it| it.parse().ok())
    }

    /// Python writes `True`.
    pub fn flag(&self, name: &str) -> Result<Option<bool>, Error> {
        let is = |text: &str, word, flag| text.eq_ignore_ascii_case(word).then_some(flag);
        self.parse(name, "true or false", |it| is(it, "true", true).or(is(it, "false", false)))
    }

    /// `wanted` says what `read` takes.
    pub fn parse<T>(
        &self,
        name: &str,
        wanted: &str,
        read: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let malformed = || invalid(format!("{name} is {}, and must be {wanted}", quoted(text)));
        read(text.trim()).map(Some).ok_or_else(malformed)
    }
}
