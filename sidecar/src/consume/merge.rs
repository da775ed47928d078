//! The one upstream stream that all live subscriptions share. The broker sends each message down it
//! once and names the members that want it, so nothing is matched or unpacked here.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use spanmq_api::{
    Error,
    limits::MAX_FRAME_BYTES,
    live::LiveBatch,
    v1::{
        ConsumeRequest, ConsumeResponse, Gap, MemberChange, MemberNotice, Quit, Subscribe,
        Subscribed,
    },
};
use spanmq_client::internal::stream_ended;
use tokio::sync::mpsc;

use crate::upstream::{ConsumeStream, StreamEvent, Upstream};

const CHANGES_PER_REQUEST: usize = 256;

/// What a member hears.
pub enum MemberEvent {
    /// Again after each failover, with the reason for that.
    Subscribed(Subscribed, Option<Error>),
    Batch(LiveBatch),
    Gap(Gap),
    Quit(Quit),
    Refused(Error),
}

enum Command {
    Join(Box<Subscribe>, mpsc::UnboundedSender<MemberEvent>),
    Behind(bool),
    Leave,
}

/// The way to join the merged stream.
///
/// Both kinds of channel are unbounded in type only: their readers never wait for anything else.
pub struct MergedStream {
    commands: mpsc::UnboundedSender<(u64, Command)>,
    members: AtomicU64,
}

/// One subscription. Dropping it leaves.
pub struct Membership<'a> {
    merged: &'a MergedStream,
    number: u64,
    pub events: mpsc::UnboundedReceiver<MemberEvent>,
    pub is_behind: bool,
}

impl MergedStream {
    /// Its task opens the stream for the first member, and ends when this is dropped.
    pub fn start(upstream: &Upstream) -> Self {
        let ((commands, inbox), stream) = (mpsc::unbounded_channel(), upstream.consume_stream());
        let (members, changed, last_break) = Default::default();
        tokio::spawn(Task { stream, members, changed, last_break }.run(inbox));
        Self { commands, members: AtomicU64::new(0) }
    }

    pub fn join(&self, subscribe: Subscribe) -> Membership<'_> {
        let (number, (sender, events)) =
            (self.members.fetch_add(1, Relaxed), mpsc::unbounded_channel());
        let _ = self.commands.send((number, Command::Join(subscribe.into(), sender)));
        Membership { merged: self, number, events, is_behind: false }
    }
}

impl Membership<'_> {
    pub fn set_behind(&mut self, is_behind: bool) {
        if std::mem::replace(&mut self.is_behind, is_behind) != is_behind {
            let _ = self.merged.commands.send((self.number, Command::Behind(is_behind)));
        }
    }
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        let _ = self.merged.commands.send((self.number, Command::Leave));
    }
}

struct Member {
    subscribe: Subscribe,
    events: mpsc::UnboundedSender<MemberEvent>,
    /// On this upstream stream.
    stage: Stage,
    is_behind: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unknown,
    Joined,
    Subscribed,
}

/// Owns the upstream stream, and hands what it brings to the members.
struct Task {
    stream: ConsumeStream,
    members: BTreeMap<u64, Member>,
    /// Members that upstream is behind on. One that is not among `members` has left.
    changed: BTreeSet<u64>,
    last_break: Option<Error>,
}

impl Task {
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<(u64, Command)>) {
        loop {
            tokio::select! {
                biased;
                command = inbox.recv() => match command {
                    Some((number, command)) => self.apply(number, command),
                    None => return,
                },
                event = self.stream.next(true) => self.handle(event),
            }
            if inbox.is_empty() {
                self.write();
            }
            // Lets the members take what they were handed, however fast upstream is.
            tokio::task::coop::consume_budget().await;
        }
    }

    fn apply(&mut self, number: u64, command: Command) {
        match command {
            Command::Join(subscribe, events) => {
                let member = Member {
                    subscribe: *subscribe,
                    events,
                    stage: Stage::Unknown,
                    is_behind: false,
                };
                self.members.insert(number, member);
                self.changed.insert(number);
                if self.stream.is_closed() {
                    self.open(None);
                }
            }
            Command::Behind(is_behind) => {
                if let Some(member) = self.members.get_mut(&number) {
                    member.is_behind = is_behind;
                    self.changed.insert(number);
                }
            }
            Command::Leave => match self.members.remove(&number) {
                Some(member) if member.stage != Stage::Unknown => _ = self.changed.insert(number),
                _ => _ = self.changed.remove(&number),
            },
        }
    }

    /// A new stream knows no member.
    fn open(&mut self, cause: Option<Error>) {
        self.members.values_mut().for_each(|member| member.stage = Stage::Unknown);
        self.changed = self.members.keys().copied().collect();
        self.last_break.clone_from(&cause);
        let max_response_bytes = MAX_FRAME_BYTES as u64;
        self.stream.open(cause, move || {
            let subscribe =
                Subscribe { merged: true, packed: true, max_response_bytes, ..Default::default() };
            ConsumeRequest { subscribe: Some(subscribe), ..Default::default() }
        });
    }

    fn write(&mut self) {
        while self.stream.is_open() && !self.stream.is_backed_up() && !self.changed.is_empty() {
            let numbers = std::iter::from_fn(|| self.changed.pop_first()).take(CHANGES_PER_REQUEST);
            let members = numbers.map(|number| {
                let mut change = MemberChange { member: number, ..Default::default() };
                match self.members.get_mut(&number) {
                    None => change.leave = Some(Quit::default()),
                    Some(member) if member.stage == Stage::Unknown => {
                        (member.stage, change.join) =
                            (Stage::Joined, Some(member.subscribe.clone()));
                    }
                    Some(member) => change.behind = Some(member.is_behind),
                }
                change
            });
            let members = members.collect();
            self.stream.send(ConsumeRequest { members, ..Default::default() });
        }
    }

    fn handle(&mut self, event: Result<StreamEvent<ConsumeResponse>, Error>) {
        match event {
            Ok(StreamEvent::Opened(response) | StreamEvent::Response(response)) => {
                self.stream.share();
                self.read(response)
            }
            Ok(StreamEvent::Written) => {}
            Ok(StreamEvent::Ended) => self.open(Some(stream_ended())),
            Ok(StreamEvent::Broken(cause) | StreamEvent::NoRoom(cause)) => self.open(Some(cause)),
            Err(error) => {
                self.changed.clear();
                for member in std::mem::take(&mut self.members).into_values() {
                    let _ = member.events.send(MemberEvent::Refused(error.clone()));
                }
            }
        }
    }

    fn read(&mut self, response: ConsumeResponse) {
        for mut merged in response.merged {
            let numbers = std::mem::take(&mut merged.members);
            let Some(arrived) = LiveBatch::from_merged(merged) else { continue };
            for member in numbers.iter().filter_map(|number| self.members.get(number)) {
                let _ = member.events.send(MemberEvent::Batch(arrived.clone()));
            }
        }
        if let Some(gap) = response.gap {
            let told: Vec<_> = match &response.gap_members[..] {
                [] => self.members.values().collect(),
                named => named.iter().filter_map(|number| self.members.get(number)).collect(),
            };
            for member in told.into_iter().filter(|it| it.stage == Stage::Subscribed) {
                let _ = member.events.send(MemberEvent::Gap(gap.clone()));
            }
        }
        if let Some(MemberNotice { member, subscribed, quit, refusal }) = response.notice
            && let Some(member) = self.members.get_mut(&member)
        {
            if let Some(subscribed) = subscribed {
                member.stage = Stage::Subscribed;
                // Replies that a broken stream swallows are to come again on the next one.
                member.subscribe.ignores_repeats = true;
                let _ = member
                    .events
                    .send(MemberEvent::Subscribed(subscribed, self.last_break.clone()));
            }
            if let Some(end) =
                quit.map(MemberEvent::Quit).or(refusal.map(|it| MemberEvent::Refused(it.into())))
            {
                let _ = member.events.send(end);
            }
        }
    }
}
