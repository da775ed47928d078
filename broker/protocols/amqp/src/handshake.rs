//! From a client's first bytes to an open connection: the headers, SASL, and the `open` frames.

use std::time::Duration;

use spanmq_api::{
    Error, Reason,
    checks::{check_label, invalid},
};
use spanmq_front::session::{Identity, Pace};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    codec::{
        Binary, Encode, Map, Open, Performative, Raw, Symbol,
        descriptors::{CLOSE, OPEN, SASL_CHALLENGE, SASL_MECHANISMS, SASL_OUTCOME},
        replies::{AMQP_HEADER, SASL_HEADER, sasl_frame},
    },
    failure::{Failure, ILLEGAL_STATE, INVALID_FIELD},
    peer::{MAX_SESSIONS, MIN_FRAME_BYTES, Peer},
    protocol::{Due, Link, Promise},
    translator::Translator,
};

pub const MAX_FRAME_BYTES: usize = 256 << 10;
/// A client that asks for heart-beats, and is itself silent for this long, is gone. It is told half,
/// as the specification advises. Any other may be silent for as long as it handles its messages.
const MAX_SILENCE: Duration = Duration::from_secs(60);
const MIN_KEEP_ALIVE: Duration = Duration::from_millis(50);
const SOLE_CONNECTION: &str = "sole-connection-for-container";
/// How the client IDs begin that JMS clients make up, which are unique already.
const MADE_UP: &str = "ID:";

const SASL_OK: u8 = 0;
const SASL_REFUSED: u8 = 1;
const SASL_TRY_AGAIN: u8 = 4;

/// What a connection waits for.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Awaited {
    #[default]
    FirstHeader,
    SaslInit,
    SaslResponse,
    /// The check of a password, or of its lack.
    SaslLogin {
        has_password: bool,
    },
    SecondHeader,
    Open,
    /// For a client without SASL.
    Login,
    /// The claim to its container ID.
    Claim,
    /// It is open.
    Nothing,
}

#[derive(Default)]
pub struct Handshake {
    pub awaited: Awaited,
    /// The result of SASL. A refusal waits for the `open`, since SASL has no room for a reason.
    login: Option<Result<(), Error>>,
    pub pace: Option<Pace>,
}

impl Handshake {
    /// Any other version is answered with ours.
    pub fn header(&mut self, output: &mut Vec<u8>, header: &[u8]) -> Result<(), Failure> {
        if header == SASL_HEADER && self.awaited == Awaited::FirstHeader {
            output.extend(SASL_HEADER);
            sasl_frame(output, SASL_MECHANISMS, &["PLAIN", "ANONYMOUS"]);
            self.awaited = Awaited::SaslInit;
            return Ok(());
        }
        output.extend(AMQP_HEADER);
        let why = match header {
            AMQP_HEADER => {
                self.awaited = Awaited::Open;
                return Ok(());
            }
            [b'A', b'M', b'Q', b'P', 0, 0, 9, 1] | [b'A', b'M', b'Q', b'P', 1, 1, ..] => {
                "a client speaks AMQP 0-9-1 or another version before 1.0, as those of RabbitMQ do. \
                 That is another protocol than AMQP 1.0, which is spoken here: use a client for \
                 that, such as Qpid Proton, Qpid JMS or rhea".into()
            }
            _ => format!("a client's header is \"{}\", and only AMQP 1.0 is spoken here", header.escape_ascii()),
        };
        Err(invalid(why).into())
    }

    pub fn frame(&mut self, to: &mut Translator, frame: Performative) -> Result<(), Failure> {
        match (self.awaited, frame) {
            (Awaited::SaslInit, Performative::SaslInit { mechanism: "ANONYMOUS", .. }) => {
                self.log_in(&mut to.link, ("", ""));
            }
            (
                Awaited::SaslInit,
                Performative::SaslInit { mechanism: "PLAIN", response: None | Some([]) },
            ) => {
                sasl_frame(&mut to.peer.output, SASL_CHALLENGE, &Binary(&[]));
                self.awaited = Awaited::SaslResponse;
            }
            (
                Awaited::SaslInit,
                Performative::SaslInit { mechanism: "PLAIN", response: Some(plain) },
            )
            | (Awaited::SaslResponse, Performative::SaslResponse(plain)) => {
                let parts = str::from_utf8(plain)
                    .ok()
                    .and_then(|it| it.split_once('\0')?.1.split_once('\0'));
                let malformed = || invalid("an AMQP client's SASL PLAIN response is malformed");
                self.log_in(&mut to.link, parts.ok_or_else(malformed)?);
            }
            (Awaited::SaslInit, Performative::SaslInit { mechanism, .. }) => {
                let why =
                    format!("the SASL mechanism {mechanism:.40?} is neither PLAIN nor ANONYMOUS");
                return Err(Failure::breach(ILLEGAL_STATE, why));
            }
            (Awaited::Open, Performative::Open(open)) => self.open(to, &open)?,
            _ => return Err(Failure::breach(ILLEGAL_STATE, "the connection is not open")),
        }
        Ok(())
    }

    fn log_in(&mut self, link: &mut Link, (user, password): (&str, &str)) {
        link.log_in(user.into(), password.into(), link.promise(Due::Nothing));
        self.awaited = Awaited::SaslLogin { has_password: !password.is_empty() };
    }

    fn open(&mut self, to: &mut Translator, open: &Open) -> Result<(), Failure> {
        if (open.max_frame_bytes as usize) < MIN_FRAME_BYTES {
            let why = format!("its max-frame-size is below the least, which is {MIN_FRAME_BYTES}");
            return Err(Failure::breach(INVALID_FIELD, why));
        }
        to.peer.max_frame_bytes = open.max_frame_bytes as usize;
        to.peer.is_jms = open.desired.has_symbol(SOLE_CONNECTION);
        check_label("container ID", open.container).map_err(Failure::of_container)?;
        to.link.client_id = open.container.into();
        let idle =
            Some(Duration::from_millis(open.idle_timeout_ms.into())).filter(|it| !it.is_zero());
        let keep_alive = idle.map(|it| (it / 2).max(MIN_KEEP_ALIVE));
        self.pace = Some(Pace { max_silence: idle.map(|_| MAX_SILENCE), keep_alive });
        match self.login.take() {
            Some(login) => login.map(|()| self.claim(to)).map_err(Failure::from),
            None => {
                self.log_in(&mut to.link, ("", ""));
                self.awaited = Awaited::Login;
                Ok(())
            }
        }
    }

    pub fn identified(
        &mut self,
        to: &mut Translator,
        identity: Identity,
        promise: Promise,
    ) -> Result<(), Error> {
        promise.end(Ok(()));
        let login = to.link.let_in(identity);
        match (self.awaited, login) {
            (Awaited::SaslLogin { has_password: true }, Err(error))
                if error.reason() == Reason::Unauthenticated =>
            {
                return Err(error);
            }
            (Awaited::SaslLogin { .. }, login) => {
                sasl_frame(&mut to.peer.output, SASL_OUTCOME, &SASL_OK);
                (self.awaited, self.login) = (Awaited::SecondHeader, Some(login));
            }
            (_, login) => login.map(|()| self.claim(to))?,
        }
        Ok(())
    }

    /// [`Self::opened`] follows, once the promise has ended well.
    fn claim(&mut self, Translator { peer, link, links, .. }: &mut Translator) {
        let (promise, id) = (link.promise(Due::Open), &link.client_id);
        self.awaited = Awaited::Claim;
        if !peer.is_jms || id.is_empty() || id.starts_with(MADE_UP) {
            return promise.end(Ok(()));
        }
        // JMS has `noLocal` leave out what earlier connections of this client ID have sent, too.
        let account = link.access.caller.bearer.as_ref().map_or("", |it| &it.account);
        peer.sender = xxh3_64(format!("{account}\0{id}").as_bytes());
        let connection = format!("amqp:{:032x}", fastrand::u128(..));
        links.keepers.claim((link, &mut links.consumers.legs), &connection, promise);
    }

    pub fn opened(&mut self, peer: &mut Peer) {
        self.awaited = Awaited::Nothing;
        let properties: [&dyn Encode; _] = [
            &Symbol("product"),
            &"spanmq",
            &Symbol("version"),
            &env!("CARGO_PKG_VERSION"),
            &Symbol("queue-prefix"),
            &"queue://",
            &Symbol("topic-prefix"),
            &"topic://",
        ];
        write_open(peer, self.pace.and_then(|it| it.max_silence), &properties);
    }

    /// Tells the client why it is sent away, as far as the handshake has come.
    pub fn refuse(&self, peer: &mut Peer, failure: &Failure) {
        match self.awaited {
            Awaited::FirstHeader | Awaited::SecondHeader => return,
            Awaited::SaslInit | Awaited::SaslResponse | Awaited::SaslLogin { .. } => {
                let is_passing = failure.error.reason() == Reason::Unavailable;
                let code = if is_passing { SASL_TRY_AGAIN } else { SASL_REFUSED };
                return sasl_frame(&mut peer.output, SASL_OUTCOME, &code);
            }
            Awaited::Open | Awaited::Login | Awaited::Claim => {
                write_open(peer, None, &[&Symbol("amqp:connection-establishment-failed"), &true]);
            }
            Awaited::Nothing => {}
        }
        peer.frame(0, CLOSE, &[&Raw(&failure.encoded(peer.max_frame_bytes))]);
    }
}

fn write_open(peer: &mut Peer, max_silence: Option<Duration>, properties: &[&dyn Encode]) {
    let fields: [&dyn Encode; _] = [
        &"spanmq",
        &(),
        &(MAX_FRAME_BYTES as u32),
        &(MAX_SESSIONS - 1),
        &max_silence.map(|it| it.as_millis() as u32 / 2),
        &(),
        &(),
        &["ANONYMOUS-RELAY", "DELAYED_DELIVERY", "SHARED-SUBS", SOLE_CONNECTION],
        &(),
        &Map(properties),
    ];
    peer.frame(0, OPEN, &fields);
}
