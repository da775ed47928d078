//! Takes MQTT's numbers, texts and bytes off the front of a packet.

use bytes::{Buf, Bytes};

use super::codes::{Violation, malformed};

pub type Read<T> = Result<T, Violation>;

pub struct Reader(pub Bytes);

fn cut_short<T>(_: T) -> Violation {
    malformed("it ends too soon")
}

/// A number of up to four bytes, with how many it has. `None` if these end first.
pub fn varint(bytes: &[u8]) -> Read<Option<(u32, usize)>> {
    let mut number = 0;
    for (at, byte) in bytes.iter().take(4).enumerate() {
        number |= u32::from(byte & 0x7f) << (7 * at);
        if byte & 0x80 == 0 {
            return Ok(Some((number, at + 1)));
        }
    }
    if bytes.len() < 4 { Ok(None) } else { Err(malformed("a length has more than four bytes")) }
}

impl Reader {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn u8(&mut self) -> Read<u8> {
        self.0.try_get_u8().map_err(cut_short)
    }

    pub fn u16(&mut self) -> Read<u16> {
        self.0.try_get_u16().map_err(cut_short)
    }

    pub fn u32(&mut self) -> Read<u32> {
        self.0.try_get_u32().map_err(cut_short)
    }

    pub fn varint(&mut self) -> Read<u32> {
        let (number, bytes) = varint(&self.0)?.ok_or(()).map_err(cut_short)?;
        self.0.advance(bytes);
        Ok(number)
    }

    pub fn packet_id(&mut self) -> Read<u16> {
        Some(self.u16()?).filter(|id| *id != 0).ok_or_else(|| malformed("its packet ID is zero"))
    }

    pub fn take(&mut self, bytes: usize) -> Read<Bytes> {
        if bytes > self.0.len() { Err(cut_short(())) } else { Ok(self.0.split_to(bytes)) }
    }

    pub fn binary(&mut self) -> Read<Bytes> {
        let bytes = self.u16()?;
        self.take(bytes.into())
    }

    pub fn text(&mut self) -> Read<String> {
        let text = String::from_utf8(self.binary()?.into()).ok().filter(|it| !it.contains('\0'));
        text.ok_or_else(|| malformed("a text is not UTF-8, or has a null character"))
    }

    /// A topic or a filter. Other clients may close their connections at a control character.
    pub fn topic(&mut self) -> Read<String> {
        let topic = Some(self.text()?).filter(|it| !it.contains(char::is_control));
        topic.ok_or_else(|| malformed("a topic has a control character"))
    }

    pub fn end(self) -> Read<()> {
        if self.is_empty() { Ok(()) } else { Err(malformed("it has bytes after its end")) }
    }
}
