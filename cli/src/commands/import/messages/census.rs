//! A look at what ActiveMQ's queues still hold. Silence would not show that they are empty, since
//! another consumer may hold their messages.

use std::collections::HashMap;

use spanmq_openwire::activemq::{Connection, Handle};

pub struct Census {
    /// The queue of each browser that has yet to end.
    browsers: HashMap<i32, String>,
    /// ActiveMQ shows only the first few hundred.
    counts: HashMap<String, u64>,
    /// Something has happened meanwhile, so it proves nothing.
    pub is_void: bool,
}

impl Census {
    pub fn begin<'a>(source: &mut Connection, queues: impl Iterator<Item = &'a String>) -> Self {
        let browsers = queues.map(|queue| (source.browse(queue), queue.clone())).collect();
        Self { browsers, counts: HashMap::new(), is_void: false }
    }

    pub fn has_browser(&self, consumer: i32) -> bool {
        self.browsers.contains_key(&consumer)
    }

    pub fn count(&mut self, handle: &Handle) {
        // The browser of a queue with a wildcard in its name is shown other queues too.
        if self.browsers.get(&handle.consumer).is_some_and(|queue| queue == handle.queue()) {
            *self.counts.entry(handle.queue().into()).or_default() += 1;
        }
    }

    /// Gives the browser's queue.
    pub fn end(&mut self, browser: i32) -> Option<String> {
        self.browsers.remove(&browser)
    }

    pub fn is_over(&self) -> bool {
        self.browsers.is_empty()
    }

    pub fn found(&self, queue: &str) -> u64 {
        self.counts.get(queue).copied().unwrap_or(0)
    }
}
