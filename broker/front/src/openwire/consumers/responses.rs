//! What the legs' streams bring: deliveries to dispatch, answers, and their end.

use spanmq_api::{
    Error, Reason,
    v1::{Action, ConsumeResponse},
};

use super::{Consumers, Wait};
use crate::{
    backend::Outgoing,
    openwire::{
        client::Client,
        codec::ConsumerKey,
        exception::Exception,
        leg::Role,
        link::{ended_early, is_passing},
    },
};

impl Consumers {
    /// Takes what a leg's stream brings. An error ends the connection.
    pub fn consumed(
        &mut self,
        client: &mut Client,
        number: u64,
        next: Option<Result<Outgoing, Error>>,
    ) -> Result<(), Error> {
        let Some(Ok(Outgoing { response, memory: _held, .. })) = next else {
            return self.ended(
                client,
                number,
                next.and_then(Result::err).unwrap_or_else(ended_early),
            );
        };
        let ConsumeResponse { subscribed, deliveries, settled, drained, quit, revoked, .. } =
            *response;
        let Some(leg) = self.leg(number) else { return Ok(()) };
        leg.outstanding = leg.outstanding.saturating_sub(deliveries.len() as u32);
        settled.filter(|it| it.id != 0).into_iter().for_each(|_| leg.settled());
        let is_drained = drained.inspect(|it| leg.drained(it.id)).map(|it| it.id == leg.pull_id);
        if subscribed.is_some() && leg.role != Role::Closing {
            leg.promise.take().into_iter().for_each(|promise| promise.end(Ok(())));
            client.is_paused &= leg.role != Role::Claim;
        }
        let Role::Consumer(key) = leg.role else {
            let tokens = deliveries.iter().filter_map(|it| it.token.parse().ok());
            tokens.for_each(|token| leg.settle(Action::Release, token));
            return Ok(());
        };
        if is_drained == Some(true) {
            leg.outstanding = 0;
        }
        let Some(consumer) = self.by_key.get_mut(&key) else { return Ok(()) };
        if !revoked.is_empty() {
            consumer.held.revoke(revoked);
        }
        if consumer.is_browser && is_drained.is_some() {
            consumer.browsed += 1;
            if consumer.browsed == consumer.legs.len() {
                client.dispatch(key, None);
            }
        } else if let Some(Wait { undrained: Some(legs), .. }) =
            consumer.wait.as_mut().filter(|_| is_drained == Some(true))
        {
            *legs -= 1;
            if *legs == 0 {
                self.give_up(client, key);
            }
        } else if let Some(it) =
            subscribed.filter(|it| it.waited_until_ms != 0 && !consumer.has_pulled)
        {
            // The client is still in its receive, and has lost the pull.
            self.pull(client, key, it.waited_until_ms)?;
        }
        deliveries
            .into_iter()
            .try_for_each(|delivery| self.deliver(client, key, number, delivery))?;
        quit.map_or(Ok(()), |quit| Err(Error::new(Reason::Quit, quit.reason)))
    }

    fn has_leg_on(&self, key: ConsumerKey, destination: &str) -> bool {
        let legs = self.by_key.get(&key).into_iter().flat_map(|consumer| &consumer.legs);
        legs.filter_map(|number| self.legs.get(number)).any(|leg| leg.destination == destination)
    }

    /// A refusal to subscribe is that consumer's alone. Any other end of a stream is the connection's.
    fn ended(&mut self, client: &mut Client, number: u64, error: Error) -> Result<(), Error> {
        self.closing.remove(&number);
        let Some(leg) = self.legs.remove(&number) else { return Ok(()) };
        match leg.role {
            Role::Closing => leg.end(Ok(())),
            _ if is_passing(&error) || leg.promise.is_none() => return Err(error),
            Role::Claim => {
                let taken =
                    format!("the client ID {:?} is in use by another connection", client.id);
                let error = if error.reason() == Reason::QueueInUse {
                    Error::new(Reason::QueueInUse, taken)
                } else {
                    error
                };
                leg.end(Err(Exception::from(error).of_client_id()));
                client.refuse();
            }
            Role::Keeper => leg.end(Err(error.into())),
            // `a.>` stands for `a` too, but a rule for `a.>` is enough to consume it.
            Role::Consumer(key)
                if error.reason() == Reason::PermissionDenied
                    && self.has_leg_on(key, &format!("{}.>", leg.destination)) =>
            {
                self.by_key.entry(key).and_modify(|it| it.legs.retain(|leg| *leg != number));
                leg.end(Ok(()));
            }
            Role::Consumer(key) => {
                let promise = client.promise(None);
                self.close(key, -1, &promise);
                promise.end(Ok(()));
                leg.end(Err(error.into()));
            }
        }
        Ok(())
    }
}
