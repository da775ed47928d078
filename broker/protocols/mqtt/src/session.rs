//! A connection's hold on its session, and the changes that it has that session's home store.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message as _;
use spanmq_api::{
    CLAIM, Error, Reason,
    v1::{OpenSession, SessionChange, SessionTerms, Subscribe},
};
use spanmq_front::session::{Role, Source};

use crate::{
    entries::{Entry, Kept},
    names,
    protocol::{Due, Legs, Link, Purpose},
};

/// So that its queue's name has room for an account's seal.
const MAX_ESCAPED_ID_BYTES: usize = 200;
/// Further changes gather while this many are unanswered.
const MAX_UNSTORED: u64 = 4;

/// Stands for the changes up to some moment.
#[derive(Clone, Copy, Default)]
pub struct Mark(u64);

#[derive(Default)]
pub struct Session {
    /// That of this connection, unless the home has an earlier one to go on with.
    pub id: u64,
    pub generation: u64,
    /// With zero it ends with its connection, and so stores nothing.
    pub expiry_ms: u64,
    /// What its will takes, on its way to the home.
    will_bytes: usize,
    leg: Option<u64>,
    unsent: SessionChange,
    /// How many changes have been sent, and how many of those answered.
    sent: u64,
    stored: u64,
}

/// The queue that stands for a client's ID.
pub fn queue_of(client_id: &str) -> Result<String, Error> {
    let mut word = String::new();
    names::push_word(&mut word, client_id);
    if word.len() > MAX_ESCAPED_ID_BYTES || client_id.contains(char::is_control) {
        let why = format!(
            "a client ID has at most {MAX_ESCAPED_ID_BYTES} bytes once escaped, and no control character"
        );
        return Err(Error::new(Reason::InvalidName, why));
    }
    Ok(format!("queue:{CLAIM}mqtt:{word}"))
}

impl Session {
    /// The leg's first response has the session.
    pub fn open(
        &mut self,
        (link, legs): (&mut Link, &mut Legs),
        terms: SessionTerms,
        starts_anew: bool,
    ) -> Result<(), Error> {
        (self.id, self.expiry_ms) = (fastrand::u64(1..), terms.expiry_ms);
        self.will_bytes = terms.will.as_ref().map_or(0, |will| 512 + 2 * will.encoded_len());
        let open = OpenSession {
            connection: self.id,
            starts_anew,
            terms: Some(terms),
            ..Default::default()
        };
        let to = Subscribe {
            destination: queue_of(&link.client_id)?,
            session: Some(open.into()),
            ..Default::default()
        };
        let (kind, promise) =
            ((Role::Consumer(Purpose::Session), Source::Consume(None)), link.promise(Due::Nothing));
        self.leg = legs.open(link, kind, to, promise);
        Ok(())
    }

    pub fn is_lasting(&self) -> bool {
        self.expiry_ms > 0
    }

    pub fn has_will(&self) -> bool {
        self.will_bytes > 0
    }

    fn write(&mut self, key: u64, entry: impl FnOnce() -> Option<Entry>) {
        if self.is_lasting() {
            let value = entry().map_or(Bytes::new(), |it| it.encode_to_vec().into());
            self.unsent.entries.insert(key, value);
        }
    }

    pub fn set(&mut self, key: u64, kept: Kept) {
        let session = self.id;
        self.write(key, || Some(Entry { session, kept: Some(kept) }));
    }

    /// Keeps an entry only for the next connection to clear up.
    pub fn disown(&mut self, key: u64, kept: Kept) {
        self.write(key, || Some(Entry { session: 0, kept: Some(kept) }));
    }

    pub fn remove(&mut self, key: u64) {
        self.write(key, || None);
    }

    pub fn set_terms(&mut self, terms: SessionTerms) {
        self.unsent.terms = Some(terms);
    }

    fn has_unsent(&self) -> bool {
        !self.unsent.entries.is_empty() || self.unsent.terms.is_some()
    }

    pub fn mark(&self) -> Mark {
        Mark(self.sent + u64::from(self.has_unsent()))
    }

    pub fn has_stored(&self, Mark(mark): Mark) -> bool {
        mark <= self.stored
    }

    pub fn note_stored(&mut self) {
        self.stored += 1;
    }

    /// Sends the changes that have gathered. A connection's last ones do not wait.
    pub fn flush(&mut self, link: &Link, legs: &mut Legs, are_last: bool) {
        if self.has_unsent()
            && (are_last || self.sent < self.stored + MAX_UNSTORED)
            && let Some(leg) = self.leg.and_then(|leg| legs.get_mut(leg))
        {
            leg.change_session(std::mem::take(&mut self.unsent), link.promise(Due::Stored));
            self.sent += 1;
        }
    }

    /// Tells the home that the connection has ended.
    pub fn close(&mut self, link: &Link, legs: &mut Legs) {
        if let Some(leg) = self.leg.take() {
            let promise = link.promise(Due::Nothing);
            legs.close(leg, &promise, false);
            promise.end(Ok(()));
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.will_bytes + self.unsent.entries.len() * 128
    }
}

/// The entries that a home has kept. One that cannot be read belongs to no session.
pub fn read(entries: BTreeMap<u64, Bytes>) -> impl Iterator<Item = (u64, Entry)> {
    entries.into_iter().map(|(key, value)| (key, Entry::decode(value).unwrap_or_default()))
}
