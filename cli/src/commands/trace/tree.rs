//! Draws a message's hops as a tree. A branch is a crossing of a bridge, with what followed it.

use std::collections::{BTreeMap, VecDeque};

use spanmq_api::{checks::client_title, v1::Hop};

use super::time::{in_ms, ms_text, rfc_3339, unix_ms};

struct Node<'a> {
    hop: &'a Hop,
    kind: Kind,
    children: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// The broker at which the trace starts, or at which it is found again.
    Root,
    Event,
    Departed,
    /// A crossing of a bridge. The node's hop is the arrival.
    Crossed,
}

#[derive(Default)]
struct Tree<'a> {
    nodes: Vec<Node<'a>>,
    roots: Vec<usize>,
}

impl<'a> Tree<'a> {
    fn add(&mut self, parent: Option<usize>, hop: &'a Hop, kind: Kind) -> usize {
        let node = self.nodes.len();
        self.nodes.push(Node { hop, kind, children: Vec::new() });
        parent.map_or(&mut self.roots, |parent| &mut self.nodes[parent].children).push(node);
        node
    }

    fn of(hops: &'a [Hop]) -> Self {
        let mut tree = Self::default();
        // What a broker does hangs from the crossing that last brought the message there.
        let mut latest = BTreeMap::new();
        let mut under_way = BTreeMap::<_, VecDeque<_>>::new();
        for hop in hops {
            let Hop { broker, peer, .. } = hop;
            if hop.event == "received" {
                let departed = under_way.get_mut(&(peer, broker)).and_then(VecDeque::pop_front);
                let node = departed.unwrap_or_else(|| tree.add(None, hop, Kind::Crossed));
                (tree.nodes[node].hop, tree.nodes[node].kind) = (hop, Kind::Crossed);
                latest.insert(broker, node);
                continue;
            }
            let parent = *latest.entry(broker).or_insert_with(|| tree.add(None, hop, Kind::Root));
            if hop.event == "forwarded" {
                let node = tree.add(Some(parent), hop, Kind::Departed);
                under_way.entry((broker, peer)).or_default().push_back(node);
            } else {
                tree.add(Some(parent), hop, Kind::Event);
            }
        }
        tree
    }
}

impl Node<'_> {
    /// `usual` is the trace's main destination, which is left out of labels.
    fn label(&self, usual: &str) -> String {
        let Hop { broker, peer, event, destination, consumer, detail, .. } = self.hop;
        let part = |before: &str, text: &str| match text {
            "" => String::new(),
            _ => format!("{before}{text}"),
        };
        let site = part(" in site ", &self.hop.site);
        match self.kind {
            Kind::Root => format!("{broker}{site}"),
            Kind::Crossed => {
                let round_trip = self.hop.round_trip.map(|it| ms_text(in_ms(it)));
                format!(
                    "{peer} → {broker}{site}{}",
                    part(", round trip ", &round_trip.unwrap_or_default())
                )
            }
            Kind::Departed => format!("{broker} → {peer}: not seen to arrive"),
            Kind::Event => {
                let other = if destination == usual { "" } else { destination };
                let client = match client_title(&self.hop.protocol, &self.hop.client_id) {
                    Some(title) if consumer.is_empty() => format!(" by {title}"),
                    Some(title) => format!(" ({title})"),
                    None => String::new(),
                };
                let parts =
                    [part(" in ", other), part(" to ", consumer), client, part(": ", detail)];
                format!("{event}{}", parts.concat())
            }
        }
    }
}

pub fn draw(id: &str, hops: &[Hop]) -> Vec<String> {
    let Some(start) = hops.first().map(|hop| hop.time.unwrap_or_default()) else {
        return Vec::new();
    };
    let destination = hops.iter().map(|hop| &*hop.destination).find(|name| !name.is_empty());
    let to = destination.map(|name| format!(" to {name}")).unwrap_or_default();
    let mut lines = vec![format!("{id}{to}, from {}", rfc_3339(start))];
    let since = |hop: &Hop| hop.time.map_or(0, |time| unix_ms(time).saturating_sub(unix_ms(start)));
    let width = hops.iter().map(|hop| since(hop).to_string().len()).max().unwrap_or(0);
    let tree = Tree::of(hops);
    // Each with what is drawn before it, and before its children.
    let mut stack: Vec<_> =
        tree.roots.iter().rev().map(|root| (*root, String::new(), String::new())).collect();
    while let Some((node, own, below)) = stack.pop() {
        let node = &tree.nodes[node];
        let label = node.label(destination.unwrap_or_default());
        lines.push(format!("{:>width$} ms  {own}{label}", since(node.hop)));
        for (from_end, child) in node.children.iter().rev().enumerate() {
            let (branch, stem) =
                if from_end == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            stack.push((*child, format!("{below}{branch}"), format!("{below}{stem}")));
        }
    }
    lines
}
