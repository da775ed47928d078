//! ACK and NACK frames, as the settling of tokens.

use std::{collections::BTreeSet, fmt};

use spanmq_api::{Error, Reason, Token, parse_message_id, v1::Action};
use spanmq_front::session::taken_back;

use super::{Subscriptions, held::Holding};
use crate::{
    client::Client,
    codec::{Frame, Version, quoted},
    protocol::{Dispatch, Promise},
    subscribing::AckMode,
};

const CONNECTION_DIGITS: usize = 12;

/// The `ack` header of 1.2. One that a client has kept from an earlier connection names nothing.
pub struct AckId<'a> {
    connection: &'a str,
    dispatch: Dispatch,
}

impl<'a> AckId<'a> {
    pub fn of(session: &'a str, dispatch: Dispatch) -> Self {
        Self { connection: &session[..CONNECTION_DIGITS], dispatch }
    }

    fn parse(text: &'a str) -> Option<Self> {
        let (connection, rest) = text.split_at_checked(CONNECTION_DIGITS)?;
        let (subscription, number) = rest.strip_prefix('.')?.split_once('.')?;
        let dispatch =
            Dispatch { subscription: subscription.parse().ok()?, number: number.parse().ok()? };
        Some(Self { connection, dispatch })
    }
}

impl fmt::Display for AckId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}.{}", self.connection, self.dispatch.subscription, self.dispatch.number)
    }
}

impl Subscriptions {
    /// The messages that an ACK or a NACK is for.
    ///
    /// One that comes twice, or after its subscription has closed, does no harm. That is an error
    /// only if the client `relies` on it, by a receipt or a transaction.
    pub fn named_by(
        &self,
        client: &Client,
        frame: &Frame,
        relies: bool,
    ) -> Result<Vec<Dispatch>, Error> {
        let has_ack_ids = client.output.version == Version::V12;
        let (given, ours) = if has_ack_ids { ("id", "ack") } else { ("message-id", "message-id") };
        let id = frame.require(given)?;
        let malformed = || {
            let message = format!("{} is not the {ours} header of a MESSAGE", quoted(id));
            Error::new(Reason::InvalidToken, message)
        };
        let last = if has_ack_ids {
            let AckId { connection, dispatch } = AckId::parse(id).ok_or_else(malformed)?;
            client.session.starts_with(connection).then_some(dispatch)
        } else {
            let within = frame.get("subscription").map(|key| self.by_key.get(key));
            let is_within =
                |it: &Dispatch| within.is_none_or(|number| number == Some(&it.subscription));
            let all = self.held.shown_as(id).filter(is_within);
            let found = all.min_by_key(|it| self.held.pledged(*it).is_some());
            if found.is_none() && !self.has_shown_sender_ids && parse_message_id(id).is_err() {
                return Err(malformed());
            }
            found
        };
        let named = last.map(|last| {
            let mode = self.all.get(&last.subscription).map(|it| it.terms.mode);
            self.held.answered_by(last, mode == Some(AckMode::Client))
        });
        let named = named.unwrap_or_default();
        if relies && named.is_empty() && last.is_none_or(|it| self.held.pledged(it).is_none()) {
            let message =
                format!("no subscription waits for the message {} to be acknowledged", quoted(id));
            return Err(Error::new(Reason::StaleToken, message));
        }
        Ok(named)
    }

    /// Counts one message more or fewer toward a subscription's prefetch.
    fn count(&mut self, dispatch: Dispatch, change: i32) {
        if let Some(it) = self.all.get_mut(&dispatch.subscription) {
            it.unanswered = it.unanswered.saturating_add_signed(change);
            self.legs.touch(&it.legs);
        }
    }

    /// Gives a message to a transaction, or takes it back.
    pub fn set_pledged(&mut self, dispatch: Dispatch, is_pledged: bool) {
        if self.held.set_pledged(dispatch, is_pledged) {
            self.count(dispatch, if is_pledged { -1 } else { 1 });
        }
    }

    /// For a commit, which fails unless the message is still the client's.
    pub fn token_of(&self, dispatch: Dispatch) -> Result<Option<Token>, Error> {
        let holding = self.held.pledged(dispatch).filter(|it| !it.is_revoked);
        holding.map(|it| it.token).ok_or_else(taken_back)
    }

    /// Forgets a message, and gives what was known of it.
    pub fn finish(&mut self, dispatch: Dispatch) -> Option<Holding> {
        if self.held.pledged(dispatch).is_none() {
            self.count(dispatch, -1);
        }
        self.held.remove(dispatch)
    }

    /// A promise waits until that is stored, and fails if a home has taken one of them back.
    pub fn settle(
        &mut self,
        all: impl IntoIterator<Item = (Dispatch, Action)>,
        promise: Option<&Promise>,
    ) {
        let (mut legs, mut has_revoked) = (BTreeSet::new(), false);
        for (dispatch, action) in all {
            let Some(Holding { leg, token, is_revoked, .. }) = self.finish(dispatch) else {
                continue;
            };
            self.legs.settle(leg, action, token.filter(|_| !is_revoked));
            legs.extend(promise.and(token).map(|_| leg));
            has_revoked |= is_revoked;
        }
        let Some(promise) = promise else { return };
        if has_revoked {
            return promise.part().end(Err(taken_back()));
        }
        for number in legs {
            self.legs.get_mut(number).into_iter().for_each(|leg| leg.await_settled(promise.part()));
        }
    }
}
