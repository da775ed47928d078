//! Runs openraft's storage suite against the journal.

use std::sync::Arc;

use openraft::{
    StorageError,
    testing::log::{StoreBuilder, Suite},
};
use spanmq_store::{FakeDisk, ReplicaLog};

use super::{journal::Journal, state_machine::StateMachine, wire::Types};

struct OnFakeDisk;

impl StoreBuilder<Types, Journal, StateMachine> for OnFakeDisk {
    async fn build(&self) -> Result<((), Journal, StateMachine), StorageError<Types>> {
        let log = ReplicaLog::join(Arc::new(FakeDisk::new(1 << 20)), 1, 1).unwrap();
        let journal = Journal::start(log, Vec::new()).unwrap();
        Ok(((), journal.clone(), StateMachine::new(journal).await.unwrap().0))
    }
}

#[tokio::test]
async fn the_log_passes_the_storage_suite_of_openraft() {
    Suite::test_all(OnFakeDisk).await.unwrap();
}
