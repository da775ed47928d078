//! Numbers, strings and arrays as Java's `DataOutput` writes them.

use std::borrow::Cow;

use bytes::{Buf, BufMut, Bytes, TryGetError};

/// Why a frame cannot be read.
#[derive(Debug)]
pub struct Malformed(pub Cow<'static, str>);

pub type Result<T> = std::result::Result<T, Malformed>;

impl From<&'static str> for Malformed {
    fn from(why: &'static str) -> Self {
        Self(why.into())
    }
}

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        "it is cut short".into()
    }
}

/// From modified UTF-8. `None` if it is no Unicode text, as with half of a surrogate pair.
pub fn text_from_java(bytes: &[u8]) -> Option<Cow<'_, str>> {
    cesu8::from_java_cesu8(bytes).ok()
}

pub fn text_to_java(text: &str) -> Cow<'_, [u8]> {
    cesu8::to_java_cesu8(text)
}

/// What is taken out shares the frame's buffer.
pub trait Read: Buf {
    fn flag(&mut self) -> Result<bool> {
        Ok(self.try_get_u8()? != 0)
    }

    fn exactly(&mut self, length: usize) -> Result<Bytes> {
        (length <= self.remaining())
            .then(|| self.copy_to_bytes(length))
            .ok_or("it is cut short".into())
    }

    /// What has a length of two bytes before it.
    fn short_bytes(&mut self) -> Result<Bytes> {
        let length = self.try_get_u16()?;
        self.exactly(length.into())
    }

    fn long_bytes(&mut self) -> Result<Bytes> {
        let length = self.try_get_u32()?;
        self.exactly(length as usize)
    }

    fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        self.flag()?.then(|| read(self)).transpose()
    }

    /// A null one is empty.
    fn string(&mut self) -> Result<String> {
        let bytes = self.optional(Self::short_bytes)?.unwrap_or_default();
        Ok(text_from_java(&bytes).ok_or("a string is not Unicode")?.into_owned())
    }

    /// A nested object, which `read` is given with its type.
    fn object<T>(&mut self, read: impl FnOnce(&mut Self, u8) -> Result<T>) -> Result<Option<T>> {
        self.optional(|it| it.try_get_u8().map_err(Into::into).and_then(|kind| read(it, kind)))
    }

    /// An object that only brokers send to each other.
    fn null(&mut self) -> Result<()> {
        self.optional::<()>(|_| Err("it has a field that only a broker would set".into())).map(drop)
    }
}

impl Read for Bytes {}

pub trait Write: BufMut {
    fn flag(&mut self, flag: bool) {
        self.put_u8(flag.into());
    }

    fn null(&mut self) {
        self.flag(false);
    }

    /// Cut to what its length can count. No header is that long, but a message for people may be.
    fn short_text(&mut self, text: &str) {
        let (mut bytes, most) = (text_to_java(text), usize::from(u16::MAX));
        if bytes.len() > most {
            bytes = text_to_java(&text[..text.floor_char_boundary(most / 2)]);
        }
        self.put_u16(bytes.len() as u16);
        self.put_slice(&bytes);
    }

    /// An empty one is null.
    fn string(&mut self, text: &str) {
        self.flag(!text.is_empty());
        if !text.is_empty() {
            self.short_text(text);
        }
    }

    fn long_bytes(&mut self, bytes: &[u8]) {
        self.put_u32(bytes.len() as u32);
        self.put_slice(bytes);
    }

    /// Begins a nested object.
    fn object(&mut self, kind: u8) {
        self.put_slice(&[1, kind]);
    }
}

impl Write for Vec<u8> {}
