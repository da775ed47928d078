//! The webhook's certificates, and when they change. No IO.
//!
//! The API server trusts the last, the current and the next certificate. So each is trusted for a
//! month before and after it is used, and replicas need not agree on the moment of a change. Each
//! has a CA of its own, whose key is not kept.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use k8s_openapi::ByteString;
use spanmq_control::pki::{self, Ca, PemPair};

const PERIOD: Duration = Duration::from_hours(30 * 24);

#[derive(Clone, Debug, PartialEq)]
pub struct Keyring {
    last_ca: String,
    current: Certificate,
    next: Certificate,
}

#[derive(Clone, Debug, PartialEq)]
struct Certificate {
    ca: String,
    pair: PemPair,
}

impl Certificate {
    fn new(names: &[String], now: SystemTime) -> Result<Self, pki::Error> {
        let ca = Ca::new(now, PERIOD * 3)?;
        Ok(Self { pair: ca.issue(names, now, PERIOD * 3)?, ca: ca.certificate().into() })
    }
}

impl Keyring {
    /// What a Secret holds. Whatever is missing or damaged is replaced by [`Keyring::renewed`].
    pub fn read(data: &BTreeMap<String, ByteString>) -> Self {
        let text = |key: String| {
            data.get(&key).and_then(|it| String::from_utf8(it.0.clone()).ok()).unwrap_or_default()
        };
        let issue = |name| Certificate {
            ca: text(format!("{name}-ca.crt")),
            pair: PemPair {
                certificate: text(format!("{name}.crt")),
                key: text(format!("{name}.key")),
            },
        };
        Self { last_ca: text("last-ca.crt".into()), current: issue("current"), next: issue("next") }
    }

    pub fn data(&self) -> BTreeMap<String, ByteString> {
        let entries = [
            ("last-ca.crt", &self.last_ca),
            ("current-ca.crt", &self.current.ca),
            ("current.crt", &self.current.pair.certificate),
            ("current.key", &self.current.pair.key),
            ("next-ca.crt", &self.next.ca),
            ("next.crt", &self.next.pair.certificate),
            ("next.key", &self.next.pair.key),
        ];
        entries.map(|(key, text)| (key.into(), ByteString(text.clone().into()))).into()
    }

    /// As it should be at `now`, for a server with these names.
    pub fn renewed(&self, names: &[String], now: SystemTime) -> Result<Self, pki::Error> {
        let lasts = |issue: &Certificate, time| issue.pair.is_valid(&issue.ca, names, now + time);
        let mut ring = self.clone();
        if lasts(&self.current, Duration::ZERO) && lasts(&self.next, PERIOD * 2) {
            return Ok(ring);
        }
        if lasts(&self.next, Duration::ZERO) {
            (ring.last_ca, ring.current) = (self.current.ca.clone(), self.next.clone());
        } else if !lasts(&self.current, Duration::ZERO) {
            (ring.last_ca, ring.current) = (String::new(), Certificate::new(names, now)?);
        }
        ring.next = Certificate::new(names, now)?;
        Ok(ring)
    }

    pub fn serving(&self) -> &PemPair {
        &self.current.pair
    }

    pub fn bundle(&self) -> String {
        let cas = [&self.last_ca, &self.current.ca, &self.next.ca];
        cas.into_iter().filter(|ca| pki::expiry(ca).is_ok()).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    const DAY: Duration = Duration::from_hours(24);

    fn day(number: u32) -> SystemTime {
        UNIX_EPOCH + DAY * (20_000 + number)
    }

    fn names() -> [String; 1] {
        ["operator.mq.svc".into()]
    }

    fn first() -> Keyring {
        Keyring::read(&BTreeMap::new()).renewed(&names(), day(0)).unwrap()
    }

    #[test]
    fn at_each_change_old_and_new_trust_each_other() {
        let (mut ring, mut changes) = (first(), 0);
        for now in (0..200).step_by(8).map(day) {
            let new = Keyring::read(&ring.data()).renewed(&names(), now).unwrap();
            assert!(new.serving().is_valid(&ring.bundle(), &names(), now));
            assert!(ring.serving().is_valid(&new.bundle(), &names(), now));
            assert_eq!(new == ring, new.serving() == ring.serving());
            changes += usize::from(new != ring);
            ring = new;
        }
        assert_eq!(changes, 6);
    }

    #[test]
    fn what_is_damaged_or_has_run_out_is_replaced() {
        let is_sound = |ring: Keyring, names: &[String], now| {
            let ring = ring.renewed(names, now).unwrap();
            ring.serving().is_valid(&ring.bundle(), names, now)
                && ring.renewed(names, now).unwrap() == ring
        };
        let ring = first();
        for key in ring.data().into_keys() {
            let mut data = ring.data();
            data.insert(key.clone(), ByteString(b"damaged".into()));
            assert!(is_sound(Keyring::read(&data), &names(), day(1)), "{key}");
        }
        assert!(is_sound(ring.clone(), &names(), day(1000)));
        assert!(is_sound(ring, &["renamed.mq.svc".into()], day(1)));
    }
}
