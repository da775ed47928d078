//! TLS and its certificates.

mod connections;
mod rotation;
