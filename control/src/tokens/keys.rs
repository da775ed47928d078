//! Reads a JSON Web Key Set.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use prost::Message;
use serde::Deserialize;
use serde_json::Value;
use spanmq_api::internal::v1::TokenKey;

const MAX_KEYS: usize = 64;
const MAX_KEY_BYTES: usize = 2 << 10;

#[derive(Deserialize)]
struct Set {
    keys: Vec<Value>,
}

/// The keys that brokers can use, in an order that does not depend on the set's. Tokens that
/// were signed with the others are reviewed.
pub fn read_keys(jwks: &[u8]) -> serde_json::Result<Vec<TokenKey>> {
    let set: Set = serde_json::from_slice(jwks)?;
    let mut keys: Vec<_> = set.keys.iter().filter_map(read_key).collect();
    keys.retain(|key| key.encoded_len() <= MAX_KEY_BYTES);
    keys.sort_by_cached_key(Message::encode_to_vec);
    keys.dedup();
    keys.truncate(MAX_KEYS);
    Ok(keys)
}

fn read_key(jwk: &Value) -> Option<TokenKey> {
    let text = |field: &str| jwk[field].as_str();
    let bytes = |field| URL_SAFE_NO_PAD.decode(text(field)?.trim_end_matches('=')).ok();
    let number = |field| Some(bytes(field)?.into_iter().skip_while(|it| *it == 0).collect());
    let mut key = TokenKey { id: text("kid").unwrap_or_default().into(), ..TokenKey::default() };
    let algorithm = match (text("kty")?, text("crv")) {
        ("RSA", _) => "RS256",
        ("EC", Some("P-256")) => "ES256",
        ("EC", Some("P-384")) => "ES384",
        _ => return None,
    };
    match algorithm {
        "RS256" => (key.modulus, key.exponent) = (number("n")?, number("e")?),
        _ => key.point = [vec![4], bytes("x")?, bytes("y")?].concat().into(),
    }
    let is_for = |field, wanted| text(field).is_none_or(|it| it == wanted);
    (is_for("use", "sig") && is_for("alg", algorithm))
        .then(|| TokenKey { algorithm: algorithm.into(), ..key })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_usable_keys_are_kept_whatever_their_order() {
        let mut given = vec![
            json!({"kty": "RSA", "kid": "r", "use": "sig", "alg": "RS256", "n": "AAEC", "e": "AQAB"}),
            json!({"kty": "EC", "kid": "e", "crv": "P-256", "x": "AQ", "y": "Ag"}),
            json!({"kty": "EC", "kid": "521", "crv": "P-521", "x": "AQ", "y": "Ag"}),
            json!({"kty": "RSA", "kid": "pss", "alg": "PS256", "n": "AQ", "e": "AQAB"}),
            json!({"kty": "RSA", "kid": "enc", "use": "enc", "n": "AQ", "e": "AQAB"}),
            json!({"kty": "oct", "k": "AQ"}),
            json!(7),
        ];
        let read =
            |keys: &[Value]| read_keys(json!({"keys": keys}).to_string().as_bytes()).unwrap();
        let keys = read(&given);
        let [curve, rsa] = &keys[..] else { panic!("{keys:?}") };
        assert_eq!((&*curve.algorithm, &curve.point[..]), ("ES256", &[4, 1, 2][..]));
        assert_eq!((&*rsa.id, &rsa.modulus[..]), ("r", &[1, 2][..]));
        given.reverse();
        assert_eq!(read(&given), keys);
        assert!(read_keys(b"{}").is_err());
    }
}
