//! One reader of retained topics: its cursor, its homes, and what they have sent ahead.
//!
//! It first asks every home where its start is, and then reads from each. The cursor moves only as
//! messages go to the client. So all else can be dropped at any time, and asked for again.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{
    Error, Pattern, Reason,
    budget::Holder,
    internal::v1::{
        Cursor, Demand, Ids, Lane, Locate, Located, Position, Read, ReadItem, ToHome,
        envelope::Body, to_home::Request, to_relay::Answer,
    },
    live::{Credit, DeliveryStats},
    packed, timestamp,
    v1::{ConsumeResponse, DeliveryBatch, Gap, GapReason, Start, Subscribe, start::Point},
};
use spanmq_home::{policy::Policy, unknown_id};

use super::handles::Handles;
use crate::{io::ClientId, network::Network, plan::BrokerId};

/// What each home may send ahead of the client.
const WINDOW_BYTES: u64 = 1 << 20;
const RESPONSE_BYTES: u64 = 128 << 10;
/// So that a plain stub too gets all of a response at once, with its cursor.
const RESPONSE_MESSAGES: u32 = 1_024;
/// How soon a home that does not serve the reader yet is asked again.
const RETRY_MS: u64 = 25;

#[derive(Default)]
struct Home {
    /// Set while it has been asked.
    handle: Option<u64>,
    due_ms: u64,
    /// Its answer to where the reader starts.
    located: Option<Located>,
    /// The cost of its items that have gone to the client, and the limit that it was last told.
    taken_bytes: u64,
    byte_limit: u64,
    is_at_end: bool,
    /// The cursor has a position for each of its sections, under the present homes.
    is_placed: bool,
}

pub struct Reader {
    client: ClientId,
    pattern: Pattern,
    selector: String,
    /// Set until every home has said where that is.
    start: Option<Start>,
    cursor: Cursor,
    /// It reads only last values, which any topic may have.
    is_snapshot: bool,
    /// Of the rules and of the homes that it goes by.
    rules: u64,
    generation: u64,
    homes: BTreeMap<BrokerId, Home>,
    items: VecDeque<(BrokerId, ReadItem)>,
    /// It goes before the items.
    gap: Option<Gap>,
    /// It has given up its items, and asks for none until its client reads again.
    pub is_resting: bool,
}

impl Reader {
    pub fn new(
        client: ClientId,
        pattern: &Pattern,
        to: &Subscribe,
        policy: &Policy,
    ) -> Result<Self, Error> {
        let start = to.start.clone().unwrap_or_default();
        start.check()?;
        let is_snapshot = matches!(start.point, Some(Point::Snapshot(_)));
        if !start.or_live && !is_snapshot {
            policy.retention.check(pattern)?;
        }
        let (is_back, has_live_part) =
            (!to.cursor.is_empty(), !is_snapshot && !policy.retention.retains_all(pattern));
        let cursor = if is_back { Cursor::from_bytes(&to.cursor)? } else { Cursor::default() };
        let gap = (is_back && (has_live_part || cursor.has_live_part)).then(|| Gap {
            reason: GapReason::Reconnected.into(),
            detail: "the reader was away, and some of its topics retain nothing".into(),
        });
        let mut reader = Self {
            client,
            pattern: pattern.clone(),
            selector: to.selector.clone(),
            start: (!is_back).then_some(start),
            cursor: Cursor { has_live_part, ..cursor },
            is_snapshot,
            rules: 0,
            generation: 0,
            homes: BTreeMap::new(),
            items: VecDeque::new(),
            gap,
            is_resting: false,
        };
        reader.find_homes(policy);
        Ok(reader)
    }

    fn find_homes(&mut self, policy: &Policy) {
        (self.rules, self.generation) =
            (policy.retention.digest(&self.pattern), policy.generation());
        let homes = policy.homes_of(&self.pattern).into_iter();
        let homes =
            homes.filter(|_| self.is_snapshot || policy.retention.retains_any(&self.pattern));
        self.homes = homes.map(|home| (home, Home::default())).collect();
        self.start.take_if(|_| self.homes.is_empty());
    }

    /// Whether some of its topics retain nothing, so that it needs their fan-out.
    pub fn has_live_part(&self) -> bool {
        self.cursor.has_live_part
    }

    /// The cursor that it starts with, once that is known.
    pub fn located(&self) -> Option<bytes::Bytes> {
        self.start.is_none().then(|| self.cursor.to_bytes())
    }

    /// Whether it has given out all that its homes have.
    pub fn is_at_end(&self) -> bool {
        self.items.is_empty() && self.homes.values().all(|home| home.is_at_end)
    }

    pub fn has_items(&self) -> bool {
        !self.items.is_empty()
    }

    /// Follows a new plan. An error must end the stream, and its client then comes back.
    pub fn replan(&mut self, policy: &Policy, handles: &mut Handles) -> Result<(), Error> {
        let has_same_rules = self.rules == policy.retention.digest(&self.pattern);
        if !has_same_rules
            && !self.is_snapshot
            && (self.has_live_part() || !policy.retention.retains_all(&self.pattern))
        {
            let message = format!("the rules for what {} retains have changed", self.pattern);
            return Err(Error::new(Reason::Unavailable, message));
        }
        if !has_same_rules || self.generation != policy.generation() {
            self.leave_all(handles);
            self.find_homes(policy);
        }
        Ok(())
    }

    /// Drops what a home has sent ahead. It is asked again from the cursor, no sooner than `due_ms`.
    pub fn leave(&mut self, broker: BrokerId, due_ms: u64, handles: &mut Handles) {
        if let Some(home) = self.homes.get_mut(&broker) {
            home.handle.into_iter().for_each(|handle| handles.release(broker, handle));
            *home = Home { due_ms, located: home.located.take(), ..Home::default() };
            self.items.retain(|(from, _)| *from != broker);
        }
    }

    pub fn leave_all(&mut self, handles: &mut Handles) {
        for broker in Vec::from_iter(self.homes.keys().copied()) {
            self.leave(broker, 0, handles);
        }
        self.items.shrink_to_fit();
    }

    /// When the message that it starts after was published, once a home has found that.
    fn found_at_ms(&self) -> Option<u64> {
        self.homes.values().find_map(|home| home.located.as_ref()?.published_at_ms)
    }

    /// Tells its homes what they have yet to hear. True if one is to be asked later.
    pub fn ask(&mut self, network: &mut Network, handles: &mut Handles) -> bool {
        let start = match self.found_at_ms() {
            Some(ms) => self.start.as_ref().map(|_| Point::Time(timestamp(ms)).into()),
            None => self.start.clone(),
        };
        let (rules, mut is_waiting) = (self.rules, false);
        for (&broker, home) in self.homes.iter_mut().filter(|_| !self.is_resting) {
            let byte_limit =
                home.taken_bytes + WINDOW_BYTES + network.extra_bytes_from(broker) as u64;
            let request = match home.handle {
                Some(_) if start.is_some() || byte_limit < home.byte_limit + WINDOW_BYTES / 4 => {
                    continue;
                }
                Some(_) => Request::Demand(Demand { byte_limit, ..Demand::default() }),
                None if home.located.is_some() || !handles.is_open(network, broker) => continue,
                None if network.now() < home.due_ms => {
                    is_waiting = true;
                    continue;
                }
                None if start.is_some() => {
                    let (destination, start) = (self.pattern.to_string(), start.clone());
                    Request::Locate(Locate { destination, start, rules }.into())
                }
                None => {
                    let (destination, selector) = (self.pattern.to_string(), self.selector.clone());
                    let cursor = Some(self.cursor.clone());
                    Request::Read(Read { destination, selector, cursor, rules, byte_limit }.into())
                }
            };
            home.byte_limit = byte_limit;
            let handle = *home.handle.get_or_insert_with(|| handles.take(self.client));
            let (request, for_part) = (Some(request), Some(self.generation));
            let request = ToHome { handle, request, for_part, ..ToHome::default() };
            network.send(broker, Lane::Homes, Body::ToHome(request));
        }
        is_waiting
    }

    /// Takes a home's answer. An error must end the stream.
    pub fn answered(
        &mut self,
        network: &Network,
        handles: &mut Handles,
        from: BrokerId,
        answer: Answer,
    ) -> Result<(), Error> {
        let Some(home) = self.homes.get_mut(&from) else { return Ok(()) };
        match answer {
            Answer::Read(read) => {
                home.is_at_end = read.is_at_end;
                for mut item in read.items {
                    if let Some(batch) = &mut item.batch {
                        let memory =
                            network.budget().charge(Holder::Deliveries, None, batch.packed.len());
                        batch.packed = memory.attach(std::mem::take(&mut batch.packed));
                    }
                    self.items.push_back((from, item));
                }
            }
            Answer::Located(located) if self.start.is_none() => self.place(from, located),
            Answer::Located(located) => {
                home.handle.take().into_iter().for_each(|handle| handles.forget(handle));
                home.located = Some(located);
                return self.settle_start();
            }
            Answer::Refusal(it) if it.reason != Reason::Unavailable.as_str() => {
                return Err(it.into());
            }
            Answer::Refusal(_) | Answer::Moving(_) => {
                self.leave(from, network.now() + RETRY_MS, handles)
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes a home's own positions for the cursor. Those from before a move are needed until every
    /// home has given its own, since only they say how far what has moved was read.
    fn place(&mut self, from: BrokerId, located: Located) {
        let (generation, cursor) = (self.generation, &mut self.cursor);
        cursor.positions.retain(|it| (it.home, it.generation) != (from, generation));
        located.cursor.into_iter().flat_map(|it| it.positions).for_each(|it| cursor.advance(it));
        self.homes.entry(from).and_modify(|home| home.is_placed = true);
        if self.homes.values().all(|home| home.is_placed) {
            cursor.positions.retain(|it| it.generation >= generation);
        }
        if located.is_partial {
            let detail = "the home of its topics has lost its store".into();
            self.gap = Some(Gap { reason: GapReason::Network.into(), detail });
        }
    }

    /// Makes the cursor, if every home has answered. Where one has found the ID that it starts
    /// after, the others are first asked for that message's time.
    fn settle_start(&mut self) -> Result<(), Error> {
        if self.found_at_ms().is_some() {
            self.homes
                .values_mut()
                .for_each(|home| _ = home.located.take_if(|it| it.is_id_unknown));
        }
        let Some(start) =
            self.start.take_if(|_| self.homes.values().all(|it| it.located.is_some()))
        else {
            return Ok(());
        };
        let all = Vec::from_iter(self.homes.values_mut().filter_map(|home| home.located.take()));
        if all.iter().any(|it| it.is_partial) {
            self.gap = Some(Gap::of_retention());
        } else if all.iter().any(|it| it.is_id_unknown) {
            // Nothing has been let go, so it never was there.
            return Err(unknown_id(&self.pattern, &start));
        }
        for cursor in all.into_iter().filter_map(|it| it.cursor) {
            self.cursor.shown = cursor.shown;
            cursor.positions.into_iter().for_each(|position| self.cursor.advance(position));
        }
        Ok(())
    }

    /// What comes next, as far as the credit goes, and how many messages that is.
    pub fn respond(
        &mut self,
        credit: &mut Credit,
        stats: &mut impl DeliveryStats,
    ) -> Option<(ConsumeResponse, u64)> {
        let mut response = ConsumeResponse { gap: self.gap.take(), ..ConsumeResponse::default() };
        let (mut bytes, mut messages) = (0, 0);
        while response.gap.is_none()
            && let Some((from, item)) = self.items.front_mut()
            && (bytes == 0 || !item.is_gap && bytes + item.cost() <= RESPONSE_BYTES)
            && let room = credit.available().min(RESPONSE_MESSAGES - messages)
            && (item.count == 0 || room > 0)
        {
            let (cost, count) = (item.cost(), item.count.min(room));
            item.count -= count;
            response.gap = item.is_gap.then(Gap::of_retention);
            if let Some(rest) = &mut item.batch
                && let Ok(topic) = rest.destination.parse()
            {
                let packed = match item.count {
                    0 => std::mem::take(&mut rest.packed),
                    _ => packed::split_to(&mut rest.packed, count as usize),
                };
                let ids = Ids::consecutive(rest.series, rest.first_sequence, count);
                let tokens = credit.spend(stats, &topic, ids);
                response.batches.push(DeliveryBatch {
                    packed,
                    tokens,
                    delivery_count: 1,
                    ..rest.clone()
                });
                rest.first_sequence = rest.first_sequence.wrapping_add(count.into());
            }
            let after = item.position.unwrap_or_default();
            let next_offset = after.next_offset.saturating_sub(item.count.into());
            self.cursor.advance(Position { next_offset, ..after });
            let taken = if item.count == 0 { cost } else { cost - item.cost() };
            self.homes.entry(*from).and_modify(|home| home.taken_bytes += taken);
            (bytes, messages) = (bytes + cost, messages + count);
            self.items.pop_front_if(|(_, item)| item.count == 0);
        }
        (bytes > 0 || response.gap.is_some()).then(|| {
            (ConsumeResponse { cursor: self.cursor.to_bytes(), ..response }, messages.into())
        })
    }
}
