//! A home: the queues, durable subscriptions and outbox of one broker, over its log.
//!
//! Start at [`Home`], which hands each input to a part: `publishing` takes messages in, `delivery`
//! gives them to consumers, `outbox` sends them to other homes, `two_phase` commits across homes,
//! `moving` hands queues over, `admin` serves administrators and `upkeep` frees space. Each part owns
//! its own state. They all stand on `context`, which logs a change and applies it to `state`.

pub mod access;
mod admin;
mod archive;
mod archiving;
mod batch;
pub mod clock_step;
mod context;
mod dead_letters;
pub mod deadlines;
mod delivery;
mod disk_share;
mod division;
mod doubt;
mod effects;
pub mod examination;
mod fan_out;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
mod home;
mod memory;
mod messages;
mod moving;
mod offsets;
mod outbox;
mod parked;
mod placement;
pub mod planted;
pub mod policy;
mod prefetch;
mod publishing;
mod queues;
mod request;
mod snapshots;
mod state;
mod surveys;
#[cfg(feature = "testing")]
pub mod testing;
pub mod trace_step;
mod two_phase;
mod upkeep;
mod work;

pub use self::{
    admin::{backup::read_part, gauges::QueueGauges},
    delivery::batch_cost,
    effects::{Counted, Output},
    home::Home,
    publishing::{commit::commit_digest, intake::refuse_whole},
    request::to_home,
    state::Replay,
};
