//! What the numbered and the plain half of a Produce stream tell its task.

use spanmq_api::{Error, v1::ProduceResponse};

pub enum ProduceEvent {
    Respond(ProduceResponse),
    /// The stream ends with this, after the outcomes of all that came before.
    Refuse(Error),
    /// There may be room for more.
    Progress,
}
