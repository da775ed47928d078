//! The flags that shape a message, for `pub` and `request`.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use spanmq_api::limits::{MAX_PRIORITY, RESERVED_PREFIX};
use spanmq_client::{HeaderValue, Message};

use crate::flags::{duration, positive_duration, set};

#[derive(clap::Args)]
pub struct Compose {
    /// Send at most once, straight to live subscribers
    #[arg(long)]
    transient: bool,
    /// Set a text header, or with KEY:=VALUE a number, true or false; may be repeated
    #[arg(short = 'H', long = "header", value_name = "KEY=VALUE", value_parser = header)]
    headers: Vec<(String, HeaderValue)>,
    /// Messages with one key go to one consumer at a time, in order
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    key: Option<String>,
    /// From 0 to 9; higher goes first [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=i64::from(MAX_PRIORITY)))]
    priority: Option<u8>,
    /// Drop the message if it is not delivered in this time
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    ttl: Option<Duration>,
    /// Store the message now, and deliver it after this time
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    delay: Option<Duration>,
    /// Store only the first message with this key, within the destination's dedupWindow
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub idempotency_key: Option<String>,
}

impl Compose {
    pub fn message<'a>(&self, destination: &'a str, body: &'a [u8]) -> Message<'a> {
        let mut message = Message::new(destination, body).transient(self.transient);
        for (name, value) in &self.headers {
            message = message.header(name, value.clone());
        }
        message = set(message, self.key.as_ref(), Message::key);
        message = set(message, self.priority, Message::priority);
        message = set(message, self.ttl, Message::ttl);
        message = set(message, self.delay, Message::delay);
        set(message, self.idempotency_key.as_ref(), Message::idempotency_key)
    }
}

fn header(text: &str) -> Result<(String, HeaderValue), String> {
    let (name, value) = text.split_once('=').unwrap_or_default();
    let (name, value) = match name.strip_suffix(':') {
        Some(name) => (name, typed(value).ok_or("after := comes a number, true or false")?),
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

fn typed(text: &str) -> Option<HeaderValue> {
    let flag = || text.parse().ok().map(HeaderValue::Flag);
    let number = || text.parse().ok().filter(|it: &f64| it.is_finite()).map(HeaderValue::Number);
    text.parse().ok().map(HeaderValue::Integer).or_else(flag).or_else(number)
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
}
