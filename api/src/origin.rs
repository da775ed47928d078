//! The origins of the web pages that may open a WebSocket.

/// In one list.
pub const MAX_ORIGINS: usize = 256;
pub const MAX_ORIGIN_BYTES: usize = 300;

/// An origin as a browser writes it: in lower case, and without its scheme's own port.
pub fn parse_origin(text: &str) -> Result<String, String> {
    let refusal = || {
        format!(
            "{text:?} is not an origin, which is SCHEME://HOST or SCHEME://HOST:PORT with no path \
             and no wildcard, such as https://shop.example.com"
        )
    };
    let lower = text.strip_suffix('/').unwrap_or(text).to_ascii_lowercase();
    let (scheme, authority) = lower.split_once("://").ok_or_else(refusal)?;
    let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
        Some((host, port)) => (host, Some(port)),
        None => (authority, None),
    };
    let is_word = |word: &str, marks: &str| {
        !word.is_empty() && word.chars().all(|it| it.is_ascii_alphanumeric() || marks.contains(it))
    };
    let is_host = match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => is_word(host, "-._"),
    };
    if !is_word(scheme, "+-.") || !is_host || text.len() > MAX_ORIGIN_BYTES {
        return Err(refusal());
    }
    match (scheme, port.map(|it| it.parse::<u16>().ok().filter(|_| is_word(it, "")))) {
        (_, Some(None | Some(0))) => Err(refusal()),
        (_, None) | ("http", Some(Some(80))) | ("https", Some(Some(443))) => {
            Ok(format!("{scheme}://{host}"))
        }
        (_, Some(Some(port))) => Ok(format!("{scheme}://{host}:{port}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_written_as_a_browser_would() {
        for (given, written) in [
            ("HTTPS://Shop.Example.com:443/", "https://shop.example.com"),
            ("http://localhost:443", "http://localhost:443"),
            ("http://[::1]", "http://[::1]"),
            ("http://[::1]:8080", "http://[::1]:8080"),
            ("capacitor://localhost", "capacitor://localhost"),
        ] {
            assert_eq!(parse_origin(given).as_deref(), Ok(written));
        }
    }

    #[test]
    fn anything_else_is_refused() {
        let bad = "* null a.com https://*.a.com https://a.com/b http://me@a http://a: http://a:0 \
                   http://a:+1 http://a:65536 http:// ://a http://a,b http://[a]";
        for text in bad.split(' ') {
            assert!(parse_origin(text).is_err(), "{text}");
        }
    }
}
