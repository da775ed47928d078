//! A connection's transactions, by the names that its client has given them.

use foldhash::HashMap;
use spanmq_api::{
    Error, Reason,
    checks::invalid,
    limits::MAX_TRANSACTION_OPERATIONS,
    v1::{Action, Message},
};
use spanmq_front::session::{self, Sending};

use super::{
    codec::quoted,
    protocol::{Dispatch, Link, Promise, Stomp},
    subscriptions::Subscriptions,
};

const OPEN_BYTES: usize = 128;

/// A commit cannot have these, so they follow it.
type Nacks = Vec<(Dispatch, Action)>;

#[derive(Default)]
pub struct Transactions {
    shared: session::Transactions<Stomp>,
    open: HashMap<String, (i64, Nacks)>,
    last_number: i64,
    bytes: usize,
    /// Of the one that is being committed. No frame is taken meanwhile.
    due_nacks: Nacks,
}

fn unknown(name: &str) -> Error {
    invalid(format!("the transaction {} is not open", quoted(name)))
}

impl Transactions {
    pub fn begin(&mut self, link: &Link, name: &str) -> Result<(), Error> {
        if self.open.contains_key(name) {
            return Err(invalid(format!("the transaction {} is open already", quoted(name))));
        }
        self.last_number += 1;
        self.shared.begin(link, self.last_number)?;
        self.open.insert(name.into(), (self.last_number, Nacks::new()));
        self.bytes += OPEN_BYTES + name.len();
        Ok(())
    }

    pub fn send(&mut self, name: &str, messages: Vec<Message>) -> Result<(), Error> {
        self.shared.send(self.open.get(name).ok_or_else(|| unknown(name))?.0, Ok(messages))
    }

    pub fn settle(
        &mut self,
        name: &str,
        (named, action): (Vec<Dispatch>, Action),
        subscriptions: &mut Subscriptions,
    ) -> Result<(), Error> {
        let (number, nacks) = self.open.get_mut(name).ok_or_else(|| unknown(name))?;
        named.iter().for_each(|it| subscriptions.set_pledged(*it, true));
        if action == Action::Ack {
            return self.shared.acknowledge(*number, Ok(named));
        }
        self.bytes += named.len() * size_of::<(Dispatch, Action)>();
        nacks.extend(named.into_iter().map(|it| (it, action)));
        if nacks.len() > MAX_TRANSACTION_OPERATIONS {
            let message = format!("a transaction has at most {MAX_TRANSACTION_OPERATIONS} NACKs");
            return Err(Error::new(Reason::TransactionTooLarge, message));
        }
        Ok(())
    }

    fn close(&mut self, name: &str) -> Result<(i64, Nacks), Error> {
        let (number, nacks) = self.open.remove(name).ok_or_else(|| unknown(name))?;
        self.bytes -= OPEN_BYTES + name.len() + size_of_val(&nacks[..]);
        Ok((number, nacks))
    }

    /// What it has acknowledged stays with the client, which may acknowledge it again.
    pub fn abort(&mut self, name: &str, subscriptions: &mut Subscriptions) -> Result<(), Error> {
        let (number, nacks) = self.close(name)?;
        let all = self.shared.roll_back(number).into_iter().chain(nacks.into_iter().map(|it| it.0));
        all.for_each(|it| subscriptions.set_pledged(it, false));
        Ok(())
    }

    pub fn commit(
        &mut self,
        name: &str,
        (link, subscriptions): (&mut Link, &Subscriptions),
        promise: &Promise,
    ) -> Result<(), Error> {
        let number;
        (number, self.due_nacks) = self.close(name)?;
        self.shared.commit(link, number, |it| subscriptions.token_of(*it), promise.part());
        Ok(())
    }

    /// A commit has succeeded. Any failure ends the connection.
    pub fn committed(
        &mut self,
        number: i64,
        (sending, subscriptions): (&mut Sending<Stomp>, &mut Subscriptions),
        promise: &Promise,
    ) {
        for dispatch in self.shared.committed(number, true, sending, promise) {
            subscriptions.finish(dispatch);
        }
        // Nobody waits for these, since their failure would pass for the commit's.
        subscriptions.settle(std::mem::take(&mut self.due_nacks), None);
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes + self.shared.memory_bytes()
    }
}
