//! Whose a certificate is.

use std::fmt;

/// Nothing resolves under it, and no Service's name ends in it.
const SUFFIX: &str = ".spanmq.internal";

/// A broker, whose replicas all share it, or the operator as one network knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// `NAMESPACE/NAME`.
    pub network: String,
    /// `None` for the operator.
    pub broker: Option<String>,
}

impl Identity {
    pub fn broker(network: &str, name: &str) -> Self {
        Self { network: network.into(), broker: Some(name.into()) }
    }

    pub fn operator(network: &str) -> Self {
        Self { network: network.into(), broker: None }
    }

    /// As it stands in a certificate, and in the SNI of one who dials it.
    pub fn dns_name(&self) -> String {
        let (namespace, network) = self.network.split_once('/').unwrap_or_default();
        match &self.broker {
            Some(name) => format!("{name}.broker.{network}.{namespace}{SUFFIX}"),
            None => format!("operator.{network}.{namespace}{SUFFIX}"),
        }
    }

    pub fn from_dns_name(name: &str) -> Option<Self> {
        let labels: Vec<_> = name.strip_suffix(SUFFIX)?.split('.').collect();
        match labels[..] {
            [name, "broker", network, namespace] => {
                Some(Self::broker(&format!("{namespace}/{network}"), name))
            }
            ["operator", network, namespace] => {
                Some(Self::operator(&format!("{namespace}/{network}")))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.broker {
            Some(name) => write!(f, "broker {name} of {}", self.network),
            None => write!(f, "the operator of {}", self.network),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_choice_of_names_makes_one_identity_read_as_another() {
        let words = ["operator", "broker", "a"];
        let networks = words.iter().flat_map(|a| words.map(|b| format!("{a}/{b}")));
        for network in networks {
            let brokers = words.map(|name| Identity::broker(&network, name));
            for identity in brokers.into_iter().chain([Identity::operator(&network)]) {
                assert_eq!(Identity::from_dns_name(&identity.dns_name()), Some(identity));
            }
        }
        assert_eq!(Identity::from_dns_name("operator.demo.shop.svc"), None);
    }
}
