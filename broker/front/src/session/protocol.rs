//! The types by which one protocol's session differs from another's.

use spanmq_api::Error;

pub trait Protocol: Sized + Send + 'static {
    /// As the lists of clients show it.
    const NAME: &'static str;
    /// Its translator counts all that it holds, and holds next to nothing while it is idle. Its
    /// connections and streams are then charged only what they take.
    const IS_LEAN: bool = false;
    type Due: Due;
    /// An error as its clients meet it.
    type Failure: From<Error> + Clone + Send + Sync;
    /// What its own jobs and streams bring.
    type Event: Send;
    /// Tells a connection's consumers apart.
    type Consumer: Copy + PartialEq + Send;
    /// Names a delivery that a transaction acknowledges.
    type Delivery: Ord + Send;

    /// The failure of a transaction of which nothing has happened.
    fn rolled_back(cause: Self::Failure) -> Self::Failure {
        cause
    }

    /// The outcome of a settle that is awaited, if a home had taken some of its deliveries back.
    fn settled_late() -> Result<(), Self::Failure> {
        Ok(())
    }
}

/// What a client is owed once something is done, such as a receipt. The default is nothing.
pub trait Due: Default + Send + Sync {
    /// Whether the client waits to learn the outcome.
    fn is_awaited(&self) -> bool;

    /// Whether anything is to be done on a success. A failure is always answered.
    fn is_answered(&self) -> bool {
        self.is_awaited()
    }
}
