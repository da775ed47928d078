//! A home: the queues, durable subscriptions and outbox of one broker, over its log.
//!
//! Start at [`Home`], which hands each input to a part: `publishing` takes messages in, `delivery`
//! gives them to consumers, `outbox` sends them to other homes, `two_phase` commits across homes,
//! `moving` hands queues over, `retention` serves readers, `sessions` keeps clients' sessions, `admin`
//! serves administrators and `upkeep` frees space. Each part owns its own state. They all stand on
//! `context`, which logs a change and applies it to `state`.

mod admin;
mod archiving;
pub mod clock_step;
mod context;
mod dead_letters;
mod delivery;
mod disk_share;
mod division;
mod doubt;
mod effects;
pub mod examination;
mod fan_out;
mod home;
mod lingering;
mod memory;
mod messages;
mod moving;
mod outbox;
mod parked;
mod placement;
mod prefetch;
mod publishing;
mod queues;
mod recount;
mod request;
mod retained;
mod retention;
mod sessions;
mod snapshots;
mod surveys;
#[cfg(feature = "testing")]
pub mod testing;
pub mod trace_step;
mod two_phase;
mod upkeep;
mod work;

pub use spanmq_state::{access, deadlines, leaf, planted, policy};
use spanmq_state::{archive, batch, offsets, state};

pub use self::{
    admin::{backup::read_part, gauges::QueueGauges},
    dead_letters::origin as origin_of_letter,
    delivery::batch_cost,
    effects::{Counted, Output},
    home::Home,
    publishing::{commit::commit_digest, incoming::refuse_whole},
    request::to_home,
    retention::locate::unknown_id,
    state::Replay,
};
