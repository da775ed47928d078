//! The checks that turn a manifest into a [`Network`], which can always be planned.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::unionfind::UnionFind;
use serde_json::Value;
use spanmq_api::{
    budget::{DEFAULT_BUDGET_BYTES, Kind},
    byte_size,
    internal::v1::Rule,
    limits::{DEFAULT_MAX_BODY_BYTES, MAX_BODY_BYTES, MAX_BROKERS},
};

use super::{
    AccessPolicy, AllowedLink, Broker, JoiningSpec, Problem, Quantity, Site, Spec, Template,
    WhenDeleted, constants::*, is_dns_label, problem::Path, rule::check_size, sites,
    spec::LinkSpec,
};

/// A manifest that has passed every check.
#[derive(Clone, Debug)]
pub struct Network {
    namespace: String,
    name: String,
    spec: Spec,
    /// The same, as it was written.
    given: Value,
    /// One for each of `spec.destinations`, without its home, and then those of `Destination`s.
    rules: Vec<Rule>,
    pub(crate) max_body_bytes: u64,
    access: AccessPolicy,
    abandoned: String,
    /// The site that is to run it. Empty in the first cluster.
    here: String,
    sites: BTreeMap<String, Site>,
    /// That of the `BrokerNetwork` in a second cluster.
    site_template: Option<Template>,
}

impl Network {
    pub fn check(namespace: &str, name: &str, spec: &Value) -> Result<Self, Problem> {
        check_identity(namespace, name)?;
        JoiningSpec::rule_out(spec)?;
        let at = Path::top("spec");
        let access = AccessPolicy::read(namespace, name, spec);
        let (given, spec): (_, Spec) = (spec.clone(), at.parse(spec)?);
        check_brokers(name, &spec, &at.key("brokers"))?;
        sites::check_brokers(&spec, &at.key("brokers"))?;
        check_links(&spec, &at)?;
        let sites = sites::find(&spec);
        sites::check_leaves(&spec, &sites, &at.key("brokers"))?;
        if let Some(home) = &spec.default_home {
            find_broker(&spec, home, at.key("defaultHome"))?;
        }
        let (listed, at_rules) =
            (spec.destinations.as_deref().unwrap_or_default(), at.key("destinations"));
        at_rules.check_count(listed.len(), MAX_RULES)?;
        let mut rules = Vec::new();
        for (index, rule) in listed.iter().enumerate() {
            if let Some(home) = &rule.home {
                find_broker(&spec, home, at_rules.index(index).key("home"))?;
            }
            for (place, home) in rule.homes.iter().flatten().enumerate() {
                find_broker(&spec, home, at_rules.index(index).key("homes").index(place))?;
            }
            rules.push(rule.check(&at_rules.index(index))?);
        }
        let max_body_bytes = check_body_limit(&spec, &at.key("limits"))?;
        access.problem.clone().map_or(Ok(()), Err)?;
        spec.template.iter().try_for_each(|it| it.check(&at.key("template")))?;
        let (namespace, name, abandoned) = (namespace.into(), name.into(), String::new());
        let here = String::new();
        let network = Self {
            namespace,
            name,
            spec,
            given,
            rules,
            max_body_bytes,
            access,
            abandoned,
            here,
            sites,
            site_template: None,
        };
        network.check_budgets(&at).map(|()| network)
    }

    fn check_budgets(&self, at: &Path) -> Result<(), Problem> {
        let least = Kind::Broker.least_budget(self.max_body_bytes as usize) as u64;
        let mut brokers = self.spec.brokers.iter().enumerate();
        let Some((index, broker)) = brokers.find(|(_, it)| self.memory_bytes(it) < least) else {
            return Ok(());
        };
        let limits = |it: &Option<Template>| {
            it.as_ref().is_some_and(|it| it.amount("limits", "memory").is_some())
        };
        let is_own = limits(&broker.template) && !limits(&self.site_template);
        let at = if is_own { at.key("brokers").index(index) } else { at.clone() };
        Err(at.key("template").key("resources").key("limits").key("memory").problem(format!(
            "{} is too little for a limits.maxBodyBytes of {}: give broker {:?} at least {}Mi, or \
             lower that",
            byte_size(self.memory_bytes(broker)),
            byte_size(self.max_body_bytes),
            broker.name,
            least.div_ceil(1 << 20)
        )))
    }

    /// The templates for a broker, of which each overrides those before it.
    pub fn templates<'a>(
        &'a self,
        broker: &'a Broker,
    ) -> impl DoubleEndedIterator<Item = &'a Template> {
        self.spec.template.iter().chain(&broker.template).chain(&self.site_template)
    }

    /// With the image and the template that a second cluster has for itself.
    pub fn adapted_to(mut self, site: &JoiningSpec) -> Result<Self, Problem> {
        (self.spec.image, self.site_template) = (site.image.clone(), site.template.clone());
        self.check_budgets(&Path::top("spec")).map(|()| self)
    }

    /// What the templates put under `requests` or `limits` for a broker's container.
    pub fn amount(&self, broker: &Broker, kind: &str, resource: &str) -> Option<Quantity> {
        self.templates(broker).rev().find_map(|it| it.amount(kind, resource))
    }

    /// A broker's memory limit. The default is never below what it requests.
    pub fn memory_bytes(&self, broker: &Broker) -> u64 {
        let bytes = |kind| self.amount(broker, kind, "memory").map(|it| it.bytes());
        bytes("limits")
            .unwrap_or_else(|| bytes("requests").unwrap_or(0).max(DEFAULT_BUDGET_BYTES as u64))
    }

    /// Takes the value of [`super::ABANDON_ANNOTATION`].
    pub fn abandoning(self, brokers: Option<&str>) -> Self {
        Self { abandoned: brokers.unwrap_or_default().into(), ..self }
    }

    /// Adds the rules of `Destination` objects, which the manifest's own outrank.
    pub fn with_declared(mut self, rules: impl IntoIterator<Item = Rule>) -> Self {
        self.rules.extend(rules);
        self
    }

    /// The same network with all its brokers in one place, and none exposed. It keeps the links
    /// that sites would have, and a default home of the first cluster.
    pub fn without_sites(mut self) -> Self {
        if !self.sites.is_empty() {
            let listed = |AllowedLink { from, to, cost }| LinkSpec {
                from: from.name.clone(),
                to: to.name.clone(),
                cost: Some(cost),
            };
            let home = self
                .local_brokers()
                .min_by_key(|it| (it.replica_count() == 1, it.expose.is_none()));
            let home = home.map(|it| it.name.clone());
            self.spec.links = Some(self.links().into_iter().map(listed).collect());
            self.spec.default_home = self.spec.default_home.or(home);
        }
        self.spec.brokers.iter_mut().for_each(|it| (it.site, it.expose) = (None, None));
        Self { sites: BTreeMap::new(), ..self }
    }

    pub(crate) fn given(&self) -> &Value {
        &self.given
    }

    /// For the spec that a site is given, in which its own brokers name no site.
    pub fn at(self, site: &str) -> Self {
        Self { here: site.into(), ..self }
    }

    /// The site whose brokers in a plan are [`Self::local_brokers`]. Empty in the first cluster.
    pub fn here(&self) -> &str {
        &self.here
    }

    /// Those that are to run here.
    pub fn local_brokers(&self) -> impl Iterator<Item = &Broker> {
        self.spec.brokers.iter().filter(|broker| broker.site.is_none())
    }

    /// By name. The first cluster is not among them.
    pub fn sites(&self) -> &BTreeMap<String, Site> {
        &self.sites
    }

    /// The links that may become bridges, whether the manifest lists them or leaves them out.
    pub fn links(&self) -> Vec<AllowedLink<'_>> {
        sites::allowed_links(&self.spec)
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    pub fn abandons(&self, broker: &str) -> bool {
        self.abandoned.split(',').any(|name| name.trim() == broker)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// `NAMESPACE/NAME`, as brokers and plans know it.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// In the manifest's order.
    pub fn broker_names(&self) -> impl Iterator<Item = &str> {
        self.spec.brokers.iter().map(|broker| broker.name.as_str())
    }

    pub fn broker(&self, name: &str) -> Option<&Broker> {
        self.spec.brokers.iter().find(|broker| broker.name == name)
    }

    /// What becomes of a broker's volume that is no longer needed.
    pub fn when_deleted(&self, broker: &Broker) -> WhenDeleted {
        let mut templates = self.templates(broker).rev();
        templates.find_map(|it| it.storage.as_ref()?.when_deleted).unwrap_or(WhenDeleted::Retain)
    }

    /// Whether the volume of a replica that has left this broker's group is to be deleted.
    pub fn deletes_volumes_of(&self, broker: &str) -> bool {
        self.broker(broker).is_some_and(|it| self.when_deleted(it) == WhenDeleted::Delete)
    }

    pub fn access(&self) -> &AccessPolicy {
        &self.access
    }
}

fn check_label(name: &str, at: Path) -> Result<(), Problem> {
    if is_dns_label(name) {
        return Ok(());
    }
    Err(at.problem(format!(
        "{name:?} is not a DNS label: use up to 63 lower-case letters, digits and inner hyphens"
    )))
}

fn check_identity(namespace: &str, name: &str) -> Result<(), Problem> {
    let at = Path::top("metadata");
    check_label(namespace, at.key("namespace"))?;
    check_label(name, at.key("name"))?;
    if name.starts_with(|c: char| c.is_ascii_digit()) {
        let message = format!("{name:?} must start with a letter, as the names of Services do");
        return Err(at.key("name").problem(message));
    }
    Ok(())
}

fn check_brokers(network: &str, spec: &Spec, at: &Path) -> Result<(), Problem> {
    if spec.brokers.is_empty() {
        return Err(at.clone().problem("a network needs at least one broker"));
    }
    at.check_count(spec.brokers.len(), MAX_BROKERS)?;
    let mut seen = BTreeSet::new();
    for (index, broker) in spec.brokers.iter().enumerate() {
        let (at, name) = (at.index(index), &broker.name);
        check_label(name, at.key("name"))?;
        let length = network.len() + name.len();
        if length > MAX_NAMES_LENGTH {
            return Err(at.key("name").problem(format!(
                "{network:?} and {name:?} have {length} characters together, \
                 and the limit is {MAX_NAMES_LENGTH}"
            )));
        }
        if !seen.insert(name) {
            return Err(at.key("name").problem(format!("broker {name:?} is listed twice")));
        }
        broker.site.iter().try_for_each(|site| check_label(site, at.key("site")))?;
        broker.expose.iter().try_for_each(|it| it.check(&at.key("expose")))?;
        if !REPLICA_COUNTS.contains(&broker.replica_count()) {
            let message = format!("replicas must be 1, 3 or 5, not {}", broker.replica_count());
            return Err(at.key("replicas").problem(message));
        }
        if let Some(outbox) = &broker.store_and_forward {
            check_size(outbox.max_bytes.as_ref(), at.key("storeAndForward").key("maxBytes"))?;
        }
        broker.template.iter().try_for_each(|it| it.check(&at.key("template")))?;
    }
    Ok(())
}

fn find_broker(spec: &Spec, name: &str, at: Path) -> Result<usize, Problem> {
    let index = spec.brokers.iter().position(|broker| broker.name == name);
    index.ok_or_else(|| at.problem(format!("unknown broker {name:?}: it is not in spec.brokers")))
}

fn check_links(spec: &Spec, at_spec: &Path) -> Result<(), Problem> {
    let Some(links) = &spec.links else { return Ok(()) };
    at_spec.key("links").check_count(links.len(), MAX_LINKS)?;
    let mut components = UnionFind::new(spec.brokers.len());
    let mut seen = BTreeSet::new();
    for (index, link) in links.iter().enumerate() {
        let at = at_spec.key("links").index(index);
        let from = find_broker(spec, &link.from, at.key("from"))?;
        let to = find_broker(spec, &link.to, at.key("to"))?;
        if from == to {
            return Err(at.problem(format!("broker {:?} cannot link to itself", link.from)));
        }
        if !seen.insert((from, to)) {
            let message = format!("the link from {:?} to {:?} is listed twice", link.from, link.to);
            return Err(at.problem(message));
        }
        if let Some(cost) = link.cost.filter(|cost| !(1..=MAX_COST).contains(cost)) {
            return Err(at.key("cost").problem(format!("{cost} is not from 1 to {MAX_COST}")));
        }
        sites::check_link(&spec.brokers[from], &spec.brokers[to], at)?;
        components.union(from, to);
    }

    // The largest component is taken for the network, so that the cut-off broker is the one named.
    let components = components.into_labeling();
    let size = |component: &usize| components.iter().filter(|other| *other == component).count();
    let brokers = || components.iter().zip(&spec.brokers);
    let candidates = brokers().rev().filter(|(_, broker)| broker.site.is_none());
    let Some((largest, member)) = candidates.max_by_key(|(component, _)| size(component)) else {
        return Ok(());
    };
    match brokers().enumerate().find(|(_, (component, _))| *component != largest) {
        None => Ok(()),
        Some((index, (_, cut_off))) => Err(at_spec.key("brokers").index(index).problem(format!(
            "broker {:?} is unreachable: no path in spec.links joins it to {:?}{}",
            cut_off.name,
            member.name,
            sites::way_in(spec, cut_off)
        ))),
    }
}

fn check_body_limit(spec: &Spec, at: &Path) -> Result<u64, Problem> {
    match spec.limits.as_ref().and_then(|limits| limits.max_body_bytes.as_ref()) {
        None => Ok(DEFAULT_MAX_BODY_BYTES as u64),
        Some(size) if (1..=MAX_BODY_BYTES as u64).contains(&size.bytes()) => Ok(size.bytes()),
        Some(size) => Err(at
            .key("maxBodyBytes")
            .problem(format!("{size} is not from 1 byte to {}Mi", MAX_BODY_BYTES >> 20))),
    }
}
