//! STOMP's destinations as JMS has them, and back.

use std::hash::{BuildHasher, RandomState};

use spanmq_api::{Destination, Error, Reason, TEMPORARY};
use spanmq_front::jms::{
    JmsDestination, JmsKind,
    names::{self, MAX_PARTS},
};

use super::codec::quoted;

/// Each with its kind, and whether the name after it is this connection's own.
const PREFIXES: [(&str, JmsKind, bool); 6] = [
    ("/queue/", JmsKind::Queue, false),
    ("/topic/", JmsKind::Topic, false),
    ("/temp-queue/", JmsKind::TempQueue, true),
    ("/temp-topic/", JmsKind::TempTopic, true),
    ("/remote-temp-queue/", JmsKind::TempQueue, false),
    ("/remote-temp-topic/", JmsKind::TempTopic, false),
];

/// One connection's names. Two that write `/temp-queue/a` mean different queues.
#[derive(Default)]
pub struct Names {
    secret: RandomState,
}

fn bad(text: &str, why: &str) -> Error {
    Error::new(Reason::InvalidName, format!("bad destination {}: {why}", quoted(text)))
}

/// Whether it is spelt as gRPC and the command have it.
fn has_grpc_prefix(text: &str) -> bool {
    matches!(text.split_once(':'), Some(("queue" | "topic", name)) if !name.starts_with("//"))
}

impl Names {
    /// What makes a temporary name unique. Nobody can guess it from that of another name.
    fn tag(&self, name: &str) -> String {
        format!("{:016x}.", self.secret.hash_one(name))
    }

    pub fn read(&self, text: &str) -> Result<JmsDestination, Error> {
        if text.contains('?') {
            let why = "options go in headers, such as activemq.prefetchSize; write %3F for a \"?\"";
            return Err(bad(text, why));
        }
        if text.split(',').nth(MAX_PARTS).is_some() {
            return Err(bad(text, &format!("at most {MAX_PARTS} can be joined")));
        }
        let parts =
            text.split(',').map(|it| self.part(it.trim())).collect::<Result<Vec<_>, _>>()?;
        // Those with no prefix are of the first one's kind.
        let kind = parts.first().and_then(|it| it.0).unwrap_or_default();
        Ok(JmsDestination {
            kind,
            name: Vec::from_iter(parts.into_iter().map(|it| it.1)).join(","),
        })
    }

    /// With its kind, if it says one. Its name then has JMS's prefix, so no other is read in it.
    fn part(&self, text: &str) -> Result<(Option<JmsKind>, String), Error> {
        let known =
            PREFIXES.iter().find_map(|it| Some((it.1, it.2, text.strip_prefix(it.0)?.trim())));
        match known {
            Some((kind, true, name)) => {
                // As it will be when a message brings it back.
                let mut escaped = String::new();
                names::escape(name, false, &mut escaped);
                Ok((Some(kind), [names::prefix(kind), &self.tag(&escaped), &escaped].concat()))
            }
            Some((kind, false, name)) => Ok((Some(kind), [names::prefix(kind), name].concat())),
            None if text.starts_with('/') || has_grpc_prefix(text) => {
                Err(bad(text, "it must start with /queue/, /topic/, /temp-queue/ or /temp-topic/"))
            }
            None => Ok((None, text.into())),
        }
    }

    /// The client's name for a temporary destination, if that is its own.
    pub fn own<'a>(&self, destination: &'a Destination) -> Option<&'a str> {
        let unique = destination.name().strip_prefix(TEMPORARY)?;
        unique.split_once('.').map(|it| it.1).filter(|name| unique.starts_with(&self.tag(name)))
    }

    /// What [`Self::read`] takes for this destination, in any version.
    pub fn write(&self, destination: &Destination) -> String {
        let (kind, own, whole) =
            (names::to_jms(destination).kind, self.own(destination), destination.name());
        let escaped = own.or(whole.strip_prefix(TEMPORARY)).unwrap_or(whole);
        let mut name = names::unescape(escaped);
        if name.contains(|it: char| it == '?' || it.is_control()) {
            name = escaped.into();
        }
        let prefix = PREFIXES.iter().find(|it| (it.1, it.2) == (kind, own.is_some()));
        name.insert_str(0, prefix.map_or("", |it| it.0));
        name
    }

    /// The same for a name as a message has it. `None` if it is none.
    pub fn show(&self, destination: &str) -> Option<String> {
        let destination = Some(destination).filter(|it| !it.is_empty())?.parse().ok()?;
        Some(self.write(&destination))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn here(names: &Names, text: &str) -> Vec<Destination> {
        names::destinations(&names.read(text).unwrap()).unwrap()
    }

    #[test]
    fn a_name_comes_back_as_it_was() {
        let names = Names::default();
        for text in [
            "/queue/a.b",
            "/topic/a b/c",
            "/queue/a%3F",
            "/temp-queue/a b.c",
            "/temp-topic//",
            "/queue/temp-queue://a%3F",
            "/topic/%",
        ] {
            assert_eq!(names.write(&here(&names, text)[0]), text);
        }
        let all = here(&names, "/topic/a, b,/queue/c,queue://d");
        assert_eq!(
            Vec::from_iter(all.iter().map(Destination::as_str)),
            ["topic:a", "topic:b", "queue:c", "queue:d"]
        );
    }

    #[test]
    fn a_temporary_name_is_its_connection_s_own() {
        let (asker, other) = (Names::default(), Names::default());
        let queue = here(&asker, "/temp-queue/replies");
        assert_ne!(here(&other, "/temp-queue/replies"), queue);
        let remote = other.write(&queue[0]);
        assert!(remote.starts_with("/remote-temp-queue/"));
        assert_eq!(here(&other, &remote), queue);
    }
}
