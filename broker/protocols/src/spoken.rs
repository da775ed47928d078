//! Which protocol a client's first bytes belong to.

use spanmq_api::{Error, Reason};
use spanmq_openwire as openwire;
use spanmq_stomp as stomp;

/// Enough to tell any of them.
pub const FIRST_BYTES: usize = 13;
const HTTP_METHODS: [&[u8]; 4] = [b"GET ", b"HEAD ", b"OPTIONS ", b"POST "];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spoken {
    Grpc,
    Translated(Translated),
    Http1,
    Tls,
    Unknown,
}

/// The protocols that have a translator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Translated {
    Amqp,
    Mqtt,
    OpenWire,
    Stomp,
}

impl Spoken {
    /// `None` while more bytes could change the answer.
    pub fn of(first: &[u8]) -> Option<Self> {
        Some(match first {
            [b'P', b'R', b'I', b' ', ..] => Self::Grpc,
            [_, _, _, _, 1, rest @ ..] if rest.starts_with(openwire::MAGIC) => {
                Self::Translated(Translated::OpenWire)
            }
            [0x16, 3, ..] => Self::Tls,
            [b'A', b'M', b'Q', b'P', ..] => Self::Translated(Translated::Amqp),
            [0x10, rest @ ..] if rest.windows(2).any(|it| it == b"MQ") => {
                Self::Translated(Translated::Mqtt)
            }
            _ if stomp::begins_with_command(first) => Self::Translated(Translated::Stomp),
            _ if HTTP_METHODS.iter().any(|it| first.starts_with(it)) => Self::Http1,
            _ if first.len() < FIRST_BYTES => return None,
            _ => Self::Unknown,
        })
    }

    /// Why a client that begins like this is not served. `served` is what it could have spoken.
    pub fn refusal(self, first: &[u8], served: &str) -> Error {
        let first = first[..first.len().min(FIRST_BYTES)].escape_ascii();
        let message = match self {
            Self::Tls => "a client's first bytes look like TLS, and this port is plaintext".into(),
            _ => format!("a client speaks none of {served}: its first bytes are \"{first}\""),
        };
        Error::new(Reason::Unsupported, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_bytes_choose_however_they_are_cut() {
        for (first, spoken) in [
            (&b"PRI * HTTP/2.0\r\n"[..], Spoken::Grpc),
            (b"\0\0\x01\x52\x01ActiveMQ\0", Spoken::Translated(Translated::OpenWire)),
            (b"AMQP\x03\x01\0\0", Spoken::Translated(Translated::Amqp)),
            (b"\x10\x10\0\x04MQTT\x04\x02\0\x3c\0", Spoken::Translated(Translated::Mqtt)),
            (b"CONNECT\nhost:a\n\n\0", Spoken::Translated(Translated::Stomp)),
            (b"\nSTOMP\r\n\r\n\0", Spoken::Translated(Translated::Stomp)),
            (b"GET / HTTP/1.1\r\n", Spoken::Http1),
            // A web page must not reach STOMP by a request with such a method.
            (b"STOMP / HTTP/1.1\r\n", Spoken::Unknown),
            (b"SSH-2.0-OpenSSH_9", Spoken::Unknown),
        ] {
            let verdict = (0..=FIRST_BYTES).find_map(|length| Spoken::of(&first[..length]));
            assert_eq!(verdict, Some(spoken));
        }
    }
}
