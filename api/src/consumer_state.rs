//! What a consumer wants, as one value that is declared whole on each new connection. There are no
//! commands to replay, and so none to forget. The client, the sidecar and the relay all use it.

use std::collections::VecDeque;

use crate::{
    Token,
    v1::{Action, ConsumeRequest, ConsumeResponse, Pull, Quit, Settle, Subscribe, TokenRange},
};

/// A consumer's subscription, pull, quit and unanswered settles, and how much of that the current
/// connection has carried. Each settle has a `T`, which says who waits for its answer.
pub struct ConsumerState<T> {
    /// Without `held`.
    pub subscribe: Subscribe,
    /// In the order asked for, which is the order of the answers.
    settles: VecDeque<(Settle, T)>,
    written_settles: usize,
    ranges: usize,
    /// What is left of the latest.
    pull: Pull,
    is_pull_written: bool,
    is_quitting: bool,
    is_quit_written: bool,
}

impl Settle {
    /// The tokens that a consumer stops holding once this is answered.
    #[inline]
    pub fn given_up(&self) -> &[TokenRange] {
        if self.action() == Action::Extend { &[] } else { &self.ranges }
    }
}

impl<T> ConsumerState<T> {
    pub fn new(subscribe: Subscribe) -> Self {
        Self {
            subscribe,
            settles: VecDeque::new(),
            written_settles: 0,
            ranges: 0,
            pull: Pull::default(),
            is_pull_written: true,
            is_quitting: false,
            is_quit_written: false,
        }
    }

    /// The first request of a new connection. All the rest counts as unwritten again.
    pub fn declare(&mut self, held: Vec<TokenRange>) -> Subscribe {
        (self.written_settles, self.is_quit_written) = (0, false);
        self.is_pull_written = self.pull.count == 0 && !self.pull.no_wait;
        Subscribe { held, ..self.subscribe.clone() }
    }

    /// Notes where a reader has got to. A durable subscription needs its start only once.
    pub fn follow(&mut self, response: &ConsumeResponse) {
        if response.subscribed.is_some() {
            self.keep_session();
        }
        if !response.cursor.is_empty() {
            // A copy, so as not to keep the whole response in memory.
            self.subscribe.cursor = response.cursor.to_vec().into();
        } else if response.subscribed.is_some() && !self.subscribe.durable.is_empty() {
            self.subscribe.start = None;
        }
    }

    /// It has been given its session, if it asked for one, and from now on takes it from no other.
    pub fn keep_session(&mut self) {
        self.subscribe.session.iter_mut().for_each(|it| it.resumed = true);
    }

    /// What the connection is to carry next. The pull and the quit travel with the last settle: a
    /// home would hand released deliveries straight back to a consumer whose quit came later.
    pub fn next_request(&mut self, may_pull: bool) -> Option<ConsumeRequest> {
        let mut request = ConsumeRequest { settle: self.next_settle(), ..Default::default() };
        if self.has_written_settles() {
            if may_pull && !self.is_pull_written {
                (request.pull, self.is_pull_written) = (Some(self.pull), true);
            }
            if self.is_quitting && !self.is_quit_written {
                (request.quit, self.is_quit_written) = (Some(Quit::default()), true);
            }
        }
        (request.settle.is_some() || request.pull.is_some() || request.quit.is_some())
            .then_some(request)
    }

    /// The next settle for the connection to carry. On any later one it is marked as resent.
    pub fn next_settle(&mut self) -> Option<Settle> {
        let (next, _) = self.settles.get_mut(self.written_settles)?;
        let settle = next.clone();
        next.resent = true;
        self.written_settles += 1;
        Some(settle)
    }

    pub fn has_written_settles(&self) -> bool {
        self.written_settles == self.settles.len()
    }

    pub fn push_settle(&mut self, settle: Settle, waiter: T) {
        self.ranges += settle.ranges.len();
        if let Some((session, change)) =
            self.subscribe.session.as_mut().zip(settle.session.as_ref())
        {
            session.terms = change.terms.clone().or(session.terms.take());
        }
        self.settles.push_back((settle, waiter));
    }

    /// Adds a token to the last settle, if that has this action and has never been written.
    pub fn join_last_settle(&mut self, action: Action, token: Token) -> Option<&T> {
        let (last, waiter) =
            self.settles.back_mut().filter(|(last, _)| last.action() == action && !last.resent)?;
        let before = last.ranges.len();
        token.push_onto(&mut last.ranges);
        self.ranges += last.ranges.len() - before;
        Some(waiter)
    }

    /// Takes the oldest settle, if the connection has carried it and it has this ID.
    pub fn answer_settle(&mut self, id: u64) -> Option<(Settle, T)> {
        self.settles.front().filter(|(first, _)| self.written_settles > 0 && first.id == id)?;
        self.pop_settle()
    }

    /// Takes the oldest settle, whatever has become of it.
    pub fn pop_settle(&mut self) -> Option<(Settle, T)> {
        let first = self.settles.pop_front()?;
        self.written_settles = self.written_settles.saturating_sub(1);
        self.ranges -= first.0.ranges.len();
        Some(first)
    }

    /// The unanswered settles, oldest first.
    pub fn settles(&self) -> &VecDeque<(Settle, T)> {
        &self.settles
    }

    /// How many ranges the unanswered settles have.
    pub fn settle_ranges(&self) -> usize {
        self.ranges
    }

    /// The unanswered settles and their ranges together, since a settle may have no range.
    pub fn settle_backlog(&self) -> usize {
        self.ranges + self.settles.len()
    }

    /// Whether the consumer gets deliveries only when it pulls.
    pub fn pulls(&self) -> bool {
        self.subscribe.prefetch == Some(0)
    }

    pub fn pull(&self) -> Pull {
        self.pull
    }

    pub fn is_pull_written(&self) -> bool {
        self.is_pull_written
    }

    /// Replaces the pull with one that is still to be written.
    pub fn set_pull(&mut self, pull: Pull) {
        (self.pull, self.is_pull_written) = (pull, false);
    }

    /// Counts deliveries against the pull, and returns how many of them it had asked for.
    pub fn spend_pull(&mut self, deliveries: u32) -> u32 {
        let wanted = deliveries.min(self.pull.count);
        self.pull.count -= wanted;
        wanted
    }

    /// Drops a pull that the other side has dropped too, so nothing is written.
    pub fn end_pull(&mut self) {
        (self.pull, self.is_pull_written) = (Pull { id: self.pull.id, ..Pull::default() }, true);
    }

    /// A quit that is repeated must not leave the session's will a second time.
    pub fn quit(&mut self) {
        self.is_quitting = true;
        let session = self.subscribe.session.as_mut().filter(|it| it.resumed);
        session.and_then(|it| it.terms.as_mut()).into_iter().for_each(|it| it.will = None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_connection_carries_all_that_is_unanswered_and_the_quit_goes_last() {
        let mut state = ConsumerState::new(Subscribe::default());
        let carried = |state: &mut ConsumerState<()>| -> Vec<_> {
            std::iter::from_fn(|| state.next_request(true))
                .map(|it| {
                    (it.settle.map(|it| (it.id, it.resent)), it.pull.is_some(), it.quit.is_some())
                })
                .collect()
        };
        (1..=2).for_each(|id| state.push_settle(Settle { id, ..Settle::default() }, ()));
        assert!(state.answer_settle(1).is_none());
        state.set_pull(Pull { id: 1, count: 1, ..Pull::default() });
        let first = [(Some((1, false)), false, false), (Some((2, false)), true, false)];
        assert_eq!(carried(&mut state), first);

        assert!(state.answer_settle(2).is_none() && state.answer_settle(1).is_some());
        state.push_settle(Settle { id: 3, ..Settle::default() }, ());
        state.quit();
        state.declare(Vec::new());
        let second = [(Some((2, true)), false, false), (Some((3, false)), true, true)];
        assert_eq!(carried(&mut state), second);
    }
}
