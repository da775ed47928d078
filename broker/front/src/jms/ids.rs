//! IDs that are no strings as text, as AMQP's mapping to JMS writes them.

use std::fmt::Write;

pub const BINARY_ID: &str = "ID:AMQP_BINARY:";

pub fn id_of_bytes(bytes: &[u8]) -> String {
    let mut text = String::from(BINARY_ID);
    bytes.iter().for_each(|byte| _ = write!(text, "{byte:02X}"));
    text
}

pub fn uuid_text(uuid: u128) -> String {
    let mut text = format!("{uuid:032x}");
    [20, 16, 12, 8].into_iter().for_each(|at| text.insert(at, '-'));
    text
}
