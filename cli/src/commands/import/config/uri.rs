//! ActiveMQ's URIs. Only their hosts and ports are kept, since the rest may hold a password.

use std::{fmt, net::IpAddr};

const MAX_DEPTH: usize = 4;
/// Those that carry OpenWire, each perhaps with more after a `+`.
const TRANSPORTS: [&str; 6] = ["tcp", "ssl", "nio", "auto", "http", "https"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// In lower case.
    pub host: String,
    pub port: u16,
}

#[derive(Debug, PartialEq)]
pub enum Peer {
    /// One address, or those of a master and its slaves.
    Broker(Vec<Address>),
    /// Whoever announces itself in this multicast group.
    Group(String),
}

impl Address {
    pub fn parse(uri: &str) -> Option<Self> {
        let (scheme, rest) = uri.split_once("://")?;
        let transport = scheme.split('+').next()?.to_lowercase();
        let authority = rest.split(['/', '?']).next()?.rsplit('@').next()?;
        let (host, port) = authority.rsplit_once(':')?;
        let host = host.trim_matches(['[', ']']).to_lowercase();
        let is_host = host.chars().all(|it| it.is_alphanumeric() || ".-_:".contains(it));
        let is_valid = is_host && !host.is_empty() && TRANSPORTS.contains(&&*transport);
        port.parse().ok().filter(|_| is_valid).map(|port| Self { host, port })
    }

    /// Whether it means another machine on each machine.
    pub fn is_local(&self) -> bool {
        let ip = self.host.parse::<IpAddr>();
        self.host == "localhost" || ip.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
    }

    /// The first word of a host's name, or all of an IP address.
    pub fn short_host(&self) -> &str {
        match self.host.parse::<IpAddr>() {
            Ok(_) => &self.host,
            Err(_) => self.host.split('.').next().unwrap_or(&self.host),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// What a `networkConnector` dials. `None` stands for each part that is not understood.
pub fn peers(uri: &str) -> Vec<Option<Peer>> {
    peers_within(uri, MAX_DEPTH)
}

fn peers_within(uri: &str, depth: usize) -> Vec<Option<Peer>> {
    let (scheme, rest) = uri.trim().split_once(':').unwrap_or_default();
    let rest = rest.trim_start_matches('/').trim_start();
    match &*scheme.to_lowercase() {
        "static" | "failover" | "fanout" if depth > 0 => {
            parts(rest).into_iter().flat_map(|part| peers_within(part, depth - 1)).collect()
        }
        "masterslave" => {
            let addresses = parts(rest).into_iter().map(Address::parse).collect::<Option<_>>();
            vec![addresses.map(Peer::Broker)]
        }
        "multicast" => {
            let (address, options) = rest.split_once('?').unwrap_or((rest, ""));
            let group = options.split('&').find_map(|option| option.strip_prefix("group="));
            vec![Some(Peer::Group(format!("{address} {}", group.unwrap_or("default"))))]
        }
        _ => vec![Address::parse(uri.trim()).map(|address| Peer::Broker(vec![address]))],
    }
}

/// The items of `(a,b(c,d))?options`, or of `a,b`. There is at least one.
fn parts(list: &str) -> Vec<&str> {
    let inner = list.strip_prefix('(').and_then(|it| it.rsplit_once(')')).map_or(list, |it| it.0);
    let mut depth = 0;
    let is_between = |letter| {
        depth += i32::from(letter == '(') - i32::from(letter == ')');
        letter == ',' && depth == 0
    };
    inner.trim_end_matches([',', ' ']).split(is_between).map(str::trim).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(uri: &str) -> String {
        let shown = |peer| match peer {
            Some(Peer::Broker(all)) => Vec::from_iter(all.iter().map(Address::to_string)).join("+"),
            Some(Peer::Group(group)) => group,
            None => "?".into(),
        };
        Vec::from_iter(peers(uri).into_iter().map(shown)).join(", ")
    }

    #[test]
    fn every_form_gives_its_hosts_and_nothing_else() {
        for (uri, expected) in [
            (
                "static:(tcp://A:1?x=y, nio+ssl://me:secret@b:2,)?useExponentialBackOff=false",
                "a:1, b:2",
            ),
            (
                "static://(failover:(tcp://a:1,tcp://[::1]:2)?randomize=false,ssl://c:3)",
                "a:1, ::1:2, c:3",
            ),
            ("static:tcp://a:1,tcp://b:2/localhost:9", "a:1, b:2"),
            ("masterslave:(tcp://a:1,tcp://b:1)", "a:1+b:1"),
            ("multicast://default?group=blue", "default blue"),
            ("static:(tcp://a:1?password=x,y,vm://b,tcp://c)", "a:1, ?, ?, ?"),
            ("static:static:static:static:static:tcp://a:1", "?"),
            ("masterslave:()", "?"),
        ] {
            assert_eq!(read(uri), expected, "{uri}");
        }
    }
}
