//! The tree that carries messages: the plan's, with spare links in place of bridges that are down.

use std::collections::BTreeMap;

use crate::internal::v1::{Link, Plan, PlannedLinks};

/// The worse of what a link's two ends say of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkHealth {
    Up,
    /// It works, but is used only where nothing else would.
    Recovering,
    Down,
}

impl Link {
    /// The end that is not `broker`, if `broker` is one.
    pub fn peer_of(&self, broker: u32) -> Option<u32> {
        (self.from == broker).then_some(self.to).or((self.to == broker).then_some(self.from))
    }
}

impl PlannedLinks {
    pub fn of(plan: &Plan) -> Self {
        let [bridges, spares, avoided] =
            [&plan.bridges, &plan.spares, &plan.avoided].map(Clone::clone);
        let (leaves, others): (Vec<_>, Vec<_>) =
            plan.brokers.iter().partition(|broker| plan.is_leaf(&broker.site));
        let mut leaves = Vec::from_iter(leaves.iter().map(|broker| broker.id));
        leaves.sort_unstable();
        let anchor = (others.iter().filter(|_| !leaves.is_empty()))
            .min_by_key(|it| (it.id != plan.default_home, !it.site.is_empty(), it.leaving))
            .map_or(0, |broker| broker.id);
        Self { epoch: plan.epoch, bridges, spares, avoided, leaves, anchor }
    }

    pub fn all(&self) -> impl Iterator<Item = &Link> {
        self.bridges.iter().chain(&self.spares).chain(&self.avoided)
    }

    /// The tree. All who have the same links and the same `health` get the same one.
    ///
    /// It keeps every bridge that is up, so only the paths that crossed a dead one change. A part
    /// that no working link reaches hangs on by a bridge that is down. No path leads through a
    /// leaf, which gives up a bridge only if that no longer leads to the anchor and a spare does.
    pub fn tree(&self, health: impl Fn(&Link) -> LinkHealth) -> Vec<Link> {
        let judged = |link: &Link, best: LinkHealth| (health(link).max(best), *link);
        let spares = self.spares.iter().map(|link| judged(link, LinkHealth::Up));
        let avoided = self.avoided.iter().map(|link| judged(link, LinkHealth::Recovering));
        let others = spares.chain(avoided).filter(|(health, _)| *health != LinkHealth::Down);
        let bridges = self.bridges.iter().map(|link| judged(link, LinkHealth::Up));
        let is_leaf = |broker: &u32| self.leaves.binary_search(broker).is_ok();
        let (mut outer, mut inner): (Vec<_>, Vec<_>) =
            bridges.chain(others).partition(|(_, link)| is_leaf(&link.from) || is_leaf(&link.to));

        // Kruskal's algorithm. The other brokers are all joined before any leaf is, if only by
        // bridges that are down, so no leaf can come between two of them.
        let (mut parts, mut tree) = (Parts::default(), Vec::new());
        inner.sort_by_key(|(health, _)| *health);
        let (working, down) = inner.split_at(inner.partition_point(|it| it.0 != LinkHealth::Down));
        tree.extend(working.iter().map(|(_, link)| *link).filter(|link| parts.join(link)));
        let is_astray = |end: &u32| !is_leaf(end) && parts.of(*end) != parts.of(self.anchor);
        outer.sort_by_cached_key(|(health, link)| {
            (*health == LinkHealth::Down, [link.from, link.to].iter().any(is_astray), *health)
        });
        let rest = down.iter().chain(&outer).map(|(_, link)| *link);
        tree.extend(rest.filter(|link| parts.join(link)));
        tree
    }
}

/// Sets of brokers that are joined. Each broker leads to the one that stands for its part.
#[derive(Default)]
struct Parts(BTreeMap<u32, u32>);

impl Parts {
    fn of(&self, mut broker: u32) -> u32 {
        while let Some(parent) = self.0.get(&broker) {
            broker = *parent;
        }
        broker
    }

    /// False if the link's ends were joined already.
    fn join(&mut self, link: &Link) -> bool {
        let (a, b) = (self.of(link.from), self.of(link.to));
        a != b && self.0.insert(a.max(b), a.min(b)).is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn links(text: &str) -> Vec<Link> {
        let end = |digit: u8| u32::from(digit - b'0');
        let link = |it: &str| Link { from: end(it.as_bytes()[0]), to: end(it.as_bytes()[1]) };
        text.split_whitespace().map(link).collect()
    }

    /// A star around 1.
    fn tree(down: &str, recovering: &str) -> Vec<Link> {
        let [bridges, spares, avoided] = ["21 31 41", "23 34", "24"].map(links);
        derive(PlannedLinks { bridges, spares, avoided, ..Default::default() }, down, recovering)
    }

    fn derive(planned: PlannedLinks, down: &str, recovering: &str) -> Vec<Link> {
        planned.tree(|link| match link {
            _ if links(down).contains(link) => LinkHealth::Down,
            _ if links(recovering).contains(link) => LinkHealth::Recovering,
            _ => LinkHealth::Up,
        })
    }

    #[test]
    fn only_a_bridge_that_is_down_is_replaced_and_by_the_first_spare_that_helps() {
        assert_eq!(tree("23", ""), links("21 31 41"));
        assert_eq!(tree("31", ""), links("21 41 23"));
        assert_eq!(tree("31 23", ""), links("21 41 34"));
    }

    #[test]
    fn a_leaf_joins_no_two_others_and_follows_the_anchor() {
        let (bridges, spares) = (links("21 32"), links("31"));
        let planned =
            PlannedLinks { bridges, spares, leaves: vec![3], anchor: 1, ..Default::default() };
        assert_eq!(derive(planned.clone(), "", ""), links("21 32"));
        assert_eq!(derive(planned.clone(), "21", ""), links("21 31"));
        assert_eq!(derive(planned, "21 31", ""), links("21 32"));
    }

    #[test]
    fn a_dead_broker_hangs_on_as_a_leaf() {
        assert_eq!(tree("21 31 41", ""), links("23 34 21"));
    }

    #[test]
    fn a_doubtful_link_is_better_than_none() {
        assert_eq!(tree("", "21"), links("31 41 23"));
        assert_eq!(tree("23", "21"), links("31 41 21"));
        assert_eq!(tree("21 23", ""), links("31 41 24"));
    }
}
