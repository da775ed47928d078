//! Progress on long work. It shows only on a terminal, and is cleared when it is dropped.

use std::{convert::Infallible, time::Duration};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::sleep;

/// Work that is done sooner shows nothing.
const SPIN_AFTER: Duration = Duration::from_millis(500);
const SPIN_EVERY: Duration = Duration::from_millis(100);

fn styled(bar: ProgressBar, template: &str, verb: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template(template);
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style).with_message(verb).with_finish(ProgressFinish::AndClear)
}

pub fn progress_bar(verb: &'static str, bytes: u64) -> ProgressBar {
    styled(ProgressBar::new(bytes), "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left", verb)
}

/// For work whose size is not known.
pub async fn with_spinner<T>(verb: &'static str, work: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        done = work => done,
        never = spin(verb) => match never {},
    }
}

async fn spin(verb: &'static str) -> Infallible {
    let spinner = styled(ProgressBar::new_spinner(), "{spinner} {msg}, {elapsed}", verb);
    sleep(SPIN_AFTER).await;
    loop {
        spinner.tick();
        sleep(SPIN_EVERY).await;
    }
}
