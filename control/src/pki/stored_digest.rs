//! A digest as it stands in a JSON file.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use spanmq_tls::Digest;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct StoredDigest(pub Digest);

impl From<StoredDigest> for String {
    fn from(digest: StoredDigest) -> Self {
        BASE64_STANDARD.encode(digest.0)
    }
}

impl TryFrom<String> for StoredDigest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let digest = BASE64_STANDARD.decode(text).ok().and_then(|it| it.try_into().ok());
        digest.map(Self).ok_or("it is not a digest in Base64")
    }
}
