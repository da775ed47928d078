//! What the legs' streams bring: deliveries to dispatch, answers, and their end.

use spanmq_api::{Error, Reason, v1::ConsumeResponse};
use spanmq_front::{
    Outgoing,
    session::{Brought, Leg, Role},
};

use super::{Consumers, Wait};
use crate::{
    client::Client,
    codec::ConsumerKey,
    exception::Exception,
    protocol::{Due, Link, OpenWire},
};

impl Consumers {
    /// Takes what a leg's stream brings. An error ends the connection.
    pub fn consumed(
        &mut self,
        (client, link): (&mut Client, &Link),
        number: u64,
        next: Option<Result<Outgoing, Error>>,
    ) -> Result<(), Error> {
        match self.legs.consumed(number, next)? {
            Brought::Nothing => {}
            Brought::Claimed => client.is_paused = false,
            Brought::Refused(leg, error) => self.refused((client, link), (number, *leg), error),
            Brought::Response(key, Outgoing { response, memory: _held, .. }, is_drained) => {
                self.respond(client, (key, number), *response, is_drained)?;
            }
        }
        Ok(())
    }

    fn respond(
        &mut self,
        client: &mut Client,
        (key, number): (ConsumerKey, u64),
        ConsumeResponse { subscribed, deliveries, revoked, .. }: ConsumeResponse,
        is_drained: Option<bool>,
    ) -> Result<(), Error> {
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
        deliveries.into_iter().try_for_each(|delivery| self.deliver(client, key, number, delivery))
    }

    fn has_leg_on(&self, key: ConsumerKey, destination: &str) -> bool {
        let legs = self.by_key.get(&key).into_iter().flat_map(|consumer| &consumer.legs);
        legs.filter_map(|number| self.legs.get(*number)).any(|leg| leg.destination == destination)
    }

    fn refused(
        &mut self,
        (client, link): (&mut Client, &Link),
        (number, leg): (u64, Leg<OpenWire>),
        error: Error,
    ) {
        match leg.role {
            Role::Claim => {
                let taken =
                    format!("the client ID {:?} is in use by another connection", link.client_id);
                let error = if error.reason() == Reason::QueueInUse {
                    Error::new(Reason::QueueInUse, taken)
                } else {
                    error
                };
                leg.end(Err(Exception::from(error).of_client_id()));
                client.refuse();
            }
            Role::Keeper | Role::Closing => leg.end(Err(error.into())),
            // `a.>` stands for `a` too, but a rule for `a.>` is enough to consume it.
            Role::Consumer(key)
                if error.reason() == Reason::PermissionDenied
                    && self.has_leg_on(key, &format!("{}.>", leg.destination)) =>
            {
                self.by_key.entry(key).and_modify(|it| it.legs.retain(|leg| *leg != number));
                leg.end(Ok(()));
            }
            Role::Consumer(key) => {
                let promise = link.promise(Due::default());
                self.close(key, -1, &promise);
                promise.end(Ok(()));
                leg.end(Err(error.into()));
            }
        }
    }
}
