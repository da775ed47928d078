//! Keeps a status small. Every watcher gets all of it with each change.

use serde_json::json;

use super::network::Status;

const MAX_BYTES: usize = 250 << 10;

/// A name for `status.omitted`, and how to leave that out.
type Detail = (&'static str, fn(&mut Status));

/// From the least needed.
const DETAILS: [Detail; 8] = [
    ("standby links", |it| it.links.retain(|link| !link.stands_by())),
    ("homes", |it| it.brokers.values_mut().for_each(|broker| broker.homes.clear())),
    ("replicas of brokers that have all in step", |it| {
        let whole = it.brokers.values_mut().filter(|it| it.replicas.iter().all(|it| it.in_step));
        whole.for_each(|broker| broker.replicas.clear());
    }),
    ("counters", |it| it.brokers.values_mut().for_each(|broker| broker.counters = None)),
    ("replicas", |it| it.brokers.values_mut().for_each(|broker| broker.replicas.clear())),
    ("moves and links after the first 100", |it| {
        (it.moves.truncate(100), it.links.truncate(100)).0
    }),
    ("problems and versions of sites", |it| {
        it.sites.values_mut().for_each(|site| (site.problem, site.version) = Default::default());
    }),
    ("nodes", |it| it.brokers.values_mut().for_each(|broker| broker.place.node = None)),
];

impl Status {
    pub fn fit(&mut self) {
        for (name, leave_out) in DETAILS {
            if json!(self).to_string().len() <= MAX_BYTES {
                return;
            }
            leave_out(self);
            self.omitted.push(name.into());
        }
    }
}
