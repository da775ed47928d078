//! Lists that come a page at a time. A page's token is the position of its first item.

use std::collections::BTreeMap;

use prost::Message;

use crate::v1::{Client, ListClientsResponse, ListQueuesResponse, Queue};

/// Keeps a page under the size that a gRPC client accepts.
pub const PAGE_BYTES: usize = 1 << 20;
const MAX_RETAINED: usize = 1_024;

pub trait Listed {
    /// Items are listed in the order of this.
    fn position(&self) -> String;
    fn bytes(&self) -> usize;
}

impl Listed for Queue {
    fn position(&self) -> String {
        format!("{} {}", self.name, self.durable)
    }

    fn bytes(&self) -> usize {
        self.encoded_len()
    }
}

impl Listed for Client {
    fn position(&self) -> String {
        let since = self.connected_at.unwrap_or_default();
        format!("{} {:020}{:09} {}", self.broker, since.seconds, since.nanos, self.id)
    }

    fn bytes(&self) -> usize {
        self.encoded_len()
    }
}

impl<T: Listed> Listed for &T {
    fn position(&self) -> String {
        T::position(self)
    }

    fn bytes(&self) -> usize {
        T::bytes(self)
    }
}

/// Sorts two lists, and keeps of them the page that begins at `token`. It ends at the first of
/// `ends` that is not empty, or when it is full. Gives the next page's token, and how many items
/// were left for later.
pub fn cut<T: Listed>(mut lists: [&mut Vec<T>; 2], token: &str, ends: [&str; 2]) -> (String, u64) {
    let mut all = Vec::new();
    for (list, items) in lists.iter_mut().enumerate() {
        let placed = items.drain(..).map(|item| (item.position(), list, item));
        all.extend(placed.filter(|(position, ..)| position.as_str() >= token));
    }
    all.sort_by(|a, b| a.0.cmp(&b.0));
    let mut bytes = 0;
    let overflow = all.iter().find(|(position, _, item)| {
        bytes += item.bytes();
        bytes > PAGE_BYTES && *position != all[0].0
    });
    let ends = ends.into_iter().chain(overflow.map(|(position, ..)| position.as_str()));
    let next = ends.filter(|end| !end.is_empty()).min().unwrap_or_default().to_owned();
    let kept = all.partition_point(|(position, ..)| next.is_empty() || *position < next);
    let later = all.split_off(kept).len() as u64;
    all.into_iter().for_each(|(_, list, item)| lists[list].push(item));
    (next, later)
}

/// Makes one entry of all those that are partitions of one queue, or outboxes for them at one broker.
pub fn join_partitions(list: &mut Vec<Queue>, are_outboxes: bool) {
    let mut joined = BTreeMap::<_, Queue>::new();
    for mut queue in list.extract_if(.., |it| !it.partitions.is_empty()) {
        let (home, parts) =
            (are_outboxes.then(|| queue.home.clone()), queue.partitions.split_off(0));
        let (bound, is_paused) = (std::mem::take(&mut queue.purge_bound), queue.paused);
        let whole = joined.entry((queue.name.clone(), home)).or_insert(queue);
        whole.partitions.extend(parts);
        whole.paused |= is_paused;
        if !whole.purge_bound.is_empty() && !bound.is_empty() {
            whole.purge_bound.push(' ');
        }
        whole.purge_bound += &bound;
    }
    for mut queue in joined.into_values() {
        let parts = &mut queue.partitions;
        // At the end of a move, both homes have a partition for a moment.
        parts.sort_by(|a, b| (a.index, &a.name, b.consumers).cmp(&(b.index, &b.name, a.consumers)));
        parts.dedup_by(|a, b| a.name == b.name);
        queue.depth = parts.iter().map(|it| it.depth).sum();
        queue.inflight = parts.iter().map(|it| it.inflight).sum();
        queue.bytes = parts.iter().map(|it| it.bytes).sum();
        queue.max_bytes = parts.iter().map(|it| it.max_bytes).sum();
        // Each consumer is attached to every partition.
        queue.consumers = parts.iter().map(|it| it.consumers).max().unwrap_or(0);
        list.push(queue);
    }
}

impl ListQueuesResponse {
    /// Adds another source's share of the page that begins at `token`.
    pub fn add_share(&mut self, share: Self, token: &str) {
        self.queues.extend(share.queues);
        self.outboxes.extend(share.outboxes);
        self.retained.extend(share.retained);
        self.retained.sort_by(|a, b| (&a.name, &a.home).cmp(&(&b.name, &b.home)));
        self.retained.truncate(MAX_RETAINED);
        join_partitions(&mut self.queues, false);
        join_partitions(&mut self.outboxes, true);
        let ends = [&*self.next_page_token, &share.next_page_token];
        let (next, later) = cut([&mut self.queues, &mut self.outboxes], token, ends);
        self.omitted = self.omitted.saturating_add(share.omitted).saturating_add(later);
        self.next_page_token = next;
    }
}

impl ListClientsResponse {
    /// Adds another broker's share of the page that begins at `token`.
    pub fn add_share(&mut self, share: Self, token: &str) {
        self.producers.extend(share.producers);
        self.consumers.extend(share.consumers);
        let ends = [&*self.next_page_token, &share.next_page_token];
        let (next, later) = cut([&mut self.producers, &mut self.consumers], token, ends);
        self.omitted = self.omitted.saturating_add(share.omitted).saturating_add(later);
        self.next_page_token = next;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pages_of_uneven_sources_hold_every_item_once_and_in_order() {
        let queue = |n: usize| Queue {
            name: format!("queue:{n:05}"),
            selector: "x".repeat(n % 700),
            ..Queue::default()
        };
        let sources = [1, 3, 50].map(|step| Vec::from_iter((0..9_000).step_by(step).map(queue)));
        let (mut token, mut seen, mut pages) = (String::new(), Vec::new(), 0);
        while pages == 0 || !token.is_empty() {
            let mut page = ListQueuesResponse::default();
            for queues in sources.clone() {
                let mut share = ListQueuesResponse::default();
                share.add_share(ListQueuesResponse { queues, ..Default::default() }, &token);
                page.add_share(share, &token);
            }
            assert!(page.encoded_len() < PAGE_BYTES * 2);
            seen.extend(page.queues);
            assert_eq!(seen.len() as u64 + page.omitted, 12_180);
            (token, pages) = (page.next_page_token, pages + 1);
        }
        let mut all = sources.concat();
        all.sort_by_key(Listed::position);
        assert!(seen == all && pages > 3, "{pages}");
    }
}
