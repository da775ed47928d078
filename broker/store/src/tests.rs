use std::{collections::BTreeSet, sync::Arc};

use super::{format::segment_name, *};

fn open(disk: &FakeDisk) -> Result<(FileLog, Vec<String>), StoreError> {
    let log = FileLog::open(Arc::new(disk.clone()), 7)?;
    let mut seen = Vec::new();
    log.replay(|replayed| {
        match replayed {
            Replayed::Checkpoint(state) => {
                seen.extend(String::from_utf8_lossy(&state).lines().map(str::to_owned));
            }
            Replayed::Record(_, record) => seen.push(prost::Message::decode(record).unwrap()),
        }
        Ok(())
    })?;
    Ok((log, seen))
}

fn commit(log: &mut FileLog, now_ms: u64) -> Result<(), StoreError> {
    while let Some(job) = log.take_job(now_ms) {
        log.finish(job.run())?;
    }
    Ok(())
}

/// A store of several segments, with a group for each record.
fn filled() -> (FakeDisk, FileLog, Vec<Place>) {
    let disk = FakeDisk::new(64 << 10);
    let (mut log, _) = open(&disk).unwrap();
    let mut places = Vec::new();
    for number in 0..40 {
        places.push(log.append(&format!("{number:300}")));
        commit(&mut log, 0).unwrap();
    }
    (disk, log, places)
}

#[test]
fn a_power_loss_at_any_step_keeps_what_was_committed_and_whole_groups_only() {
    for seed in 0..300 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let disk = FakeDisk::new(256 << 10);
        let (mut written, mut committed) = (Vec::new(), 0);
        for _ in 0..5 {
            let (mut log, seen) =
                open(&disk).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            assert!(seen.len() >= committed && seen.len() % 3 == 0, "seed {seed}");
            assert!(written.starts_with(&seen), "seed {seed}");
            written = seen;
            disk.fail_after(random.u32(..60));
            loop {
                for _ in 0..3 {
                    written.push(format!("{}{}", random.u64(..), "x".repeat(random.usize(..300))));
                    log.append(written.last().unwrap());
                }
                if random.u8(..10) == 0 {
                    log.checkpoint(written.join("\n").into(), &BTreeSet::new());
                }
                if commit(&mut log, 0).is_err() {
                    break;
                }
                assert_eq!(log.committed(), log.appended());
                committed = written.len();
            }
            assert!(log.take_job(u64::MAX).is_none(), "a failed disk is not written again");
            disk.crash(random);
        }
    }
}

/// A producer's resend is confirmed, and not stored again, if the restart has found its first copy.
#[test]
fn what_a_restart_finds_after_a_failed_sync_or_a_kill_survives_a_power_loss() {
    let mut unconfirmed_found = 0;
    for (changes, fail) in
        (0..40).flat_map(|n| [(n, FakeDisk::break_after as fn(&_, _)), (n, FakeDisk::fail_after)])
    {
        // The restart is itself cut short at each of its first steps, or not at all.
        for second_changes in 0..5 {
            let disk = FakeDisk::new(256 << 10);
            let (mut log, _) = open(&disk).unwrap();
            let mut written = Vec::new();
            fail(&disk, changes);
            while commit(&mut log, 0).is_ok() {
                written.push(format!("{:1500}", written.len()));
                log.append(written.last().unwrap());
                if written.len() == 3 {
                    log.checkpoint(written.join("\n").into(), &BTreeSet::new());
                }
            }
            let confirmed = log.committed() as usize;
            if second_changes > 0 {
                disk.restart();
                fail(&disk, second_changes - 1);
                commit(&mut open(&disk).unwrap().0, 0).unwrap_err();
            }

            disk.restart();
            let (mut log, found) = open(&disk).unwrap();
            commit(&mut log, 0).unwrap();
            assert!(found.len() >= confirmed && written.starts_with(&found));
            unconfirmed_found += found.len() - confirmed;
            disk.crash(&mut fastrand::Rng::with_seed(changes.into()));
            let after = open(&disk).unwrap_or_else(|error| panic!("after {changes}: {error}")).1;
            assert!(after == found, "after {changes}");
        }
    }
    assert!(unconfirmed_found > 0);
}

#[test]
fn a_flipped_bit_in_any_committed_record_is_refused_with_its_place() {
    let (disk, log, places) = filled();
    assert!(places[39].segment > 2);
    for place in places {
        let name = segment_name(place.segment);
        for offset in [place.offset, place.offset + 5, place.end() - 1] {
            disk.flip_bit(&name, offset as usize);
            let expected = format!("{name} at offset {}: the checksum", place.offset);
            for error in [open(&disk).err(), log.read::<String>(&[place]).err()] {
                let error = error.unwrap().to_string();
                assert!(error.contains(&expected), "{error}");
            }
            disk.flip_bit(&name, offset as usize);
        }
    }
    assert_eq!(open(&disk).unwrap().1.len(), 40);
}

#[test]
fn any_file_that_is_missing_or_damaged_is_named() {
    let checkpointed = || {
        let (disk, mut log, places) = filled();
        log.checkpoint(b"state".into(), &places.iter().map(|place| place.segment).collect());
        log.append(&"last".to_owned());
        commit(&mut log, 0).unwrap();
        disk
    };
    let names = checkpointed().list().unwrap();
    assert!(names.len() > 6);
    for name in names.iter().filter(|name| *name != format::BALLAST) {
        let faults: [&dyn Fn(&FakeDisk); 4] = [
            &|disk| disk.remove(name).unwrap(),
            &|disk| disk.truncate(name, 10).unwrap(),
            &|disk| disk.flip_bit(name, 9),
            &|disk| disk.flip_bit(name, 20),
        ];
        for fault in faults {
            let disk = checkpointed();
            fault(&disk);
            let error = open(&disk).err().unwrap().to_string();
            assert!(error.contains("damaged") && error.contains(name), "{name}: {error}");
        }
    }
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let (disk, ..) = filled();
    disk.write(format::INDEX, 0, &format::file_header(3)).unwrap();
    let before = disk.contents();
    assert!(matches!(open(&disk), Err(StoreError::NewerFormat { format: 3, .. })));
    assert_eq!(disk.contents(), before);
}

#[test]
fn a_store_of_format_1_is_marked_as_newer_before_it_gains_a_record() {
    let marked =
        |disk: &FakeDisk| disk.contents()[format::INDEX].starts_with(&format::file_header(2));
    for changes in 0.. {
        let (disk, ..) = filled();
        for name in disk.list().unwrap().iter().filter(|name| *name != format::BALLAST) {
            disk.write(name, 0, &format::file_header(1)).and_then(|()| disk.sync(name)).unwrap();
        }
        let (mut log, _) = open(&disk).unwrap();
        log.append(&"new".to_owned());
        disk.fail_after(changes);
        let is_committed = commit(&mut log, 0).is_ok();
        disk.crash(&mut fastrand::Rng::with_seed(changes.into()));
        let records = open(&disk).unwrap().1.len();
        assert!(records == 40 && !is_committed || records == 41 && marked(&disk), "{changes}");
        if is_committed {
            break;
        }
    }
}

#[test]
fn records_read_back_before_during_and_after_their_commit() {
    let (_, mut log, mut places) = filled();
    places.push(log.append(&"in a job".to_owned()));
    let job = log.take_job(0).unwrap();
    places.push(log.append(&"waiting".to_owned()));
    assert!(log.take_job(0).is_none());
    let before: Vec<String> = log.read(&places).unwrap();
    assert_eq!(before[39..], [&format!("{:300}", 39), "in a job", "waiting"]);

    assert_eq!(log.committed(), 40);
    log.finish(job.run()).unwrap();
    assert_eq!(log.committed(), 41);
    commit(&mut log, 0).unwrap();
    assert_eq!(log.read::<String>(&places).unwrap(), before);
}

#[test]
fn a_disk_that_something_else_fills_holds_writes_until_there_is_space() {
    let (disk, mut log, _) = filled();
    disk.fill(true);
    log.append(&"a".repeat(1000));
    commit(&mut log, 0).unwrap();
    assert_eq!((log.committed(), log.room(0)), (41, Room::Full), "the ballast made way");

    log.append(&"b".repeat(10_000));
    commit(&mut log, 1000).unwrap();
    assert_eq!(log.committed(), 41);
    disk.fill(false);
    let due = log.next_deadline().unwrap();
    commit(&mut log, due).unwrap();
    assert_eq!((log.committed(), log.room(0)), (42, Room::Enough));
    assert_eq!(open(&disk).unwrap().1.len(), 42);
}

#[test]
fn a_folder_keeps_its_identity_and_has_one_user() {
    let parent = tempfile::tempdir().unwrap();
    let path = parent.path().join("log");
    for generation in 1..=2 {
        let mut log = FileLog::open(Arc::new(Folder::open(&path).unwrap()), generation).unwrap();
        assert_eq!(log.identity(), Identity { store_id: 1, generation });
        commit(&mut log, 0).unwrap();
        assert!(Folder::open(&path).err().unwrap().to_string().contains("another broker"));
    }
}
