//! Writes AMQP's types.

use bytes::BufMut;

use super::value::Value;

pub trait Encode {
    fn encode(&self, to: &mut Vec<u8>);
}

pub struct Symbol<'a>(pub &'a str);
pub struct Binary<'a>(pub &'a [u8]);
pub struct Timestamp(pub i64);
/// What is encoded already. Nothing stands for null.
pub struct Raw<'a>(pub &'a [u8]);
pub struct List<'a>(pub &'a [&'a dyn Encode]);
/// The same, of what an iterator gives.
pub struct ListOf<I>(pub I);
/// Each key before its value.
pub struct Map<'a>(pub &'a [&'a dyn Encode]);
/// With its descriptor.
pub struct Described<T>(pub u64, pub T);

fn variable(short_code: u8, bytes: &[u8], to: &mut Vec<u8>) {
    match u8::try_from(bytes.len()) {
        Ok(length) => to.extend([short_code, length]),
        Err(_) => {
            to.push(short_code | 0x10);
            to.put_u32(bytes.len() as u32);
        }
    }
    to.extend_from_slice(bytes);
}

/// `items` writes them, and gives their count.
fn compound(code: u8, to: &mut Vec<u8>, items: impl FnOnce(&mut Vec<u8>) -> usize) {
    to.extend([code, 0, 0, 0, 0, 0, 0, 0, 0]);
    let start = to.len();
    let (count, size) = (items(to) as u64, (to.len() - start + 4) as u64);
    to[start - 8..start].copy_from_slice(&(size << 32 | count).to_be_bytes());
}

fn each(items: &[&dyn Encode], to: &mut Vec<u8>) -> usize {
    items.iter().for_each(|item| item.encode(to));
    items.len()
}

/// Writes a section that is a map: the entries that are `kept`, and then those that are `added`.
pub fn extend_map<'a>(
    section: u64,
    kept: impl Iterator<Item = (Value<'a>, Value<'a>)>,
    added: impl Iterator<Item = (impl Encode, impl Encode)>,
    to: &mut Vec<u8>,
) {
    to.extend([0, 0x53, section as u8]);
    compound(0xd1, to, |to| {
        let kept: usize = kept.map(|(key, value)| each(&[&key, &value], to)).sum();
        kept + added.map(|(key, value)| each(&[&key, &value], to)).sum::<usize>()
    });
}

macro_rules! fixed {
    ($($kind:ty = $code:literal),*) => {$(
        impl Encode for $kind {
            fn encode(&self, to: &mut Vec<u8>) {
                to.push($code);
                to.extend(self.to_be_bytes());
            }
        }
    )*};
}

fixed!(u8 = 0x50, u16 = 0x60, u64 = 0x80, i8 = 0x51, i16 = 0x61, i32 = 0x71, i64 = 0x81);
fixed!(f32 = 0x72, f64 = 0x82);
// A UUID.
fixed!(u128 = 0x98);

impl Encode for u32 {
    fn encode(&self, to: &mut Vec<u8>) {
        match self.to_be_bytes() {
            [0, 0, 0, 0] => to.push(0x43),
            [0, 0, 0, low] => to.extend([0x52, low]),
            [a, b, c, d] => to.extend([0x70, a, b, c, d]),
        }
    }
}

impl Encode for bool {
    fn encode(&self, to: &mut Vec<u8>) {
        to.push(if *self { 0x41 } else { 0x42 });
    }
}

impl Encode for char {
    fn encode(&self, to: &mut Vec<u8>) {
        to.push(0x73);
        to.put_u32((*self).into());
    }
}

/// Null.
impl Encode for () {
    fn encode(&self, to: &mut Vec<u8>) {
        to.push(0x40);
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode(&self, to: &mut Vec<u8>) {
        match self {
            Some(value) => value.encode(to),
            None => ().encode(to),
        }
    }
}

impl Encode for &str {
    fn encode(&self, to: &mut Vec<u8>) {
        variable(0xa1, self.as_bytes(), to);
    }
}

impl Encode for Symbol<'_> {
    fn encode(&self, to: &mut Vec<u8>) {
        variable(0xa3, self.0.as_bytes(), to);
    }
}

/// An array of short symbols.
impl<const N: usize> Encode for [&str; N] {
    fn encode(&self, to: &mut Vec<u8>) {
        compound(0xf0, to, |to| {
            to.push(0xa3);
            self.iter().for_each(|it| to.extend([it.len() as u8].iter().chain(it.as_bytes())));
            N
        });
    }
}

impl Encode for Binary<'_> {
    fn encode(&self, to: &mut Vec<u8>) {
        variable(0xa0, self.0, to);
    }
}

impl Encode for Timestamp {
    fn encode(&self, to: &mut Vec<u8>) {
        to.push(0x83);
        to.put_i64(self.0);
    }
}

impl Encode for Raw<'_> {
    fn encode(&self, to: &mut Vec<u8>) {
        to.extend_from_slice(if self.0.is_empty() { &[0x40] } else { self.0 });
    }
}

impl Encode for Value<'_> {
    fn encode(&self, to: &mut Vec<u8>) {
        to.extend_from_slice(self.raw);
    }
}

impl Encode for List<'_> {
    fn encode(&self, to: &mut Vec<u8>) {
        match self.0 {
            [] => to.push(0x45),
            items => compound(0xd0, to, |to| each(items, to)),
        }
    }
}

impl<I: Iterator<Item: Encode> + Clone> Encode for ListOf<I> {
    fn encode(&self, to: &mut Vec<u8>) {
        compound(0xd0, to, |to| self.0.clone().map(|item| each(&[&item], to)).sum());
    }
}

impl Encode for Map<'_> {
    fn encode(&self, to: &mut Vec<u8>) {
        compound(0xd1, to, |to| each(self.0, to));
    }
}

impl<T: Encode> Encode for Described<T> {
    fn encode(&self, to: &mut Vec<u8>) {
        match u8::try_from(self.0) {
            Ok(small) => to.extend([0, 0x53, small]),
            Err(_) => to.extend([0, 0x80].into_iter().chain(self.0.to_be_bytes())),
        }
        self.1.encode(to);
    }
}
