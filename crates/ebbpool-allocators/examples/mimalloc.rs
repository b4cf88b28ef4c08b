//! A process limit with mimalloc: `cargo run --release -p ebbpool-allocators --example mimalloc`.

#![allow(unsafe_code, reason = "mimalloc's purge is a C function")]

mod burst;

use ebbpool::MemoryManager;
use ebbpool::process::CountingAllocator;
use mimalloc::MiMalloc;

// The wrapper is optional. The hook is what matters.
#[global_allocator]
static ALLOCATOR: CountingAllocator<MiMalloc> = CountingAllocator::new(MiMalloc);

fn purge() {
    // SAFETY: it takes no pointer, and may be called from any thread.
    unsafe { libmimalloc_sys::mi_collect(true) };
}

fn main() -> Result<(), ebbpool::SettingsError> {
    burst::run(&MemoryManager::builder().process_limit(burst::LIMIT).purge_hook(purge).build()?);
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
