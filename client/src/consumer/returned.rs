//! Keeps a key's order where several of its messages are out at once. When the application gives
//! one back, the later ones that the home sent before it knew must go back too.

use std::collections::{BTreeMap, VecDeque};

/// An ordering key, and a message's offset in its queue.
type KeyOffset = (String, u64);

/// The keyed deliveries that were nacked or released, while later ones may still be unread.
#[derive(Default)]
pub(super) struct Returned {
    /// With the ID of the settle that gave each back.
    settle_of: BTreeMap<KeyOffset, u64>,
    oldest_first: VecDeque<(u64, KeyOffset)>,
}

impl Returned {
    pub fn is_empty(&self) -> bool {
        self.settle_of.is_empty()
    }

    pub fn add(&mut self, key: String, offset: u64, settle: u64) {
        self.settle_of.insert((key.clone(), offset), settle);
        self.oldest_first.push_back((settle, (key, offset)));
    }

    /// All that is still unread was sent after the home had taken the settles up to this one.
    pub fn forget_up_to(&mut self, answered: u64) {
        while let Some((settle, position)) = self.oldest_first.pop_front_if(|it| it.0 <= answered) {
            if self.settle_of.get(&position) == Some(&settle) {
                self.settle_of.remove(&position);
            }
        }
    }

    /// False if this delivery would pass an earlier one of its key. The earliest is always let in.
    pub fn admit(&mut self, key: String, offset: u64) -> bool {
        let (first, position) = ((key.clone(), 0), (key, offset));
        let is_in_order = self.settle_of.range(&first..&position).next().is_none();
        if is_in_order {
            self.settle_of.remove(&position);
        }
        is_in_order
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_waits_for_each_return_to_come_again_or_to_be_answered() {
        let mut returned = Returned::default();
        returned.add("k".into(), 1, 1);
        returned.add("k".into(), 2, 2);
        let asked = [("k", 3), ("other", 3), ("k", 1), ("k", 3)];
        let admitted = asked.map(|(key, offset)| returned.admit(key.into(), offset));
        assert_eq!(admitted, [false, true, true, false]);
        returned.forget_up_to(1);
        assert!(!returned.admit("k".into(), 3));
        returned.forget_up_to(2);
        assert!(returned.is_empty());
    }
}
