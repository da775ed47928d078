//! The `spanmq` command.

mod backup;
mod clients;
mod conduct;
mod dev;
mod messaging;
mod publish;
mod queue;
