//! `spanmq trace`: each broker keeps a [`Trail`] of what it has done with messages, and the one
//! that is asked joins their shares into a path. No IO.

mod path;
mod trail;

pub use self::{
    path::join,
    trail::{DEFAULT_TRACE_STEPS, Trail},
};
