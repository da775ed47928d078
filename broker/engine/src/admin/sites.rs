//! What `topology` and `trace` show of sites.

use std::time::Duration;

use spanmq_api::{
    internal::v1::{BridgeTraffic, Overview, PlannedSite},
    v1::{Hop, SiteInfo, SiteState},
};

use crate::plan::Wiring;

/// The plan's sites, with what the operator has said of them.
pub fn of(wiring: &Wiring, overview: Option<&Overview>) -> Vec<SiteInfo> {
    let info = |site: &PlannedSite| {
        let said = overview.and_then(|it| it.sites.iter().find(|it| it.name == site.name));
        let state = if site.is_removed { SiteState::Removed } else { SiteState::Unspecified };
        let planned =
            SiteInfo { name: site.name.clone(), state: state.into(), ..Default::default() };
        SiteInfo { is_leaf: !site.is_transit, ..said.cloned().unwrap_or(planned) }
    };
    wiring.plan().sites.iter().map(info).collect()
}

/// `None` unless the bridge is up, and has been measured.
pub fn round_trip<T: TryFrom<Duration>>(bridge: &BridgeTraffic) -> Option<T> {
    let is_known = bridge.up && bridge.round_trip_us > 0;
    Duration::from_micros(bridge.round_trip_us.into()).try_into().ok().filter(|_| is_known)
}

/// Gives this broker's crossings to and from other sites the round trips of their bridges.
pub fn add_round_trips<'a>(
    hops: &mut [Hop],
    wiring: &Wiring,
    bridges: impl Iterator<Item = &'a BridgeTraffic>,
) {
    for bridge in bridges {
        let peer = wiring.name(bridge.peer);
        if wiring.named(peer).is_some_and(|it| it.site != wiring.my_site()) {
            let crossings = hops.iter_mut().filter(|hop| hop.peer == peer);
            crossings.for_each(|hop| hop.round_trip = round_trip(bridge));
        }
    }
}
