//! A client that has reconnected replays its open transactions with their sends, but without their
//! acknowledgements. To commit one as it is would keep a job's results, and deliver the job again.

use std::collections::BTreeSet;

use spanmq_api::{Error, Reason};

use super::codec::{Command, TransactionStep};

#[derive(Default)]
pub struct Replay {
    /// Nothing marks its end, so it lasts until a command that is never replayed.
    may_be_under_way: bool,
    /// The transactions that may have lost an acknowledgement.
    doubtful: BTreeSet<i64>,
}

impl Replay {
    pub fn note(&mut self, command: &Command) {
        match command {
            Command::Connect { has_reconnected, .. } => self.may_be_under_way = *has_reconnected,
            Command::Ack(_)
            | Command::Transaction(_, TransactionStep::Commit | TransactionStep::Rollback) => {
                self.may_be_under_way = false;
            }
            _ => {}
        }
    }

    pub fn sent(&mut self, transaction: i64, has_consumer: impl FnOnce() -> bool) {
        if self.may_be_under_way && has_consumer() {
            self.doubtful.insert(transaction);
        }
    }

    /// For a transaction that ends, or acknowledges on this connection. Says why it was in doubt.
    pub fn take_doubt(&mut self, transaction: i64) -> Option<Error> {
        let why = "the connection was lost, perhaps with this transaction's acknowledgements";
        self.doubtful.remove(&transaction).then(|| Error::new(Reason::StaleToken, why))
    }
}
