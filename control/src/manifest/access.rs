//! `spec.access`, and its checks. The fields' doc comments are what `kubectl explain` shows.

use std::collections::BTreeMap;

use prost::{Message, bytes::Bytes};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use spanmq_api::{
    EVERY_LOCAL_ACCOUNT, LOCAL_ACCOUNT, MAX_ORIGIN_BYTES, MAX_ORIGINS, MAX_USER_NAME_BYTES,
    Pattern,
    internal::v1::{self as plan, AccountLimits, Grant, TokenKey},
    is_account, is_service_account, is_site_name, is_user_name,
    limits::MAX_BROKERS,
    parse_origin, split_site, user_account,
};

use super::{Problem, Quantity, constants::MAX_RULES, problem::Path};

const MAX_PATTERNS: usize = 64;
/// The rules are in the saved plan too, and Kubernetes limits the size of an object.
const MAX_RULES_BYTES: usize = 256 << 10;
/// As much of a pattern's form as the API server can tell.
const PATTERN: &str = r"^(queue|topic):(//)?((\*|[^.*>\s]+)\.)*(\*|>|[^.*>\s]+)$";
const ORIGIN: &str = r"^[-+.A-Za-z0-9]+://([-._A-Za-z0-9]+|\[[.:0-9A-Fa-f]+\])(:[0-9]{1,5})?/?$";
const USER: &str = r"^([A-Za-z0-9][-._@A-Za-z0-9]*)?$";
const SITE: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
const SECRET_NAME: &str = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$";
const SECRET_KEY: &str = r"^[-._A-Za-z0-9]+$";

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping with `rules`")]
pub struct Access {
    /// Whether every ServiceAccount of the network's namespace may publish and consume anything.
    /// The default is true.
    pub allow_own_namespace: Option<bool>,

    /// Whom else to let in, and for what. Rules only add. A change applies to open streams too.
    #[schemars(length(max = MAX_RULES))]
    #[schemars(extend("x-kubernetes-list-type" = "map"))]
    #[schemars(extend("x-kubernetes-list-map-keys" = ["serviceAccount", "user"]))]
    pub rules: Option<Vec<AccessRule>>,

    /// Makes a NetworkPolicy that lets only the network's namespace, and those that the rules
    /// name, reach its brokers. The default is false.
    pub network_policy: Option<bool>,

    /// The web pages that may open a WebSocket to a broker, such as "https://shop.example.com".
    /// The default is none. A page logs in like any other client.
    #[schemars(length(max = MAX_ORIGINS))]
    #[schemars(inner(length(max = MAX_ORIGIN_BYTES), regex(pattern = ORIGIN)))]
    pub origins: Option<Vec<String>>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = "a rule with `serviceAccount` or `user`"
)]
pub struct AccessRule {
    /// NAMESPACE/NAME, or NAMESPACE/* for all of a namespace. SITE/ before either means that
    /// site's cluster. SITE/local/default is the clients on a joined machine's loopback, and
    /// */local/default those of every site. A rule has this or `user`.
    #[schemars(length(max = 381))]
    pub service_account: Option<String>,

    /// The name that a client logs in with, if it has only a name and a password.
    #[schemars(length(max = MAX_USER_NAME_BYTES), regex(pattern = USER))]
    pub user: Option<String>,

    /// Where the user's password is. A change to that Secret applies with no restart.
    pub password_secret_ref: Option<SecretKeyRef>,

    /// The sites where the user may log in, beside the first cluster. Each gets its password's
    /// hash, and can act as the user.
    #[schemars(length(max = MAX_BROKERS), inner(length(max = 63), regex(pattern = SITE)))]
    pub sites: Option<Vec<String>>,

    /// Names or patterns that it may publish to, such as "queue:orders.>".
    #[schemars(length(max = MAX_PATTERNS), inner(length(max = 263), regex(pattern = PATTERN)))]
    pub publish: Option<Vec<String>>,

    /// Names or patterns that it may consume. A subscription must lie wholly within one of them.
    #[schemars(length(max = MAX_PATTERNS), inner(length(max = 263), regex(pattern = PATTERN)))]
    pub consume: Option<Vec<String>>,

    /// Names or patterns that it may list, browse, purge, redrive and trace. In a rule for
    /// NAMESPACE/*, that namespace may also set their rules, with Destination objects.
    #[schemars(length(max = MAX_PATTERNS), inner(length(max = 263), regex(pattern = PATTERN)))]
    pub manage: Option<Vec<String>>,

    /// Whether it may make Admin calls: see every counter, client and queue, disconnect clients,
    /// and purge and delete queues. To browse or redrive it needs `consume` and `publish` too.
    pub admin: Option<bool>,

    /// What each of its accounts may use of one broker. An account's own rule comes before its
    /// namespace's.
    pub limits: Option<Quotas>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping with `name` and `key`")]
pub struct SecretKeyRef {
    /// A Secret in the network's namespace.
    #[schemars(length(max = 253), regex(pattern = SECRET_NAME))]
    pub name: String,

    /// The key in it. Line ends at the end of its value are not part of the password.
    #[schemars(length(max = 253), regex(pattern = SECRET_KEY))]
    pub key: String,
}

impl SecretKeyRef {
    fn check(&self, at: &Path) -> Result<(), Problem> {
        let Self { name, key } = self;
        // A Secret's name has the form of a ServiceAccount's.
        if !is_service_account(&format!("any/{name}")) {
            return Err(at.key("name").problem(format!("{name:?} cannot be a Secret's name")));
        }
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        if !(1..=253).contains(&key.len()) || !key.chars().all(is_allowed) {
            return Err(at.key("key").problem(format!("{key:?} cannot be a key of a Secret")));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = "a mapping such as {connections: 100}"
)]
pub struct Quotas {
    /// Open connections. One more is refused.
    #[schemars(range(min = 1))]
    pub connections: Option<u32>,

    /// The size of the messages that it has published, and that are still stored. Past it, it is refused.
    pub stored_bytes: Option<Quantity>,

    /// How fast it may publish. Past it, it is slowed.
    #[schemars(range(min = 1))]
    pub messages_per_second: Option<u32>,
}

impl Quotas {
    fn check(&self, at: &Path) -> Result<AccountLimits, Problem> {
        let above_zero = |limit: Option<u64>, field| match limit {
            Some(0) => {
                Err(at.key(field).problem("it must be above zero; leave it out for no limit"))
            }
            limit => Ok(limit),
        };
        Ok(AccountLimits {
            connections: above_zero(self.connections.map(u64::from), "connections")?,
            stored_bytes: above_zero(
                self.stored_bytes.as_ref().map(Quantity::bytes),
                "storedBytes",
            )?,
            messages_per_second: above_zero(
                self.messages_per_second.map(u64::from),
                "messagesPerSecond",
            )?,
        })
    }
}

/// The ServiceAccount that may do everything, in the network's namespace.
pub fn administrator(network: &str) -> String {
    format!("{network}-spanmq-admin")
}

impl AccessRule {
    /// Whom the rule is for. The API server fills in an empty name for the one that is left out.
    fn account(&self, at: &Path) -> Result<String, Problem> {
        let [account, user] =
            [&self.service_account, &self.user].map(|it| it.as_deref().filter(|it| !it.is_empty()));
        let refuse = |field, message: &str| Err(at.key(field).problem(message));
        match (account, user, &self.password_secret_ref) {
            (None, None, _) => Err(at.clone().problem("a rule needs `serviceAccount` or `user`")),
            (Some(_), Some(_), _) => {
                refuse("user", "a rule has `serviceAccount` or `user`, not both")
            }
            (Some(_), None, Some(_)) => refuse("passwordSecretRef", "only a `user` has a password"),
            (Some(_), None, None) if self.sites.is_some() => {
                refuse("sites", "only a `user` has sites; write SITE/NAMESPACE/NAME")
            }
            (Some(account), None, None) => {
                let one = account.strip_suffix("/*").map(|namespace| format!("{namespace}/any"));
                let is_one = is_account(one.as_deref().unwrap_or(account)) && account.contains('/');
                if !is_one && account != EVERY_LOCAL_ACCOUNT {
                    let message = format!(
                        "{account:?} is not NAMESPACE/NAME or NAMESPACE/*, with or without SITE/ \
                         before it, or {EVERY_LOCAL_ACCOUNT}"
                    );
                    return refuse("serviceAccount", &message);
                }
                Ok(account.into())
            }
            (None, Some(user), _) if !is_user_name(user) => {
                let message = format!(
                    "{user:?} must start with a letter or a digit, and have up to \
                     {MAX_USER_NAME_BYTES} of those and of - . _ @"
                );
                refuse("user", &message)
            }
            (None, Some(_), None) => refuse("user", "a user needs `passwordSecretRef`"),
            (None, Some(user), Some(secret)) => {
                secret.check(&at.key("passwordSecretRef")).map(|()| user_account(user))
            }
        }
    }

    fn check(&self, at: &Path) -> Result<Grant, Problem> {
        Ok(Grant {
            service_account: self.account(at)?,
            publish: check_patterns(self.publish.as_deref(), &at.key("publish"))?,
            consume: check_patterns(self.consume.as_deref(), &at.key("consume"))?,
            manage: check_patterns(self.manage.as_deref(), &at.key("manage"))?,
            admin: self.admin.unwrap_or(false),
            limits: self.limits.as_ref().map(|it| it.check(&at.key("limits"))).transpose()?,
            sites: check_sites(self.sites.as_deref().unwrap_or_default(), &at.key("sites"))?,
        })
    }
}

/// A site that the manifest lacks is no fault, so that taking one out needs no other edit.
fn check_sites(sites: &[String], at: &Path) -> Result<Vec<String>, Problem> {
    at.check_count(sites.len(), MAX_BROKERS)?;
    match sites.iter().enumerate().find(|(_, site)| !is_site_name(site)) {
        Some((index, it)) => {
            Err(at.index(index).problem(format!("{it:?} cannot be a site's name")))
        }
        None => Ok(sites.to_vec()),
    }
}

fn check_patterns(patterns: Option<&[String]>, at: &Path) -> Result<Vec<String>, Problem> {
    let patterns = patterns.unwrap_or_default();
    at.check_count(patterns.len(), MAX_PATTERNS)?;
    let check = |(index, text): (usize, &String)| match text.parse::<Pattern>() {
        Ok(pattern) if pattern.partition().is_some() => {
            let message = format!("a grant is for all partitions: name {}", pattern.whole());
            Err(at.index(index).problem(message))
        }
        Ok(pattern) => Ok(pattern.to_string()),
        Err(error) => Err(at.index(index).problem(error.message())),
    };
    patterns.iter().enumerate().map(check).collect()
}

/// What `spec.access` allows. It is read apart from the rest of a spec, and a faulty rule is left
/// out, so that no mistake in an edit can keep a revocation from taking effect.
#[derive(Clone, Debug, PartialEq)]
pub struct AccessPolicy {
    grants: Vec<Grant>,
    administrator: String,
    /// Where each user's password is, by the user's name.
    pub users: BTreeMap<String, SecretKeyRef>,
    pub has_network_policy: bool,
    /// As browsers write them.
    pub origins: Vec<String>,
    /// The first fault that was found.
    pub(super) problem: Option<Problem>,
}

impl AccessPolicy {
    pub fn read(namespace: &str, network: &str, spec: &Value) -> Self {
        let at = Path::top("spec").key("access");
        let parsed = at.parse::<Option<Access>>(&spec["access"]);
        let mut problem = parsed.as_ref().err().cloned();
        let nobody = || Access { allow_own_namespace: Some(false), ..Access::default() };
        let access = parsed.map_or_else(|_| nobody(), Option::unwrap_or_default);

        let everything = |service_account, admin| {
            let all = vec!["queue:>".to_owned(), "topic:>".to_owned()];
            Grant { service_account, publish: all.clone(), consume: all, admin, ..Grant::default() }
        };
        let administrator = format!("{namespace}/{}", administrator(network));
        let mut grants = vec![everything(administrator.clone(), true)];
        if access.allow_own_namespace.unwrap_or(true) {
            grants.push(everything(format!("{namespace}/*"), false));
        }
        let at_origins = at.key("origins");
        let (at, mut bytes, mut users) = (at.key("rules"), 0, BTreeMap::new());
        let rules = access.rules.unwrap_or_default();
        problem = problem.or(at.check_count(rules.len(), MAX_RULES).err());
        for (index, rule) in rules.iter().enumerate().take(MAX_RULES) {
            let checked = match &rule.user {
                Some(user) if users.contains_key(user) => {
                    Err(at.index(index).key("user").problem(format!("{user:?} has a rule already")))
                }
                _ => rule.check(&at.index(index)),
            };
            bytes += checked.as_ref().map_or(0, Message::encoded_len);
            match checked {
                Ok(grant) if bytes <= MAX_RULES_BYTES => {
                    grants.push(grant);
                    users.extend(rule.user.clone().zip(rule.password_secret_ref.clone()));
                }
                Ok(_) => {
                    let message =
                        format!("the rules have more than {MAX_RULES_BYTES} bytes of names");
                    problem.get_or_insert(at.clone().problem(message));
                }
                Err(fault) => _ = problem.get_or_insert(fault),
            }
        }
        let (at, given) = (at_origins, access.origins.unwrap_or_default());
        problem = problem.or(at.check_count(given.len(), MAX_ORIGINS).err());
        let mut origins = Vec::new();
        for (index, text) in given.iter().enumerate().take(MAX_ORIGINS) {
            match parse_origin(text) {
                Ok(origin) => origins.push(origin),
                Err(why) => _ = problem.get_or_insert(at.index(index).problem(why)),
            }
        }
        let has_network_policy = access.network_policy.unwrap_or(false);
        Self { grants, administrator, users, has_network_policy, origins, problem }
    }

    /// The policy as a plan carries it, with what brokers need to check tokens. It has no passwords.
    pub fn planned(&self, keys: Vec<TokenKey>, metrics_token_sha256: Bytes) -> plan::Access {
        let (grants, administrator) = (self.grants.clone(), self.administrator.clone());
        plan::Access {
            grants,
            administrator,
            keys,
            metrics_token_sha256,
            passwords: BTreeMap::new(),
        }
    }

    /// The `access` of the spec that a site is given, for its operator's NetworkPolicy: the rules
    /// for that cluster's ServiceAccounts, as it would name them. Brokers go by the plan.
    pub fn spec_for(&self, site: &str) -> Value {
        let rule = |Grant { service_account, publish, consume, manage, admin, .. }: &Grant| {
            let (at, name) = split_site(service_account);
            (at == site && name != LOCAL_ACCOUNT).then(|| {
                json!({
                    "serviceAccount": name,
                    "publish": publish,
                    "consume": consume,
                    "manage": manage,
                    "admin": admin,
                })
            })
        };
        json!({
            "allowOwnNamespace": false,
            "networkPolicy": self.has_network_policy,
            "rules": Vec::from_iter(self.grants.iter().filter_map(rule)),
        })
    }

    /// Whether a rule for the whole of `namespace` lets it manage all of `pattern`.
    pub fn lets_declare(&self, namespace: &str, pattern: &Pattern) -> bool {
        let own = self
            .grants
            .iter()
            .filter(|it| it.service_account.strip_suffix("/*") == Some(namespace));
        own.flat_map(|it| &it.manage)
            .any(|it| it.parse::<Pattern>().is_ok_and(|it| it.covers(pattern)))
    }

    /// The namespaces of this cluster's accounts that have any grant. One may come more than once.
    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        let gives =
            |it: &&Grant| it.admin || it.publish.len() + it.consume.len() + it.manage.len() > 0;
        self.grants
            .iter()
            .filter(gives)
            .filter(|it| split_site(&it.service_account).0.is_empty())
            .filter_map(|it| Some(it.service_account.split_once('/')?.0))
    }
}
