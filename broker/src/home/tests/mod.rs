//! Homes and relays together, on fake disks, over channels that the tests control.

mod backlog;
mod chaos;
mod delivery;
mod features;
mod publishing;
mod storage;
mod world;
