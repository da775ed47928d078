//! Turns a `BrokerNetwork` into a running network.
//!
//! [`manifest`] reads and checks one, [`planner`] decides its wiring, and [`control`] hands that
//! to the brokers and hears from them. [`kubernetes`] drives these three with pods, and
//! `spanmq dev` with child processes.

pub mod control;
pub mod kubernetes;
pub mod manifest;
pub mod observed;
pub mod planner;
pub mod stored;
