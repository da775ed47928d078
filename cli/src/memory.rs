//! The memory of a broker's or a sidecar's process: its cgroup's limit, and what it has now.

use std::{fs, path::Path, time::Duration};

use spanmq_api::budget::Budget;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

/// How often it looks at its size, and how often once that is over half of its budget.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const LOOK_CLOSELY_EVERY: Duration = Duration::from_millis(50);
/// The most that the program's own pages count as. The system can drop them, and a debug build has more.
const PROGRAM_BYTES: usize = 16 << 20;
/// A process with more memory of its own than this is not at rest.
const BUSY_BYTES: usize = 6 << 20;
/// Version 1 of cgroups writes "no limit" as a number above this.
const NO_LIMIT: usize = 1 << 60;

/// The lowest limit of this process's cgroup and of those above it.
pub fn cgroup_limit() -> Option<usize> {
    limit_in(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
}

fn limit_in(root: &Path, cgroups: &str) -> Option<usize> {
    let limit_of = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (folder, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|it| it == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        // A container may have its own cgroup at the root, whatever the path says.
        let read =
            |it: &Path| fs::read_to_string(folder.join(it).join(file)).ok()?.trim().parse().ok();
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    cgroups.lines().filter_map(limit_of).min().filter(|limit| *limit < NO_LIMIT)
}

/// What counts toward its budget, and its own part of that.
fn resident_bytes() -> Option<(usize, usize)> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let bytes = |field| {
        let line = status.lines().find_map(|line| line.strip_prefix(field))?;
        Some(line.split_whitespace().next()?.parse::<usize>().ok()? << 10)
    };
    let (all, program) = (bytes("VmRSS:")?, bytes("RssFile:").unwrap_or(0));
    let own = all.saturating_sub(program);
    Some((own + program.min(PROGRAM_BYTES), own))
}

/// Tells the budget the process's size, and has the allocator give back what is free. By itself
/// that does so only while it is in use. `on_busy` is called while its heap shows that it has work.
pub fn watch(budget: Budget, on_busy: fn()) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            let ((resident, own), limit) = (resident_bytes().unwrap_or_default(), budget.limit());
            if own > BUSY_BYTES {
                on_busy();
            }
            mimalloc::collect(resident > limit / 4 * 3);
            budget.set_resident(resident_bytes().unwrap_or_default().0);
            sleep(if resident > limit / 2 { LOOK_CLOSELY_EVERY } else { LOOK_EVERY }).await;
        }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(cgroups: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        limit_in(root.path(), cgroups)
    }

    #[test]
    fn the_limit_is_the_lowest_on_the_way_up_in_either_version() {
        assert_eq!(limit("0::/\n", &[("memory.max", "268435456\n")]), Some(256 << 20));
        assert_eq!(limit("0::/\n", &[("memory.max", "max\n")]), None);
        let nested =
            [("pod/memory.max", "5\n"), ("pod/box/memory.max", "max\n"), ("other/memory.max", "1")];
        assert_eq!(limit("0::/pod/box\n", &nested), Some(5));
        let first = "5:cpu:/x\n4:memory:/docker/abc\n0::/\n";
        assert_eq!(limit(first, &[("memory/memory.limit_in_bytes", "7\n")]), Some(7));
        assert_eq!(
            limit(first, &[("memory/memory.limit_in_bytes", "9223372036854771712\n")]),
            None
        );
    }
}
