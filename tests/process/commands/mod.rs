//! The `spanmq` command.

mod backup;
mod clients;
mod conduct;
mod dev;
mod import_config;
mod messaging;
mod publish;
mod queue;
mod single_messages;
