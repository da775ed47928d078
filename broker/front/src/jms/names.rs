//! JMS destinations as names here, and back.

use std::fmt::Write;

use spanmq_api::{CLAIM, Destination, Error, Kind, Pattern, Reason, TEMPORARY};

use super::destination::{JmsDestination, JmsKind};

pub const VIRTUAL_TOPICS: &str = "VirtualTopic.";
const PREFIXES: [(&str, JmsKind); 4] = [
    ("queue://", JmsKind::Queue),
    ("topic://", JmsKind::Topic),
    ("temp-queue://", JmsKind::TempQueue),
    ("temp-topic://", JmsKind::TempTopic),
];
/// Of a composite destination. Each gets a copy of a message.
pub const MAX_PARTS: usize = 64;
/// Stands for an empty word, as between two dots.
const EMPTY_WORD: &str = "%";

/// Whether a name here cannot have it within a word.
fn needs_escape(letter: char) -> bool {
    letter.is_whitespace() || letter.is_control() || "*>?,".contains(letter)
}

/// What a name here cannot have becomes `%` and two hex digits, for each byte.
pub fn escape(name: &str, keeps_wildcards: bool, to: &mut String) {
    for (at, word) in name.split('.').enumerate() {
        to.extend((at > 0).then_some('.'));
        if word.is_empty() || keeps_wildcards && matches!(word, "*" | ">") {
            to.push_str(if word.is_empty() { EMPTY_WORD } else { word });
            continue;
        }
        let is_mqtt_wildcard = word.split('/').any(|part| matches!(part, "#" | "+"));
        for (within, letter) in word.char_indices() {
            if needs_escape(letter)
                || at + within == 0 && letter == '/'
                || is_mqtt_wildcard && "#+".contains(letter)
            {
                letter
                    .encode_utf8(&mut [0; 4])
                    .bytes()
                    .for_each(|byte| _ = write!(to, "%{byte:02X}"));
            } else {
                to.push(letter);
            }
        }
    }
}

/// A name that would not be escaped like this stays as it is, such as `50%25`. So does one that JMS
/// would then split, trim or find empty.
pub fn unescape(name: &str) -> String {
    let word = |word| {
        percent_encoding::percent_decode_str(if word == EMPTY_WORD { "" } else { word })
            .decode_utf8_lossy()
    };
    if !name.contains('%') {
        return name.into();
    }
    let (plain, mut again) = (Vec::from_iter(name.split('.').map(word)).join("."), String::new());
    escape(&plain, false, &mut again);
    let is_usable = !plain.is_empty() && !plain.contains(',') && plain.trim() == plain;
    if again == name && is_usable { plain } else { name.into() }
}

/// What gives a part of a composite destination its own kind.
pub fn prefix(kind: JmsKind) -> &'static str {
    PREFIXES.iter().find(|it| it.1 == kind).map_or("", |it| it.0)
}

/// Those that a composite destination joins, or itself.
fn parts(of: &JmsDestination) -> Result<impl Iterator<Item = (JmsKind, &str)>, Error> {
    if of.name.split(',').nth(MAX_PARTS).is_some() {
        let message = format!("at most {MAX_PARTS} destinations can be joined");
        return Err(Error::new(Reason::InvalidName, message));
    }
    Ok(of.name.split(',').map(str::trim).map(|part| {
        let qualified =
            PREFIXES.iter().find_map(|(prefix, kind)| Some((*kind, part.strip_prefix(prefix)?)));
        qualified.unwrap_or((of.kind, part))
    }))
}

fn text_of((kind, name): (JmsKind, &str)) -> String {
    let mut text = String::with_capacity(name.len() + 16);
    text.push_str(if matches!(kind, JmsKind::Queue | JmsKind::TempQueue) {
        "queue:"
    } else {
        "topic:"
    });
    text.extend(matches!(kind, JmsKind::TempQueue | JmsKind::TempTopic).then_some(TEMPORARY));
    // An empty name is refused as such.
    if !name.is_empty() {
        escape(name, true, &mut text);
    }
    text
}

/// Where a message that is sent there goes.
pub fn destinations(of: &JmsDestination) -> Result<Vec<Destination>, Error> {
    parts(of)?.map(|part| Destination::for_publishing(&text_of(part))).collect()
}

/// What a consumer gets. In ActiveMQ `a.>` matches `a` too.
pub fn patterns(of: &JmsDestination) -> Result<Vec<Pattern>, Error> {
    let mut patterns = Vec::new();
    for text in parts(of)?.map(text_of) {
        for text in [Some(&*text), text.strip_suffix(".>")].into_iter().flatten() {
            patterns.push(text.parse::<Pattern>()?);
        }
    }
    // One that another covers would bring its messages twice.
    let mut kept: Vec<Pattern> = Vec::new();
    for pattern in patterns {
        if !kept.iter().any(|wide| wide.covers(&pattern)) {
            kept.retain(|narrow| !pattern.covers(narrow));
            kept.push(pattern);
        }
    }
    Ok(kept)
}

/// The queue that stands for a client ID.
pub fn claim(client_id: &str) -> String {
    let mut text = format!("queue:{CLAIM}");
    escape(client_id, false, &mut text);
    text
}

/// The consumer's name and the topics, if this is a queue of a virtual topic.
pub fn virtual_topic(queue: &Pattern) -> Option<(&str, Pattern)> {
    let (consumer, topic) = queue.as_str().strip_prefix("queue:Consumer.")?.split_once('.')?;
    Some((
        consumer,
        format!("topic:{topic}").parse().ok().filter(|_| topic.starts_with(VIRTUAL_TOPICS))?,
    ))
}

pub fn to_jms(destination: &Destination) -> JmsDestination {
    let temporary = destination.name().strip_prefix(TEMPORARY);
    let kind = match (destination.kind(), temporary) {
        (Kind::Queue, None) => JmsKind::Queue,
        (Kind::Queue, Some(_)) => JmsKind::TempQueue,
        (Kind::Topic, None) => JmsKind::Topic,
        (Kind::Topic, Some(_)) => JmsKind::TempTopic,
    };
    let mut name = unescape(temporary.unwrap_or(destination.name()));
    // Only the first prefix is read as one.
    if PREFIXES.iter().any(|(prefix, _)| name.starts_with(prefix)) {
        name.insert_str(0, prefix(kind));
    }
    JmsDestination { kind, name }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topic(name: &str) -> JmsDestination {
        JmsDestination { kind: JmsKind::Topic, name: name.into() }
    }

    #[test]
    fn a_name_comes_back_as_it_was() {
        for (name, here) in [
            ("orders.eu", "topic:orders.eu"),
            ("my orders", "topic:my%20orders"),
            ("/jms/a..b*", "topic:%2Fjms/a.%.b%2A"),
            ("/temp.a", "topic:%2Ftemp.a"),
            ("a.#.c++", "topic:a.%23.c++"),
            ("50%25", "topic:50%25"),
            ("%", "topic:%"),
            ("a%2Cb", "topic:a%2Cb"),
            ("a%20", "topic:a%20"),
            ("topic://temp-topic://a", "topic:temp-topic://a"),
            ("é\u{a0}é", "topic:é%C2%A0é"),
        ] {
            let converted = destinations(&topic(name)).unwrap();
            assert_eq!((converted[0].as_str(), to_jms(&converted[0])), (here, topic(name)));
        }
    }

    #[test]
    fn a_consumer_gets_each_topic_by_one_pattern() {
        let texts =
            |name| Vec::from_iter(patterns(&topic(name)).unwrap().iter().map(Pattern::to_string));
        assert_eq!(texts("a.>"), ["topic:a.>", "topic:a"]);
        assert_eq!(texts("a.b, a.*,queue://a.b,a.c"), ["topic:a.*", "queue:a.b"]);
    }
}
