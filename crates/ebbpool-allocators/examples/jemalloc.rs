//! A process limit with jemalloc: `cargo run --release -p ebbpool-allocators --example jemalloc`.

#![allow(unsafe_code, reason = "jemalloc's purge is a C function")]

mod burst;

use std::ptr::null_mut;

use ebbpool::MemoryManager;
use ebbpool::process::CountingAllocator;
use tikv_jemallocator::Jemalloc;

// The wrapper is optional. The hook is what matters.
#[global_allocator]
static ALLOCATOR: CountingAllocator<Jemalloc> = CountingAllocator::new(Jemalloc);

fn purge() {
    // Arena 4096 is jemalloc's name for all of them.
    let name = c"arena.4096.purge".as_ptr();
    // SAFETY: the name ends in a zero, and this control neither reads nor writes a value.
    unsafe { tikv_jemalloc_sys::mallctl(name, null_mut(), null_mut(), null_mut(), 0) };
}

fn main() -> Result<(), ebbpool::SettingsError> {
    burst::run(&MemoryManager::builder().process_limit(burst::LIMIT).purge_hook(purge).build()?);
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
