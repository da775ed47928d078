//! The sidecar: the client API on loopback, over one connection to a broker.
//!
//! Each local stream is a task that keeps what its client wants as a value, and declares that again
//! on a new upstream stream after a failover. Live subscriptions share one merged stream. Nothing
//! is stored, and every confirmation comes from upstream.

mod backend;
mod calls;
mod consume;
mod held;
mod identity;
mod produce;
mod responses;
mod run;
mod shutdown;
mod upstream;

pub use self::{
    backend::{Meter, Readings},
    run::{Config, Sidecar, SidecarError},
};
