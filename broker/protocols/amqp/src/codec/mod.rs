//! AMQP's bytes: its types, the frames that a client sends, and those that it is sent.

pub mod descriptors;
mod encode;
mod outcome;
mod performatives;
pub mod replies;
mod terminus;
mod value;

pub use self::{
    encode::{Binary, Described, Encode, List, ListOf, Map, Raw, Symbol, Timestamp, extend_map},
    outcome::Outcome,
    performatives::{
        Attach, Begin, Control, Disposition, Flow, Frame, Open, Performative, SettleMode, Transfer,
    },
    terminus::{Filter, Terminus, filters_of},
    value::{Malformed, Result, Scalar, Value},
};
