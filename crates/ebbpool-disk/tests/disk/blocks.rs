use ebbpool_disk::Error;

use crate::{builder, noise};

#[test]
fn blocks_read_back_and_are_charged_exactly() {
    // LZ4 makes noise longer, so it is stored as it is.
    for lz4 in [false, true] {
        let disk = builder().lz4(lz4).build().unwrap();
        for len in [0, 1, 4095, 4096, 1 << 20] {
            let bytes = noise(1, len);
            let block = disk.write(&bytes).unwrap();
            assert_eq!([block.len(), block.stored_len(), disk.used()], [len as u64; 3]);
            assert_eq!(block.read().unwrap(), bytes);
        }
        assert_eq!(disk.used(), 0);
    }
}

#[test]
fn the_quota_counts_compressed_bytes() {
    let disk = builder().quota(1000).lz4(true).build().unwrap();
    let block = disk.write(&[7; 100_000]).unwrap();
    assert_eq!((block.len(), block.stored_len()), (100_000, disk.used()));
    assert_eq!(block.read().unwrap(), [7; 100_000]);
}

#[test]
fn the_quota_can_be_filled_but_not_passed() {
    let disk = builder().quota(1000).build().unwrap();
    let _first = disk.write(&[0; 400]).unwrap();
    let refusal = disk.write(&[0; 601]).unwrap_err();
    assert!(matches!(refusal, Error::Quota { needed: 601, used: 400, quota: 1000 }));
    let _second = disk.write(&[0; 600]).unwrap();
    assert_eq!(disk.used(), 1000);
}

#[test]
fn a_quota_of_zero_takes_only_empty_blocks() {
    let disk = builder().quota(0).build().unwrap();
    assert!(disk.write(&[]).unwrap().is_empty());
    assert!(matches!(disk.write(&[0]), Err(Error::Quota { .. })));
}

#[test]
fn a_block_outlives_its_disk() {
    let block = builder().build().unwrap().write(b"kept").unwrap();
    assert_eq!(block.read().unwrap(), b"kept");
}

#[test]
fn threads_that_reuse_each_others_space_read_their_own_bytes() {
    let disk = builder().build().unwrap();
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let disk = &disk;
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(thread);
                let mut live = Vec::new();
                for _ in 0..1000 {
                    let bytes = noise(rng.u64(..), rng.usize(..5000));
                    live.push((disk.write(&bytes).unwrap(), bytes));
                    while live.len() > rng.usize(..200) {
                        let (block, bytes) = live.swap_remove(rng.usize(..live.len()));
                        assert_eq!(block.read().unwrap(), bytes);
                    }
                }
            });
        }
    });
    assert_eq!(disk.used(), 0);
}
