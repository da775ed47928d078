//! `spanmq backup` and `spanmq restore`.

mod file;
pub mod restore;
pub mod save;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use spanmq_api::{limits::MAX_FRAME_BYTES, v1::admin_client::AdminClient};
use spanmq_client::internal::Channel;

/// It shows only on a terminal, and is cleared when it is dropped.
fn progress_bar(verb: &'static str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(bytes)
        .with_style(style)
        .with_message(verb)
        .with_finish(ProgressFinish::AndClear)
}

fn admin(channel: Channel) -> AdminClient<Channel> {
    AdminClient::new(channel).max_decoding_message_size(MAX_FRAME_BYTES)
}
