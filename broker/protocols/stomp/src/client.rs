//! The other end of a connection: what it has agreed to, and the frames that are its alone.

use std::time::Duration;

use futures::FutureExt;
use spanmq_api::{Error, Reason};
use spanmq_front::session::{Event, Leg, Pace};
use tokio::time::sleep;

use super::{
    codec::{Frame, Output, Version, quoted},
    names::Names,
    protocol::{Link, Stomp},
};

/// The shortest time between heart-beats.
const MIN_HEART_BEAT_MS: u32 = 100;
/// A client may be late by its own interval, and at least by this.
const MIN_GRACE: Duration = Duration::from_secs(2);
/// A client that connects again at once can overtake the news that its last connection has ended.
const MAX_CLAIMS: u32 = 20;
const CLAIM_AGAIN_AFTER: Duration = Duration::from_millis(100);

pub struct Client {
    pub output: Output,
    pub names: Names,
    /// Unique in the network.
    pub session: String,
    pub now_ms: u64,
    /// What its CONNECT has asked for.
    terms: Option<Terms>,
    refused_claims: u32,
    pub is_connected: bool,
    pub has_left: bool,
}

/// An interval is zero for no heart-beats.
#[derive(Clone, Copy)]
struct Terms {
    version: Version,
    our_interval_ms: u32,
    its_interval_ms: u32,
}

impl Client {
    pub fn new(now_ms: u64) -> Self {
        let (output, names, terms, refused_claims, is_connected, has_left) = Default::default();
        let session = format!("{:032x}", fastrand::u128(..));
        Self { output, names, session, now_ms, terms, refused_claims, is_connected, has_left }
    }

    /// Takes the terms of a CONNECT.
    pub fn negotiate(&mut self, connect: &Frame) -> Result<(), Error> {
        let version = connect.version().ok_or_else(|| {
            let accepted = quoted(connect.get("accept-version").unwrap_or_default());
            let message = format!("accept-version is {accepted}, and spanmq has 1.0, 1.1 and 1.2");
            Error::new(Reason::Unsupported, message)
        })?;
        let interval = |text: &str| {
            let ms = u32::try_from(text.trim().parse::<u64>().ok()?).unwrap_or(u32::MAX);
            Some(if ms == 0 || version == Version::V10 { 0 } else { ms.max(MIN_HEART_BEAT_MS) })
        };
        let both =
            |text: &str| text.split_once(',').and_then(|it| interval(it.0).zip(interval(it.1)));
        let (its_interval_ms, our_interval_ms) = connect
            .parse("heart-beat", "two numbers of milliseconds, such as 0,0", both)?
            .unwrap_or_default();
        self.terms = Some(Terms { version, our_interval_ms, its_interval_ms });
        Ok(())
    }

    /// Its `client-id` could not be claimed.
    pub fn claim_refused(&mut self, link: &mut Link, mut claim: Leg<Stomp>, error: Error) {
        if error.reason() != Reason::QueueInUse {
            return claim.end(Err(error));
        }
        self.refused_claims += 1;
        if let Some(promise) = claim.promise.take_if(|_| self.refused_claims < MAX_CLAIMS) {
            return link.start(sleep(CLAIM_AGAIN_AFTER).map(|()| Event::Own(promise)));
        }
        let message = format!("the client-id {:?} is in use by another connection", link.client_id);
        claim.end(Err(Error::new(Reason::QueueInUse, message)));
    }

    /// Lets it in.
    pub fn welcome(&mut self) {
        let Some(Terms { version, our_interval_ms, its_interval_ms }) = self.terms else { return };
        (self.output.frame("CONNECTED"))
            .plain("version", version.as_str())
            .plain("heart-beat", format_args!("{our_interval_ms},{its_interval_ms}"))
            .plain("session", &self.session)
            .plain("server", concat!("spanmq/", env!("CARGO_PKG_VERSION")))
            .end(&[]);
        (self.output.version, self.is_connected) = (version, true);
    }

    pub fn pace(&self) -> Option<Pace> {
        let terms = self.terms.filter(|_| self.is_connected)?;
        let interval = |ms: u32| (ms > 0).then(|| Duration::from_millis(ms.into()));
        Some(Pace {
            max_silence: interval(terms.its_interval_ms).map(|it| it + it.max(MIN_GRACE)),
            keep_alive: interval(terms.our_interval_ms).map(|it| it / 2),
        })
    }

    /// Its connection's last frame. `receipt` is that of the frame that has failed.
    pub fn refuse(&mut self, why: &Error, receipt: Option<&str>) {
        let message = format!("{}: {why}", why.reason().as_str());
        (self.output.frame("ERROR"))
            .header("message", &message)
            .optional("receipt-id", receipt)
            .optional("version", self.terms.is_none().then_some("1.0,1.1,1.2"))
            .plain("content-type", "text/plain")
            .plain("content-length", message.len())
            .end(message.as_bytes());
    }
}
