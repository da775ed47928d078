//! STOMP's frames: where one ends, what it says, and how one is written.

mod frame;
mod output;
mod scanner;
mod version;

pub use self::{
    frame::{Command, Frame, begins_with_command, quoted},
    output::{Output, Writer},
    scanner::{MAX_HEAD_BYTES, RawFrame, Scanner, first_frame_bytes},
    version::Version,
};
