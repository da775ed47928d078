//! Names each setting of a file that nothing has read.

use super::xml::{Element, Place};

/// What there is here in the place of some settings.
const HINTS: &[(&[&str], &str)] = &[
    (&["networkTTL", "messageTTL", "consumerTTL"], "links reach every broker"),
    (&["conduitSubscriptions", "suppressDuplicateQueueSubscriptions"], "a bridge carries one copy"),
    (
        &[
            "excludedDestinations",
            "dynamicallyIncludedDestinations",
            "staticallyIncludedDestinations",
        ],
        "a link carries whatever is wanted beyond it; see access.rules",
    ),
    (&["userName", "password"], "brokers know each other by their certificates"),
    (&["sslContext"], "the operator issues certificates"),
    (
        &["simpleAuthenticationPlugin", "jaasAuthenticationPlugin", "authorizationPlugin"],
        "see access.rules",
    ),
    (&["kahaDB", "mKahaDB", "levelDB", "dataDirectory"], "each broker has a log on its own volume"),
    (&["jdbcPersistenceAdapter", "replicatedLevelDB"], "for a standby, see replicas"),
    (&["persistent"], "queues are always stored"),
    (&["schedulerSupport"], "delays are always on"),
    (&["useJmx", "managementContext"], "see spanmq console, and the metrics"),
    (&["memoryUsage"], "see template.resources"),
    (&["destinations"], "a queue is made by its first use"),
    (
        &["destinationInterceptors"],
        "a virtualTopic works only as Consumer.*.VirtualTopic.>, and a compositeQueue or \
         compositeTopic forwards nothing",
    ),
    (&["pendingMessageLimitStrategy", "slowConsumerStrategy"], "see slowAfter"),
    (&["networkBridgeFilterFactory"], "messages stay at their queue's home"),
    (&["gcInactiveDestinations"], "an empty queue goes by itself after an hour"),
    (
        &["discarding", "discardingDeadLetterStrategy"],
        "only expired messages can be dropped; failed ones collect in ActiveMQ.DLQ",
    ),
    (&["sendFailIfNoSpaceAfterTimeout"], "see whenFull"),
    (&["import"], "that file is not read"),
];

/// It goes only into elements that have been read, and so not deep.
pub fn name_all(element: Element) {
    let kind = element.kind();
    for (name, place) in element.attributes().filter(|(_, place)| !place.is_read()) {
        name_one(&format!("{name} of {kind}"), name, place);
    }
    for child in element.children() {
        match child.place().is_read() {
            true => name_all(child),
            false => name_one(&child.kind(), &child.kind(), child.place()),
        }
    }
}

fn name_one(what: &str, name: &str, place: Place) {
    match HINTS.iter().find(|(names, _)| names.contains(&name)) {
        Some((_, hint)) => place.note(format_args!("{what} is not carried over: {hint}")),
        None => place.note(format_args!("{what} is not carried over")),
    }
}
