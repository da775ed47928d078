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

    pub fn brokers_at(&self, site: &str) -> impl Iterator<Item = &PlannedBroker> {
        self.brokers.iter().filter(move |broker| broker.site == site)
    }
}
