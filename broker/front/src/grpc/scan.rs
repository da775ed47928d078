//! Counts the entries of a request's lists before it is decoded. Two bytes on the wire can decode
//! into hundreds, so a request's size alone does not bound its memory.

use prost::encoding::{WireType, decode_key, decode_varint};
use spanmq_api::{Error, checks::invalid};

use super::schema::{Field, Method};

fn malformed<T>(_: T) -> Error {
    invalid("a request is malformed: it is not a Protobuf message")
}

/// The entries of all its lists together, unless one list has too many.
pub fn count_entries(method: &Method, request: &[u8]) -> Result<usize, Error> {
    let mut counts = vec![0; method.lists.len()];
    count(method, &method.fields, request, &mut counts)?;
    Ok(counts.iter().sum())
}

fn count(
    method: &Method,
    fields: &[Field],
    mut rest: &[u8],
    counts: &mut [usize],
) -> Result<(), Error> {
    while !rest.is_empty() {
        let (number, wire_type) = decode_key(&mut rest).map_err(malformed)?;
        let length = match wire_type {
            WireType::Varint => decode_varint(&mut rest).map(|_| 0).map_err(malformed)?,
            WireType::LengthDelimited => decode_varint(&mut rest).map_err(malformed)? as usize,
            WireType::SixtyFourBit => 8,
            WireType::ThirtyTwoBit => 4,
            WireType::StartGroup | WireType::EndGroup => return Err(malformed(())),
        };
        let contents = rest.split_off(..length).ok_or(()).map_err(malformed)?;
        let Some(field) = fields.iter().find(|field| field.number == number) else { continue };
        if let Some(index) = field.list {
            let list = &method.lists[index];
            counts[index] += 1;
            if counts[index] > list.limit {
                let message =
                    format!("one request has at most {} entries in {}", list.limit, list.name);
                return Err(Error::new(list.reason, message));
            }
        }
        if wire_type == WireType::LengthDelimited && !field.fields.is_empty() {
            count(method, &field.fields, contents, counts)?;
        }
    }
    Ok(())
}
