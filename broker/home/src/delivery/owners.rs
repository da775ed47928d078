//! Which stream has each queue's session. It takes no messages, and so is no consumer here.

use std::{collections::BTreeMap, ops::RangeInclusive};

use crate::{context::Context, request::Route};

#[derive(Default)]
pub struct Owners {
    by_route: BTreeMap<Route, u32>,
    /// With the generation of its `Subscribe`.
    by_queue: BTreeMap<u32, (Route, u64)>,
}

impl Owners {
    pub fn of(&self, queue: u32) -> Option<(Route, u64)> {
        self.by_queue.get(&queue).copied()
    }

    pub fn queue_at(&self, route: Route) -> Option<u32> {
        self.by_route.get(&route).copied()
    }

    pub fn insert(&mut self, queue: u32, route: Route, generation: u64) {
        self.by_route.insert(route, queue);
        self.by_queue.insert(queue, (route, generation));
    }

    pub fn remove(&mut self, queue: u32) -> Option<Route> {
        self.by_queue
            .remove(&queue)
            .map(|(route, _)| route)
            .inspect(|it| _ = self.by_route.remove(it))
    }

    /// Starts the grace of the sessions that these streams have.
    pub fn detach(&mut self, cx: &mut Context, routes: RangeInclusive<Route>) {
        for (_, queue) in self.by_route.extract_if(routes, |_, _| true) {
            self.by_queue.remove(&queue);
            cx.queue(queue).used_at_ms = cx.now_ms;
            cx.dirty.insert(queue);
        }
    }
}
