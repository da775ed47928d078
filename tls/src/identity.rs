//! Whose a certificate is, and whom a caller asks for.

use std::fmt;

/// Nothing resolves under it, and no Service's name ends in it.
pub const NAME_SUFFIX: &str = ".spanmq.internal";

/// A broker, whose replicas all share it, or who hands out a network's plans in one place: the
/// operator in the first cluster, and the agent at a site.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    /// `NAMESPACE/NAME`.
    pub network: String,
    /// `None` for the operator or an agent.
    pub broker: Option<String>,
    /// `None` in the first cluster.
    pub site: Option<Membership>,
}

/// One machine's or cluster's time as a site. Whoever replaces it has another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Membership {
    pub site: String,
    pub member: u64,
}

impl Identity {
    pub fn broker(network: &str, name: &str) -> Self {
        Self { broker: Some(name.into()), ..Self::operator(network) }
    }

    pub fn operator(network: &str) -> Self {
        Self { network: network.into(), broker: None, site: None }
    }

    pub fn at(self, site: Option<Membership>) -> Self {
        Self { site, ..self }
    }

    /// As it stands in a certificate, and in the SNI of one who dials it.
    pub fn dns_name(&self) -> String {
        let role = self.broker.as_ref().map_or("operator".into(), |name| format!("{name}.broker"));
        match &self.site {
            Some(Membership { site, member }) => {
                name_in(&self.network, &format!("{role}.{member:016x}.{site}"))
            }
            None => name_in(&self.network, &role),
        }
    }

    pub fn from_dns_name(name: &str) -> Option<Self> {
        let (network, labels) = split_name(name)?;
        let (identity, place) = match labels[..] {
            [name, "broker"] | [name, "broker", _, _] => {
                (Self::broker(&network, name), &labels[2..])
            }
            ["operator"] | ["operator", _, _] => (Self::operator(&network), &labels[1..]),
            _ => return None,
        };
        let [member, site] = place else { return Some(identity) };
        let member = u64::from_str_radix(member, 16).ok()?;
        Some(identity.at(Some(Membership { site: site.to_string(), member })))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.broker, &self.site) {
            (Some(name), _) => write!(f, "broker {name} of {}", self.network)?,
            (None, Some(_)) => write!(f, "the agent of {}", self.network)?,
            (None, None) => write!(f, "the operator of {}", self.network)?,
        }
        let at = |it: &Membership| write!(f, " at site {} (member {:016x})", it.site, it.member);
        self.site.as_ref().map_or(Ok(()), at)
    }
}

/// Whom a caller names in its SNI.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Asked {
    Party(Identity),
    /// The operator, as sites know it: by a certificate from the CA that `ca` stands for.
    Registrar {
        network: String,
        ca: u64,
    },
}

impl Asked {
    pub fn from_dns_name(name: &str) -> Option<Self> {
        let (network, labels) = split_name(name)?;
        match labels[..] {
            [ca, "sites"] => {
                Some(Self::Registrar { network, ca: u64::from_str_radix(ca, 16).ok()? })
            }
            _ => Identity::from_dns_name(name).map(Self::Party),
        }
    }

    pub fn dns_name(&self) -> String {
        match self {
            Self::Party(identity) => identity.dns_name(),
            Self::Registrar { network, ca } => name_in(network, &format!("{ca:016x}.sites")),
        }
    }

    pub fn network(&self) -> &str {
        match self {
            Self::Party(Identity { network, .. }) | Self::Registrar { network, .. } => network,
        }
    }
}

/// The name in the certificate that the operator shows to sites.
pub fn registrar_name(network: &str) -> String {
    name_in(network, "sites")
}

fn name_in(network: &str, labels: &str) -> String {
    let (namespace, network) = network.split_once('/').unwrap_or_default();
    format!("{labels}.{network}.{namespace}{NAME_SUFFIX}")
}

/// The network that a name is in, and the labels before that.
fn split_name(name: &str) -> Option<(String, Vec<&str>)> {
    let mut labels: Vec<_> = name.strip_suffix(NAME_SUFFIX)?.split('.').collect();
    let (namespace, network) = (labels.pop()?, labels.pop()?);
    Some((format!("{namespace}/{network}"), labels))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_choice_of_names_makes_one_identity_read_as_another() {
        let words = ["operator", "broker", "sites", "a"];
        let networks = words.iter().flat_map(|a| words.map(|b| format!("{a}/{b}")));
        let sites = words.map(|site| Some(Membership { site: site.into(), member: 0xa }));
        for network in networks {
            let brokers = words.map(|name| Identity::broker(&network, name));
            for party in brokers.into_iter().chain([Identity::operator(&network)]) {
                for site in sites.iter().chain([&None]) {
                    let asked = Asked::Party(party.clone().at(site.clone()));
                    assert_eq!(Asked::from_dns_name(&asked.dns_name()), Some(asked));
                }
            }
            assert_eq!(Identity::from_dns_name(&registrar_name(&network)), None);
            let asked = Asked::Registrar { network, ca: 7 };
            assert_eq!(Asked::from_dns_name(&asked.dns_name()), Some(asked));
        }
        assert_eq!(Identity::from_dns_name("operator.demo.shop.svc"), None);
    }
}
