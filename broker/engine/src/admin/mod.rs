//! Admin calls, and what a broker says of itself.

mod merge;
mod queries;
mod status;

pub use self::{
    queries::AdminQueries,
    status::{Gauges, Status},
};
