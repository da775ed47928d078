//! What an OpenWire consumer asks for, as subscriptions here.

use spanmq_api::{Error, checks::invalid};
use spanmq_front::jms::{
    lacks,
    subscribing::{self, Subscriptions, Wanted},
};

use super::{client::Client, codec::ConsumerInfo};

/// Each connection makes one by itself, in a session that is not the application's.
pub fn is_for_temporary_advisories(info: &ConsumerInfo) -> bool {
    info.key.session == -1 && info.destination.name.contains("ActiveMQ.Advisory.TempQueue")
}

pub fn subscriptions(
    client: &Client,
    info: &ConsumerInfo,
    durable: Option<&str>,
) -> Result<Subscriptions, Error> {
    if info.max_pending > 0 {
        return Err(lacks("maximumPendingMessageLimit; see slowAfter in the manifest"));
    }
    if info.prefetch < 0 {
        return Err(invalid(format!("the prefetch is {}, and cannot be negative", info.prefetch)));
    }
    subscribing::subscriptions(&Wanted {
        destination: &info.destination,
        selector: &info.selector,
        durable,
        consumer_id: format!("{}:{}:{}", client.connection, info.key.session, info.key.number),
        without_sender: info.is_no_local.then_some(&client.connection),
        is_browser: info.is_browser,
        is_exclusive: info.is_exclusive,
        is_retroactive: info.is_retroactive,
        priority: info.priority,
    })
}
