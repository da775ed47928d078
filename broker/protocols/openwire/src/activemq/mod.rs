//! A client of ActiveMQ, with which `spanmq import` reads its queues.

mod connection;
mod queued;
mod socket;

pub use self::{
    connection::{ConnectError, Connection, Event, Login},
    queued::{Handle, Queued, patterns, queue_here},
};
