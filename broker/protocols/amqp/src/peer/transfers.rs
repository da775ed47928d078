//! Deliveries in both directions: the windows that their frames need, and their settlement.

use bytes::Buf;

use super::{Peer, Session, WINDOW};
use crate::{
    codec::{
        Encode, Flow, Outcome,
        descriptors::{DISPOSITION, FLOW},
        replies::TransferHead,
    },
    failure::Failure,
    protocol::{LinkId, Sent, SessionId},
};

/// No delivery is begun while this much is in the output.
const MAX_OUTPUT_BYTES: usize = 1 << 20;

impl Peer {
    /// Counts a transfer from the client, and gives its link.
    pub fn transferred(&mut self, channel: u16, handle: u32) -> Result<LinkId, Failure> {
        let session = self.session_on(channel)?;
        session.next_incoming_id = session.next_incoming_id.wrapping_add(1);
        self.link_on(channel, handle)
    }

    /// Takes the session's part of a flow.
    pub fn flowed(&mut self, channel: u16, flow: &Flow) -> Result<(), Failure> {
        let session = self.session_on(channel)?;
        let on_their_way = session.next_outgoing_id.wrapping_sub(flow.next_incoming_id);
        session.window = flow.incoming_window.saturating_sub(on_their_way);
        self.go_on(channel);
        if flow.wants_echo && flow.handle.is_none() {
            self.write_flow(channel, None, None);
        }
        Ok(())
    }

    /// Tells a link's delivery count and credit, and whether it has been drained.
    pub fn flow(&mut self, id: LinkId, state: (u32, u32, bool)) {
        self.write_flow(id.session.channel, Some(id.handle), Some(state));
    }

    fn write_flow(&mut self, channel: u16, handle: Option<u32>, link: Option<(u32, u32, bool)>) {
        let Some(&Session { next_incoming_id, next_outgoing_id, .. }) = self.sessions.get(&channel)
        else {
            return;
        };
        let fields: [&dyn Encode; _] = [
            &next_incoming_id,
            &WINDOW,
            &next_outgoing_id,
            &WINDOW,
            &handle,
            &link.map(|it| it.0),
            &link.map(|it| it.1),
            &(),
            &link.is_some_and(|it| it.2),
        ];
        self.frame(channel, FLOW, &fields);
    }

    /// Settles a delivery from the client as accepted. Consecutive ones share a frame.
    pub fn accept(&mut self, Sent { link, delivery_id: id, is_settled }: Sent) {
        if is_settled || !self.has(link.session) {
            return;
        }
        match &mut self.accepted {
            Some((on, _, last))
                if *on == link.session.channel && last.checked_add(1) == Some(id) =>
            {
                *last = id;
            }
            _ => {
                self.write_accepted();
                self.accepted = Some((link.session.channel, id, id));
            }
        }
    }

    /// Settles a delivery from the client with any other state.
    pub fn settle(&mut self, Sent { link, delivery_id, is_settled }: Sent, state: &dyn Encode) {
        if !is_settled && self.has(link.session) {
            self.frame(
                link.session.channel,
                DISPOSITION,
                &[&true, &delivery_id, &(), &true, state],
            );
        }
    }

    /// Settles deliveries to the client.
    pub fn settle_own(&mut self, session: SessionId, (first, last): (u32, u32), outcome: Outcome) {
        if self.has(session) {
            self.frame(session.channel, DISPOSITION, &[&false, &first, &last, &true, &outcome]);
        }
    }

    pub fn may_transfer(&self, id: LinkId) -> bool {
        let session = self.sessions.get(&id.session.channel);
        self.output.len() < MAX_OUTPUT_BYTES && session.is_some_and(|it| it.window > 0)
    }

    pub fn has_unfinished(&self, id: LinkId) -> bool {
        let unfinished =
            self.sessions.get(&id.session.channel).and_then(|it| it.unfinished.as_ref());
        unfinished.is_some_and(|(head, _)| head.handle == id.handle)
    }

    /// Sends the message that `write` appends, and gives its delivery's ID. It needs
    /// [`Self::may_transfer`].
    pub fn transfer(
        &mut self,
        id: LinkId,
        is_settled: bool,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> u32 {
        let (channel, handle) = (id.session.channel, id.handle);
        let Some(session) = self.sessions.get_mut(&channel) else { return 0 };
        let head =
            TransferHead { channel, handle, delivery_id: session.next_delivery_id, is_settled };
        session.next_delivery_id = head.delivery_id.wrapping_add(1);
        session.spend_window();
        let rest = head.write(&mut self.output, self.max_frame_bytes, |to, _| {
            write(to);
            false
        });
        if !rest.is_empty() {
            self.unfinished_bytes += rest.len();
            session.unfinished = Some((head, rest.into()));
            self.go_on(channel);
        }
        head.delivery_id
    }

    /// Sends as much of an unfinished delivery as the window takes.
    fn go_on(&mut self, channel: u16) {
        let Some(session) = self.sessions.get_mut(&channel) else { return };
        while session.window > 0
            && let Some((head, rest)) = &mut session.unfinished
        {
            head.write(&mut self.output, self.max_frame_bytes, |to, room| {
                let bytes = room.min(rest.len());
                to.extend_from_slice(&rest[..bytes]);
                rest.advance(bytes);
                self.unfinished_bytes -= bytes;
                !rest.is_empty()
            });
            session.unfinished.take_if(|(_, rest)| rest.is_empty());
            session.spend_window();
        }
    }
}

impl Session {
    fn spend_window(&mut self) {
        self.window = self.window.saturating_sub(1);
        self.next_outgoing_id = self.next_outgoing_id.wrapping_add(1);
    }
}
