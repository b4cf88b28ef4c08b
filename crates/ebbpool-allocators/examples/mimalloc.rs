//! A process limit with mimalloc: `cargo run --release -p ebbpool-allocators --example mimalloc`.

mod burst;

use ebbpool::MemoryManager;
use ebbpool::process::CountingAllocator;
use mimalloc::MiMalloc;

// The wrapper is optional. The hook is what matters.
#[global_allocator]
static ALLOCATOR: CountingAllocator<MiMalloc> = CountingAllocator::new(MiMalloc);

fn main() -> Result<(), ebbpool::SettingsError> {
    let purge = || mimalloc::collect(true);
    burst::run(&MemoryManager::builder().process_limit(burst::LIMIT).purge_hook(purge).build()?);
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
