use std::{collections::BTreeSet, fs, path::Path, sync::Arc};

use prost::Message;
use spanmq_api::internal::v1::{Entry, Landmark, LogId, Vote, entry::Payload};

use super::{Contents, ReplicaLog, Slot, View, slot::position_of};
use crate::{
    Disk, FakeDisk, FileLog, Folder, Position, Replayed, StoreError,
    format::{checkpoint_name, segment_name},
};

const DISK_BYTES: u64 = 256 << 10;

/// A group's first member, with the log that its home would write to.
struct Leader {
    replica_log: ReplicaLog,
    log: FileLog,
    /// From index 1, each with where it ends and how many records are before that.
    entries: Vec<(Entry, Position, usize)>,
    records: Vec<String>,
    term: u64,
}

impl Leader {
    fn found(disk: Arc<dyn Disk>) -> Self {
        let replica_log = ReplicaLog::found(disk, 7, 0).unwrap();
        let log = replica_log.view(&Landmark::default()).lead().unwrap();
        let mut leader =
            Self { replica_log, log, entries: Vec::new(), records: Vec::new(), term: 1 };
        leader.elect();
        leader
    }

    fn elect(&mut self) {
        self.term += 1;
        self.add(None);
    }

    fn add(&mut self, payload: Option<Payload>) {
        let id = Some(LogId { term: self.term, leader: 7, index: self.entries.len() as u64 + 1 });
        let entry = Entry { id, payload };
        self.replica_log.append(std::slice::from_ref(&entry)).unwrap();
        let records = replayed(&self.replica_log.view(&self.replica_log.end().after(id))).len();
        self.entries.push((entry, self.replica_log.end(), records));
    }

    fn work(&mut self, random: &mut fastrand::Rng, groups: u32) {
        for _ in 0..groups {
            for _ in 0..2 {
                self.records.push(format!(
                    "{}{}",
                    self.records.len(),
                    "x".repeat(random.usize(..900))
                ));
                self.log.append(self.records.last().unwrap());
            }
            match random.u8(..10) {
                0 => self.log.checkpoint(self.records.join("\n").into(), &BTreeSet::new()),
                1 => self.elect(),
                _ => {}
            }
            let job = self.log.take_job(0).unwrap();
            job.edits().into_iter().for_each(|edit| self.add(Some(Payload::Edit(edit))));
            self.log.finish(job.done()).unwrap();
        }
    }

    fn landmark(&self, index: usize) -> Landmark {
        match index.checked_sub(1) {
            Some(at) => self.entries[at].1.after(self.entries[at].0.id),
            None => self.replica_log.file().purged.clone().unwrap(),
        }
    }

    fn send_snapshot(&self, to: &mut ReplicaLog) -> Result<(), StoreError> {
        let snapshot = self.replica_log.file().snapshot.clone().unwrap();
        let view = self.replica_log.view(snapshot.last.as_ref().unwrap());
        let mut incoming = to.begin_incoming(&view.index)?;
        for file in view.files() {
            let (name, pieces) = file?;
            assert!(incoming.write(&name, &pieces.concat())?);
        }
        assert!(incoming.finish()?);
        to.install(snapshot, view.index.clone())
    }

    fn follower(&self, disk: &FakeDisk) -> ReplicaLog {
        let mut follower = ReplicaLog::join(Arc::new(disk.clone()), 7, 8).unwrap();
        self.send_snapshot(&mut follower).unwrap();
        follower
    }
}

fn replayed(view: &View) -> Vec<String> {
    let mut seen = Vec::new();
    let apply = |replayed| {
        match replayed {
            Replayed::Checkpoint(state) => {
                seen.extend(String::from_utf8_lossy(&state).lines().map(str::to_owned));
            }
            Replayed::Record(_, record) => seen.push(String::decode(record).unwrap()),
        }
        Ok(())
    };
    view.replay(None, apply).unwrap();
    seen
}

/// Checks that it holds a part of the leader's log, and gives the index of its last entry.
fn check(leader: &Leader, replica_log: &ReplicaLog, slots: &[Slot]) -> usize {
    let purged = replica_log.file().purged.clone().unwrap();
    let (mut start, mut last) = (Position::from(&purged), purged.entry.unwrap().id.unwrap().index);
    for slot in slots {
        assert_eq!(replica_log.read(start, slot).unwrap(), leader.entries[last as usize].0);
        (start, last) = (slot.end, last + 1);
    }
    let records = (last as usize).checked_sub(1).map_or(0, |at| leader.entries[at].2);
    assert_eq!(
        replayed(&replica_log.view(&start.after(slots.last().map(|it| it.id)))),
        leader.records[..records]
    );
    last as usize
}

#[test]
fn a_power_loss_a_kill_or_a_failed_sync_at_any_step_leaves_a_follower_with_all_it_had_confirmed() {
    let mut leader = Leader::found(Arc::new(FakeDisk::new(4 * DISK_BYTES)));
    leader.work(&mut fastrand::Rng::with_seed(0), 50);
    let entries: Vec<_> = leader.entries.iter().map(|it| it.0.clone()).collect();
    for seed in 0..60 {
        let (random, disk) = (&mut fastrand::Rng::with_seed(seed), FakeDisk::new(4 * DISK_BYTES));
        drop(leader.follower(&disk));
        let (mut confirmed, mut committed) = (0, 0);
        for _ in 0..8 {
            let (mut replica_log, slots) = ReplicaLog::open(Arc::new(disk.clone()))
                .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            let mut last = check(&leader, &replica_log, &slots);
            assert!(last >= confirmed, "seed {seed}");
            // It tells its leader of all that it finds.
            confirmed = last;
            disk.break_after(random.u32(..120));
            let mut step = || {
                match random.u8(..8) {
                    0 if last > committed => {
                        last = random.usize(committed..last);
                        confirmed = confirmed.min(last);
                        let start = match last {
                            0 => position_of(&replica_log.file().purged),
                            _ => leader.entries[last - 1].1,
                        };
                        replica_log.truncate(last as u64 + 1, start)?;
                    }
                    1 if last > committed => {
                        committed = random.usize(committed + 1..=last);
                        replica_log.take_snapshot(leader.landmark(committed), None)?;
                        if random.bool() {
                            replica_log.purge(leader.landmark(committed))?;
                        }
                    }
                    2 => drop(replica_log.sweep()?),
                    _ => {
                        let more = &entries[last..entries.len().min(last + random.usize(1..6))];
                        replica_log.append(more)?;
                        last += more.len();
                        confirmed = last;
                    }
                }
                Ok::<_, StoreError>(())
            };
            _ = (0..30).try_for_each(|_| step());
            if random.bool() { disk.crash(random) } else { disk.restart() }
        }
    }
}

/// Raft grants a vote again without saving it, if it finds that it has granted it before.
#[test]
fn a_vote_that_a_restart_finds_survives_a_power_loss() {
    let vote = Vote { term: 5, leader: 7, committed: false };
    let vote_on = |disk: &FakeDisk| ReplicaLog::open(Arc::new(disk.clone())).unwrap().0.file().vote;
    let mut outcomes = BTreeSet::new();
    for seed in 0..60 {
        let disk = FakeDisk::new(DISK_BYTES);
        let mut replica_log = ReplicaLog::join(Arc::new(disk.clone()), 7, 8).unwrap();
        disk.break_after(seed % 5);
        replica_log.save_vote(vote).unwrap_err();
        disk.restart();
        let found = vote_on(&disk);
        disk.crash(&mut fastrand::Rng::with_seed(seed.into()));
        assert_eq!(vote_on(&disk), found, "seed {seed}");
        outcomes.insert(found.is_some());
    }
    assert_eq!(outcomes.len(), 2);
}

#[test]
fn a_power_loss_during_a_snapshot_leaves_the_old_log_or_the_new() {
    let random = &mut fastrand::Rng::with_seed(1);
    let mut leader = Leader::found(Arc::new(FakeDisk::new(DISK_BYTES)));
    let disks: Vec<_> = (0..90).map(|_| FakeDisk::new(DISK_BYTES)).collect();
    let followers: Vec<_> = disks.iter().map(|disk| leader.follower(disk)).collect();
    leader.work(random, 25);
    let newest = leader.entries.len();
    leader.replica_log.take_snapshot(leader.landmark(newest), None).unwrap();

    let mut outcomes = BTreeSet::new();
    for (changes, (disk, mut follower)) in (0..).zip(disks.iter().zip(followers)) {
        follower.append(&[0, 1, 2].map(|at| leader.entries[at].0.clone())).unwrap();
        disk.break_after(changes / 2);
        let installed = leader.send_snapshot(&mut follower).is_ok();
        if changes % 2 == 1 {
            disk.restart();
            disk.fail_after(random.u32(..8));
            drop(ReplicaLog::open(Arc::new(disk.clone())));
        }
        disk.crash(random);
        let (replica_log, slots) = ReplicaLog::open(Arc::new(disk.clone())).unwrap();
        let last = check(&leader, &replica_log, &slots);
        assert!(last == newest || last == 3 && !installed);
        assert!(!disk.contents().keys().any(|name| name.starts_with("incoming")));
        outcomes.insert(last);
    }
    assert_eq!(outcomes, [3, newest].into());
}

/// A lone broker would confirm from its one disk.
#[test]
fn a_founding_that_is_cut_short_does_not_pass_for_a_lone_brokers_store() {
    for changes in 0.. {
        let disk = FakeDisk::new(DISK_BYTES);
        disk.fail_after(changes);
        if ReplicaLog::found(Arc::new(disk.clone()), 7, 0).is_ok() {
            break;
        }
        disk.restart();
        assert_ne!(Contents::of(&disk).unwrap(), Contents::Lone, "after {changes}");
        assert!(ReplicaLog::found(Arc::new(disk), 8, 0).unwrap().end().is_unused());
    }
}

#[test]
fn files_go_only_once_their_checkpoint_is_committed_and_nobody_reads_them() {
    let disk = FakeDisk::new(DISK_BYTES);
    let mut leader = Leader::found(Arc::new(disk.clone()));
    leader.work(&mut fastrand::Rng::with_seed(2), 30);
    let has_first = |leader: &mut Leader| {
        (0..9).for_each(|_| _ = leader.replica_log.sweep().unwrap());
        disk.contents().contains_key(&segment_name(1))
    };
    let (reader, last) =
        (leader.replica_log.view(&leader.landmark(0)), leader.landmark(leader.entries.len()));
    leader.replica_log.take_snapshot(last.clone(), None).unwrap();
    assert!(has_first(&mut leader), "a follower may still need the entries");
    leader.replica_log.purge(last).unwrap();
    assert!(has_first(&mut leader), "a snapshot is being sent");
    drop(reader);
    assert!(!has_first(&mut leader));
}

#[test]
fn damage_is_found_and_neither_sent_nor_taken_in() {
    let disk = FakeDisk::new(DISK_BYTES);
    let mut leader = Leader::found(Arc::new(disk.clone()));
    let mut follower = leader.follower(&FakeDisk::new(DISK_BYTES));
    leader.work(&mut fastrand::Rng::with_seed(3), 3);
    let entries: Vec<_> = leader.entries.iter().map(|it| it.0.clone()).collect();
    follower.append(&entries[..2]).unwrap();
    let skipped = follower.append(&entries[3..4]).unwrap_err();
    assert!(skipped.to_string().contains("the leader's next entry does not fit"), "{skipped}");

    disk.flip_bit(&segment_name(2), 30);
    leader.replica_log.take_snapshot(leader.landmark(3), None).unwrap();
    let unsent = leader.send_snapshot(&mut follower).unwrap_err();
    assert!(unsent.to_string().contains("segment-000000000002 at offset 16"), "{unsent}");
    assert!(ReplicaLog::open(Arc::new(disk)).is_err_and(|error| error.is_damage()));
}

/// One pass of a scrub that repairs from `source`. Gives the damage that it has found.
fn scrub(
    replica_log: &ReplicaLog,
    view: &View,
    source: &View,
) -> Result<Vec<StoreError>, StoreError> {
    let (mut found, mut from) = (replica_log.scrub_own_files()?, Position::default());
    while let Some(part) = view.part_from(from) {
        let bytes = match view.read_part(part) {
            Ok(bytes) => bytes,
            Err(damage) => {
                found.push(damage);
                let bytes = source.read_part(part)?;
                assert!(
                    part.checkpoint || !replica_log.repair(part, &bytes[1..])?,
                    "it took bad frames"
                );
                assert!(source.has(part) && replica_log.repair(part, &bytes)?);
                bytes
            }
        };
        from = Position::past(part, Some(bytes.len()));
    }
    Ok(found)
}

#[test]
fn a_scrub_finds_damage_in_any_file_and_repairs_it_for_good() {
    let (random, big_disk) = (&mut fastrand::Rng::with_seed(5), || FakeDisk::new(64 << 20));
    let mut leader = Leader::found(Arc::new(big_disk()));
    // The checkpoint keeps a segment with a frame that is larger than a slice.
    leader.log.append(&"x".repeat(1_200_000));
    leader.log.checkpoint(b"state".into(), &[2].into());
    leader.log.append(&"last".to_owned());
    let job = leader.log.take_job(0).unwrap();
    for edit in job.edits() {
        let id = Some(LogId { term: 2, leader: 7, index: leader.entries.len() as u64 + 1 });
        let entry = Entry { id, payload: Some(Payload::Edit(edit)) };
        leader.replica_log.append(std::slice::from_ref(&entry)).unwrap();
        leader.entries.push((entry, leader.replica_log.end(), 0));
    }
    let last = leader.landmark(leader.entries.len());
    leader.replica_log.take_snapshot(last.clone(), None).unwrap();
    let source = leader.replica_log.view(&last);

    let faults: [fn(&FakeDisk, &str); 4] = [
        |disk, name| disk.flip_bit(name, 9),
        |disk, name| disk.flip_bit(name, 20),
        |disk, name| disk.truncate(name, 18).unwrap(),
        |disk, name| disk.remove(name).unwrap(),
    ];
    for name in ["raft", "index", &checkpoint_name(3), &segment_name(2), &segment_name(3)] {
        for (kind, fault) in faults.iter().enumerate() {
            let disk = big_disk();
            let follower = leader.follower(&disk);
            let view = follower.view(&last);
            assert!(scrub(&follower, &view, &source).unwrap().is_empty());
            fault(&disk, name);
            let found = scrub(&follower, &view, &source);
            if name == segment_name(3) && kind >= 2 {
                assert!(found.unwrap_err().is_damage(), "a lost end of the log needs a rebuild");
                continue;
            }
            assert!(found.unwrap()[0].to_string().contains(name), "{name}");
            disk.crash(random);
            let (reopened, _) = ReplicaLog::open(Arc::new(disk)).unwrap();
            assert!(scrub(&reopened, &view, &source).unwrap().is_empty());
            assert_eq!(replayed(&view), ["state", "last"]);
        }
    }
}

#[test]
fn a_replica_of_the_first_format_opens() {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples/replica-1");
    let mut leader = Leader::found(Arc::new(FakeDisk::new(DISK_BYTES)));
    leader.work(&mut fastrand::Rng::with_seed(4), 12);
    if std::env::var_os("WRITE_SAMPLE").is_some() {
        let disk = FakeDisk::new(DISK_BYTES);
        let mut follower = leader.follower(&disk);
        follower.append(&leader.entries.iter().map(|it| it.0.clone()).collect::<Vec<_>>()).unwrap();
        follower.take_snapshot(leader.landmark(4), None).unwrap();
        fs::create_dir_all(&sample).unwrap();
        for (name, bytes) in disk.contents().into_iter().filter(|it| it.0 != "ballast") {
            fs::write(sample.join(name), bytes).unwrap();
        }
    }
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(sample).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    let disk = Arc::new(Folder::open(copy.path()).unwrap());
    assert_eq!(Contents::of(&*disk).unwrap(), Contents::Replica);
    let (replica_log, slots) = ReplicaLog::open(disk).unwrap();
    assert_eq!((replica_log.file().group, replica_log.file().member), (7, 8));
    assert_eq!(check(&leader, &replica_log, &slots), leader.entries.len());
}
