//! `spanmq doctor`: each broker examines its own home and subscribers, and the one that is asked
//! adds what follows from who has answered, and from what the operator sees. No IO.

mod verdict;

pub use self::verdict::{Case, verdict, verdict_without_leader};
