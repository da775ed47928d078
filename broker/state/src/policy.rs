//! What the plan says about homes and destinations.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use spanmq_api::{
    Destination, Kind, Partition, Pattern,
    internal::{
        Counts, Homes, PatternIndex, Spread,
        v1::{HomeMap, Move, PartitionRule, Plan, PlannedBroker, Rule, WhenFull},
    },
    limits::{DEFAULT_MAX_BODY_BYTES, MAX_BODY_BYTES},
};

use crate::{access::Access, retention_rules::RetentionRules};

const DEFAULT_DEAD_LETTER: &str = "queue:dlq.{name}";
/// The dead-letter queue of a destination whose name is too long to go into its rule's.
const LAST_DEAD_LETTER: &str = "queue:dlq";
/// How long a temporary queue waits for its consumer to come back.
const TEMPORARY_MS: u64 = 60_000;

/// The part of a plan that homes and relays go by.
#[derive(Clone, Debug)]
pub struct Policy {
    pub me: u32,
    /// This broker's. Empty in the first cluster.
    site: Arc<str>,
    /// Of the brokers that are not in the first cluster.
    sites: Arc<BTreeMap<u32, Site>>,
    names: BTreeMap<u32, String>,
    pub epoch: u64,
    /// Every broker that the network has ever had has a lower number.
    next_broker_id: u32,
    /// The latest change of homes that can no longer be called off.
    pub homes: Arc<HomeChange>,
    /// A change of homes that is being prepared.
    pub next: Option<Arc<HomeChange>>,
    /// The counts of partitions that the manifest asks for, as rules and read.
    wanted: Arc<(Vec<PartitionRule>, Counts)>,
    /// Brokers whose loss has been accepted.
    pub forgotten: BTreeSet<u32>,
    pub is_leaving: bool,
    pub is_closing: bool,
    /// Its site has been removed, so it has no bridge to pass anything on by.
    pub is_shut_out: bool,
    /// The brokers of sites that have never run.
    pub unstarted: BTreeSet<u32>,
    rules: Arc<[Rule]>,
    /// The number of each rule, under its pattern.
    rule_index: Arc<PatternIndex<usize>>,
    pub retention: Arc<RetentionRules>,
    pub max_body_bytes: usize,
    /// The outbox's limit, if this broker stores and forwards.
    pub outbox_bytes: Option<u64>,
    /// Unset lets anybody do anything.
    pub access: Option<Arc<Access>>,
}

#[derive(Debug)]
struct Site {
    name: String,
    is_leaf: bool,
    is_removed: bool,
    is_broker_closing: bool,
}

/// A [`Move`] with its patterns read.
#[derive(Debug)]
pub struct HomeChange {
    /// As the plan, or another home, gave it.
    pub said: Move,
    pub from: Homes,
    pub to: Homes,
}

impl HomeChange {
    fn new(said: Move) -> Arc<Self> {
        let (from, to) = (Homes::new(said.from.as_ref()), Homes::new(said.to.as_ref()));
        Self { said, from, to }.into()
    }

    pub fn spread(&self, pattern: &Pattern) -> Spread {
        let from = if self.said.from.is_some() { &self.from } else { &self.to };
        from.spread(&self.to, pattern)
    }
}

/// What the rules say about one destination.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub max_bytes: u64,
    pub when_full: WhenFull,
    pub drops_expired: bool,
    pub max_deliveries: u32,
    pub ack_timeout_ms: u64,
    pub dedup_window_ms: u64,
    delay_ms: u64,
    multiplier: f64,
    max_delay_ms: u64,
}

impl Settings {
    pub fn backoff_ms(&self, failures: u32) -> u64 {
        let factor = self.multiplier.max(1.0).powf(failures.saturating_sub(1).into());
        ((self.delay_ms as f64 * factor) as u64).min(self.max_delay_ms)
    }
}

/// Some of the rules, in their order.
struct Rules<'a> {
    all: &'a [Rule],
    numbers: Vec<usize>,
}

impl<'a> Rules<'a> {
    /// A setting, from the first rule that has it.
    fn first<T>(&self, field: impl Fn(&'a Rule) -> Option<T>) -> Option<T> {
        self.numbers.iter().find_map(|number| field(&self.all[*number]))
    }

    /// A partition has an equal share of its queue's limit.
    fn settings(&self, partition: Option<Partition>) -> Settings {
        let when_full = self.first(|rule| rule.when_full).and_then(|n| n.try_into().ok());
        let share = |bytes: u64| partition.map_or(bytes, |it| (bytes / u64::from(it.count)).max(1));
        Settings {
            max_bytes: self.first(|rule| rule.max_bytes).map_or(u64::MAX, share),
            when_full: when_full.unwrap_or(WhenFull::Block),
            drops_expired: self.first(|rule| rule.drops_expired).unwrap_or(false),
            max_deliveries: self.first(|rule| rule.max_deliveries).unwrap_or(10),
            ack_timeout_ms: self.first(|rule| rule.ack_timeout_ms).unwrap_or(1_800_000).max(1),
            dedup_window_ms: self.first(|rule| rule.dedup_window_ms).unwrap_or(600_000),
            delay_ms: self.first(|rule| rule.redelivery_delay_ms).unwrap_or(1_000),
            multiplier: self.first(|rule| rule.redelivery_multiplier).unwrap_or(2.0),
            max_delay_ms: self.first(|rule| rule.redelivery_max_delay_ms).unwrap_or(300_000),
        }
    }
}

impl Policy {
    /// For a plan that has been checked: a rule with a bad pattern is left out.
    pub fn new(plan: &Plan, me: u32) -> Self {
        let rules = plan.rules.iter().filter_map(|r| Some((r.pattern.parse().ok()?, r.clone())));
        let (patterns, rules): (Vec<Pattern>, Vec<_>) = rules.unzip();
        let mine = plan.brokers.iter().find(|broker| broker.id == me);
        let outbox = mine.and_then(|broker| broker.store_and_forward);
        let (generation, moving) = (plan.homes_generation, plan.moving.as_ref());
        let at_rest = || Move { generation, to: Some(HomeMap::of(plan)), ..Move::default() };
        let switching = moving.filter(|it| it.generation == generation).cloned();
        let wanted = plan.wanted_partitions();
        let counts = Counts::new(&wanted);
        let at_site = |broker: &PlannedBroker| {
            let site = plan.site(&broker.site).filter(|it| !it.is_removed);
            let (is_leaf, is_removed) = (site.is_none_or(|it| !it.is_transit), site.is_none());
            (
                broker.id,
                Site {
                    name: broker.site.clone(),
                    is_leaf,
                    is_removed,
                    is_broker_closing: broker.closing,
                },
            )
        };
        let sites = plan.brokers.iter().filter(|it| !it.site.is_empty()).map(at_site).collect();
        Self {
            me,
            sites: Arc::new(sites),
            site: mine.map_or("", |broker| &broker.site).into(),
            wanted: Arc::new((wanted, counts)),
            names: plan.brokers.iter().map(|broker| (broker.id, broker.name.clone())).collect(),
            epoch: plan.epoch,
            next_broker_id: plan.next_broker_id,
            homes: HomeChange::new(switching.unwrap_or_else(at_rest)),
            next: moving.filter(|it| it.generation > generation).cloned().map(HomeChange::new),
            forgotten: plan.brokers.iter().filter(|it| it.forgotten).map(|it| it.id).collect(),
            is_leaving: mine.is_some_and(|broker| broker.leaving),
            is_closing: mine.is_some_and(|broker| broker.closing),
            is_shut_out: mine.is_some_and(|broker| plan.is_removed(&broker.site)),
            unstarted: (plan.brokers.iter())
                .filter(|it| !it.site.is_empty() && it.store.is_none())
                .map(|it| it.id)
                .collect(),
            retention: RetentionRules::new(patterns.iter().zip(&rules)).into(),
            rules: rules.into(),
            rule_index: Arc::new(patterns.iter().collect()),
            max_body_bytes: match plan.max_body_bytes {
                0 => DEFAULT_MAX_BODY_BYTES,
                bytes => bytes.min(MAX_BODY_BYTES as u64) as usize,
            },
            outbox_bytes: outbox.map(|outbox| outbox.max_bytes.unwrap_or(u64::MAX)),
            access: plan.access.as_ref().map(|access| Access::new(access, &plan.sites).into()),
        }
    }

    pub fn site(&self) -> &str {
        &self.site
    }

    pub fn has_sites(&self) -> bool {
        !self.sites.is_empty()
    }

    /// Empty in the first cluster.
    pub fn site_of(&self, broker: u32) -> &str {
        self.sites.get(&broker).map_or("", |site| &site.name)
    }

    /// A broker's site, if that is a leaf.
    pub fn leaf_site_of(&self, broker: u32) -> Option<&str> {
        self.sites.get(&broker).filter(|site| site.is_leaf).map(|site| site.name.as_str())
    }

    /// Whether a broker at a site is to pass on its resend records.
    pub fn is_closing_at_site(&self, broker: u32) -> bool {
        self.sites.get(&broker).is_some_and(|site| site.is_broker_closing)
    }

    /// Whether two brokers are of different sites, one of which has been removed.
    pub fn shuts_out(&self, a: u32, b: u32) -> bool {
        let is_removed = |broker| self.sites.get(&broker).is_some_and(|site| site.is_removed);
        (is_removed(a) || is_removed(b)) && self.site_of(a) != self.site_of(b)
    }

    pub fn generation(&self) -> u64 {
        self.homes.said.generation
    }

    /// Goes by a change of homes that the plan does not have yet, if it is newer.
    pub fn learn(&mut self, change: &Move) {
        if change.generation > self.generation() {
            self.homes = HomeChange::new(change.clone());
            self.next.take_if(|next| next.said.generation <= change.generation);
        }
    }

    /// Whether a broker may be the home of something that `filter` matches, or of anything.
    pub fn may_be_home(&self, broker: u32, filter: Option<&Pattern>) -> bool {
        filter.map_or_else(|| self.all_homes(), |filter| self.homes_of(filter)).contains(&broker)
    }

    /// The brokers that are the home of anything.
    pub fn all_homes(&self) -> BTreeSet<u32> {
        self.homes.said.to.iter().flat_map(HomeMap::brokers).collect()
    }

    pub fn has_ever_had(&self, broker: u32) -> bool {
        (1..self.next_broker_id).contains(&broker)
    }

    pub fn brokers(&self) -> impl ExactSizeIterator<Item = u32> {
        self.names.keys().copied()
    }

    pub fn contains(&self, broker: u32) -> bool {
        self.names.contains_key(&broker)
    }

    pub fn name(&self, broker: u32) -> &str {
        self.names.get(&broker).map_or("unknown", String::as_str)
    }

    /// The rules that match all of a name or a pattern.
    fn rules_for<'a>(&self, kind: Kind, words: impl Iterator<Item = &'a str> + Clone) -> Rules<'_> {
        let mut numbers = Vec::new();
        self.rule_index.for_each_cover(kind, words, |number| numbers.push(*number));
        numbers.sort_unstable();
        Rules { all: &self.rules, numbers }
    }

    fn rules_of(&self, destination: &Destination) -> Rules<'_> {
        self.rules_for(destination.kind(), destination.name().split('.'))
    }

    pub fn home_of(&self, destination: &Destination) -> u32 {
        self.homes.to.home_of(destination)
    }

    /// How many partitions a destination has. A plain one has 1.
    pub fn partitions(&self, destination: &Destination) -> u32 {
        self.homes.to.counts.of(destination)
    }

    /// Whether a pattern is the name of a partitioned queue, and not of one of its partitions.
    pub fn is_partitioned(&self, pattern: &Pattern) -> bool {
        pattern.literal().is_some_and(|it| it.partition().is_none() && self.partitions(it) > 1)
    }

    /// Whether messages are stored under this name, by the counts that are in force.
    pub fn is_current(&self, destination: &Destination) -> bool {
        self.homes.to.is_current(destination)
    }

    /// The names that a destination's messages are stored under, each with its home.
    pub fn parts_of(&self, destination: &Destination) -> Vec<(Destination, u32)> {
        self.homes.to.parts_of(destination)
    }

    /// The counts of partitions that the manifest asks for, unless they are in force.
    pub fn wanted_counts(&self) -> Option<&Counts> {
        let in_force = self.homes.said.to.as_ref().map_or(&[][..], HomeMap::partition_rules);
        (self.wanted.0 != in_force).then_some(&self.wanted.1)
    }

    /// The homes of all that a pattern matches. Each has a part of a durable subscription to it.
    pub fn homes_of(&self, pattern: &Pattern) -> BTreeSet<u32> {
        self.homes.to.homes_of(pattern)
    }

    /// The home of all that a pattern matches, if that has only one.
    pub fn only_home_of(&self, pattern: &Pattern) -> Option<u32> {
        let mut homes = self.homes_of(pattern);
        homes.pop_first().filter(|_| homes.is_empty())
    }

    pub fn settings(&self, destination: &Destination) -> Settings {
        self.rules_of(destination).settings(destination.partition())
    }

    /// The settings by the rules that match all that a pattern does.
    pub fn settings_of_all(&self, of: &Pattern) -> Settings {
        self.rules_for(of.kind(), of.words()).settings(of.partition())
    }

    pub fn slow_after_ms(&self, destination: &Destination) -> u64 {
        self.rules_of(destination).first(|rule| rule.slow_after_ms).unwrap_or(2_000)
    }

    /// How long a queue or a durable subscription may go without a consumer, if a rule limits that.
    pub fn delete_unused_after_ms(&self, of: &Pattern) -> Option<u64> {
        if of.is_temporary() {
            return Some(TEMPORARY_MS);
        }
        self.rules_for(of.kind(), of.words()).first(|rule| rule.delete_unused_after_ms)
    }

    pub fn dead_letter(&self, destination: &Destination) -> Option<Destination> {
        let rule = self.rules_of(destination).first(|rule| rule.dead_letter.as_deref());
        // Temporary destinations share one, or each would leave a queue behind.
        let name = if destination.is_temporary() { "temp" } else { destination.name() };
        let name = rule.unwrap_or(DEFAULT_DEAD_LETTER).replace("{name}", name);
        name.parse().or_else(|_| LAST_DEAD_LETTER.parse()).ok()
    }

    /// Whether a queue's name is one that [`Self::dead_letter`] gives.
    pub fn takes_dead_letters(&self, queue: &Pattern) -> bool {
        let name = queue.to_string();
        let ruled = self.rules.iter().filter_map(|rule| rule.dead_letter.as_deref());
        ruled.chain([DEFAULT_DEAD_LETTER, LAST_DEAD_LETTER]).any(|form| {
            let around = |(start, end)| name.starts_with(start) && name.ends_with(end);
            form.split_once("{name}").map_or(form == name, around)
        })
    }
}
