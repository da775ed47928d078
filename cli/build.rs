//! Has the linker lay the program out so that little of it is resident.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    let var = |name| env::var(name).unwrap_or_default();
    // These flags are tested with this target's usual linker alone.
    let has_usual_linker =
        var("RUSTC_LINKER").is_empty() && !var("CARGO_ENCODED_RUSTFLAGS").contains("link");
    if var("PROFILE") != "release"
        || var("TARGET") != "x86_64-unknown-linux-gnu"
        || !has_usual_linker
    {
        return;
    }
    // The system maps a program 64 KiB at a time, so the functions that are run are put together.
    let script = Path::new(&var("CARGO_MANIFEST_DIR")).join("layout.ld");
    println!("cargo::rustc-link-arg-bin=spanmq=-T{}", script.display());
    // The loader reads every relocation. Packed, they are 2.5 MiB less, but need glibc 2.36.
    if var("HOST") == var("TARGET") && glibc_minor().is_some_and(|minor| minor >= 36) {
        println!("cargo::rustc-link-arg-bin=spanmq=-Wl,-z,pack-relative-relocs");
    }
}

fn glibc_minor() -> Option<u32> {
    let output = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?;
    let version = String::from_utf8(output.stdout).ok()?;
    version.trim().strip_prefix("glibc 2.")?.split('.').next()?.parse().ok()
}
