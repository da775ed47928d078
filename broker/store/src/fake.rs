//! A disk in memory that can lose power, fail a sync, rot and fill up.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, ErrorKind},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

use crate::disk::{Disk, Space};

/// What is written whole or not at all. It stands for a page of the cache too.
const SECTOR_BYTES: usize = 512;

/// Clones share one disk.
#[derive(Clone)]
pub struct FakeDisk(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    files: BTreeMap<u64, File>,
    names: BTreeMap<String, u64>,
    synced_names: BTreeMap<String, u64>,
    last_file: u64,
    total_bytes: u64,
    others_bytes: u64,
    changes_left: Option<u32>,
    drops_failed_sync: bool,
    reads: u64,
}

#[derive(Default)]
struct File {
    bytes: Vec<u8>,
    synced: Vec<u8>,
    /// The sectors that the next sync writes.
    dirty: BTreeSet<usize>,
}

impl FakeDisk {
    /// A small disk makes for small segments: a sixteenth of it.
    pub fn new(total_bytes: u64) -> Self {
        Self(Arc::new(Mutex::new(State { total_bytes, ..State::default() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// How often it has been read.
    pub fn reads(&self) -> u64 {
        self.state().reads
    }

    /// Fails every change after the next `changes`, until the crash or the restart. To the store,
    /// that is as if its process were killed there.
    pub fn fail_after(&self, changes: u32) {
        self.state().changes_left = Some(changes);
    }

    /// As [`Self::fail_after`]. If the first change to fail is a file's sync, it fails as on Linux:
    /// reads still see what it should have written, and no later sync writes that.
    pub fn break_after(&self, changes: u32) {
        self.fail_after(changes);
        self.state().drops_failed_sync = true;
    }

    /// A new process begins, with the cache as the last one left it.
    pub fn restart(&self) {
        let mut state = self.state();
        (state.changes_left, state.drops_failed_sync) = (None, false);
    }

    /// Loses power. Of what was not synced, none, all or some sectors of each file survive.
    pub fn crash(&self, random: &mut fastrand::Rng) {
        self.restart();
        let state = &mut *self.state();
        let were_named: Vec<u64> = state.synced_names.values().copied().collect();
        for (name, file) in &state.names {
            if random.bool() {
                state.synced_names.insert(name.clone(), *file);
            }
        }
        state.synced_names.retain(|name, _| state.names.contains_key(name) || random.bool());
        // A renamed file has one of its two names.
        for (name, file) in &state.names {
            if were_named.contains(file) && !state.synced_names.values().any(|it| it == file) {
                state.synced_names.insert(name.clone(), *file);
            }
        }
        // A renamed file does not keep its old name too.
        let saved = state.synced_names.clone();
        state.synced_names.retain(|name, file| {
            state.names.get(name) == Some(file)
                || !saved.iter().any(|(other, same)| other != name && same == file)
        });
        state.names = state.synced_names.clone();
        for file in state.files.values_mut() {
            let survival = random.choice([0.0, 0.5, 1.0]).unwrap();
            if random.f32() < survival {
                resize(&mut file.synced, file.bytes.len());
            }
            file.write_back(|| random.f32() < survival);
            file.bytes.clone_from(&file.synced);
        }
    }

    pub fn flip_bit(&self, name: &str, offset: usize) {
        let mut state = self.state();
        let file = state.file(name).unwrap();
        file.bytes[offset] ^= 4;
        file.touch(offset..offset + 1);
        file.sync();
    }

    /// Lets something else take all the free space, or give it back.
    pub fn fill(&self, full: bool) {
        let mut state = self.state();
        state.others_bytes = if full { state.others_bytes + state.free_bytes() } else { 0 };
    }

    pub fn contents(&self) -> BTreeMap<String, Vec<u8>> {
        let state = self.state();
        state.names.iter().map(|(name, id)| (name.clone(), state.files[id].bytes.clone())).collect()
    }

    fn change(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        if let Some(left) = &mut state.changes_left {
            let Some(fewer) = left.checked_sub(1) else {
                state.drops_failed_sync = false;
                return Err(io::Error::other("the disk has failed"));
            };
            *left = fewer;
        }
        Ok(state)
    }
}

/// `Vec::resize` fills a byte at a time in a test build.
fn resize(bytes: &mut Vec<u8>, length: usize) {
    bytes.truncate(length);
    bytes.extend_from_slice(&vec![0; length - bytes.len()]);
}

impl State {
    fn file(&mut self, name: &str) -> io::Result<&mut File> {
        Ok(self.files.entry(*self.names.get(name).ok_or(ErrorKind::NotFound)?).or_default())
    }

    fn free_bytes(&self) -> u64 {
        let used: usize = self.names.values().map(|id| self.files[id].bytes.len()).sum();
        self.total_bytes.saturating_sub(used as u64 + self.others_bytes)
    }
}

impl File {
    fn touch(&mut self, bytes: Range<usize>) {
        self.dirty.extend(bytes.start / SECTOR_BYTES..bytes.end.div_ceil(SECTOR_BYTES));
    }

    fn resize(&mut self, length: usize) {
        if length != self.bytes.len() {
            self.touch(length.min(self.bytes.len())..length.max(self.bytes.len()));
            resize(&mut self.bytes, length);
        }
    }

    /// Makes every sector clean, and writes those that `succeeds`.
    fn write_back(&mut self, mut succeeds: impl FnMut() -> bool) {
        let length = self.bytes.len().min(self.synced.len());
        for start in std::mem::take(&mut self.dirty).into_iter().map(|it| it * SECTOR_BYTES) {
            if start < length && succeeds() {
                let sector = start..length.min(start + SECTOR_BYTES);
                self.synced[sector.clone()].copy_from_slice(&self.bytes[sector]);
            }
        }
    }

    fn sync(&mut self) {
        resize(&mut self.synced, self.bytes.len());
        self.write_back(|| true);
    }
}

impl Disk for FakeDisk {
    fn path(&self, name: &str) -> String {
        name.to_owned()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.state().names.keys().cloned().collect())
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        Ok(self.state().file(name)?.bytes.len() as u64)
    }

    fn read(&self, name: &str, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.state().reads += 1;
        let mut state = self.state();
        let bytes = state.file(name)?.bytes.get(offset as usize..offset as usize + into.len());
        into.copy_from_slice(bytes.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn create(&self, name: &str) -> io::Result<()> {
        let state = &mut *self.change()?;
        state.last_file += 1;
        state.files.insert(state.last_file, File::default());
        state.names.insert(name.to_owned(), state.last_file);
        Ok(())
    }

    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.change()?;
        let free = state.free_bytes() as usize;
        let (file, start) = (state.file(name)?, offset as usize);
        let fits = bytes.len().min((file.bytes.len() + free).saturating_sub(start));
        if fits > 0 {
            file.resize(file.bytes.len().max(start + fits));
            file.touch(start..start + fits);
            file.bytes[start..start + fits].copy_from_slice(&bytes[..fits]);
        }
        if fits < bytes.len() { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn allocate(&self, name: &str, bytes: u64) -> io::Result<()> {
        self.write(name, 0, &vec![0; bytes as usize])
    }

    fn truncate(&self, name: &str, bytes: u64) -> io::Result<()> {
        self.change()?.file(name)?.resize(bytes as usize);
        Ok(())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.change()?;
        let file = state.names.remove(from).ok_or(ErrorKind::NotFound)?;
        state.names.insert(to.to_owned(), file);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        Ok(self.change()?.names.remove(name).map(drop).ok_or(ErrorKind::NotFound)?)
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        {
            let mut state = self.state();
            if state.drops_failed_sync && state.changes_left == Some(0) {
                state.file(name)?.write_back(|| false);
            }
        }
        self.change()?.file(name).map(File::sync)
    }

    fn sync_names(&self) -> io::Result<()> {
        let state = &mut *self.change()?;
        state.synced_names = state.names.clone();
        state.files.retain(|id, _| state.names.values().any(|named| named == id));
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        let state = self.state();
        Ok(Space { free_bytes: state.free_bytes(), total_bytes: state.total_bytes })
    }
}
