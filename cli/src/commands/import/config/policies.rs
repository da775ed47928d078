//! Reads a broker's `policyEntry` and `redeliveryPolicy` elements as fields of rules.

use std::time::Duration;

use humantime::format_duration;
use serde_json::json;
use spanmq_api::{Kind, Pattern};
use spanmq_openwire::activemq::patterns;

use super::{
    rules::{Claim, Field, Map, Rules, SHARED_DEAD_LETTERS, everything, prefix},
    xml::Element,
};

/// Stands for no limit on a backoff.
const LONGEST_DELAY_MS: i64 = 7 * 24 * 3_600_000;
/// With these a backlog does not spill to disk, so `memoryLimit` bounds it.
const VM_CURSORS: [&str; 2] = ["vmQueueCursor", "vmDurableCursor"];
/// Names that mean something else here, or nothing.
const SPECIAL: [(&str, &str); 2] = [
    ("queue:Consumer.", "the queue of a virtual topic follows the rules of that topic"),
    ("topic:ActiveMQ.Advisory.", "there are no advisory topics"),
];

pub fn read<'a>(broker: Element<'a>, rules: &mut Rules<'a>) {
    let usage = broker.all(&["systemUsage", "systemUsage"]);
    let refuses = usage.into_iter().find_map(refuses_when_full);
    for map in broker.all(&["destinationPolicy", "policyMap"]) {
        let lists = [["policyEntries", "policyEntry"], ["defaultEntry", "policyEntry"]];
        for entry in lists.iter().flat_map(|path| map.all(path)) {
            for (pattern, claim) in matched_by(entry) {
                rules.add(&pattern, Map::Policy, claim, &policy(entry, pattern.kind(), refuses));
            }
        }
    }
    let path = ["plugins", "redeliveryPlugin", "redeliveryPolicyMap", "redeliveryPolicyMap"];
    for map in broker.all(&path) {
        map.place().note(
            "redeliveryPolicyMap is carried over, but a message that a JMS client gives up on is a \
             dead letter at once; set the client's own policy",
        );
        let lists = ["redeliveryPolicyEntries", "defaultEntry"];
        for entry in lists.iter().flat_map(|list| map.all(&[list, "redeliveryPolicy"])) {
            for (pattern, claim) in matched_by(entry) {
                rules.add(&pattern, Map::Redelivery, claim, &redelivery(entry));
            }
        }
    }
}

fn matched_by(entry: Element) -> Vec<(Pattern, Claim)> {
    let naming = ["queue", "topic", "tempQueue", "tempTopic", "destination"];
    let names = entry.attributes().map(|it| it.0.into()).chain(entry.children().map(Element::kind));
    if !{ names }.any(|name: String| naming.contains(&&*name)) {
        return [Kind::Queue, Kind::Topic].map(|kind| (everything(kind), Claim::Default)).into();
    }
    let mut matched = Vec::new();
    for kind in [Kind::Queue, Kind::Topic] {
        let Some(name) = entry.get(prefix(kind)) else { continue };
        let all = patterns(kind, &name.text).inspect_err(|error| name.leave(error));
        let all = all.unwrap_or_default();
        for pattern in &all {
            let is_special = |start: &str| {
                pattern.as_str().starts_with(start)
                    && (kind == Kind::Topic || pattern.words().nth(2) == Some("VirtualTopic"))
            };
            let is_implied = all.iter().any(|it| it.as_str() == format!("{pattern}.>"));
            match SPECIAL.iter().find(|(start, _)| is_special(start)) {
                Some((_, why)) => name.leave(why),
                None if is_implied => matched.push((pattern.clone(), Claim::Implied)),
                None => matched.push((pattern.clone(), Claim::Named)),
            }
        }
    }
    matched
}

fn refuses_when_full(element: Element) -> Option<bool> {
    element.flag("sendFailIfNoSpace")
}

fn policy(entry: Element, kind: Kind, broker_refuses: Option<bool>) -> Vec<Field> {
    let mut fields = Vec::new();
    let has_flow_control = entry.flag("producerFlowControl") != Some(false);
    let refuses = refuses_when_full(entry).or(broker_refuses) == Some(true);
    if let Some((size, limit)) = entry.get("memoryLimit").and_then(|it| Some((it.size()?, it))) {
        let mut cursors = entry.children().flat_map(Element::children);
        let stays_in_memory = cursors.any(|it| VM_CURSORS.contains(&&*it.kind()));
        if has_flow_control && (refuses || stays_in_memory) {
            limit.place.note(format_args!(
                "memoryLimit becomes maxBytes, which holds producers back and fails transactions \
                 once {size} is stored; raise it or take it out if a backlog may be larger"
            ));
            fields.push(("maxBytes", size.into(), limit.place));
            fields.extend(refuses.then(|| ("whenFull", "Refuse".into(), limit.place)));
        } else {
            limit.leave("a backlog goes to disk, as in ActiveMQ; to bound it, set maxBytes");
        }
    }
    if entry.flag("prioritizedMessages") == Some(false) {
        entry.place().note("prioritizedMessages is not carried over: priorities are always on");
    }
    for strategy in entry.all(&["deadLetterStrategy"]).into_iter().flat_map(Element::children) {
        let (letters, drops_expired) = match &*strategy.kind() {
            "individualDeadLetterStrategy" => (individual(strategy.open(), kind), false),
            "sharedDeadLetterStrategy" => (shared(strategy.open()), false),
            "discarding" | "discardingDeadLetterStrategy" => (SHARED_DEAD_LETTERS.into(), true),
            _ => continue,
        };
        fields.push(("deadLetter", letters.into(), strategy.place()));
        if drops_expired || strategy.flag("processExpired") == Some(false) {
            fields.push(("whenExpired", "Drop".into(), strategy.place()));
        }
    }
    if kind == Kind::Topic {
        let policies =
            entry.all(&["subscriptionRecoveryPolicy"]).into_iter().flat_map(Element::children);
        fields.extend(policies.filter_map(recovery));
    }
    fields
}

/// What a retroactive consumer gets, with ActiveMQ's defaults.
fn recovery(policy: Element) -> Option<Field> {
    let number = |name, default| {
        let given = policy.open().get(name);
        given
            .map_or(Some(default), |it| it.parse("a whole number", |text| text.parse::<u64>().ok()))
    };
    let (field, value) = match &*policy.kind() {
        "lastImageSubscriptionRecoveryPolicy" => ("keepLast", true.into()),
        "noSubscriptionRecoveryPolicy" => ("keepLast", false.into()),
        "timedSubscriptionRecoveryPolicy" => {
            let age = Duration::from_millis(number("recoverDuration", 60_000)?.max(1_000));
            ("retain", json!({"maxAge": format_duration(age).to_string()}))
        }
        "fixedSizedSubscriptionRecoveryPolicy" => {
            policy.place().note(
                "maximumSize becomes retain.maxBytes, which is for all of a rule's topics together; \
                 raise it if there are many",
            );
            ("retain", json!({"maxBytes": number("maximumSize", 64 << 10)?}))
        }
        "fixedCountSubscriptionRecoveryPolicy" if number("maximumSize", 100)? == 1 => {
            ("keepLast", true.into())
        }
        "fixedCountSubscriptionRecoveryPolicy" => {
            policy
                .open()
                .place()
                .note("a count of messages is not carried over: set retain by age or bytes");
            return None;
        }
        _ => return None,
    };
    Some((field, value, policy.open().place()))
}

fn individual(strategy: Element, kind: Kind) -> String {
    let settings = [
        ("queuePrefix", "ActiveMQ.DLQ.Queue.", "queueSuffix", "useQueueForQueueMessages"),
        ("topicPrefix", "ActiveMQ.DLQ.Topic.", "topicSuffix", "useQueueForTopicMessages"),
    ];
    // Those of the other kind have no effect in ActiveMQ either, so they count as read.
    let [for_queues, for_topics] = settings.map(|(before, default, after, uses_queue)| {
        let before = strategy.get(before).map_or(default.into(), |it| it.text);
        let after = strategy.get(after).map(|it| it.text).unwrap_or_default();
        let to = if strategy.flag(uses_queue) == Some(false) { Kind::Topic } else { Kind::Queue };
        format!("{}:{before}{{name}}{after}", prefix(to))
    });
    if kind == Kind::Queue { for_queues } else { for_topics }
}

fn shared(strategy: Element) -> String {
    let nested = |kind| {
        let destination = *strategy.all(&["deadLetterQueue", prefix(kind)]).first()?;
        let name = destination.get("physicalName").or_else(|| destination.get("name"))?;
        Some(format!("{}:{}", prefix(kind), name.text))
    };
    let named = [Kind::Queue, Kind::Topic].into_iter().find_map(nested);
    named.unwrap_or(SHARED_DEAD_LETTERS.into())
}

/// With ActiveMQ's defaults, so that no rule inherits any of it.
fn redelivery(entry: Element) -> Vec<Field> {
    let number = |name| entry.get(name)?.parse("a whole number", |text| text.parse::<i64>().ok());
    let (first, later) = (number("initialRedeliveryDelay"), number("redeliveryDelay"));
    let delay = first.or(later).unwrap_or(1_000).max(0);
    let finite = |text: &str| text.parse::<f64>().ok().filter(|it| it.is_finite());
    let multiplier = entry.get("backOffMultiplier").and_then(|it| it.parse("a number", finite));
    let grows = entry.flag("useExponentialBackOff") == Some(true);
    if !grows && later.is_some_and(|later| later != delay) {
        entry.place().note("redeliveryDelay is not carried over: each delay is the initial one");
    }
    let longest =
        number("maximumRedeliveryDelay").filter(|ms| *ms >= 0).unwrap_or(LONGEST_DELAY_MS);
    let time = |ms: i64| format_duration(Duration::from_millis(ms as u64)).to_string();
    let backoff = json!({
        "delay": time(delay),
        "multiplier": if grows { multiplier.unwrap_or(5.0) } else { 1.0 },
        "maxDelay": time(if grows { longest.max(delay) } else { delay }),
    });
    // Ours counts the first delivery too, and has 0 where ActiveMQ has -1.
    let deliveries = number("maximumRedeliveries").unwrap_or(6).saturating_add(1).max(0);
    vec![
        ("maxDeliveries", deliveries.into(), entry.place()),
        ("redelivery", backoff, entry.place()),
    ]
}
