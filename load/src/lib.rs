//! Drives a load and measures it, for any broker. `spanmq bench` and the benchmarks' other clients
//! share this, so that their figures compare.

mod consume;
mod ends;
mod load;
mod measure;
mod publish;
mod run;

pub use self::{
    ends::{Route, Sink, Source},
    load::{Load, Share},
    measure::{Report, run},
};
