//! The gRPC services of the client port. They turn calls into inputs for the core.

pub mod admin;
pub mod broker;
pub mod consume;
pub mod home_call;
pub mod produce;
pub mod unpack;
