//! Look-ups of sites in a plan. The first cluster is the site with the empty name.

use crate::internal::v1::{Plan, PlannedBroker, PlannedSite};

impl Plan {
    /// `None` for the first cluster.
    pub fn site(&self, name: &str) -> Option<&PlannedSite> {
        self.sites.iter().find(|site| site.name == name)
    }

    pub fn is_after(&self, other: &Self) -> bool {
        (self.epoch, self.revision) > (other.epoch, other.revision)
    }

    /// Whether no other site's traffic may pass through this one.
    pub fn is_leaf(&self, site: &str) -> bool {
        self.site(site).is_some_and(|site| !site.is_transit)
    }

    /// Whether the manifest no longer has this site.
    pub fn is_removed(&self, site: &str) -> bool {
        self.site(site).is_some_and(|site| site.is_removed)
    }

    pub fn brokers_at(&self, site: &str) -> impl Iterator<Item = &PlannedBroker> {
        self.brokers.iter().filter(move |broker| broker.site == site)
    }
}
