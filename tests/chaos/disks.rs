//! Disks of uneven sizes, in memory, that can shrink under a running broker.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use fastrand::Rng;
use tokio::process::Command;

use crate::network::{Node, run};

const MIB: u64 = 1 << 20;

/// Each node's mount point and size. With none, the nodes share the real disk.
#[derive(Default)]
pub struct Disks(BTreeMap<Node, (PathBuf, u64)>);

async fn mount(path: &Path, options: String) -> Result<()> {
    run(Command::new("mount").args(["-n", "-t", "tmpfs", "-o", &options, "tmpfs"]).arg(path), "")
        .await
}

impl Disks {
    pub async fn uneven(folder: &Path, rng: &mut Rng) -> Result<Self> {
        let mut disks = Self::default();
        for node in Node::all() {
            let (path, bytes) = (folder.join(format!("{node}.disk")), rng.u64(400..1_200) * MIB);
            fs::create_dir(&path)?;
            mount(&path, format!("size={bytes}")).await?;
            disks.0.insert(node, (path, bytes));
        }
        Ok(disks)
    }

    pub fn of(&self, node: Node) -> Option<&Path> {
        Some(&self.0.get(&node)?.0)
    }

    /// Leaves this much free, until [`Self::restore`].
    pub async fn shrink(&self, node: Node, free_mib: u64) -> Result<()> {
        let Some(path) = self.of(node) else { return Ok(()) };
        let space = rustix::fs::statvfs(path)?;
        let used = (space.f_blocks - space.f_bfree) * space.f_frsize;
        mount(path, format!("remount,size={}", used + free_mib * MIB)).await
    }

    pub async fn restore(&self) -> Result<()> {
        for (path, bytes) in self.0.values() {
            let space = rustix::fs::statvfs(path)?;
            if space.f_blocks * space.f_frsize < *bytes {
                mount(path, format!("remount,size={bytes}")).await?;
            }
        }
        Ok(())
    }

    /// What they hold is lost.
    pub async fn unmount(&self) -> Result<()> {
        for (path, _) in self.0.values() {
            run(Command::new("umount").arg("-n").arg(path), "").await?;
        }
        Ok(())
    }
}
