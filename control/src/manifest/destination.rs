//! `Destination` objects: the rules that teams declare for a network, each in its own namespace.

use std::collections::BTreeMap;

use prost::Message;
use serde_json::Value;
use spanmq_api::{Pattern, internal::v1::Rule};

use super::{AccessPolicy, DestinationRule, constants::MAX_RULES, problem::Path};

pub const KIND: &str = "Destination";
/// So that no one team can use up the network's [`MAX_RULES`] or its bytes.
const MAX_IN_NAMESPACE: usize = 128;
const MAX_BYTES: usize = 256 << 10;

/// One object.
pub struct Declaration<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub spec: &'a Value,
}

/// Why a declaration does not count: a CamelCase reason, and a message.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal(pub &'static str, pub String);

/// The rule of each declaration, or why it has none. They must come oldest first.
pub fn judge(access: &AccessPolicy, all: &[Declaration]) -> Vec<Result<Rule, Refusal>> {
    let (mut standing, mut counts) = (Vec::<Standing>::new(), BTreeMap::<&str, usize>::new());
    let mut bytes = 0;
    let mut verdicts = Vec::new();
    for declared in all {
        let count = counts.entry(declared.namespace).or_default();
        verdicts.push(check(access, declared).and_then(|(rule, pattern)| {
            let new = Standing { declared, pattern, settings: settings(&rule) };
            if let Some(conflict) = standing.iter().find_map(|older| older.conflict(&new)) {
                return Err(conflict);
            }
            if *count == MAX_IN_NAMESPACE || standing.len() == MAX_RULES || bytes > MAX_BYTES {
                let message = format!(
                    "a network takes {MAX_IN_NAMESPACE} Destinations from one namespace, and \
                     {MAX_RULES} or {MAX_BYTES} bytes in all"
                );
                return Err(Refusal("LimitReached", message));
            }
            (*count, bytes) = (*count + 1, bytes + rule.encoded_len());
            standing.push(new);
            Ok(rule)
        }));
    }
    verdicts
}

/// The first of the manifest's rules that outranks some of `declared`: its pattern, and a setting.
pub fn outranking<'a>(manifest: &'a [Rule], declared: &Rule) -> Option<(&'a str, &'static str)> {
    let (pattern, wanted) = (declared.pattern.parse::<Pattern>().ok()?, settings(declared));
    manifest.iter().find_map(|rule| {
        rule.pattern.parse::<Pattern>().ok().filter(|it| it.overlaps(&pattern))?;
        Some((&*rule.pattern, differing(&settings(rule), &wanted)?))
    })
}

struct Standing<'a> {
    declared: &'a Declaration<'a>,
    pattern: Pattern,
    settings: Settings,
}

impl Standing<'_> {
    fn conflict(&self, newer: &Self) -> Option<Refusal> {
        let setting = differing(&self.settings, &newer.settings)?;
        let Declaration { namespace, name, .. } = self.declared;
        self.pattern.overlaps(&newer.pattern).then(|| {
            let message = format!(
                "the older Destination {namespace}/{name} gives {} another {setting}",
                self.pattern
            );
            Refusal("Conflict", message)
        })
    }
}

/// Each setting's name in a manifest, and its value if it has one.
type Settings = [(&'static str, Option<String>); 12];

fn settings(rule: &Rule) -> Settings {
    fn text(value: Option<impl ToString>) -> Option<String> {
        value.map(|it| it.to_string())
    }
    [
        ("maxBytes", text(rule.max_bytes)),
        ("whenFull", text(rule.when_full)),
        ("whenExpired", text(rule.drops_expired)),
        ("maxDeliveries", text(rule.max_deliveries)),
        ("deadLetter", rule.dead_letter.clone()),
        ("redelivery.delay", text(rule.redelivery_delay_ms)),
        ("redelivery.multiplier", text(rule.redelivery_multiplier)),
        ("redelivery.maxDelay", text(rule.redelivery_max_delay_ms)),
        ("ackTimeout", text(rule.ack_timeout_ms)),
        ("dedupWindow", text(rule.dedup_window_ms)),
        ("deleteUnusedAfter", text(rule.delete_unused_after_ms)),
        ("slowAfter", text(rule.slow_after_ms)),
    ]
}

/// The first setting that both have, with different values.
fn differing(a: &Settings, b: &Settings) -> Option<&'static str> {
    let differ = |((_, a), (_, b)): &(&(_, Option<_>), &(_, Option<_>))| {
        a.is_some() && b.is_some() && a != b
    };
    a.iter().zip(b).find(differ).map(|((name, _), _)| *name)
}

fn check(access: &AccessPolicy, declared: &Declaration) -> Result<(Rule, Pattern), Refusal> {
    let invalid = |problem: &dyn ToString| Refusal("InvalidSpec", problem.to_string());
    let (at, mut spec) = (Path::top("spec"), declared.spec.clone());
    spec.as_object_mut().and_then(|fields| fields.remove("network"));
    let given: DestinationRule = at.parse(&spec).map_err(|it| invalid(&it))?;
    if given.home.is_some() {
        return Err(invalid(&at.key("home").problem("only the network's manifest gives homes")));
    }
    let rule = given.check(&at).map_err(|it| invalid(&it))?;
    let pattern: Pattern = rule.pattern.parse().map_err(|it| invalid(&it))?;
    let dead_letters = rule.dead_letter.as_ref().map(|it| dead_letters(it, &pattern).parse());
    let dead_letters = dead_letters.transpose().map_err(|it| invalid(&it))?;
    let needed = [("match", Some(&pattern)), ("deadLetter", dead_letters.as_ref())];
    for (field, needed) in needed.into_iter().filter_map(|(field, it)| Some((field, it?))) {
        if !access.lets_declare(declared.namespace, needed) {
            let message = format!(
                "spec.{field}: the network has no rule that lets {}/* manage all of {needed}",
                declared.namespace
            );
            return Err(Refusal("NotGranted", message));
        }
    }
    Ok((rule, pattern))
}

/// A pattern that covers every name which `template` can give to the dead letters of `pattern`.
fn dead_letters(template: &str, pattern: &Pattern) -> String {
    let (kind, name) = template.split_once(':').unwrap_or_default();
    let name =
        name.trim_start_matches("//").replace("{name}", &Vec::from_iter(pattern.words()).join("."));
    let mut words = Vec::new();
    for word in name.split('.') {
        words.push([">", "*"].into_iter().find(|wildcard| word.contains(wildcard)).unwrap_or(word));
        if word.contains('>') {
            break;
        }
    }
    format!("{kind}:{}", words.join("."))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The reason for each of these, declared in the namespace `shop`.
    fn reasons(specs: &[Value]) -> Vec<&'static str> {
        let rules = json!([
            {"serviceAccount": "shop/*", "manage": ["queue:shop.>", "queue:dlq.shop.>"]},
            {"serviceAccount": "shop/one", "manage": ["queue:>"]},
            {"serviceAccount": "bank/*", "manage": ["queue:bank.>"]},
        ]);
        let access = AccessPolicy::read("shop", "demo", &json!({"access": {"rules": rules}}));
        let declare = |spec| Declaration { namespace: "shop", name: "d", spec };
        let verdicts = judge(&access, &Vec::from_iter(specs.iter().map(declare)));
        verdicts.into_iter().map(|it| it.map_or_else(|refusal| refusal.0, |_| "")).collect()
    }

    #[test]
    fn only_what_the_whole_namespace_manages_can_be_declared() {
        for (spec, reason) in [
            (json!({"match": "queue:shop.*", "network": {"name": "demo"}}), ""),
            (json!({"match": "queue:bank.a"}), "NotGranted"),
            (json!({"match": "queue:*.a"}), "NotGranted"),
            (json!({"match": "topic:shop.a"}), "NotGranted"),
            (json!({"match": "queue:shop..a"}), "InvalidSpec"),
            (json!({"match": "queue:shop.a", "home": "a"}), "InvalidSpec"),
            (json!({"match": "queue:shop.a", "ackTimeout": "9years"}), "InvalidSpec"),
            (json!({"match": "queue:shop.>", "deadLetter": "queue:dlq.{name}"}), ""),
            (json!({"match": "queue:shop.>", "deadLetter": "queue:{name}-dead.x"}), ""),
            (json!({"match": "queue:shop.>", "deadLetter": "queue:x{name}"}), "NotGranted"),
            (json!({"match": "queue:shop.a", "deadLetter": "queue:bank.in"}), "NotGranted"),
        ] {
            assert_eq!(reasons(std::slice::from_ref(&spec)), [reason], "{spec}");
        }
    }

    #[test]
    fn the_older_of_two_that_disagree_stands_and_a_refused_one_hinders_none() {
        let specs = [
            json!({"match": "queue:>", "maxBytes": "9Mi"}),
            json!({"match": "queue:shop.*", "maxBytes": "1Mi"}),
            json!({"match": "queue:shop.a", "maxBytes": "2Mi", "maxDeliveries": 1}),
            json!({"match": "queue:shop.a", "maxBytes": "1024Ki", "maxDeliveries": 2}),
            json!({"match": "queue:shop.a.b", "maxBytes": "2Mi"}),
        ];
        assert_eq!(reasons(&specs), ["NotGranted", "", "Conflict", "", ""]);
    }

    #[test]
    fn one_namespace_has_a_limit_of_its_own() {
        let specs = vec![json!({"match": "queue:shop.a"}); MAX_IN_NAMESPACE + 1];
        assert_eq!(reasons(&specs)[MAX_IN_NAMESPACE - 1..], ["", "LimitReached"]);
    }
}
