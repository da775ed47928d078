//! Message and correlation IDs as text, and back. One that is no string is written as the JMS
//! mapping has it, so that a reply from another protocol comes back with the ID's own type.

use spanmq_front::jms::ids::{id_of_bytes, uuid_text};

use crate::codec::{Binary, Encode, Scalar, Value};

const TYPED: &str = "ID:AMQP_";

pub fn text_of(id: Value) -> String {
    match id.scalar() {
        Some(Scalar::Text(text)) if text.starts_with(TYPED) => format!("{TYPED}STRING:{text}"),
        Some(Scalar::Text(text) | Scalar::Symbol(text)) => text.into(),
        Some(Scalar::Unsigned(number, _)) => format!("{TYPED}ULONG:{number}"),
        Some(Scalar::Signed(number, _)) => format!("{TYPED}ULONG:{number}"),
        Some(Scalar::Uuid(uuid)) => format!("{TYPED}UUID:{}", uuid_text(uuid)),
        Some(Scalar::Binary(bytes)) => id_of_bytes(bytes),
        _ => String::new(),
    }
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let byte = |at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
    (0..text.len()).step_by(2).map(byte).collect()
}

/// Empty is null.
pub struct Id<'a>(pub &'a str);

impl Id<'_> {
    fn encode_typed(&self, to: &mut Vec<u8>) -> Option<()> {
        match self.0.strip_prefix(TYPED)?.split_once(':')? {
            ("STRING" | "NO_PREFIX", text) => text.encode(to),
            ("ULONG", number) => number.parse::<u64>().ok()?.encode(to),
            ("UUID", uuid) => {
                u128::from_be_bytes(from_hex(&uuid.replace('-', ""))?.try_into().ok()?).encode(to);
            }
            ("BINARY", hex) => Binary(&from_hex(hex)?).encode(to),
            _ => return None,
        }
        Some(())
    }
}

impl Encode for Id<'_> {
    fn encode(&self, to: &mut Vec<u8>) {
        if self.encode_typed(to).is_none() {
            Some(self.0).filter(|it| !it.is_empty()).encode(to);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_comes_back_from_its_text_with_its_type() {
        let ids: [&dyn Encode; _] =
            [&"a", &"ID:AMQP_ULONG:7", &7_u64, &(u128::MAX / 7), &Binary(b"\0\xff"), &()];
        for id in ids {
            let (mut sent, mut back) = (Vec::new(), Vec::new());
            id.encode(&mut sent);
            Id(&text_of(Value::read(&mut &sent[..]).unwrap())).encode(&mut back);
            assert_eq!(back, sent);
        }
    }
}
