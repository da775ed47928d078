//! Whom a client trusts, and how it proves who it is.

use std::{
    error::Error as StdError,
    fmt,
    fs::File,
    io::{self, Read},
    path::PathBuf,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures::Stream;
use rustls::{
    CertificateError,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::sync::watch;
use tonic::{
    body::Body,
    codegen::{
        Service,
        http::{HeaderValue, Request, header::AUTHORIZATION},
    },
    transport::{self, Certificate, ClientTlsConfig},
};

use crate::{
    Error, Reason,
    lock::lock,
    renewal::{self, AccessToken},
};

const REREAD_AFTER: Duration = Duration::from_millis(500);
const MAX_FILE_BYTES: u64 = 1 << 20;

/// What a client is given to get in. With none of it, it speaks plaintext.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    /// PEM certificates. They turn TLS on.
    pub ca: Option<Source>,
    /// The name to verify, in place of the host that is dialled.
    pub server_name: Option<String>,
    /// Sent with each call.
    pub token: Option<Source>,
}

/// Text that may be replaced while a client runs.
#[derive(Clone)]
pub enum Source {
    /// Read again as it is needed.
    File(PathBuf),
    /// The latest value. With no sender it is a constant.
    Watched(watch::Receiver<String>),
}

impl Source {
    pub(crate) fn fixed(text: String) -> Self {
        Self::Watched(watch::channel(text).1)
    }

    fn read(&self) -> io::Result<String> {
        match self {
            Self::File(path) => io::read_to_string(File::open(path)?.take(MAX_FILE_BYTES)),
            Self::Watched(text) => Ok(text.borrow().clone()),
        }
    }
}

/// Never shows the text, which may be a token.
impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "in {}", path.display()),
            Self::Watched(_) => f.write_str("that was given"),
        }
    }
}

/// The last good value of a source, so that a file which is being replaced does no harm.
#[derive(Debug)]
pub(crate) struct Latest<T> {
    source: Source,
    parse: fn(&str) -> Result<T, &'static str>,
    last: Mutex<(Instant, T)>,
}

impl<T: Clone> Latest<T> {
    fn new(
        what: &str,
        source: Source,
        parse: fn(&str) -> Result<T, &'static str>,
    ) -> Result<Self, Error> {
        let bad = |why: &dyn fmt::Display| invalid(format!("cannot use {what} {source:?}: {why}"));
        let value = parse(&source.read().map_err(|it| bad(&it))?).map_err(|it| bad(&it))?;
        Ok(Self { source, parse, last: Mutex::new((Instant::now(), value)) })
    }

    pub fn may_change(&self) -> bool {
        match &self.source {
            Source::File(_) => true,
            Source::Watched(text) => text.has_changed().is_ok(),
        }
    }

    pub fn get(&self) -> T {
        let (read_at, value) = &mut *lock(&self.last);
        if read_at.elapsed() >= REREAD_AFTER {
            *read_at = Instant::now();
            if let Ok(Ok(new)) = self.source.read().map(|text| (self.parse)(&text)) {
                *value = new;
            }
        }
        value.clone()
    }
}

fn parse_ca(pem: &str) -> Result<Certificate, &'static str> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    match all {
        Ok(all) if !all.is_empty() => Ok(Certificate::from_pem(pem)),
        _ => Err("it is not certificates in PEM"),
    }
}

fn parse_token(token: &str) -> Result<HeaderValue, &'static str> {
    let token = token.trim();
    let is_one_word = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    let header = HeaderValue::try_from(format!("Bearer {token}")).ok().filter(|_| is_one_word);
    let mut header = header.ok_or("it is not one word of ASCII")?;
    header.set_sensitive(true);
    Ok(header)
}

/// Credentials that have been read and checked.
#[derive(Debug)]
pub(crate) struct Keyring {
    ca: Option<Latest<Certificate>>,
    server_name: Option<String>,
    token: Option<Arc<AccessToken>>,
}

impl Keyring {
    pub fn new(Credentials { ca, server_name, token }: Credentials) -> Result<Self, Error> {
        if ca.is_none() && server_name.is_some() {
            return Err(invalid("a server name is for TLS, which needs a CA".into()));
        }
        let ca = ca.map(|ca| Latest::new("the CA", ca, parse_ca)).transpose()?;
        let token = token.map(|token| Latest::new("the token", token, parse_token)).transpose()?;
        Ok(Self { ca, server_name, token: token.map(AccessToken::new).map(Arc::new) })
    }

    /// How to dial `host` now; `None` is plaintext.
    pub fn tls(&self, host: &str) -> Result<Option<ClientTlsConfig>, Error> {
        let host = host.trim_matches(['[', ']']);
        let Some(ca) = &self.ca else {
            let is_local = host.parse().map_or(host == "localhost", |ip: std::net::IpAddr| {
                ip.is_loopback() || ip.is_unspecified()
            });
            return match self.token.is_some() && !is_local {
                true => Err(invalid(format!("a token goes to {host} only over TLS: give a CA"))),
                false => Ok(None),
            };
        };
        let name = self.server_name.as_deref().unwrap_or(host);
        Ok(Some(ClientTlsConfig::new().ca_certificate(ca.get()).domain_name(name)))
    }

    /// Whether a token that is refused now may have been replaced by the next attempt.
    pub fn renews_token(&self) -> bool {
        self.token.as_ref().is_some_and(|token| token.header.may_change())
    }

    pub fn sign(&self, transport: transport::Channel) -> Channel {
        Channel { transport, token: self.token.clone() }
    }
}

/// A connection whose calls carry the client's token.
#[derive(Clone, Debug)]
pub struct Channel {
    transport: transport::Channel,
    token: Option<Arc<AccessToken>>,
}

impl Channel {
    /// For a stream that is about to be opened: its requests, and among them one from `renewal`
    /// each time that the token is replaced.
    pub fn renewing<Q, S: Stream<Item = Q> + Unpin>(
        &self,
        requests: S,
        renewal: fn(String) -> Q,
    ) -> impl Stream<Item = Q> + use<Q, S> {
        renewal::interleave(self.token.as_ref(), requests, renewal)
    }
}

impl Service<Request<Body>> for Channel {
    type Response = <transport::Channel as Service<Request<Body>>>::Response;
    type Error = transport::Error;
    type Future = transport::channel::ResponseFuture;

    fn poll_ready(&mut self, cx: &mut Context) -> Poll<Result<(), Self::Error>> {
        self.transport.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        if let Some(token) = &self.token {
            request.headers_mut().insert(AUTHORIZATION, token.header.get());
        }
        self.transport.call(request)
    }
}

/// Why a server was not trusted, if that is what this error comes from.
pub(crate) fn distrust(error: &(dyn StdError + 'static)) -> Option<String> {
    let Some(error) = error.downcast_ref::<rustls::Error>() else {
        // The source of an `io::Error` skips the error that it wraps.
        let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        return distrust(wrapped.map(|it| it as _).or(error.source())?);
    };
    match error {
        rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => Some("its certificate is not from the CA given; is it another network's?".into()),
        rustls::Error::InvalidCertificate(fault) => Some(format!("bad certificate: {fault}")),
        rustls::Error::InvalidMessage(_) => Some("it does not speak TLS; give no CA".into()),
        _ => None,
    }
}

fn invalid(message: String) -> Error {
    Error::new(Reason::InvalidCredentials, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_token(token: &str) -> Result<Keyring, Error> {
        let token = Some(Source::fixed(token.into()));
        Keyring::new(Credentials { token, ..Credentials::default() })
    }

    #[test]
    fn a_token_leaves_this_machine_only_over_tls() {
        let keyring = with_token("secret\n").unwrap();
        for local in ["localhost", "127.0.0.1", "[::1]"] {
            assert!(keyring.tls(local).is_ok(), "{local}");
        }
        for remote in ["demo-spanmq", "10.0.0.1", "localhost.example"] {
            assert!(keyring.tls(remote).is_err_and(|it| it.message().contains("TLS")), "{remote}");
        }
    }

    #[test]
    fn a_token_is_never_shown() {
        assert!(!format!("{:?}", with_token("secret").unwrap()).contains("secret"));
        for bad in ["", "secret secret", "secret\u{e9}"] {
            let error = with_token(bad).unwrap_err();
            assert_eq!(error.reason(), Reason::InvalidCredentials);
            assert!(!error.message().contains("secret"));
        }
    }

    #[test]
    fn a_replaced_value_is_taken_unless_it_is_bad() {
        let (sender, token) = watch::channel("first".to_owned());
        let latest = Latest::new("the token", Source::Watched(token), parse_token).unwrap();
        for (text, header) in [("second", "Bearer second"), ("", "Bearer second")] {
            sender.send_replace(text.into());
            lock(&latest.last).0 -= REREAD_AFTER;
            assert_eq!(latest.get(), header);
        }
    }
}
