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
    /// The last of its specs that counted, if any has.
    pub accepted: Option<&'a Value>,
}

/// Why a declaration does not count: a CamelCase reason, and a message.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal(pub &'static str, pub String);

/// What becomes of one declaration.
#[derive(Clone, Debug, Default)]
pub struct Verdict {
    /// From its spec, or from the last accepted one if there is a refusal.
    pub rule: Option<Rule>,
    pub refusal: Option<Refusal>,
}

/// They must come oldest first. A rule that has counted is displaced neither by another object nor
/// by a refused edit of its own.
pub fn judge(access: &AccessPolicy, all: &[Declaration]) -> Vec<Verdict> {
    let mut refused_edits = BTreeMap::new();
    loop {
        let keeps =
            |at: &usize| all[*at].accepted == Some(all[*at].spec) || refused_edits.contains_key(at);
        let (kept, changed): (Vec<_>, Vec<_>) = (0..all.len()).partition(keeps);
        let (mut admitted, mut verdicts) =
            (Admitted::default(), vec![Verdict::default(); all.len()]);
        for at in kept {
            let outcome = admitted.add(access, &all[at], all[at].accepted.unwrap_or(all[at].spec));
            let refusal = refused_edits.get(&at).or(outcome.as_ref().err()).cloned();
            verdicts[at] = Verdict { rule: outcome.ok(), refusal };
        }
        let known = refused_edits.len();
        for at in changed {
            match admitted.add(access, &all[at], all[at].spec) {
                Ok(rule) => verdicts[at].rule = Some(rule),
                Err(refusal) if all[at].accepted.is_some() => _ = refused_edits.insert(at, refusal),
                Err(refusal) => verdicts[at].refusal = Some(refusal),
            }
        }
        // Otherwise the rules that come back may conflict with those that were just admitted.
        if refused_edits.len() == known {
            return verdicts;
        }
    }
}

/// The rules that count so far.
#[derive(Default)]
struct Admitted<'a> {
    standing: Vec<Standing<'a>>,
    counts: BTreeMap<&'a str, usize>,
    bytes: usize,
}

impl<'a> Admitted<'a> {
    fn add(
        &mut self,
        access: &AccessPolicy,
        declared: &'a Declaration,
        spec: &Value,
    ) -> Result<Rule, Refusal> {
        let (rule, pattern) = check(access, declared.namespace, spec)?;
        let new = Standing { declared, pattern, settings: settings(&rule) };
        if let Some(conflict) = self.standing.iter().find_map(|older| older.conflict(&new)) {
            return Err(conflict);
        }
        let count = self.counts.entry(declared.namespace).or_default();
        if *count == MAX_IN_NAMESPACE || self.standing.len() == MAX_RULES || self.bytes > MAX_BYTES
        {
            let message = format!(
                "a network takes {MAX_IN_NAMESPACE} Destinations from one namespace, and \
                 {MAX_RULES} or {MAX_BYTES} bytes in all"
            );
            return Err(Refusal("LimitReached", message));
        }
        (*count, self.bytes) = (*count + 1, self.bytes + rule.encoded_len());
        self.standing.push(new);
        Ok(rule)
    }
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
                "Destination {namespace}/{name} already gives {} another {setting}",
                self.pattern
            );
            Refusal("Conflict", message)
        })
    }
}

/// Each setting's name in a manifest, and its value if it has one.
type Settings = [(&'static str, Option<String>); 15];

fn settings(rule: &Rule) -> Settings {
    fn text(value: Option<impl ToString>) -> Option<String> {
        value.map(|it| it.to_string())
    }
    [
        ("partitions", text(rule.partitions)),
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
        ("retain", rule.retain.map(|it| format!("{it:?}"))),
        ("keepLast", text(rule.keep_last)),
    ]
}

/// The first setting that both have, with different values.
fn differing(a: &Settings, b: &Settings) -> Option<&'static str> {
    let differ = |((_, a), (_, b)): &(&(_, Option<_>), &(_, Option<_>))| {
        a.is_some() && b.is_some() && a != b
    };
    a.iter().zip(b).find(differ).map(|((name, _), _)| *name)
}

fn check(access: &AccessPolicy, namespace: &str, spec: &Value) -> Result<(Rule, Pattern), Refusal> {
    let invalid = |problem: &dyn ToString| Refusal("InvalidSpec", problem.to_string());
    let (at, mut spec) = (Path::top("spec"), spec.clone());
    spec.as_object_mut().and_then(|fields| fields.remove("network"));
    let given: DestinationRule = at.parse(&spec).map_err(|it| invalid(&it))?;
    if given.home.is_some() || given.homes.is_some() {
        let field = if given.home.is_some() { "home" } else { "homes" };
        return Err(invalid(&at.key(field).problem("only the network's manifest gives homes")));
    }
    let rule = given.check(&at).map_err(|it| invalid(&it))?;
    let pattern: Pattern = rule.pattern.parse().map_err(|it| invalid(&it))?;
    let dead_letters = rule.dead_letter.as_ref().map(|it| dead_letters(it, &pattern).parse());
    let dead_letters = dead_letters.transpose().map_err(|it| invalid(&it))?;
    let needed = [("match", Some(&pattern)), ("deadLetter", dead_letters.as_ref())];
    for (field, needed) in needed.into_iter().filter_map(|(field, it)| Some((field, it?))) {
        if !access.lets_declare(namespace, needed) {
            let message = format!(
                "spec.{field}: the network has no rule that lets {namespace}/* manage all of {needed}"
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

    fn reasons(specs: &[Value]) -> Vec<&'static str> {
        verdicts(specs.iter().map(|spec| (spec, None))).into_iter().map(|it| it.0).collect()
    }

    /// The reason and the `maxBytes` of each spec in the namespace `shop`, after its accepted one.
    fn verdicts<'a>(
        specs: impl IntoIterator<Item = (&'a Value, Option<&'a Value>)>,
    ) -> Vec<(&'static str, Option<u64>)> {
        let rules = json!([
            {"serviceAccount": "shop/*", "manage": ["queue:shop.>", "queue:dlq.shop.>"]},
            {"serviceAccount": "shop/one", "manage": ["queue:>"]},
            {"serviceAccount": "bank/*", "manage": ["queue:bank.>"]},
        ]);
        let access = AccessPolicy::read("shop", "demo", &json!({"access": {"rules": rules}}));
        let declare =
            |(spec, accepted)| Declaration { namespace: "shop", name: "d", spec, accepted };
        let brief =
            |it: Verdict| (it.refusal.map_or("", |it| it.0), it.rule.and_then(|it| it.max_bytes));
        judge(&access, &Vec::from_iter(specs.into_iter().map(declare)))
            .into_iter()
            .map(brief)
            .collect()
    }

    #[test]
    fn an_edit_takes_no_rule_away_unless_it_is_accepted() {
        let rule = |name, bytes: u64| json!({"match": format!("queue:{name}"), "maxBytes": bytes});
        let [one, two, other, foreign, bad] =
            [("shop.a", 1), ("shop.a", 2), ("shop.b", 3), ("bank.a", 4), ("shop..", 5)]
                .map(|it| rule(it.0, it.1));
        let (ok, conflict) = (|bytes| ("", Some(bytes)), |bytes| ("Conflict", bytes));
        assert_eq!(verdicts([(&bad, Some(&one))]), [("InvalidSpec", Some(1))]);
        assert_eq!(
            verdicts([(&two, None), (&bad, Some(&one))]),
            [conflict(None), ("InvalidSpec", Some(1))]
        );
        assert_eq!(
            verdicts([(&two, Some(&other)), (&one, Some(&one))]),
            [conflict(Some(3)), ok(1)]
        );
        assert_eq!(verdicts([(&two, Some(&one)), (&two, Some(&one))]), [ok(2), ok(2)]);
        // A grant that has been taken away covers the accepted spec no more.
        assert_eq!(verdicts([(&bad, Some(&foreign))]), [("InvalidSpec", None)]);
        assert_eq!(verdicts([(&foreign, Some(&foreign))]), [("NotGranted", None)]);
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
