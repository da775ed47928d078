//! Counts the entries of a request's lists as its bytes go by. Two bytes on the wire can decode
//! into hundreds, so a request's size alone does not bound its memory.

use std::mem::take;

use spanmq_api::{Error, checks::invalid};

use super::schema::{Field, Method};

/// For one request.
pub struct Scan {
    method: &'static Method,
    counts: Vec<usize>,
    /// The bytes of the request that are still to come.
    left: usize,
    /// The messages that the scan is in, each with what will be left at its end.
    nested: Vec<(&'static [Field], usize)>,
    skipping: usize,
    expected: Expected,
    varint: u64,
    varint_bits: u32,
}

/// What the next varint is.
#[derive(Default)]
enum Expected {
    #[default]
    Key,
    Number,
    Length(&'static [Field]),
}

fn malformed() -> Error {
    invalid("a request is malformed: it is not a Protobuf message")
}

impl Scan {
    pub fn new(method: &'static Method, bytes: usize) -> Self {
        Self {
            method,
            counts: vec![0; method.lists.len()],
            left: bytes,
            nested: Vec::new(),
            skipping: 0,
            expected: Expected::Key,
            varint: 0,
            varint_bits: 0,
        }
    }

    /// Takes the next bytes of the request, and none beyond it.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        loop {
            let skipped = self.skipping.min(bytes.len());
            (self.skipping, self.left) = (self.skipping - skipped, self.left - skipped);
            let Some((byte, rest)) = bytes[skipped..].split_first() else { return Ok(()) };
            if self.varint_bits == 0 && matches!(self.expected, Expected::Key) {
                while self.nested.pop_if(|(_, end)| *end == self.left).is_some() {}
            }
            (bytes, self.left) = (rest, self.left - 1);
            self.varint |=
                u64::from(byte & 0x7f).checked_shl(self.varint_bits).ok_or_else(malformed)?;
            self.varint_bits += 7;
            if byte & 0x80 == 0 {
                self.varint_bits = 0;
                let varint = take(&mut self.varint);
                self.read(varint)?;
            }
        }
    }

    fn read(&mut self, varint: u64) -> Result<(), Error> {
        let (fields, end) = self.nested.last().copied().unwrap_or((&self.method.fields, 0));
        let (length, inner): (u64, &[Field]) = match take(&mut self.expected) {
            Expected::Number => (0, &[]),
            Expected::Length(inner) => (varint, inner),
            Expected::Key => {
                let field = fields.iter().find(|field| field.number == varint >> 3);
                field.and_then(|field| field.list).map_or(Ok(()), |list| self.count(list))?;
                let inner = field.map_or(&[][..], |field| &field.fields);
                let length;
                (self.expected, length) = match varint & 7 {
                    0 => (Expected::Number, 0),
                    1 => (Expected::Key, 8),
                    2 => (Expected::Length(inner), 0),
                    5 => (Expected::Key, 4),
                    _ => return Err(malformed()),
                };
                (length, &[])
            }
        };
        // A field that overran its message would be another to the decoder than it is here.
        let after = usize::try_from(length).ok().and_then(|length| self.left.checked_sub(length));
        let after = after.filter(|after| *after >= end).ok_or_else(malformed)?;
        match inner {
            [] => self.skipping = self.left - after,
            _ => self.nested.push((inner, after)),
        }
        Ok(())
    }

    fn count(&mut self, index: usize) -> Result<(), Error> {
        let list = &self.method.lists[index];
        self.counts[index] += 1;
        if self.counts[index] <= list.limit {
            return Ok(());
        }
        let message = format!("one request has at most {} entries in {}", list.limit, list.name);
        Err(Error::new(list.reason, message))
    }
}
