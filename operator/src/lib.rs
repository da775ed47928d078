//! Turns a `BrokerNetwork` into a running network. Not for applications: any release may change it.
//!
//! [`manifest`] reads and checks one, [`planner`] decides its wiring, and [`control`] hands that
//! to the brokers and hears from them. [`kubernetes`] drives these three with pods, and
//! `spanmq dev` with child processes, by way of a [`pilot`].

pub mod control;
pub mod http;
pub mod kubernetes;
pub mod manifest;
pub mod observed;
pub mod pilot;
pub mod pki;
pub mod planner;
pub mod saved_plan;
pub mod tokens;
pub mod webhook;
