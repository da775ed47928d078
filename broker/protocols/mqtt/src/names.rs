//! MQTT's topics and filters as names here, and back. A level is a word.

use std::{borrow::Cow, fmt::Write};

use percent_encoding::percent_decode_str;
use spanmq_api::{Destination, Error, Kind, Pattern, Reason};

/// What follows this in a topic is a whole name, such as `queue:orders`.
const ANY_NAME: &str = "$spanmq/";
const SHARE: &str = "$share/";
/// Stands for an empty level, as in JMS.
const EMPTY_LEVEL: &str = "%";

fn push_escaped(to: &mut String, text: &str, is_escaped: impl Fn(char) -> bool) {
    for letter in text.chars() {
        match is_escaped(letter) {
            true => {
                letter.encode_utf8(&mut [0; 4]).bytes().for_each(|it| _ = write!(to, "%{it:02X}"))
            }
            false => to.push(letter),
        }
    }
}

/// What a word cannot have becomes `%` and two hex digits, for each byte. So does `%` itself.
pub fn push_word(to: &mut String, level: &str) {
    let is_kind = level.starts_with("queue:") || level.starts_with("topic:");
    to.push_str(if level.is_empty() { EMPTY_LEVEL } else { "" });
    push_escaped(to, level, |it| {
        matches!(it, '*' | '>' | '?' | ',' | '.' | '%' | '/' | '+' | '#')
            || it.is_whitespace()
            || it.is_control()
            || is_kind && it == ':'
    });
}

fn text_of(topic: &str) -> String {
    let mut text = String::with_capacity(topic.len() + 8);
    text.push_str("topic");
    for (at, level) in topic.split('/').enumerate() {
        text.push(if at == 0 { ':' } else { '.' });
        match level {
            "+" => text.push('*'),
            "#" => text.push('>'),
            _ => push_word(&mut text, level),
        }
    }
    text
}

/// Where a message with this topic goes.
pub fn destination(topic: &str) -> Result<Destination, Error> {
    if let Some(name) = topic.strip_prefix(ANY_NAME) {
        return Destination::for_publishing(&percent_decode_str(name).decode_utf8_lossy());
    }
    if topic.starts_with("$SYS/") || topic.starts_with(SHARE) {
        let message = "nobody may publish under $SYS/ or $share/";
        return Err(Error::new(Reason::PermissionDenied, message));
    }
    Destination::for_publishing(&text_of(topic))
}

/// A word that no level would be escaped to stays as it is, but for what a level cannot have.
fn level_of(word: &str) -> Cow<'_, str> {
    if !word.contains(['%', '/', '+', '#']) {
        return word.into();
    }
    let plain = percent_decode_str(if word == EMPTY_LEVEL { "" } else { word }).decode_utf8_lossy();
    let mut again = String::new();
    push_word(&mut again, &plain);
    if again == word && !plain.contains(|it: char| "/+#".contains(it) || it.is_control()) {
        return plain;
    }
    again.clear();
    push_escaped(&mut again, word, |it| "/+#".contains(it));
    again.into()
}

/// The topic that a subscriber sees. It is never empty.
pub fn topic(destination: &str) -> String {
    match destination.split_once(':').map_or(destination, |(_, name)| name) {
        EMPTY_LEVEL => EMPTY_LEVEL.into(),
        name => Vec::from_iter(name.split('.').map(level_of)).join("/"),
    }
}

/// A topic that leads back to exactly this destination.
pub fn response_topic(to: &str) -> String {
    let mut plain = topic(to);
    if !destination(&plain).is_ok_and(|back| back.kind() == Kind::Topic && back.as_str() == to) {
        plain = ANY_NAME.into();
        push_escaped(&mut plain, to, |it| "%+#".contains(it));
    }
    plain
}

/// What a filter stands for.
pub struct Wanted<'a> {
    /// The name of a shared subscription's group.
    pub group: Option<&'a str>,
    /// `a/#` matches `a` too, and so has two.
    pub patterns: Vec<Pattern>,
    /// It starts with a wildcard, which matches no topic that starts with `$`.
    pub is_open: bool,
}

pub fn wanted(filter: &str) -> Result<Wanted<'_>, Error> {
    let (group, filter) = match filter.strip_prefix(SHARE).map(|rest| rest.split_once('/')) {
        None => (None, filter),
        Some(Some((group, rest))) if !matches!(group, "" | "+") && !rest.is_empty() => {
            (Some(group), rest)
        }
        Some(_) => {
            let message = "a shared subscription is $share/GROUP/FILTER";
            return Err(Error::new(Reason::InvalidPattern, message));
        }
    };
    if filter.starts_with(ANY_NAME) {
        let message = "$spanmq/ is only to publish to, and MQTT cannot read a queue";
        return Err(Error::new(Reason::InvalidPattern, message));
    }
    let text = text_of(filter);
    let texts = [Some(&*text), text.strip_suffix(".>")].into_iter().flatten();
    let patterns = texts.map(str::parse).collect::<Result<_, _>>()?;
    Ok(Wanted { group, patterns, is_open: filter.starts_with(['+', '#']) })
}

/// Whether a filter that starts with a wildcard leaves a destination out.
pub fn is_hidden(destination: &str) -> bool {
    destination.starts_with("topic:$") || destination.starts_with("topic:/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_comes_back_as_it_was() {
        for (given, here) in [
            ("prices/gold", "topic:prices.gold"),
            ("/a b//v1.0/", "topic:%.a%20b.%.v1%2E0.%"),
            ("a%20b/*/>", "topic:a%2520b.%2A.%3E"),
            ("queue:a/é?", "topic:queue%3Aa.é%3F"),
        ] {
            assert_eq!(destination(given).unwrap().as_str(), here);
            assert_eq!((topic(here), response_topic(here)), (given.into(), given.into()));
        }
    }

    #[test]
    fn any_destination_can_be_answered() {
        for name in [
            "queue:a.b",
            "queue:/temp.1",
            "topic:/temp.1",
            "topic:c++.50%",
            "topic:$SYS.a",
            "topic:%",
        ] {
            let topic = response_topic(name);
            assert!(!topic.contains(['+', '#']), "{topic}");
            assert_eq!(destination(&topic).unwrap().as_str(), name);
        }
    }

    #[test]
    fn a_filter_has_a_pattern_for_each_depth() {
        let texts =
            |it| Vec::from_iter(wanted(it).unwrap().patterns.iter().map(Pattern::to_string));
        assert_eq!(texts("a/+/#"), ["topic:a.*.>", "topic:a.*"]);
        assert_eq!(texts("$share/g/#"), ["topic:>"]);
        assert!(
            ["$share/g", "$share//a", "$share/+/a", "$share/g/"]
                .iter()
                .all(|it| wanted(it).is_err())
        );
    }
}
