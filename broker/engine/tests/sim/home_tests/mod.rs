//! Homes and relays together, on fake disks, over channels that the tests control.

mod archive;
mod backlog;
mod backup;
mod chaos;
mod consumer_options;
mod correlation;
mod delivery;
mod duplicates;
mod exclusive;
mod exits;
mod features;
mod format_2;
mod moving;
mod outbox;
mod parts;
mod parts_chaos;
mod publishing;
mod resends;
mod selectors;
mod stalls;
mod sticky_keys;
mod storage;
mod two_phase;
mod worker;
mod world;
