//! What a broker's client must supply.

/// Where the load goes in.
#[expect(async_fn_in_trait, reason = "the publisher is never sent to another thread")]
pub trait Sink {
    type Error;
    async fn publish(&mut self, body: &[u8]) -> Result<(), Self::Error>;
    /// Returns once the broker has taken everything.
    async fn finish(self) -> Result<(), Self::Error>;
}

/// Where it comes out. Each source is to get every message of its destination.
pub trait Source: Send + 'static {
    type Error: Send;
    /// Waits for a message. Cancelling this must lose none.
    fn wait(
        &mut self,
        take: impl FnOnce(&[u8]) + Send,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;
    /// Takes a message if one has arrived.
    fn poll(&mut self, take: impl FnOnce(&[u8])) -> bool;
    /// Returns once the broker has taken any acknowledgements.
    fn finish(self) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

/// The two ends of one destination.
pub struct Route<K, S> {
    pub sinks: Vec<K>,
    pub sources: Vec<S>,
}
