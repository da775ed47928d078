//! Judges links by what the brokers have reported over time. It does no IO and reads no clock.
//!
//! A link counts as failed only if an attached broker reports it down. A broker that is merely
//! detached fails no link, so neither the operator's restart nor its loss moves a bridge.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use spanmq_api::internal::v1::Plan;

use super::{
    cut_off,
    history::{Assessment, Ends, History, LinkProblem},
};
use crate::{observed::Observed, plan::named_links};

/// How long a bridge may be down while nothing else has happened to its ends.
const DOWN_GRACE: Duration = Duration::from_secs(1);
/// How long a first dial, a restart or a failover may take.
const START_GRACE: Duration = Duration::from_secs(3);
/// A broker that keeps restarting earns no more than this.
const LONGEST_GRACE: Duration = Duration::from_secs(6);
/// For a broker that has never run, whose pod may wait for an image and a volume.
const FIRST_START_GRACE: Duration = Duration::from_secs(30);
/// A broker that takes no plan for this long is as good as detached.
const PLAN_GRACE: Duration = Duration::from_secs(1);
/// The same for a broker of a site, whose plans and reports have farther to go.
const SITE_PLAN_GRACE: Duration = Duration::from_secs(5);
/// A site that nobody hears for this long is away.
const SITE_GRACE: Duration = Duration::from_secs(10);
/// How long a bridge between two sites may be down. Brokers use their spares meanwhile. It is over
/// [`SITE_GRACE`], so that a site which goes away and comes back changes no plan.
const CROSSING_GRACE: Duration = Duration::from_secs(15);
/// How long brokers have to find a new operator, which moves no working bridge meanwhile.
const WARM_UP: Duration = Duration::from_secs(15);
/// How long a broker must look cut off. Brokers take a second to find a spare link.
const CUT_OFF_GRACE: Duration = Duration::from_secs(2);
/// How long a link must be up to be used again. It doubles with each failure.
const HOLD_DOWN: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(5))
    .with_max_delay(Duration::from_mins(5))
    .without_max_times();
const FAILURES_REMEMBERED: Duration = Duration::from_mins(15);

/// Tracks one network's brokers and links between plans. Losing this state forgets only how often
/// links have failed.
#[derive(Clone, Debug, Default)]
pub struct HealthTracker {
    started_at: Option<Instant>,
    is_warm: bool,
    brokers: BTreeMap<String, BrokerHealth>,
    /// The links that are dialled: the bridges, and those that are avoided.
    links: BTreeMap<Ends, LinkHealth>,
    /// How often each link has failed, and when it last did.
    failures: BTreeMap<Ends, (u32, Instant)>,
    /// Since when each broker has looked cut off.
    cut_off: BTreeMap<String, Instant>,
    /// Since when nobody has heard each site, and whether it counts as away yet.
    unheard: BTreeMap<String, (Instant, bool)>,
    next_deadline: Option<Instant>,
}

#[derive(Clone, Debug)]
struct BrokerHealth {
    /// Empty in the first cluster.
    site: String,
    /// The control stream of the broker's leader.
    stream: Option<u64>,
    /// When the broker last attached, detached, became responsive or changed its leader.
    changed_at: Instant,
    /// The older epoch that it reports, and since when.
    behind: Option<(u64, Instant)>,
    is_responsive: bool,
    has_run: bool,
    /// A responsive broker has a link to it up, if only a spare one.
    is_linked: bool,
    is_absent: bool,
}

#[derive(Clone, Debug)]
struct LinkHealth {
    is_bridge: bool,
    /// `None` while neither end is there to say.
    is_up: Option<bool>,
    since: Instant,
    has_been_up: bool,
    /// The link has been down for too long, and not up since.
    has_failed: bool,
}

/// The current time. It remembers the earliest future moment that it was asked about, which is when
/// the next assessment is due.
struct Clock {
    now: Instant,
    next: Option<Instant>,
}

impl Clock {
    fn has_reached(&mut self, moment: Instant) -> bool {
        if moment > self.now {
            self.next = Some(self.next.map_or(moment, |next| next.min(moment)));
        }
        moment <= self.now
    }
}

pub fn ends(a: &str, b: &str) -> Ends {
    (a.min(b).into(), a.max(b).into())
}

impl HealthTracker {
    /// Takes in what has been observed, and gives the history to plan from.
    pub fn history<'a>(
        &mut self,
        observed: &'a Observed,
        saved: Option<&'a Plan>,
        now: Instant,
    ) -> History<'a> {
        let (history, mut clock) = (History::of(observed, saved), Clock { now, next: None });
        let assessment = history.latest().map(|plan| self.assess(plan, observed, &mut clock));
        self.next_deadline = clock.next;
        History { assessment: assessment.unwrap_or_default(), ..history }
    }

    /// When the assessment may change even if nothing is reported.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    fn assess(&mut self, plan: &Plan, observed: &Observed, clock: &mut Clock) -> Assessment {
        self.failures.retain(|_, (_, at)| clock.now < *at + FAILURES_REMEMBERED);
        self.update_brokers(plan, observed, clock);
        self.update_sites(plan, observed, clock);
        self.update_links(plan, observed, clock);
        let has_detached = self.find_absent(clock);
        let cut_off = self.find_cut_off(plan, observed, clock);

        let started_at = *self.started_at.get_or_insert(clock.now);
        self.is_warm = self.is_warm
            || self
                .brokers
                .values()
                .all(|it| it.is_responsive || it.is_absent || !it.site.is_empty())
            || clock.has_reached(started_at + WARM_UP);

        let mut problem = |ends: &Ends, link: &LinkHealth| match (link.is_bridge, link.is_up) {
            (true, _) => link.has_failed.then_some(LinkProblem::Dead),
            (false, Some(true)) => {
                // A detached broker would not hear of the cheaper tree, and be cut off by it.
                let is_steady = clock.has_reached(link.since + self.hold_down(ends))
                    && !has_detached
                    && [&ends.0, &ends.1].iter().all(|end| self.brokers[*end].is_responsive);
                (!is_steady).then_some(LinkProblem::Recovering)
            }
            (false, _) => Some(LinkProblem::Dead),
        };
        let links = self.links.iter();
        let absent = self.brokers.iter().filter(|(_, broker)| broker.is_absent);
        Assessment {
            links: links
                .filter_map(|(ends, it)| Some((ends.clone(), problem(ends, it)?)))
                .collect(),
            absent: absent.map(|(name, _)| name.clone()).collect(),
            cut_off,
            is_unsure: !self.is_warm,
        }
    }

    fn find_cut_off(
        &mut self,
        plan: &Plan,
        observed: &Observed,
        clock: &mut Clock,
    ) -> BTreeSet<String> {
        let (before, now) = (std::mem::take(&mut self.cut_off), clock.now);
        let since = |name: &str| (name.to_owned(), before.get(name).copied().unwrap_or(now));
        self.cut_off = cut_off::find(plan, observed).into_iter().map(since).collect();
        let found = plan.brokers.iter().filter(|broker| match self.cut_off.get(&broker.name) {
            Some(since) => broker.cut_off || clock.has_reached(*since + CUT_OFF_GRACE),
            // An earlier operator's verdict stands until the brokers have been heard.
            None => broker.cut_off && !self.is_warm,
        });
        found.map(|broker| broker.name.clone()).collect()
    }

    fn hold_down(&self, ends: &Ends) -> Duration {
        let failures = self.failures.get(ends).map_or(0, |(count, _)| *count);
        HOLD_DOWN.build().take(failures as usize).last().unwrap_or_default()
    }

    fn update_brokers(&mut self, plan: &Plan, observed: &Observed, clock: &mut Clock) {
        let mut before = std::mem::take(&mut self.brokers);
        for broker in &plan.brokers {
            let (old, report) = (before.remove(&broker.name), observed.brokers.get(&broker.name));
            let behind = report.filter(|report| report.epoch < plan.epoch).map(|report| {
                let same =
                    old.as_ref().and_then(|old| old.behind).filter(|it| it.0 == report.epoch);
                same.unwrap_or((report.epoch, clock.now))
            });
            let grace = if broker.site.is_empty() { PLAN_GRACE } else { SITE_PLAN_GRACE };
            let is_responsive = report.is_some()
                && !behind.is_some_and(|(_, since)| clock.has_reached(since + grace));
            let stream = report.map(|report| report.stream);
            let unchanged = old
                .as_ref()
                .filter(|old| old.stream == stream && old.is_responsive >= is_responsive);
            let watch = BrokerHealth {
                site: broker.site.clone(),
                stream,
                changed_at: unchanged.map_or(clock.now, |old| old.changed_at),
                behind,
                is_responsive,
                has_run: broker.store.is_some(),
                is_linked: false,
                is_absent: old.is_some_and(|old| old.is_absent),
            };
            self.brokers.insert(broker.name.clone(), watch);
        }
        let heard = observed.brokers.iter();
        let heard =
            heard.filter(|(name, _)| self.brokers.get(*name).is_some_and(|it| it.is_responsive));
        let linked: BTreeSet<_> = heard.flat_map(|(_, report)| &report.bridges_up).collect();
        for broker in plan.brokers.iter().filter(|broker| linked.contains(&broker.id)) {
            self.brokers.entry(broker.name.clone()).and_modify(|it| it.is_linked = true);
        }
    }

    /// A site goes away and comes back as a whole, or the tree would be led through its other
    /// brokers in turn.
    fn update_sites(&mut self, plan: &Plan, observed: &Observed, clock: &mut Clock) {
        let (mut before, now) = (std::mem::take(&mut self.unheard), clock.now);
        let has_witness = self.brokers.values().any(|it| it.site.is_empty() && it.is_responsive);
        for site in plan.sites.iter().map(|site| &site.name) {
            let is_heard = plan.brokers_at(site).any(|broker| {
                let health = &self.brokers[&broker.name];
                health.is_responsive || health.is_linked || observed.is_reached(plan, broker)
            });
            let (since, was_away) = before.remove(site).unwrap_or((now, false));
            if !is_heard && (has_witness || was_away) {
                self.unheard.insert(site.clone(), (since, clock.has_reached(since + SITE_GRACE)));
            } else if was_away {
                let is_own =
                    |name: &String| self.brokers.get(name).is_some_and(|it| it.site == *site);
                let own = self.links.iter_mut().filter(|((a, b), _)| is_own(a) || is_own(b));
                for (_, link) in own.filter(|(_, link)| link.is_bridge) {
                    (link.since, link.has_failed) = (now, false);
                }
                for broker in self.brokers.values_mut().filter(|it| it.site == *site) {
                    (broker.is_absent, broker.changed_at) = (false, now);
                }
            }
        }
    }

    fn update_links(&mut self, plan: &Plan, observed: &Observed, clock: &mut Clock) {
        let ids: BTreeMap<&str, u32> = plan.brokers.iter().map(|it| (&*it.name, it.id)).collect();
        let bridges = named_links(plan, &plan.bridges).map(|pair| (pair, true));
        let avoided = named_links(plan, &plan.avoided).map(|pair| (pair, false));
        let mut before = std::mem::take(&mut self.links);
        for ((a, b), is_bridge) in avoided.chain(bridges) {
            let says = |end: &str, peer: &str| {
                let report = observed.brokers.get(end).filter(|_| self.brokers[end].is_responsive);
                report.map(|report| report.bridges_up.contains(&ids[peer]))
            };
            let is_up = says(a, b).into_iter().chain(says(b, a)).min();
            let (ends, now) = (ends(a, b), clock.now);
            let mut link = before.remove(&ends).unwrap_or_else(|| {
                // An earlier operator saw it fail.
                if !is_bridge {
                    self.failures.entry(ends.clone()).or_insert((1, now));
                }
                let has_failed = !is_bridge;
                LinkHealth { is_bridge, is_up, since: now, has_been_up: false, has_failed }
            });
            if link.is_up != is_up {
                link.since = now;
            }
            (link.is_bridge, link.is_up) = (is_bridge, is_up);
            if is_up == Some(true) {
                (link.has_been_up, link.has_failed) = (true, false);
            } else if is_up == Some(false)
                && !link.has_failed
                && clock.has_reached(link.deadline([&self.brokers[a], &self.brokers[b]]))
            {
                link.has_failed = true;
                if link.has_been_up {
                    let count = self.failures.get(&ends).map_or(0, |(count, _)| *count);
                    self.failures.insert(ends.clone(), (count.saturating_add(1), now));
                }
            }
            self.links.insert(ends, link);
        }
    }

    /// Marks the absent brokers. Returns whether any of the first cluster is linked to the others
    /// but not to the operator.
    fn find_absent(&mut self, clock: &mut Clock) -> bool {
        let mut has_detached = false;
        for (name, broker) in &mut self.brokers {
            let own = self.links.iter().filter(|((a, b), _)| a == name || b == name);
            let has = |test: fn(&LinkHealth) -> bool| own.clone().any(|(_, link)| test(link));
            let mut has_settled = || clock.has_reached(broker.changed_at + START_GRACE);
            broker.is_absent = if has(|link| link.is_up == Some(true))
                || broker.is_linked && !broker.is_responsive
            {
                has_detached |= !broker.is_responsive && broker.site.is_empty();
                false
            } else if self.unheard.get(&broker.site).is_some_and(|(_, is_away)| *is_away) {
                true
            } else if broker.is_responsive {
                // One that is back gets the time to dial its own bridges before others are tried.
                broker.is_absent && !has_settled()
            } else {
                broker.is_absent
                    || has(|link| link.has_failed)
                        && has(|link| link.is_bridge && link.is_up == Some(false))
                        && has_settled()
            };
        }
        has_detached
    }
}

impl LinkHealth {
    /// When a link that stays down has failed.
    fn deadline(&self, ends: [&BrokerHealth; 2]) -> Instant {
        if !self.has_been_up && ends.iter().any(|end| !end.has_run) {
            return self.since + FIRST_START_GRACE;
        }
        if ends[0].site != ends[1].site {
            return self.since + CROSSING_GRACE;
        }
        let own = self.since + if self.has_been_up { DOWN_GRACE } else { START_GRACE };
        let started = ends.into_iter().map(|end| end.changed_at + START_GRACE);
        started.fold(own, Instant::max).min(self.since + LONGEST_GRACE)
    }
}
