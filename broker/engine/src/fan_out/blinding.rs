//! Keeps reply addresses from sites. Any account may publish to one, so to know it is to be able to
//! answer a request. A site is told only a hash, by which it knows a reply that passes there.

use std::borrow::Cow;

use spanmq_api::{
    Destination,
    internal::v1::{InterestUpdate, Lane, envelope::Body},
};
use spanmq_home::access::digest;

use crate::{network::Network, plan::BrokerId};

/// What a site's brokers file a destination's interests under. Each site has other hashes, so none
/// can subscribe at another with what it has been told.
pub fn key<'a>(site: &str, destination: &'a Destination) -> Cow<'a, Destination> {
    if site.is_empty() || !destination.is_private() {
        return Cow::Borrowed(destination);
    }
    let hashed = format!("topic:reply.{:032x}.{:032x}", digest(&[site, destination.as_str()]), 0);
    hashed.parse().map_or(Cow::Borrowed(destination), Cow::Owned)
}

fn address_in(pattern: &str) -> Option<Destination> {
    pattern
        .starts_with("topic:reply.")
        .then(|| pattern.parse().ok())?
        .filter(Destination::is_private)
}

/// Sends changes of interests. The brokers of other sites get copies of their own, if need be.
pub fn send(network: &mut Network, brokers: &[BrokerId], update: InterestUpdate) {
    let policy = network.wiring().policy();
    if !policy.has_sites() || update.changes.iter().all(|it| address_in(&it.pattern).is_none()) {
        return network.multicast(brokers, Lane::Control, Body::InterestUpdate(update), None);
    }
    let is_told = |broker: &BrokerId| ["", policy.site()].contains(&policy.site_of(*broker));
    let (told, others): (Vec<_>, Vec<_>) = brokers.iter().copied().partition(is_told);
    for broker in others {
        let (mut copy, site) = (update.clone(), network.wiring().policy().site_of(broker));
        for change in &mut copy.changes {
            if let Some(address) = address_in(&change.pattern) {
                change.pattern = key(site, &address).to_string();
                (change.is_blinded, change.account) = (true, String::new());
            }
        }
        network.send(broker, Lane::Control, Body::InterestUpdate(copy));
    }
    network.multicast(&told, Lane::Control, Body::InterestUpdate(update), None);
}
