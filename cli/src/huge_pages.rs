//! Huge pages make a busy broker faster, but the allocator then holds 8 MiB for a heap of one. So a
//! process starts without them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Set while they are off by this process's own choice, and not by its parent's.
static ARE_PUT_OFF: AtomicBool = AtomicBool::new(false);

/// Call it first of all.
pub fn put_off() {
    #[cfg(target_os = "linux")]
    if rustix::thread::transparent_huge_pages_are_disabled() == Ok(false) {
        ARE_PUT_OFF.store(rustix::thread::disable_transparent_huge_pages(true).is_ok(), Relaxed);
        give_back_the_first();
    }
}

/// Rust allocates before `main`, which takes one huge page. The allocator returns only what has
/// been used, and splits a huge page for that only while this option is 1.
#[cfg(target_os = "linux")]
fn give_back_the_first() {
    use mimalloc::{collect, option_get, option_set, sys::mi_option_allow_thp};

    let usual = option_get(mi_option_allow_thp);
    option_set(mi_option_allow_thp, 1);
    drop(std::hint::black_box(vec![vec![0_u8; 4 << 10]; 512]));
    collect(true);
    option_set(mi_option_allow_thp, usual);
}

pub fn allow() {
    if ARE_PUT_OFF.swap(false, Relaxed) {
        #[cfg(target_os = "linux")]
        let _ = rustix::thread::disable_transparent_huge_pages(false);
    }
}
