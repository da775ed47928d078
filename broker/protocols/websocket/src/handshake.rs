//! The HTTP request that opens a WebSocket, and who may make it.

use base64::{Engine, engine::general_purpose::STANDARD};
use httparse::{EMPTY_HEADER, Header, Request, Status};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use spanmq_api::{Error, MAX_ORIGIN_BYTES, Reason, parse_origin};

/// With room for a browser's cookies.
pub const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// From RFC 6455.
const KEY_SUFFIX: &str = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
/// In the order of preference. A client needs one of its own back, but its first bytes choose.
const SUBPROTOCOLS: [&str; 11] = [
    "v12.stomp",
    "v11.stomp",
    "v10.stomp",
    "stomp",
    "amqp",
    "AMQPWSB10",
    "mqtt",
    "mqttv5",
    "mqttv3.1.1",
    "mqttv3.1",
    "binary",
];
/// A browser sends these with a WebSocket's request, and a page cannot stop it.
const BROWSER_HEADERS: [&str; 4] = ["user-agent", "accept-language", "cache-control", "pragma"];

#[derive(Debug)]
pub struct Refusal {
    /// HTTP's status, and any header that it needs.
    status: &'static str,
    pub error: Error,
}

impl Refusal {
    fn bad(why: impl Into<String>) -> Self {
        Self { status: "400 Bad Request", error: Error::new(Reason::InvalidRequest, why.into()) }
    }

    fn unsupported(why: impl Into<String>) -> Self {
        let status = "426 Upgrade Required\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13";
        Self { status, error: Error::new(Reason::Unsupported, why.into()) }
    }

    pub fn response(&self) -> String {
        let body = format!("{}: {}\n", self.error.reason().as_str(), self.error);
        format!(
            "HTTP/1.1 {}\r\nConnection: close\r\nContent-Type: text/plain; charset=utf-8\r\n\
             X-Content-Type-Options: nosniff\r\nContent-Length: {}\r\n\r\n{body}",
            self.status,
            body.len()
        )
    }
}

/// A client's text, for an error.
fn quoted(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(MAX_ORIGIN_BYTES)])
}

struct Headers<'a>(&'a [Header<'a>]);

impl Headers<'_> {
    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        let named = self.0.iter().filter(move |it| it.name.eq_ignore_ascii_case(name));
        named.map(|it| str::from_utf8(it.value).unwrap_or("\u{fffd}"))
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    fn words(&self, name: &str) -> impl Iterator<Item = &str> {
        self.all(name).flat_map(|it| it.split(',')).map(str::trim).filter(|it| !it.is_empty())
    }

    fn has_word(&self, name: &str, word: &str) -> bool {
        self.words(name).any(|it| it.eq_ignore_ascii_case(word))
    }

    /// Libraries such as paho give the address that they dial as their origin. So does a page whose
    /// name has been bound to our address, but only a browser can have sent that.
    fn is_from_library(&self, origin: &str) -> bool {
        let (Some((scheme, _)), Some(host)) = (origin.split_once("://"), self.get("host")) else {
            return false;
        };
        parse_origin(&format!("{scheme}://{host}")).is_ok_and(|it| parse_origin(origin) == Ok(it))
            && BROWSER_HEADERS.iter().all(|name| self.get(name).is_none())
    }
}

/// The response that opens a WebSocket, or `None` until the whole request has come.
pub fn answer(read: &[u8], lists_origin: &dyn Fn(&str) -> bool) -> Result<Option<String>, Refusal> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    let malformed = |why| Refusal::bad(format!("an HTTP request is malformed: {why}"));
    let Status::Complete(bytes) = request.parse(read).map_err(malformed)? else {
        let too_large = || format!("an HTTP request has at most {MAX_REQUEST_BYTES} bytes");
        return if read.len() < MAX_REQUEST_BYTES {
            Ok(None)
        } else {
            Err(Refusal::bad(too_large()))
        };
    };
    let headers = Headers(request.headers);
    if request.method != Some("GET") || !headers.has_word("upgrade", "websocket") {
        return Err(Refusal::unsupported(
            "a client's first bytes look like HTTP/1, which this port speaks only to open a \
             WebSocket; gRPC needs HTTP/2",
        ));
    }
    if headers.get("sec-websocket-version") != Some("13") {
        return Err(Refusal::unsupported("a WebSocket needs Sec-WebSocket-Version: 13"));
    }
    let key =
        headers.get("sec-websocket-key").filter(|_| headers.has_word("connection", "upgrade"));
    let key = key.ok_or_else(|| {
        Refusal::bad("a WebSocket needs Connection: Upgrade and a Sec-WebSocket-Key")
    })?;
    if bytes < read.len() {
        return Err(Refusal::bad("a WebSocket's client must wait for the answer to its request"));
    }
    let is_listed = |origin| parse_origin(origin).is_ok_and(|it| lists_origin(&it));
    if let Some(origin) =
        headers.all("origin").find(|it| !is_listed(it) && !headers.is_from_library(it))
    {
        let message = format!(
            "a web page of the origin {} may not open a WebSocket: list it in access.origins of the \
             manifest, or for a sidecar in the annotation spanmq.io/origins or in --origins",
            quoted(origin)
        );
        let error = Error::new(Reason::PermissionDenied, message);
        return Err(Refusal { status: "403 Forbidden", error });
    }
    let accept = digest(&SHA1_FOR_LEGACY_USE_ONLY, [key, KEY_SUFFIX].concat().as_bytes());
    Ok(Some(format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Accept: {}\r\n{}\r\n",
        STANDARD.encode(accept),
        subprotocol_line(&headers)?
    )))
}

/// Empty for a client that asks for none.
fn subprotocol_line(headers: &Headers) -> Result<String, Refusal> {
    let offered = || headers.words("sec-websocket-protocol");
    match (SUBPROTOCOLS.iter().find(|ours| offered().any(|it| it == **ours)), offered().next()) {
        (Some(chosen), _) => Ok(format!("Sec-WebSocket-Protocol: {chosen}\r\n")),
        (None, None) => Ok(String::new()),
        (None, Some(first)) => Err(Refusal::bad(format!(
            "a WebSocket asks for the subprotocol {}, and spanmq has {}",
            quoted(first),
            SUBPROTOCOLS.join(", ")
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The response to a request with these headers too. One origin is listed.
    fn response(more: &str) -> String {
        let request = format!(
            "GET /any HTTP/1.1\r\nHost: mq:7400\r\nUpgrade: WebSocket\r\nConnection: keep-alive, Upgrade\r\n\
             Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n{more}\r\n"
        );
        let answer = answer(request.as_bytes(), &|it| it == "https://shop.example.com");
        answer.map_or_else(|it| it.response(), Option::unwrap)
    }

    #[test]
    fn a_page_gets_in_only_if_its_origin_is_listed() {
        for (headers, status) in [
            ("", "101"),
            ("Origin: https://shop.example.com\r\nUser-Agent: Mozilla\r\n", "101"),
            ("Origin: http://mq:7400\r\n", "101"),
            ("Origin: http://mq:7400\r\nUser-Agent: Mozilla\r\n", "403"),
            ("Origin: http://mq:7400\r\nPragma: no-cache\r\n", "403"),
            ("Origin: http://mq:7401\r\n", "403"),
            ("Origin: http://shop.example.com\r\n", "403"),
            ("Origin: https://shop.example.com:444\r\n", "403"),
            ("Origin: https://shop.example.com.test\r\n", "403"),
            ("Origin: https://shop.example.com\r\nOrigin: https://other.test\r\n", "403"),
            ("Origin: null\r\n", "403"),
            ("Origin:\r\n", "403"),
        ] {
            assert_eq!(&response(headers)[9..12], status, "{headers}");
        }
    }

    #[test]
    fn the_response_has_the_key_s_digest_and_one_of_the_subprotocols() {
        let offering = |names| response(&format!("Sec-WebSocket-Protocol: {names}\r\n"));
        assert!(response("").ends_with("Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n"));
        assert!(offering("v10.stomp, v12.stomp").ends_with("Protocol: v12.stomp\r\n\r\n"));
        assert!(offering("binary,AMQPWSB10,amqp").ends_with("Protocol: amqp\r\n\r\n"));
        assert!(offering("chat").starts_with("HTTP/1.1 400"));
    }
}
