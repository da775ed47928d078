//! What the legs' streams bring, as MESSAGE frames.

use spanmq_api::{
    Error, Reason,
    limits::MAX_NAME_BYTES,
    v1::{Action, Delivery},
};
use spanmq_front::{
    Outgoing,
    session::{Brought, Leg, Role},
};

use super::{Subscriptions, Unwritten, acks::AckId};
use crate::{
    client::Client,
    codec::Version,
    message,
    protocol::{Dispatch, Link, Stomp},
    subscribing::AckMode,
};

/// Whether any client would give this back in an ACK as it is.
fn is_plain(id: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&id.len())
        && id.bytes().all(|it| it.is_ascii_graphic() && it != b'\\')
}

impl Subscriptions {
    /// Takes what a leg's stream brings. An error ends the connection.
    pub fn consumed(
        &mut self,
        (client, link): (&mut Client, &mut Link),
        leg: u64,
        next: Option<Result<Outgoing, Error>>,
    ) -> Result<(), Error> {
        match self.legs.consumed(leg, next)? {
            Brought::Nothing | Brought::Claimed => {}
            Brought::Refused(claim, error) if claim.role == Role::Claim => {
                client.claim_refused(link, *claim, error);
            }
            Brought::Refused(refused, error) => self.refused((leg, *refused), error),
            Brought::Response(number, Outgoing { response, memory: _held, .. }, is_drained) => {
                if !response.revoked.is_empty() {
                    self.held.revoke((number, leg), &response.revoked);
                }
                response.deliveries.iter().for_each(|it| self.deliver(client, (number, leg), it));
                if is_drained.is_some() {
                    self.browsed(client, number);
                }
            }
        }
        Ok(())
    }

    fn deliver(&mut self, client: &mut Client, (number, leg): (u64, u64), delivery: &Delivery) {
        let Some(subscription) = self.all.get_mut(&number) else { return };
        let terms = &subscription.terms;
        let token = Some(&delivery.token).filter(|it| !it.is_empty() && !terms.is_browser);
        let token = token.and_then(|it| it.parse().ok());
        if client.has_left {
            // One that does not pull would only be sent it again.
            let unseen = token.filter(|_| terms.pulls());
            return self.legs.settle(leg, Action::Release, unseen);
        }
        let metadata = delivery.options.as_ref().and_then(|it| it.metadata.as_ref());
        let sender_id = metadata.map_or("", |it| &it.id);
        if terms.is_no_local && sender_id.starts_with(&client.session) {
            return self.legs.settle(leg, Action::Ack, token);
        }
        if delivery.redelivered && self.held.renew(leg, &delivery.id, token) {
            return;
        }

        // Before 1.2 an ACK gives the message-id, which must then name this message alone.
        let (is_auto, has_ack_ids) =
            (terms.mode == AckMode::Auto, client.output.version == Version::V12);
        let is_named_by_id = !is_auto && !has_ack_ids;
        let shows_sender_id = !sender_id.is_empty()
            && (!is_named_by_id
                || is_plain(sender_id) && self.held.shown_as(sender_id).next().is_none());
        let id = if shows_sender_id { sender_id } else { &delivery.id };
        self.has_shown_sender_ids |= shows_sender_id;
        self.last_dispatch += 1;
        let dispatch = Dispatch { subscription: number, number: self.last_dispatch };

        if self.last_shown.0 != delivery.destination {
            let shown = client.names.show(&delivery.destination).unwrap_or_default();
            self.last_shown = (delivery.destination.clone(), shown);
        }
        let mut frame = client.output.frame("MESSAGE");
        (frame.header(
            "destination",
            if terms.is_virtual { &terms.destination } else { &self.last_shown.1 },
        ))
        .optional("original-destination", terms.is_virtual.then_some(&self.last_shown.1))
        .header("message-id", id)
        .optional("subscription", terms.id.as_deref());
        if has_ack_ids && !is_auto {
            frame.plain("ack", AckId::of(&client.session, dispatch));
        }
        message::write(&mut frame, delivery, &client.names);

        if is_auto {
            let end = client.output.appended();
            self.unwritten.extend(token.map(|token| Unwritten { end, leg, token }));
        } else {
            subscription.unanswered += 1;
            self.held.insert(dispatch, (leg, token), (&delivery.id, is_named_by_id.then_some(id)));
        }
    }

    /// A leg has nothing more. Once all of a browser's have said so, an empty message tells the client.
    fn browsed(&mut self, client: &mut Client, number: u64) {
        let Some(it) = self.all.get_mut(&number).filter(|it| it.terms.is_browser) else { return };
        it.browsed += 1;
        if it.browsed == it.legs.len() {
            (client.output.frame("MESSAGE"))
                .header("destination", &it.terms.destination)
                .plain("message-id", "0000000000000000-0")
                .optional("subscription", it.terms.id.as_deref())
                .plain("browser", "end")
                .end(&[]);
        }
    }

    fn refused(&mut self, (number, leg): (u64, Leg<Stomp>), error: Error) {
        let subscription = match leg.role {
            Role::Consumer(key) => self.all.get_mut(&key),
            _ => None,
        };
        let wider = format!("{}.>", leg.destination);
        let is_wider =
            |other: &u64| self.legs.get(*other).is_some_and(|it| it.destination == wider);
        let result = match (subscription, error.reason()) {
            // `a.>` stands for `a` too, but a rule for `a.>` is enough to consume it.
            (Some(it), Reason::PermissionDenied) if it.legs.iter().any(is_wider) => {
                it.legs.retain(|leg| *leg != number);
                Ok(())
            }
            _ => Err(error),
        };
        leg.end(result);
    }
}
