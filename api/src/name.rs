//! Destinations, and the patterns that match them.

use std::{borrow::Borrow, fmt, str::FromStr};

use bytes::Bytes;

use crate::{
    Error, Reason,
    limits::{MAX_NAME_BYTES, MAX_PARTITIONS},
};

/// Whether a message goes to one consumer or to all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Queue,
    Topic,
}

/// Both prefixes are this long.
const PREFIX_BYTES: usize = "queue:".len();

/// How the name of a temporary queue or topic begins. Such a queue goes when its consumers have.
pub const TEMPORARY: &str = "/temp.";
/// The same for a temporary queue that only stands for a client's ID. It is its account's own.
pub const CLAIM: &str = "/claim.";

/// One of the hidden queues that make up a partitioned one. Its name is the queue's, followed by
/// something like `?partition=3/8`, which no client can publish to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    pub index: u32,
    pub count: u32,
}

/// A checked name, such as `topic:prices.gold`. Cheap to clone.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Destination(Bytes);

/// A checked name in which `*` stands for one word and a final `>` for one or more.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pattern(Destination);

/// A topic for the replies to one client's requests. Each part is 32 lower-case hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyAddress<'a> {
    /// `topic:reply.ID`, as a client gives it.
    Bare { id: &'a str },
    /// `topic:reply.ID.SEAL`, which a broker has tied to an account. No wildcard matches it.
    Sealed { id: &'a str, seal: &'a str },
}

/// Checks an ID, or a name that something is found by.
pub fn check_label(what: &str, label: &str) -> Result<(), Error> {
    check_length(what, label)?;
    if label.contains(char::is_control) {
        return Err(Error::new(Reason::InvalidName, format!("the {what} has a control character")));
    }
    Ok(())
}

/// Checks what a client says of itself, which is only shown.
pub fn check_length(what: &str, text: &str) -> Result<(), Error> {
    if text.len() > MAX_NAME_BYTES {
        let message =
            format!("the {what} has {} bytes and the limit is {MAX_NAME_BYTES}", text.len());
        return Err(Error::new(Reason::InvalidName, message));
    }
    Ok(())
}

impl Destination {
    /// Checks a name that a client wants to publish to. See [`Pattern::check_new`].
    pub fn for_publishing(text: &str) -> Result<Self, Error> {
        if let Some(plain) = Self::plain(text.as_bytes()) {
            return Ok(plain);
        }
        let destination: Self = text.parse()?;
        destination.check_new()?;
        Ok(destination)
    }

    /// Nearly all names are words of letters and digits, which one pass can tell to be sound.
    fn plain(text: &[u8]) -> Option<Self> {
        let name = text.strip_prefix(b"queue:").or_else(|| text.strip_prefix(b"topic:"))?;
        let last = name.iter().try_fold(b'.', |before, &byte| match byte {
            b'.' => (before != b'.').then_some(byte),
            b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'-' | b'_' => Some(byte),
            _ => None,
        })?;
        (last != b'.' && name.len() <= MAX_NAME_BYTES).then(|| Self(Bytes::copy_from_slice(text)))
    }

    fn check_new(&self) -> Result<(), Error> {
        let Some(why) = foreign_syntax(&self.as_str()[PREFIX_BYTES..]) else { return Ok(()) };
        let message = format!("bad destination {}: {why}", quoted(self.as_str()));
        Err(Error::new(Reason::InvalidName, message))
    }

    /// Checks a name from another broker or from disk. It is copied, so as not to keep the
    /// buffer that it came in alive.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        Self::plain(bytes).map_or_else(|| String::from_utf8_lossy(bytes).parse(), Ok)
    }

    pub fn kind(&self) -> Kind {
        if self.0.starts_with(b"q") { Kind::Queue } else { Kind::Topic }
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }

    pub fn as_bytes(&self) -> &Bytes {
        &self.0
    }

    /// The name without its kind. A partition has its queue's, so the same patterns match both.
    pub fn name(&self) -> &str {
        &self.as_whole()[PREFIX_BYTES..]
    }

    pub fn partition(&self) -> Option<Partition> {
        Some(split_partition(may_be_partition(&self.0).then(|| self.as_str())?)?.1)
    }

    /// The name that clients know: for a partition, that of its queue.
    pub fn as_whole(&self) -> &str {
        let text = self.as_str();
        split_partition(text).map_or(text, |(whole, _)| whole)
    }

    pub fn whole(&self) -> Self {
        Self(self.0.slice(..self.as_whole().len()))
    }

    /// One of `count` partitions of this queue. A count of 1 gives the plain queue.
    pub fn with_partition(&self, index: u32, count: u32) -> Self {
        match count {
            ..=1 => self.whole(),
            _ => Self(format!("{}?partition={index}/{count}", self.as_whole()).into()),
        }
    }

    /// How a sentence names it.
    pub fn title(&self) -> String {
        match self.partition() {
            Some(Partition { index, .. }) => format!("partition {index} of {}", self.as_whole()),
            None => self.to_string(),
        }
    }

    pub fn reply_address(&self) -> Option<ReplyAddress<'_>> {
        let words = str::from_utf8(self.0.strip_prefix(b"topic:reply.")?).ok()?;
        let is_part = |word: &str| {
            word.len() == 32 && word.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
        };
        match words.split_once('.') {
            None => is_part(words).then_some(ReplyAddress::Bare { id: words }),
            Some((id, seal)) => {
                (is_part(id) && is_part(seal)).then_some(ReplyAddress::Sealed { id, seal })
            }
        }
    }

    pub fn is_temporary(&self) -> bool {
        self.0[PREFIX_BYTES] == b'/'
    }

    /// Whether only a live subscription to this very name gets its messages.
    pub fn is_private(&self) -> bool {
        matches!(self.reply_address(), Some(ReplyAddress::Sealed { .. }))
    }
}

impl Pattern {
    /// Refuses what means something else to another broker, and would here be a name that nobody
    /// else uses. Parsing allows it, so that a stored queue of such a name opens and can be read.
    pub fn check_new(&self) -> Result<(), Error> {
        self.0.check_new()
    }

    pub fn kind(&self) -> Kind {
        self.0.kind()
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    /// The words of the pattern, wildcards included.
    pub fn words(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.name().split('.')
    }

    /// The one destination that this matches, if it has no wildcard.
    pub fn literal(&self) -> Option<&Destination> {
        // These come only as whole words.
        (!self.0.0.iter().any(|byte| matches!(byte, b'*' | b'>'))).then_some(&self.0)
    }

    pub fn is_temporary(&self) -> bool {
        self.0.is_temporary()
    }

    pub fn partition(&self) -> Option<Partition> {
        self.0.partition()
    }

    /// As [`Destination::whole`].
    pub fn whole(&self) -> Self {
        Self(self.0.whole())
    }

    pub fn title(&self) -> String {
        self.0.title()
    }

    /// The reply address that this names, if it names one.
    pub fn reply_address(&self) -> Option<&Destination> {
        self.0.reply_address().map(|_| &self.0)
    }

    pub fn matches(&self, destination: &Destination) -> bool {
        let mut words = destination.name().split('.');
        for wanted in self.words() {
            match words.next() {
                Some(_) if wanted == ">" => return self.kind() == destination.kind(),
                Some(word) if wanted == "*" || wanted == word => {}
                _ => return false,
            }
        }
        self.kind() == destination.kind() && words.next().is_none()
    }

    /// Whether this matches every destination that `narrow` does.
    pub fn covers(&self, narrow: &Self) -> bool {
        let (mut ours, mut theirs) = (self.words(), narrow.words());
        loop {
            match (ours.next(), theirs.next()) {
                (None, None) | (Some(">"), Some(_)) => return self.kind() == narrow.kind(),
                (Some(a), Some(b)) if a == b || a == "*" && b != ">" => {}
                _ => return false,
            }
        }
    }

    /// Whether some destination matches both patterns.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (mut ours, mut theirs) = (self.words(), other.words());
        loop {
            match (ours.next(), theirs.next()) {
                (None, None) | (Some(">"), Some(_)) | (Some(_), Some(">")) => {
                    return self.kind() == other.kind();
                }
                (Some(a), Some(b)) if a == b || a == "*" || b == "*" => {}
                _ => return false,
            }
        }
    }

    /// The pattern for all that both match. Its text may be longer than a name can be.
    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        if !self.overlaps(other) {
            return None;
        }
        let (mut ours, mut theirs, mut words) = (self.words(), other.words(), Vec::new());
        while let Some(pair) = ours.next().zip(theirs.next()) {
            match pair {
                (">", word) => words.extend([word].into_iter().chain(&mut theirs)),
                (word, ">") => words.extend([word].into_iter().chain(&mut ours)),
                ("*", word) | (word, _) => words.push(word),
            }
        }
        let text = format!("{}{}", &self.as_str()[..PREFIX_BYTES], words.join("."));
        Some(Self(Destination(text.into())))
    }
}

/// A quick look at its ends: a count has one digit or two.
fn may_be_partition(text: &[u8]) -> bool {
    matches!(text, [b'q', .., b'/', _] | [b'q', .., b'/', _, _])
}

fn split_partition(text: &str) -> Option<(&str, Partition)> {
    let (whole, rest) = may_be_partition(text.as_bytes()).then(|| text.rsplit_once('?'))??;
    let (index, count) = rest.strip_prefix("partition=")?.split_once('/')?;
    let number = |it: &str| it.parse().ok().filter(|n| it.len() == 1 + usize::from(*n > 9));
    let (index, count) = (number(index)?, number(count)?);
    let is_sound = index < count && (2..=MAX_PARTITIONS).contains(&count);
    (is_sound && whole.len() > PREFIX_BYTES && !whole.ends_with('.'))
        .then_some((whole, Partition { index, count }))
}

/// What to say of a name that has another broker's syntax in it.
fn foreign_syntax(name: &str) -> Option<&'static str> {
    if name.contains('?') {
        Some(
            "\"?\" would start options, which a name cannot carry; set them on the subscription \
             (such as prefetch and exclusive), on the message or in the manifest",
        )
    } else if name.contains(',') {
        Some(
            "\",\" would join several destinations, and there are no composite ones; publish or \
             subscribe to each, or use a topic with durable subscriptions",
        )
    } else if name.starts_with("queue:") || name.starts_with("topic:") {
        Some("it has \"queue:\" or \"topic:\" twice")
    } else if name.split(['.', '/']).any(|word| word == "#" || word == "+") {
        Some(
            "\"#\" and \"+\" are not wildcards here; between dots, \"*\" stands for one word and \
             a final \">\" for the rest",
        )
    } else {
        None
    }
}

fn parse(text: &str, wildcards: bool) -> Result<Destination, String> {
    let Some((kind @ ("queue" | "topic"), rest)) = text.split_once(':') else {
        return Err("it must start with \"queue:\" or \"topic:\"".into());
    };
    let name = rest.strip_prefix("//").unwrap_or(rest);
    let bytes = name.len() - split_partition(text).map_or(0, |(whole, _)| text.len() - whole.len());
    if bytes > MAX_NAME_BYTES {
        return Err(format!("it has {bytes} bytes and the limit is {MAX_NAME_BYTES}"));
    }
    if name.starts_with('/') && !name.starts_with(TEMPORARY) && !name.starts_with(CLAIM) {
        return Err(format!("a name cannot start with \"/\", but for {TEMPORARY:?}"));
    }
    if name.chars().any(|c| c.is_control() || c.is_whitespace()) {
        return Err("it has a space or a control character".into());
    }
    let mut words = name.split('.').peekable();
    while let Some(word) = words.next() {
        let problem = match word {
            "" => "it has an empty word",
            _ if !word.contains(['*', '>']) => continue,
            _ if !wildcards => "\"*\" and \">\" are only for subscribing",
            ">" if words.peek().is_some() => "\">\" can only be the last word",
            "*" | ">" => continue,
            _ => "\"*\" and \">\" must be whole words",
        };
        return Err(problem.into());
    }
    Ok(Destination(format!("{kind}:{name}").into()))
}

/// The start of a bad name, with control characters escaped.
fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(80)];
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}

impl FromStr for Destination {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::plain(text.as_bytes()).map_or_else(|| parse(text, false), Ok).map_err(|why| {
            Error::new(Reason::InvalidName, format!("bad destination {}: {why}", quoted(text)))
        })
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text, true).map(Self).map_err(|why| {
            Error::new(Reason::InvalidPattern, format!("bad pattern {}: {why}", quoted(text)))
        })
    }
}

impl Borrow<[u8]> for Destination {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl From<Destination> for Pattern {
    fn from(destination: Destination) -> Self {
        Self(destination)
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    proptest::proptest! {
        #[test]
        fn a_plain_name_passes_the_full_checks(text in "(queue|topic):[a-zZ9_.:/#*-]{0,6}") {
            if let Some(plain) = Destination::plain(text.as_bytes()) {
                assert_eq!((parse(&text, false), plain.check_new()), (Ok(plain), Ok(())));
            }
        }
    }

    use super::*;

    #[test]
    fn both_spellings_give_one_name() {
        let plain: Destination = "queue:orders.é".parse().unwrap();
        assert_eq!("queue://orders.é".parse(), Ok(plain.clone()));
        assert_eq!((plain.kind(), plain.name()), (Kind::Queue, "orders.é"));
    }

    #[test]
    fn a_bad_name_is_refused_with_its_cause() {
        let long = format!("topic:{}", "é".repeat(128));
        for (text, cause) in [
            ("orders", "must start with"),
            ("Topic:a", "must start with"),
            ("topic:", "empty word"),
            ("topic:a..b", "empty word"),
            ("topic:////a", "cannot start with"),
            ("topic:a b", "space"),
            ("topic:a\u{1b}[2J", "\\u{1b}"),
            ("topic:a.*", "only for subscribing"),
            (&long, "256 bytes and the limit is 255"),
        ] {
            let error = text.parse::<Destination>().unwrap_err();
            assert_eq!(error.reason(), Reason::InvalidName);
            assert!(error.message().contains(cause), "{text}: {error}");
        }
        for (text, cause) in [("topic:>.a", "last word"), ("topic:a*", "whole words")] {
            assert!(text.parse::<Pattern>().unwrap_err().message().contains(cause), "{text}");
        }
    }

    #[test]
    fn another_brokers_syntax_is_refused_in_a_new_name_and_read_in_a_stored_one() {
        for (text, cause) in [
            ("queue:a,queue:b", "composite"),
            ("queue://a,b", "composite"),
            ("queue:a?consumer.prefetchSize=1", "options"),
            ("queue:queue://a", "twice"),
            ("topic:a.#", "not wildcards"),
            ("topic:a/+/b", "not wildcards"),
        ] {
            let error = Destination::for_publishing(text).unwrap_err();
            assert!(error.message().contains(cause), "{text}: {error}");
            assert_eq!(text.parse::<Pattern>().unwrap().check_new(), Err(error));
        }
        for text in ["topic:c#.c++", "queue:a/b:c=d", "queue:queue.topic"] {
            assert_eq!(Destination::for_publishing(text).unwrap().as_str(), text);
        }
    }

    #[test]
    fn a_partition_is_matched_like_its_queue_and_cannot_be_published_to() {
        let queue: Destination = format!("queue:a.{}", "b".repeat(253)).parse().unwrap();
        let part: Destination = queue.with_partition(10, 64).as_str().parse().unwrap();
        assert_eq!(part.partition(), Some(Partition { index: 10, count: 64 }));
        assert!(Pattern::from(queue.clone()).matches(&part) && part.whole() == queue);
        assert!(Destination::for_publishing(part.as_str()).is_err());
        for other in ["1/1", "2/2", "01/2", "+1/2", "1/65", "1/2x", "/"] {
            let name: Destination = format!("queue:a?partition={other}").parse().unwrap();
            assert_eq!(name.partition(), None, "{name}");
        }
    }

    #[test]
    fn wildcards_match_whole_words() {
        for (pattern, name, expected) in [
            ("topic:a.*", "topic:a.b", true),
            ("topic:a.*", "topic:a.b.c", false),
            ("topic:a.*", "topic:a", false),
            ("topic:a.>", "topic:a.b.c", true),
            ("topic:a.>", "topic:a", false),
            ("topic:>", "queue:a", false),
            ("topic:a", "queue:a", false),
            ("topic:a", "topic:A", false),
        ] {
            let matched = pattern.parse::<Pattern>().unwrap().matches(&name.parse().unwrap());
            assert_eq!(matched, expected, "{pattern} on {name}");
        }
    }

    #[test]
    fn patterns_overlap_when_a_name_fits_both() {
        for (a, b, expected) in [
            ("topic:a.*", "topic:*.b", true),
            ("topic:a.>", "topic:*.b.c", true),
            ("topic:a.>", "topic:a", false),
            ("topic:a.*", "topic:b.*", false),
            ("topic:>", "queue:>", false),
        ] {
            let (a, b): (Pattern, Pattern) = (a.parse().unwrap(), b.parse().unwrap());
            assert_eq!((a.overlaps(&b), b.overlaps(&a)), (expected, expected), "{a} and {b}");
        }
    }
}
