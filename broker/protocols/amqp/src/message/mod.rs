//! AMQP messages in the network's model, and back.
//!
//! The model gets all that it has a place for. The sections are also kept as they came, so that
//! an AMQP consumer gets the same bytes.

mod collection;
mod headers;
mod ids;
mod intake;
mod opaque;
mod output;
mod sections;

pub use self::{
    collection::read_collection,
    intake::Intake,
    output::{Outbound, write_again},
    sections::Sections,
};
