//! The unary calls of local clients, which are made again across failovers until their deadline.

mod forward;
mod publish;
mod receive;

pub use self::{
    forward::UnaryCall,
    publish::{ProducerPool, publish},
    receive::receive,
};
