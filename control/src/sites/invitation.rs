//! An invitation, and its form as one line of text.

use std::fmt;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use prost::Message;
use spanmq_api::internal::v1;
use spanmq_tls::{Digest, sha256};

use crate::manifest::is_dns_label;

/// The digit is the format's number.
const PREFIX: &str = "spanmq-invitation-1.";
const ANY_PREFIX: &str = "spanmq-invitation-";
/// Shows a slip in copying. It is the secret that keeps a forger out.
const CHECKSUM_BYTES: usize = 6;
/// Far more than the longest.
pub const MAX_INVITATION_BYTES: u64 = 64 << 10;

#[derive(Clone, PartialEq)]
pub struct Invitation {
    /// `NAMESPACE/NAME`.
    pub network: String,
    pub site: String,
    pub(crate) gateways: Vec<String>,
    pub(crate) ca: Digest,
    pub(crate) secret: Vec<u8>,
}

/// None of these quotes the text, which may be a secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadInvitation {
    #[error("it is empty: save what `spanmq invite SITE` prints")]
    Empty,
    #[error("it is not an invitation, which is one line that starts with {PREFIX:?}")]
    Other,
    #[error(
        "it is for `kubectl apply` in a cluster: for a machine, run `spanmq invite` without -o"
    )]
    Objects,
    #[error("a later release of spanmq made this invitation: upgrade this one")]
    Newer,
    #[error("the invitation has been altered, or cut short: copy it again")]
    Altered,
}

impl Invitation {
    /// Takes it as an editor or a mail program has left it: in UTF-16, in quotes, or wrapped.
    pub fn read(bytes: &[u8]) -> Result<Self, BadInvitation> {
        let text: String = encoding_rs::UTF_8.decode(bytes).0.split_whitespace().collect();
        let text = text.trim_matches(['"', '\'']);
        let Some(encoded) = text.strip_prefix(PREFIX) else {
            return Err(match text {
                "" => BadInvitation::Empty,
                _ if text.starts_with(ANY_PREFIX) => BadInvitation::Newer,
                _ if text.contains("apiVersion:") => BadInvitation::Objects,
                _ => BadInvitation::Other,
            });
        };
        Self::decode(encoded).ok_or(BadInvitation::Altered)
    }

    fn decode(encoded: &str) -> Option<Self> {
        let bytes = BASE64.decode(encoded).ok()?;
        let (message, checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
        let v1::Invitation { network, site, gateways, ca_sha256, secret } =
            v1::Invitation::decode(message)
                .ok()
                .filter(|_| sha256(message).starts_with(checksum))?;
        let (namespace, name) = network.split_once('/')?;
        let is_sound = [namespace, name, &site].into_iter().all(is_dns_label);
        let (ca, secret) = (ca_sha256.as_ref().try_into().ok()?, secret.into());
        is_sound.then_some(Self { network, site, gateways, ca, secret })
    }

    pub fn to_line(&self) -> String {
        let Self { network, site, gateways, ca, secret } = self.clone();
        let (ca_sha256, secret) = (ca.to_vec().into(), secret.into());
        let mut bytes =
            v1::Invitation { network, site, gateways, ca_sha256, secret }.encode_to_vec();
        bytes.extend_from_slice(&sha256(&bytes)[..CHECKSUM_BYTES]);
        format!("{PREFIX}{}", BASE64.encode(bytes))
    }

    /// Stands for it where it must not be kept.
    pub(crate) fn digest(&self) -> Digest {
        sha256(self.to_line().as_bytes())
    }
}

impl fmt::Debug for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "an invitation for site {} of {}", self.site, self.network)
    }
}
