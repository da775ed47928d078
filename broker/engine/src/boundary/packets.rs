//! What the bridge of a leaf may carry: its own brokers' packets, and news of their own links.

use prost::Message;
use spanmq_api::internal::v1::{LinkNews, Packet, PacketKind};
use spanmq_home::leaf::Leaf;

use super::verdict::audit;
use crate::{context::Context, plan::BrokerId};

/// Whether a packet from a bridge is to be taken or passed on.
#[inline]
pub fn admit_packet(cx: &mut Context, bridge: BrokerId, packet: &mut Packet) -> bool {
    let policy = cx.wiring().policy();
    if !policy.has_sites() {
        return true;
    }
    let Some(leaf) = Leaf::other(policy, bridge) else { return policy.contains(bridge) };
    if policy.shuts_out(bridge, policy.me) {
        return false;
    }
    if packet.kind() == PacketKind::LinkNews {
        return keep_own_states(leaf, packet);
    }
    if leaf.has(packet.source) {
        return true;
    }
    let error = leaf.refusal(format_args!("send packets as broker {}", policy.name(packet.source)));
    audit(cx, bridge, &error);
    false
}

/// An honest leaf passes on all that it knows, so the rest is not counted as a refusal.
fn keep_own_states(leaf: Leaf, packet: &mut Packet) -> bool {
    let Ok(mut news) = LinkNews::decode(packet.payload.clone()) else { return false };
    // Each is passed on to every broker.
    let most = leaf.policy.brokers().len();
    news.states.retain(|it| {
        leaf.has(it.broker)
            && it.down.len().max(it.recovering.len()).max(it.silent.len()) <= 2 * most
    });
    packet.payload = LinkNews { links: None, ..news }.encode_to_vec().into();
    true
}
