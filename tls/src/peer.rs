//! Who is on a connection, and whether they may make a call.

use tonic::{Request, Status};

use crate::{Digest, Identity};

/// What a port knows of the other side of a connection.
#[derive(Clone, Debug)]
pub enum Peer {
    /// The port has no TLS, and takes everybody's word.
    Unchecked,
    Known(Identity),
    /// It has asked for the registrar of `network`, and has shown that it has this key.
    Site {
        network: String,
        key: Digest,
        is_member: bool,
    },
    /// With the reason to refuse it.
    Unidentified(String),
}

impl Peer {
    pub fn of<T>(request: &Request<T>) -> Self {
        let unknown = || Self::Unidentified("it is not known who is on this connection".into());
        request.extensions().get().cloned().unwrap_or_else(unknown)
    }

    /// An interceptor that lets in any broker of the network.
    pub fn admit_brokers(request: Request<()>) -> Result<Request<()>, Status> {
        Self::of(&request).check(|found| found.broker.is_some(), &"a broker").map(|()| request)
    }

    pub fn must_be(&self, claimed: &Identity) -> Result<(), Status> {
        self.check(|found| found == claimed, claimed)
    }

    /// Whether it is of the network and the site of `host`.
    pub fn must_be_beside(&self, host: &Identity) -> Result<(), Status> {
        let fits = |found: &Identity| (&found.network, &found.site) == (&host.network, &host.site);
        self.check(fits, &format_args!("a broker of {}", host.network))
    }

    fn check(
        &self,
        fits: impl Fn(&Identity) -> bool,
        wanted: &dyn std::fmt::Display,
    ) -> Result<(), Status> {
        match self {
            Self::Unidentified(why) => Err(Status::unauthenticated(why)),
            Self::Site { .. } => Err(Status::unauthenticated("a site's key is not a broker's")),
            Self::Known(found) if !fits(found) => Err(Status::permission_denied(format!(
                "the certificate is that of {found}, not of {wanted}"
            ))),
            Self::Known(_) | Self::Unchecked => Ok(()),
        }
    }
}
