//! The readers among the live streams: what concerns all of them.

use std::collections::BTreeSet;

use spanmq_api::{Error, budget::Holder, internal::v1::ToRelay};

use super::{handles::Handles, reader::Reader, subscriptions::Subscriptions};
use crate::{io::ClientId, network::Network, plan::BrokerId};

#[derive(Default)]
pub struct Readers {
    pub handles: Handles,
    all: BTreeSet<ClientId>,
    /// Those that are to ask a home again, and those whose clients take nothing.
    retrying: BTreeSet<ClientId>,
    stalled: BTreeSet<ClientId>,
}

/// A stream's reader, which the next pump looks at.
fn reader_of(table: &mut Subscriptions, client: ClientId) -> Option<&mut Reader> {
    table.dirty.insert(client);
    table.streams.get_mut(&client)?.reader.as_deref_mut()
}

impl Readers {
    pub fn insert(&mut self, client: ClientId) {
        self.all.insert(client);
    }

    pub fn remove(&mut self, client: ClientId, reader: &mut Reader) {
        reader.leave_all(&mut self.handles);
        for set in [&mut self.all, &mut self.retrying, &mut self.stalled] {
            set.remove(&client);
        }
    }

    /// The channel to a broker has opened or closed.
    pub fn reset(&mut self, table: &mut Subscriptions, broker: BrokerId, is_open: bool) {
        let Self { handles, all, .. } = self;
        _ = if is_open {
            handles.open_peers.insert(broker)
        } else {
            handles.open_peers.remove(&broker)
        };
        for client in all.iter() {
            reader_of(table, *client).into_iter().for_each(|it| it.leave(broker, 0, handles));
        }
    }

    /// Returns the streams that must end.
    pub fn replan(
        &mut self,
        table: &mut Subscriptions,
        network: &Network,
    ) -> Vec<(ClientId, Error)> {
        let policy = network.wiring().policy();
        let ending = self.all.iter().filter_map(|&client| {
            Some((client, reader_of(table, client)?.replan(policy, &mut self.handles).err()?))
        });
        ending.collect()
    }

    /// Takes a home's answer. Returns its stream if that must end.
    pub fn answered(
        &mut self,
        table: &mut Subscriptions,
        network: &Network,
        from: BrokerId,
        it: ToRelay,
    ) -> Option<(ClientId, Error)> {
        let client = *self.handles.owners.get(&it.handle)?;
        let taken =
            reader_of(table, client)?.answered(network, &mut self.handles, from, it.answer?);
        Some((client, taken.err()?))
    }

    /// Follows the flush of a reader's stream.
    pub fn flushed(&mut self, network: &mut Network, client: ClientId, reader: &mut Reader) {
        if reader.ask(network, &mut self.handles) {
            self.retrying.insert(client);
        }
        _ = if reader.has_items() {
            self.stalled.insert(client)
        } else {
            self.stalled.remove(&client)
        };
    }

    /// While memory is short, a reader whose client takes nothing holds nothing. It loses nothing
    /// by that.
    pub fn tick(&mut self, table: &mut Subscriptions, network: &Network) {
        table.dirty.append(&mut self.retrying);
        if network.budget().is_pressed(Holder::Deliveries) {
            for client in std::mem::take(&mut self.stalled) {
                if let Some(reader) = reader_of(table, client) {
                    reader.leave_all(&mut self.handles);
                    reader.is_resting = true;
                }
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.retrying.is_empty() || !self.stalled.is_empty()
    }
}
