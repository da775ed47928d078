//! A CONNECT, a SUBSCRIBE or an UNSUBSCRIBE, from when it is taken until it is answered.

use std::collections::BTreeMap;

use spanmq_api::{Error, Reason, check_label};

use crate::{
    client::Client,
    codec::{Filter, MAX_FILTERS, codes},
    deliveries::Deliveries,
    entries::{Kept, SubscriptionEntry, new_subscription_key},
    names,
    protocol::Due,
    session::Mark,
    subscriptions::Subscriptions,
};

/// How long a request waits for what it can do without.
pub const PATIENCE_MS: u64 = 5_000;

pub enum Asked {
    /// The subscriptions that the session has are opened again.
    Connect,
    Subscribe {
        id: u16,
        subscription_id: u32,
        filters: Vec<Filter>,
    },
    Unsubscribe {
        id: u16,
    },
}

/// What a request waits for, in this order.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// What the client has published before. It may be among the retained messages.
    Publishing,
    /// The session. It names a durable subscription before that exists, so that none is left behind.
    Storing,
    Opening,
    /// The homes of the retained messages, to fix which those are.
    Locating,
    Closing,
}

pub struct Request {
    pub asked: Asked,
    stage: Stage,
    mark: Mark,
    /// For each filter.
    codes: Vec<u8>,
    /// The subscriptions that it makes, with their places among those.
    places: BTreeMap<u64, Vec<usize>>,
    /// How many promises it waits for.
    pub awaited: usize,
    first_error: Option<Error>,
    pub late_at_ms: u64,
}

/// What a filter is granted, in place of what the session had for it.
fn entry_for(
    filter: &Filter,
    subscription_id: u32,
    old: Option<&SubscriptionEntry>,
) -> Result<SubscriptionEntry, Error> {
    let wanted = names::wanted(&filter.text)?;
    wanted
        .group
        .map_or(Ok(()), |group| check_label("group's name", &format!("$share/{group}/#")))?;
    let most = match wanted.group {
        _ if wanted.patterns.iter().any(|it| it.reply_address().is_some()) => 0,
        // What a member leaves unfinished goes to another, which QoS 2 would forbid.
        Some(_) => 1,
        None => 2,
    };
    let qos = filter.qos.min(most);
    let wants_retained =
        filter.retain_handling == 0 || filter.retain_handling == 1 && old.is_none();
    Ok(SubscriptionEntry {
        filter: filter.text.clone(),
        qos: qos.into(),
        no_local: filter.no_local,
        retain_as_published: filter.retain_as_published,
        subscription_id,
        is_durable: qos > 0 || wanted.group.is_some() || old.is_some_and(|it| it.is_durable),
        is_owed_retained: wanted.group.is_none() && wants_retained
            || old.is_some_and(|it| it.is_owed_retained),
    })
}

impl Request {
    fn new(asked: Asked, stage: Stage, client: &Client) -> Self {
        let (mark, late_at_ms) = (Mark::default(), client.now_ms + PATIENCE_MS);
        let (codes, places, awaited, first_error) = Default::default();
        Self { asked, stage, mark, codes, places, awaited, first_error, late_at_ms }
    }

    /// `keys` are the session's subscriptions, and `awaited` counts those of an earlier one that
    /// are being released.
    pub fn connect(client: &Client, keys: Vec<u64>, awaited: usize) -> Self {
        let places = keys.into_iter().map(|key| (key, Vec::new())).collect();
        Self { places, awaited, ..Self::new(Asked::Connect, Stage::Storing, client) }
    }

    pub fn subscribe(client: &Client, id: u16, subscription_id: u32, filters: Vec<Filter>) -> Self {
        Self::new(Asked::Subscribe { id, subscription_id, filters }, Stage::Publishing, client)
    }

    pub fn unsubscribe(
        (client, all, out): (&mut Client, &mut Subscriptions, &mut Deliveries),
        id: u16,
        filters: &[String],
    ) -> Self {
        let mut request = Self::new(Asked::Unsubscribe { id }, Stage::Closing, client);
        for filter in filters {
            let key = all.find(filter).map(|(key, _)| key);
            key.into_iter().for_each(|key| all.end(client, out, key, Due::Closed));
            request.awaited += usize::from(key.is_some());
            request.codes.push(key.map_or(codes::NO_SUBSCRIPTION, |_| codes::SUCCESS));
        }
        Self { mark: client.session.mark(), ..request }
    }

    /// Makes or changes the subscriptions of a SUBSCRIBE.
    fn grant(&mut self, client: &mut Client, all: &mut Subscriptions) {
        let Asked::Subscribe { subscription_id, filters, .. } = &mut self.asked else { return };
        for (place, filter) in std::mem::take(filters).iter().enumerate() {
            let (key, old) = all.find(&filter.text).unzip();
            let entry = match key {
                None if all.len() >= MAX_FILTERS => {
                    let why = format!("a session has at most {MAX_FILTERS} subscriptions");
                    Err(Error::new(Reason::LimitReached, why))
                }
                _ => entry_for(filter, *subscription_id, old),
            };
            let key = key.unwrap_or_else(new_subscription_key);
            match entry.and_then(|it| all.set(client, key, it.clone()).map(|()| it)) {
                Ok(entry) => {
                    self.codes.push(entry.qos as u8);
                    self.places.entry(key).or_default().push(place);
                    client.session.set(key, Kept::Subscription(entry));
                }
                Err(error) => {
                    self.codes.push(codes::of_subscribe(&error));
                    self.first_error.get_or_insert(error);
                }
            }
        }
        self.mark = client.session.mark();
    }

    pub fn makes(&self, key: u64) -> bool {
        self.places.contains_key(&key)
    }

    /// Notes that one of its subscriptions has been refused.
    pub fn refuse(&mut self, key: u64, error: Error) {
        for place in self.places.remove(&key).into_iter().flatten() {
            self.codes[place] = codes::of_subscribe(&error);
        }
        self.first_error.get_or_insert(error);
    }

    /// Goes on as far as it can. True once it is to be answered.
    pub fn advance(
        &mut self,
        client: &mut Client,
        all: &mut Subscriptions,
        has_published: bool,
    ) -> bool {
        let is_late = client.now_ms >= self.late_at_ms;
        if self.stage == Stage::Publishing && (has_published || is_late) {
            self.grant(client, all);
            self.stage = Stage::Storing;
        }
        let has_stored = client.session.has_stored(self.mark);
        if self.stage == Stage::Storing && has_stored {
            self.places.keys().for_each(|key| all.open(client, *key));
            (self.stage, self.awaited) = (Stage::Opening, self.awaited + self.places.len());
        }
        // A session's durable subscriptions are there, whether or not their homes answer.
        let may_go_on = is_late && matches!(self.asked, Asked::Connect);
        if self.stage == Stage::Opening && (self.awaited == 0 || may_go_on) {
            self.places.keys().for_each(|key| all.open_snapshots(client, *key));
            (self.stage, self.awaited) = (Stage::Locating, self.awaited + self.places.len());
            self.late_at_ms = if may_go_on { 0 } else { client.now_ms + PATIENCE_MS };
        }
        match self.stage {
            Stage::Locating => self.awaited == 0 || client.now_ms >= self.late_at_ms,
            Stage::Closing => self.awaited == 0 && has_stored,
            _ => false,
        }
    }

    /// Writes the answer, but for a CONNACK, and lets its subscriptions' messages follow.
    pub fn finish(self, client: &mut Client, all: &mut Subscriptions) {
        match self.asked {
            Asked::Connect => {}
            Asked::Subscribe { id, .. } => {
                client.replies.subscribed(id, &self.codes, self.first_error.as_ref())
            }
            Asked::Unsubscribe { id } => client.replies.unsubscribed(id, &self.codes),
        }
        self.places.keys().for_each(|key| all.start(client, *key, self.awaited > 0));
    }

    pub fn memory_bytes(&self) -> usize {
        let Asked::Subscribe { filters, .. } = &self.asked else { return 0 };
        filters.iter().map(|it| it.text.len() + size_of::<Filter>()).sum()
    }
}
