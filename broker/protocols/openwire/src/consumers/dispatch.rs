//! Hands a delivery to its consumer as a JMS message, unless that is not to have it.

use spanmq_api::{
    Error,
    v1::{Action, Delivery, Pull},
};

use super::Consumers;
use crate::{client::Client, codec::ConsumerKey, convert};

impl Consumers {
    pub(super) fn deliver(
        &mut self,
        client: &mut Client,
        key: ConsumerKey,
        leg: u64,
        delivery: Delivery,
    ) -> Result<(), Error> {
        let Some(consumer) = self.by_key.get_mut(&key) else { return Ok(()) };
        let (token, is_again) = (delivery.token.parse().ok(), delivery.redelivered);
        if consumer.prefetch == 0 && consumer.wait.is_none() {
            consumer.early.extend(token.is_none().then_some((leg, delivery)));
            self.legs.settle(leg, Action::Release, token);
            return Ok(());
        }
        // A queue keeps such messages for others, so there a selector leaves them out.
        let drops_local = consumer.is_no_local && delivery.destination.starts_with("topic:");
        let mut message = convert::to_jms(delivery, client.read_collection)?;
        let is_local = drops_local && message.id.producer.connection == client.connection;
        if is_local || is_again && consumer.held.renew(&message.id, leg, token) {
            let wait = consumer.wait;
            self.legs.settle(leg, Action::Ack, token.filter(|_| is_local));
            let pull = wait.map(|it| Pull {
                count: 1,
                no_wait: it.undrained.is_some(),
                ..Pull::default()
            });
            self.legs.get_mut(leg).zip(pull).into_iter().for_each(|(leg, pull)| leg.pull(pull));
            return Ok(());
        }
        message.id.dispatch = client.next_dispatch();
        message.dispatched_ms = message.received_ms.max(client.now_ms as i64);
        if let Some(queue) = &consumer.shown_as {
            message.original_destination =
                Some(std::mem::replace(&mut message.destination, queue.clone()));
        }
        consumer.held.insert(&message.id, leg, token, is_again);
        self.held += 1;
        consumer.answered = consumer.wait.map(|it| (message.id.dispatch, it.until_ms));
        client.dispatch(key, Some(&message));
        if self.set_wait(key, None).is_some() {
            self.pull_all(key, Pull::default());
        }
        Ok(())
    }
}
