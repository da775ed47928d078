//! The flags that shape a message, for `pub` and `request`.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use spanmq_api::limits::{MAX_PRIORITY, RESERVED_PREFIX};
use spanmq_client::{HeaderValue, Message};

use crate::flags::{duration, positive_duration, set};

#[derive(clap::Args)]
pub struct MessageFlags {
    /// Send at most once, straight to live subscribers
    #[arg(long)]
    transient: bool,
    /// Mark a body that is UTF-8 as text, so that JMS gets a TextMessage
    #[arg(long)]
    text: bool,
    /// Set a text header, or with KEY:=VALUE a number, true or false; may be repeated
    #[arg(short = 'H', long = "header", value_name = "KEY=VALUE", value_parser = header)]
    headers: Vec<(String, HeaderValue)>,
    /// Messages with one key go out one at a time, in order
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    key: Option<String>,
    /// Free the key from a consumer that keeps its keys
    #[arg(long, requires = "key")]
    last_of_key: bool,
    /// From 0 to 9; higher goes first [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=i64::from(MAX_PRIORITY)))]
    priority: Option<u8>,
    /// Let the message expire if it is not delivered in this time; a stored one is then a dead letter
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    ttl: Option<Duration>,
    /// Store the message now, and deliver it after this time
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    delay: Option<Duration>,
    /// Store no repeat within the destination's dedupWindow. Each piped line gets a key of its own,
    /// made of this and its content
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub idempotency_key: Option<String>,
}

impl MessageFlags {
    pub fn message<'a>(&self, destination: &'a str, body: &'a [u8]) -> Message<'a> {
        let mut message = match self.text.then(|| str::from_utf8(body)) {
            Some(Ok(text)) => Message::text(destination, text),
            _ => Message::new(destination, body),
        };
        message = message.transient(self.transient);
        for (name, value) in &self.headers {
            message = message.header(name, value.clone());
        }
        message = set(message, self.key.as_ref(), Message::key);
        message = set(message, self.last_of_key.then_some(true), Message::last_of_key);
        message = set(message, self.priority, Message::priority);
        message = set(message, self.ttl, Message::ttl);
        message = set(message, self.delay, Message::delay);
        set(message, self.idempotency_key.as_ref(), Message::idempotency_key)
    }
}

fn header(text: &str) -> Result<(String, HeaderValue), String> {
    let (name, value) = text.split_once('=').unwrap_or_default();
    let (name, value) = match name.strip_suffix(':') {
        Some(name) => (name, typed(value)?),
        None => (name, value.into()),
    };
    if name.is_empty() {
        return Err("a header is KEY=VALUE".into());
    }
    if name.starts_with(RESERVED_PREFIX) {
        return Err(format!("names that start with {RESERVED_PREFIX:?} are reserved"));
    }
    Ok((name.into(), value))
}

fn typed(text: &str) -> Result<HeaderValue, String> {
    if let Ok(flag) = text.parse() {
        return Ok(HeaderValue::Flag(flag));
    }
    let inexact =
        |why: &str| format!("a header cannot hold {text} exactly: {why}; send it as text, with =");
    match text.parse() {
        Ok(integer) => return Ok(HeaderValue::Integer(integer)),
        Err(_) if is_whole(text) => return Err(inexact("an integer has 64 bits")),
        Err(_) => {}
    }
    let number = text.parse().ok().filter(|_| text.contains(|c: char| c.is_ascii_digit()));
    let number: f64 = number.ok_or("after := comes a number, true or false")?;
    // 0.1 is no double, but it is read back as it was written.
    let written = significant_digits(text);
    let read_back =
        [format!("{number:e}"), format!("{number:.*e}", written.len().clamp(1, 800) - 1)];
    match number.is_finite() && read_back.iter().any(|it| significant_digits(it) == written) {
        true => Ok(HeaderValue::Number(number)),
        false => Err(inexact(&format!("it would become {number:?}"))),
    }
}

fn is_whole(text: &str) -> bool {
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    !digits.is_empty() && digits.bytes().all(|it| it.is_ascii_digit())
}

fn significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['+', '-', '.'], "").trim_matches('0').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_text_unless_it_asks_for_a_type() {
        let value = |text| header(text).ok().map(|(_, value)| value);
        assert_eq!(value("n=5"), Some("5".into()));
        assert_eq!(value("n=a:=b"), Some("a:=b".into()));
        assert_eq!(value("n:=-5"), Some((-5).into()));
        assert_eq!(value("n:=1.5"), Some(1.5.into()));
        assert_eq!(value("n:=true"), Some(true.into()));
        assert_eq!(["n:=x", "n:=NaN", ":=1", "=1", "n"].map(value), [const { None }; 5]);
    }

    #[test]
    fn a_number_is_never_rounded() {
        assert_eq!(typed("9007199254740993"), Ok(9_007_199_254_740_993_i64.into()));
        for text in ["0.1", "-2412.50", "1e20", "0.0", ".5E-3", "0.10000000000000001"] {
            assert_eq!(typed(text), Ok(text.parse::<f64>().unwrap().into()), "{text}");
        }
        for text in [
            "9223372036854775808",
            "-100000000000000000000",
            "9007199254740993.0",
            "0.12345678901234567890",
            "1e400",
            "1e-400",
        ] {
            assert!(typed(text).unwrap_err().contains("cannot hold"), "{text}");
        }
    }
}
