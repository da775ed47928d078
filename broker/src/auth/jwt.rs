//! Reads a ServiceAccount token. No error quotes more of one than a short claim.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use serde::{Deserialize, de::DeserializeOwned};
use spanmq_api::{Error, Reason, internal::v1::TokenKey};
use spanmq_home::access::Account;

/// How far the API server's clock may be ahead.
const SKEW_SECONDS: f64 = 60.0;
const MAX_QUOTED_BYTES: usize = 120;

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
}

#[derive(Deserialize)]
struct Claims {
    aud: Option<Audience>,
    exp: Option<f64>,
    nbf: Option<f64>,
    sub: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Audience {
    One(String),
    Many(Vec<String>),
}

/// A token whose claims would do, if it is genuine.
pub struct Jwt<'a> {
    pub account: Account,
    /// In seconds since the Unix epoch.
    pub expires: f64,
    header: Header,
    signed: &'a str,
    signature: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Signature {
    Good,
    Bad,
    /// Only the cluster can tell.
    UnknownKey,
}

pub fn unauthenticated(message: String) -> Error {
    Error::new(Reason::Unauthenticated, message)
}

fn json<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(part).ok()?).ok()
}

fn split(token: &str) -> Option<(Header, Claims, &str, Vec<u8>)> {
    let (signed, signature) = token.rsplit_once('.')?;
    let (header, claims) = signed.split_once('.')?;
    Some((json(header)?, json(claims)?, signed, URL_SAFE_NO_PAD.decode(signature).ok()?))
}

fn quoted(claim: &str) -> String {
    format!("{:?}", &claim[..claim.floor_char_boundary(MAX_QUOTED_BYTES)])
}

impl<'a> Jwt<'a> {
    pub fn read(token: &'a str, audience: &str, now: f64) -> Result<Self, Error> {
        let refuse = |why: &str| unauthenticated(format!("the token {why}"));
        let (header, claims, signed, signature) =
            split(token).ok_or_else(|| refuse("is malformed: it is not a signed JWT"))?;
        if !["RS", "ES", "PS", "Ed"].iter().any(|family| header.alg.starts_with(family)) {
            let algorithm = quoted(&header.alg);
            return Err(refuse(&format!(
                "has no public-key signature: its algorithm is {algorithm}"
            )));
        }
        let audiences = match claims.aud {
            Some(Audience::One(one)) => vec![one],
            Some(Audience::Many(many)) => many,
            None => Vec::new(),
        };
        if !audiences.iter().any(|it| it == audience) {
            let other = quoted(&audiences.join(", "));
            return Err(refuse(&format!("is for the audience {other}, not {audience:?}")));
        }
        let expires = claims.exp.ok_or_else(|| refuse("has no expiry"))?;
        if expires <= now {
            return Err(refuse(&format!(
                "expired {:.0} s ago",
                (now - expires).min(u32::MAX.into())
            )));
        }
        if claims.nbf.is_some_and(|start| start > now + SKEW_SECONDS) {
            return Err(refuse("is not valid yet: check the clocks"));
        }
        let subject = claims.sub.unwrap_or_default();
        let account = Account::of_subject(&subject).ok_or_else(|| {
            refuse(&format!("is not a ServiceAccount's: its subject is {}", quoted(&subject)))
        })?;
        Ok(Self { account, expires, header, signed, signature })
    }

    pub fn verify(&self, keys: &[TokenKey]) -> Signature {
        let named = || keys.iter().filter(|key| self.header.kid.as_ref() == Some(&key.id));
        match named().next() {
            Some(_) if named().any(|key| self.is_signed_by(key)) => Signature::Good,
            Some(_) => Signature::Bad,
            None if self.header.kid.is_none() && keys.iter().any(|key| self.is_signed_by(key)) => {
                Signature::Good
            }
            None => Signature::UnknownKey,
        }
    }

    /// The key says which algorithm it is for, and the token only has to agree.
    fn is_signed_by(&self, key: &TokenKey) -> bool {
        let (message, signature) = (self.signed.as_bytes(), &self.signature[..]);
        let on_curve = |curve| UnparsedPublicKey::new(curve, &key.point).verify(message, signature);
        let verified = match key.algorithm.as_str() {
            algorithm if algorithm != self.header.alg => return false,
            "RS256" => RsaPublicKeyComponents { n: &key.modulus, e: &key.exponent }.verify(
                &signature::RSA_PKCS1_2048_8192_SHA256,
                message,
                signature,
            ),
            "ES256" => on_curve(&signature::ECDSA_P256_SHA256_FIXED),
            "ES384" => on_curve(&signature::ECDSA_P384_SHA384_FIXED),
            _ => return false,
        };
        verified.is_ok()
    }
}
