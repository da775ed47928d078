//! Picks the standby links that brokers keep connected, to route around a failure by themselves.

use std::collections::BTreeMap;

use petgraph::unionfind::UnionFind;

/// How many of its standby links each broker keeps. A hub has more, which others have picked.
const SPARES_EACH: usize = 3;

/// Which of `links` to keep. They come cheapest first, and `parents` is the tree over `brokers`.
///
/// The first round takes each link that guards against the loss of a bridge or a broker in a way
/// that no earlier one does. So whichever one dies, the spares rejoin all that `links` could.
pub fn choose(brokers: usize, parents: &BTreeMap<usize, usize>, links: &[[usize; 2]]) -> Vec<bool> {
    // A bridge is named by its end that is farther from the root.
    let to_root = |start| {
        let way = std::iter::successors(Some(start), |broker| parents.get(broker).copied());
        way.filter(|broker| parents.contains_key(broker)).collect::<Vec<_>>()
    };
    let ways: Vec<_> = (0..brokers).map(to_root).collect();
    // Bridges that lie on one loop: no single broker's loss parts them.
    let mut blocks = UnionFind::new(brokers);
    let joins_blocks = |[a, b]: &[usize; 2]| {
        let (a, b) = (&ways[*a], &ways[*b]);
        let shared = a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count();
        let mut between = a[..a.len() - shared].iter().chain(&b[..b.len() - shared]);
        let Some(first) = between.next() else { return false };
        between.filter(|bridge| blocks.union(*first, **bridge)).count() > 0
    };
    let mut chosen: Vec<_> = links.iter().map(joins_blocks).collect();

    let mut counts = vec![0; brokers];
    let taken = links.iter().zip(&chosen).filter(|(_, is_chosen)| **is_chosen);
    taken.flat_map(|(ends, _)| ends).for_each(|end| counts[*end] += 1);
    for (ends, is_chosen) in links.iter().zip(&mut chosen) {
        if !*is_chosen && ends.iter().any(|end| counts[*end] < SPARES_EACH) {
            *is_chosen = true;
            ends.iter().for_each(|end| counts[*end] += 1);
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many parts the brokers other than `dead` fall into.
    fn parts<'a>(
        brokers: usize,
        dead: usize,
        links: impl Iterator<Item = &'a [usize; 2]>,
    ) -> usize {
        let mut joined = UnionFind::new(brokers);
        brokers - links.filter(|it| !it.contains(&dead) && joined.union(it[0], it[1])).count()
    }

    #[test]
    fn the_one_dear_link_between_two_regions_is_kept() {
        let parents = (1..=10).map(|spoke| (spoke, 0)).collect();
        let pairs = (1..=10).flat_map(|a| (1..a).map(move |b| [a, b]));
        let links: Vec<_> = pairs.filter(|[a, b]| (*a <= 5) == (*b <= 5)).chain([[1, 6]]).collect();
        assert_eq!(choose(11, &parents, &links).last(), Some(&true));
    }

    #[test]
    fn the_spares_rejoin_all_that_every_link_would_whichever_broker_dies() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let brokers = rng.usize(2..24);
            let parents: BTreeMap<_, _> = (1..brokers).map(|it| (it, rng.usize(..it))).collect();
            let tree: Vec<_> = parents.iter().map(|(child, parent)| [*child, *parent]).collect();
            let pairs = (0..brokers).flat_map(|a| (0..a).map(move |b| [a, b]));
            let mut links: Vec<_> = pairs.filter(|pair| !tree.contains(pair)).collect();
            // The cheap links stay among neighbours by number, so three each would not be enough.
            rng.shuffle(&mut links);
            links.truncate(rng.usize(..=links.len()));
            links.sort_by_key(|[a, b]| a / 6 != b / 6);

            let chosen = choose(brokers, &parents, &links);
            let spares = || links.iter().zip(&chosen).filter(|it| *it.1).map(|it| it.0);
            assert!(spares().count() <= (SPARES_EACH + 1) * brokers, "seed {seed}");
            for dead in 0..brokers {
                let best = parts(brokers, dead, tree.iter().chain(&links));
                assert_eq!(parts(brokers, dead, tree.iter().chain(spares())), best, "seed {seed}");
            }
        }
    }
}
