//! Records a history on one clock, and keeps it in a file.

use std::{
    fmt,
    fs::File,
    io::{BufRead, BufReader, BufWriter, Write},
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use anyhow::{Context, Result};
use spanmq_model::{Event, Phase, Record};

/// Clones share one history.
#[derive(Clone)]
pub struct History {
    started: Instant,
    records: Arc<Mutex<Vec<Record>>>,
    are_homes_moving: Arc<AtomicBool>,
}

impl History {
    pub fn new() -> Self {
        Self { started: Instant::now(), records: Arc::default(), are_homes_moving: Arc::default() }
    }

    pub fn now_us(&self) -> u64 {
        self.started.elapsed().as_micros() as u64
    }

    /// While they are, a message may be fanned out by either home of its topic.
    pub fn set_homes_moving(&self, are_moving: bool) {
        self.are_homes_moving.store(are_moving, Relaxed);
    }

    pub fn record(&self, mut event: Event) {
        if let Event::Sent { has_one_path, .. } = &mut event {
            *has_one_path &= !self.are_homes_moving.load(Relaxed);
        }
        self.records().push(Record { at_us: self.now_us(), event });
    }

    /// Returns where the phase begins among the records.
    pub fn enter(&self, phase: Phase) -> usize {
        let index = self.records().len();
        self.record(Event::Phase { phase });
        index
    }

    pub fn fail(&self, who: impl fmt::Display, why: impl fmt::Display) {
        self.record(Event::Failed { who: who.to_string(), why: format!("{why:#}") });
    }

    pub fn records(&self) -> MutexGuard<'_, Vec<Record>> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One JSON object a line.
    pub fn save(&self, path: &Path) -> Result<()> {
        let mut file = BufWriter::new(File::create(path)?);
        for record in self.records().iter() {
            serde_json::to_writer(&mut file, record)?;
            file.write_all(b"\n")?;
        }
        Ok(file.flush()?)
    }
}

pub fn load(path: &Path) -> Result<Vec<Record>> {
    let place = path.display();
    let file = File::open(path).with_context(|| format!("cannot open {place}"))?;
    (BufReader::new(file).lines().zip(1..))
        .map(|(line, number)| {
            serde_json::from_str(&line?).with_context(|| format!("{place}, line {number}"))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use spanmq_model::{Id, Options};

    use super::*;

    #[test]
    fn a_history_is_the_same_from_its_file() {
        let (history, file) = (History::new(), tempfile::NamedTempFile::new().unwrap());
        for ttl_ms in [0, 500] {
            history.record(Event::Sent {
                id: Id("p".into(), ttl_ms),
                destination: "queue:q".into(),
                transient: false,
                has_one_path: true,
                options: Options { ttl_ms, ..Options::default() },
            });
        }
        history.enter(Phase::Ended);
        history.save(file.path()).unwrap();
        assert_eq!(format!("{:?}", load(file.path()).unwrap()), format!("{:?}", history.records()));
    }
}
