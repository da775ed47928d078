//! Reads AMQP's types where they lie. Nothing here allocates, so no length can ask for memory.

use super::descriptors;

/// How deep lists, maps, arrays and descriptors may nest.
const MAX_DEPTH: usize = 32;
/// In an array whose elements take no bytes. Whoever gets the message would allocate for each.
const MAX_EMPTY_ELEMENTS: usize = 65_536;

const DESCRIBED: u8 = 0x00;
const CUT_SHORT: Malformed = Malformed("a value is cut short");

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Malformed(pub &'static str);

pub type Result<T> = std::result::Result<T, Malformed>;

/// One encoded value.
#[derive(Clone, Copy, Debug)]
pub struct Value<'a> {
    /// All of its bytes.
    pub raw: &'a [u8],
    code: u8,
    /// What follows its code and its size.
    data: &'a [u8],
}

/// A value that has no others in it. A number comes with the bytes of its type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar<'a> {
    Null,
    Flag(bool),
    Unsigned(u64, u8),
    Signed(i64, u8),
    Float(f32),
    Double(f64),
    Char(char),
    Timestamp(i64),
    Uuid(u128),
    Binary(&'a [u8]),
    Text(&'a str),
    Symbol(&'a str),
}

fn take<'a>(from: &mut &'a [u8], bytes: usize) -> Result<&'a [u8]> {
    from.split_off(..bytes).ok_or(CUT_SHORT)
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

/// A size or a count, whose own width the type's code tells.
fn length(code: u8, from: &mut &[u8]) -> Result<usize> {
    Ok(number(take(from, if code & 0x10 == 0 { 1 } else { 4 })?) as usize)
}

fn data_of<'a>(code: u8, from: &mut &'a [u8]) -> Result<&'a [u8]> {
    let bytes = match code {
        0x40..=0x45 => 0,
        0x50..=0x56 => 1,
        0x60 | 0x61 => 2,
        0x70..=0x74 => 4,
        0x80..=0x84 => 8,
        0x94 | 0x98 => 16,
        0xa0 | 0xa1 | 0xa3 | 0xb0 | 0xb1 | 0xb3 | 0xc0 | 0xc1 | 0xd0 | 0xd1 | 0xe0 | 0xf0 => {
            length(code, from)?
        }
        _ => return Err(Malformed("a value is of an unknown type")),
    };
    take(from, bytes)
}

impl Default for Value<'_> {
    fn default() -> Self {
        Self { raw: &[0x40], code: 0x40, data: &[] }
    }
}

impl<'a> Value<'a> {
    /// Takes the next value, and checks all that is in it.
    pub fn read(from: &mut &'a [u8]) -> Result<Self> {
        let value = Self::skip(from)?;
        value.check(MAX_DEPTH).map(|()| value)
    }

    /// The values of bytes that have been checked.
    pub fn all(mut from: &'a [u8]) -> impl Iterator<Item = Self> + Clone {
        std::iter::from_fn(move || Self::skip(&mut from).ok())
    }

    fn skip(from: &mut &'a [u8]) -> Result<Self> {
        let (whole, code) = (*from, take(from, 1)?[0]);
        let mut data = if code == DESCRIBED { &[] } else { data_of(code, from)? };
        let mut left = if code == DESCRIBED { 2_usize } else { 0 };
        while left > 0 {
            left = match take(from, 1)?[0] {
                DESCRIBED => left + 1,
                code => data_of(code, from).map(|_| left - 1)?,
            };
            data = &whole[1..whole.len() - from.len()];
        }
        Ok(Self { raw: &whole[..whole.len() - from.len()], code, data })
    }

    fn check(self, depth: usize) -> Result<()> {
        let deeper = || depth.checked_sub(1).ok_or(Malformed("values nest more than 32 deep"));
        let mut rest = self.data;
        match self.code {
            DESCRIBED => (0..2).try_for_each(|_| Self::skip(&mut rest)?.check(deeper()?))?,
            0xc0 | 0xc1 | 0xd0 | 0xd1 => {
                let (count, depth) = (length(self.code, &mut rest)?, deeper()?);
                if self.code & 1 == 1 && count % 2 == 1 {
                    return Err(Malformed("a map has a key with no value"));
                }
                (0..count).try_for_each(|_| Self::skip(&mut rest)?.check(depth))?;
            }
            0xe0 | 0xf0 => {
                let (count, mut depth) = (length(self.code, &mut rest)?, deeper()?);
                // Some clients give an empty array no type.
                let mut code = if count + rest.len() == 0 { 0x40 } else { take(&mut rest, 1)?[0] };
                while code == DESCRIBED {
                    depth = depth.checked_sub(1).ok_or(Malformed("an array's type nests"))?;
                    Self::skip(&mut rest)?.check(depth)?;
                    code = take(&mut rest, 1)?[0];
                }
                let takes_no_bytes = matches!(code, 0x40..=0x45);
                if takes_no_bytes && count > MAX_EMPTY_ELEMENTS {
                    return Err(Malformed("an array has more than 65,536 empty elements"));
                }
                for _ in 0..if takes_no_bytes { 0 } else { count } {
                    Self { raw: &[], code, data: data_of(code, &mut rest)? }.check(depth)?;
                }
            }
            0x73 | 0xa1 | 0xa3 | 0xb1 | 0xb3 if self.scalar().is_none() => {
                return Err(Malformed("a text is not Unicode"));
            }
            _ => return Ok(()),
        }
        if rest.is_empty() { Ok(()) } else { Err(Malformed("a value is longer than its parts")) }
    }

    pub fn is_null(self) -> bool {
        self.code == 0x40
    }

    /// `None` for a decimal, and for what holds other values.
    pub fn scalar(self) -> Option<Scalar<'a>> {
        let unsigned = |bytes| Scalar::Unsigned(number(self.data), bytes);
        let signed = || {
            let spare_bits = 64 - 8 * self.data.len();
            (number(self.data) << spare_bits) as i64 >> spare_bits
        };
        Some(match self.code {
            0x40 => Scalar::Null,
            0x41 | 0x42 | 0x56 => Scalar::Flag(self.code == 0x41 || number(self.data) != 0),
            0x50 => unsigned(1),
            0x60 => unsigned(2),
            0x43 | 0x52 | 0x70 => unsigned(4),
            0x44 | 0x53 | 0x80 => unsigned(8),
            0x51 => Scalar::Signed(signed(), 1),
            0x61 => Scalar::Signed(signed(), 2),
            0x54 | 0x71 => Scalar::Signed(signed(), 4),
            0x55 | 0x81 => Scalar::Signed(signed(), 8),
            0x72 => Scalar::Float(f32::from_bits(number(self.data) as u32)),
            0x82 => Scalar::Double(f64::from_bits(number(self.data))),
            0x73 => Scalar::Char(char::from_u32(number(self.data) as u32)?),
            0x83 => Scalar::Timestamp(signed()),
            0x98 => Scalar::Uuid(u128::from_be_bytes(self.data.try_into().ok()?)),
            0xa0 | 0xb0 => Scalar::Binary(self.data),
            0xa1 | 0xb1 => Scalar::Text(str::from_utf8(self.data).ok()?),
            0xa3 | 0xb3 => Scalar::Symbol(str::from_utf8(self.data).ok()?),
            _ => return None,
        })
    }

    /// `None` for null. `convert` gives `None` for a wrong type.
    fn typed<T>(
        self,
        wrong: &'static str,
        convert: impl FnOnce(Scalar<'a>) -> Option<T>,
    ) -> Result<Option<T>> {
        if self.is_null() {
            return Ok(None);
        }
        self.scalar().and_then(convert).map(Some).ok_or(Malformed(wrong))
    }

    /// Null is false.
    pub fn flag(self) -> Result<bool> {
        let flag = |it| if let Scalar::Flag(flag) = it { Some(flag) } else { None };
        Ok(self.typed("a field should be a boolean", flag)?.unwrap_or_default())
    }

    /// Of any width or sign, if it fits.
    pub fn integer<T: TryFrom<u64> + TryFrom<i64>>(self) -> Result<Option<T>> {
        self.typed("a field should be a number within its range", |it| match it {
            Scalar::Unsigned(number, _) => number.try_into().ok(),
            Scalar::Signed(number, _) | Scalar::Timestamp(number) => number.try_into().ok(),
            _ => None,
        })
    }

    /// A string or a symbol.
    pub fn text(self) -> Result<Option<&'a str>> {
        self.typed("a field should be a text", |it| match it {
            Scalar::Text(text) | Scalar::Symbol(text) => Some(text),
            _ => None,
        })
    }

    pub fn binary(self) -> Result<Option<&'a [u8]>> {
        let binary = |it| if let Scalar::Binary(bytes) = it { Some(bytes) } else { None };
        self.typed("a field should be binary", binary)
    }

    /// The bytes of a string or a binary, with which it ends, and whether it is a string.
    pub fn content(self) -> Option<(&'a [u8], bool)> {
        matches!(self.code, 0xa0 | 0xb0 | 0xa1 | 0xb1).then_some((self.data, self.code & 1 == 1))
    }

    /// Its descriptor's number, which is 0 for an unknown name, and what that describes.
    pub fn described(self) -> Option<(u64, Self)> {
        let mut parts = Self::all(Some(self.data).filter(|_| self.code == DESCRIBED)?);
        let descriptor = match parts.next()?.scalar() {
            Some(Scalar::Unsigned(number, _)) => number,
            Some(Scalar::Symbol(name)) => descriptors::named(name).unwrap_or_default(),
            _ => 0,
        };
        Some((descriptor, parts.next()?))
    }

    /// What follows the count of a list or a map.
    fn items(self) -> &'a [u8] {
        let mut rest = self.data;
        length(self.code, &mut rest).map_or(&[], |_| rest)
    }

    /// Null is an empty list.
    pub fn list(self) -> Result<impl Iterator<Item = Self> + Clone> {
        match self.code {
            0x40 | 0x45 | 0xc0 | 0xd0 => Ok(Self::all(self.items())),
            _ => Err(Malformed("a value should be a list")),
        }
    }

    /// The first fields of a list. Those that it leaves out are null.
    pub fn fields<const N: usize>(self) -> Result<[Self; N]> {
        let mut items = self.list()?;
        Ok(std::array::from_fn(|_| items.next().unwrap_or_default()))
    }

    /// Null is an empty map.
    pub fn entries(self) -> Result<impl Iterator<Item = (Self, Self)> + Clone> {
        if !matches!(self.code, 0x40 | 0xc1 | 0xd1) {
            return Err(Malformed("a value should be a map"));
        }
        let mut items = Self::all(self.items());
        Ok(std::iter::from_fn(move || items.next().zip(items.next())))
    }

    /// Of a map, the value whose key is this string or symbol.
    pub fn get(self, name: &str) -> Option<Self> {
        let is_named = |key: &Self| key.code >= 0xa0 && key.data == name.as_bytes();
        self.entries().ok()?.find(|(key, _)| is_named(key)).map(|(_, value)| value)
    }

    /// Whether this is the symbol, or has it. Some clients send a list in place of an array.
    pub fn has_symbol(self, symbol: &str) -> bool {
        let is_it = |data: &[u8]| data == symbol.as_bytes();
        match (self.code, self.items()) {
            (0xa1 | 0xa3 | 0xb1 | 0xb3, _) => is_it(self.data),
            (0xc0 | 0xd0, items) => Self::all(items).any(|it| is_it(it.data)),
            (0xe0 | 0xf0, [code @ (0xa1 | 0xa3 | 0xb1 | 0xb3), rest @ ..]) => {
                let mut rest = rest;
                std::iter::from_fn(|| data_of(*code, &mut rest).ok()).any(is_it)
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(mut bytes: &[u8]) -> Result<Value<'_>> {
        Value::read(&mut bytes)
    }

    #[test]
    fn nesting_stops_at_its_limit() {
        let nested = |depth| {
            (0..depth).fold(vec![0x40], |it, _| [&[0xc0, it.len() as u8 + 1, 1], &it[..]].concat())
        };
        assert!(read(&nested(MAX_DEPTH)).is_ok());
        assert!(read(&nested(MAX_DEPTH + 1)).is_err());
        assert!(read(&[[0, 0x44].repeat(1 << 16), vec![0x40]].concat()).is_err());
        assert!(read(&[vec![0; 1 << 16], vec![0x40; 1 << 17]].concat()).is_err());
    }

    #[test]
    fn a_count_must_fit_its_bytes() {
        assert!(read(b"\xe0\x04\x02\x50\x01\x02").is_ok());
        assert!(read(b"\xe0\x02\x09\x41").is_ok());
        for bad in [
            &b"\xe0\x04\x03\x50\x01\x02"[..],
            b"\xe0\x02\x01\x50",
            b"\xf0\0\0\0\x05\xff\xff\xff\xff\x40",
            b"\xd0\0\0\0\x04\xff\xff\xff\xff",
            b"\xb0\xff\xff\xff\xff",
            b"\xc1\x02\x01\x40",
        ] {
            assert!(read(bad).is_err(), "{bad:x?}");
        }
    }
}
