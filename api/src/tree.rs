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
        Self { epoch: plan.epoch, bridges, spares, avoided }
    }

    pub fn all(&self) -> impl Iterator<Item = &Link> {
        self.bridges.iter().chain(&self.spares).chain(&self.avoided)
    }

    /// The tree. All who have the same links and the same `health` get the same one.
    ///
    /// It keeps every bridge that is up, so only the paths that crossed a dead one change. A part
    /// that no working link reaches hangs on by a bridge that is down.
    pub fn tree(&self, health: impl Fn(&Link) -> LinkHealth) -> Vec<Link> {
        let judged = |link: &Link, best: LinkHealth| (health(link).max(best), *link);
        let spares = self.spares.iter().map(|link| judged(link, LinkHealth::Up));
        let avoided = self.avoided.iter().map(|link| judged(link, LinkHealth::Recovering));
        let others = spares.chain(avoided).filter(|(health, _)| *health != LinkHealth::Down);
        let bridges = self.bridges.iter().map(|link| judged(link, LinkHealth::Up));
        let mut ranked: Vec<_> = bridges.chain(others).collect();
        ranked.sort_by_key(|(health, _)| *health);

        // Kruskal's algorithm. Each broker leads to the one that stands for its part.
        let mut parents = BTreeMap::new();
        let joins_two_parts = |link: &Link| {
            let [a, b] = [link.from, link.to].map(|mut broker| {
                while let Some(parent) = parents.get(&broker) {
                    broker = *parent;
                }
                broker
            });
            a != b && parents.insert(a.max(b), a.min(b)).is_none()
        };
        ranked.into_iter().map(|(_, link)| link).filter(joins_two_parts).collect()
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
        PlannedLinks { epoch: 1, bridges, spares, avoided }.tree(|link| match link {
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
