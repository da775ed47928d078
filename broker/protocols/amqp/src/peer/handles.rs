//! A link's handle, from the client's attach to the last detach.

use spanmq_api::budget::{Budget, Holder};

use super::{Handle, MAX_LINKS, Peer, Phase, Reply};
use crate::{
    codec::{
        Attach, Encode, Raw,
        descriptors::{ATTACH, DETACH},
    },
    failure::{Failure, HANDLE_IN_USE, RESOURCE_LIMIT_EXCEEDED, UNATTACHED_HANDLE},
    protocol::LinkId,
};

const LINK_BYTES: usize = 1 << 10;

impl Peer {
    /// `bytes` is the size of the frame, which bounds what the link keeps of it.
    pub fn attach(
        &mut self,
        channel: u16,
        (attach, bytes): (&Attach, usize),
        budget: &Budget,
    ) -> Result<LinkId, Failure> {
        if attach.handle >= MAX_LINKS || self.links == MAX_LINKS {
            let why =
                format!("a connection has at most {MAX_LINKS} links, with handles below that");
            return Err(Failure::breach(RESOURCE_LIMIT_EXCEEDED, why));
        }
        self.serial += 1;
        let (serial, session) = (self.serial, self.session_on(channel)?);
        if session.handles.contains_key(&attach.handle) {
            return Err(Failure::breach(HANDLE_IN_USE, "its handle is another link's"));
        }
        let _memory = budget.admit(Holder::Clients, LINK_BYTES + 2 * bytes, "another link")?;
        let id = LinkId { session: session.id, handle: attach.handle, serial };
        let reply = Reply {
            name: attach.name.into(),
            receives: attach.receives,
            settle_mode: attach.settle_mode,
            settles_second: attach.receives && attach.settles_second,
            clients_end: attach.own_end.into(),
            our_end: Vec::new(),
            max_message_bytes: None,
        };
        let phase = Phase::Attaching(reply.into());
        session.handles.insert(id.handle, Handle { id, phase, _memory });
        self.links += 1;
        Ok(id)
    }

    pub fn link_on(&mut self, channel: u16, handle: u32) -> Result<LinkId, Failure> {
        let known = self.session_on(channel)?.handles.get(&handle);
        let attached = known.filter(|it| !matches!(it.phase, Phase::Detaching(_))).map(|it| it.id);
        attached.ok_or_else(|| Failure::breach(UNATTACHED_HANDLE, "its handle has no link"))
    }

    fn phase(&mut self, id: LinkId) -> Option<&mut Phase> {
        let handle = self.sessions.get_mut(&id.session.channel)?.handles.get_mut(&id.handle)?;
        (handle.id == id).then_some(&mut handle.phase)
    }

    /// While the attach is unanswered.
    pub fn reply(&mut self, id: LinkId) -> Option<&mut Reply> {
        if let Phase::Attaching(reply) = self.phase(id)? { Some(reply) } else { None }
    }

    /// Answers the attach if it is unanswered, and goes on to the next phase.
    fn advance(&mut self, id: LinkId, next: Phase) {
        let before = self.phase(id).map(|phase| std::mem::replace(phase, next));
        let Some(Phase::Attaching(reply)) = before else { return };
        let (ours, clients) = (Raw(&reply.our_end), Raw(&reply.clients_end));
        let (source, target) = if reply.receives { (ours, clients) } else { (clients, ours) };
        let fields: [&dyn Encode; _] = [
            &reply.name.as_str(),
            &id.handle,
            &!reply.receives,
            &(reply.settle_mode as u8),
            &u8::from(reply.settles_second),
            &source,
            &target,
            &(),
            &(),
            &reply.receives.then_some(0_u32),
            &reply.max_message_bytes,
        ];
        self.frame(id.session.channel, ATTACH, &fields);
    }

    /// Answers an attach that has a [`Self::reply`].
    pub fn attached(&mut self, id: LinkId) {
        self.advance(id, Phase::Attached);
    }

    /// Detaches a link from our side, or refuses its attach. False if it has gone meanwhile.
    pub fn refuse(&mut self, id: LinkId, failure: &Failure) -> bool {
        match self.phase(id) {
            Some(Phase::Attaching(reply)) => reply.our_end.clear(),
            Some(Phase::Attached) => {}
            _ => return false,
        }
        self.advance(id, Phase::Refused);
        self.drop_unfinished(id);
        self.write_detach(id, true, Some(failure));
        true
    }

    /// The client is done with a link. `closes` is as in its detach, if it has sent one. True if
    /// [`Self::detached`] is to follow.
    pub fn detach(&mut self, id: LinkId, closes: Option<bool>) -> bool {
        match self.phase(id) {
            None | Some(Phase::Detaching(_)) => return false,
            Some(phase @ Phase::Refused) => *phase = Phase::Detaching(None),
            Some(_) => self.advance(id, Phase::Detaching(closes)),
        }
        self.drop_unfinished(id);
        true
    }

    pub fn detached(&mut self, id: LinkId, failure: Option<&Failure>) {
        let Some(&mut Phase::Detaching(closes)) = self.phase(id) else { return };
        closes.into_iter().for_each(|closes| self.write_detach(id, closes, failure));
        self.sessions.entry(id.session.channel).and_modify(|it| _ = it.handles.remove(&id.handle));
        self.links -= 1;
        self.end_if_empty(id.session.channel);
    }

    fn write_detach(&mut self, id: LinkId, closes: bool, failure: Option<&Failure>) {
        let error = failure.map(|it| it.encoded(self.max_frame_bytes)).unwrap_or_default();
        self.frame(id.session.channel, DETACH, &[&id.handle, &closes, &Raw(&error)]);
    }

    fn drop_unfinished(&mut self, id: LinkId) {
        let session = self.sessions.get_mut(&id.session.channel);
        let dropped = session.and_then(|it| it.unfinished.take_if(|it| it.0.handle == id.handle));
        self.unfinished_bytes -= dropped.map_or(0, |(_, rest)| rest.len());
    }
}
