//! Whom a client trusts, and how it proves who it is.

use std::{
    error::Error as StdError,
    io,
    sync::Arc,
    task::{Context, Poll},
};

use rustls::{
    CertificateError,
    pki_types::{CertificateDer, pem::PemObject},
};
use spanmq_api::{budget::Budget, limits::ALTERNATIVES_HEADER};
use tonic::{
    body::Body,
    codegen::{
        Service,
        http::{HeaderValue, Request, header::AUTHORIZATION},
    },
    transport::{self, Certificate, ClientTlsConfig},
};

use crate::{
    Error,
    renewal::AccessToken,
    source::{Reloaded, Source, invalid},
};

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
pub(crate) struct LoadedCredentials {
    ca: Option<Reloaded<Certificate>>,
    server_name: Option<String>,
    token: Option<Arc<AccessToken>>,
}

impl LoadedCredentials {
    pub fn new(Credentials { ca, server_name, token }: Credentials) -> Result<Self, Error> {
        if ca.is_none() && server_name.is_some() {
            return Err(invalid("a server name is for TLS, which needs a CA".into()));
        }
        let ca = ca.map(|ca| Reloaded::new("the CA", ca, parse_ca)).transpose()?;
        let token =
            token.map(|token| Reloaded::new("the token", token, parse_token)).transpose()?;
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

    pub fn authorize(&self, transport: transport::Channel) -> Channel {
        Channel { transport, token: self.token.clone(), has_alternatives: false, budget: None }
    }
}

/// A connection whose calls carry the client's token.
#[derive(Clone, Debug)]
pub struct Channel {
    transport: transport::Channel,
    pub(crate) token: Option<Arc<AccessToken>>,
    /// Lets a broker that is cut off send the call away.
    pub(crate) has_alternatives: bool,
    /// Bounds what its streams have read and their readers still hold.
    pub(crate) budget: Option<Budget>,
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
        if self.has_alternatives {
            request.headers_mut().insert(ALTERNATIVES_HEADER, HeaderValue::from_static("1"));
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

#[cfg(test)]
mod tests {
    use tokio::sync::watch;

    use super::*;
    use crate::{Reason, source::REREAD_AFTER};

    fn with_token(token: &str) -> Result<LoadedCredentials, Error> {
        let token = Some(Source::fixed(token.into()));
        LoadedCredentials::new(Credentials { token, ..Credentials::default() })
    }

    #[test]
    fn a_token_leaves_this_machine_only_over_tls() {
        let credentials = with_token("secret\n").unwrap();
        for local in ["localhost", "127.0.0.1", "[::1]"] {
            assert!(credentials.tls(local).is_ok(), "{local}");
        }
        for remote in ["demo-spanmq", "10.0.0.1", "localhost.example"] {
            assert!(
                credentials.tls(remote).is_err_and(|it| it.message().contains("TLS")),
                "{remote}"
            );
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
        let latest = Reloaded::new("the token", Source::Watched(token), parse_token).unwrap();
        for (text, header) in [("second", "Bearer second"), ("", "Bearer second")] {
            sender.send_replace(text.into());
            latest.last.lock().0 -= REREAD_AFTER;
            assert_eq!(latest.get(), header);
        }
    }
}
