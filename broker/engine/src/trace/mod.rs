//! `spanmq trace`: each broker keeps a [`TraceLog`] of what it has done with messages, and the one
//! that is asked joins their shares into a path.

mod log;
mod path;

pub use self::{
    log::{DEFAULT_TRACE_STEPS, TraceLog},
    path::join,
};
