use super::*;

const MIB: u64 = 1 << 20;

fn write(space: &mut Space, len: u64) -> Extents {
    let extents = space.allocate(len, u64::MAX);
    space.commit(&extents);
    extents
}

fn trim(space: &mut Space) {
    while let Some(surplus) = space.take_surplus(u64::MAX) {
        if let Surplus::Hole(extent) = surplus {
            space.finish_punch(&extent, true);
        }
    }
}

#[test]
fn churn_neither_overlaps_extents_nor_bloats_files_nor_shreds_blocks() {
    const QUOTA: u64 = 512 * MIB;
    let (mut space, _) = Space::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut live: Vec<Extents> = Vec::new();
    for step in 0..100_000 {
        // Blocks get larger as time passes, so that old holes are too small for them.
        let largest = 1 << rng.u32(8..16 + step / 15_000);
        let len = rng.u64(1..largest);
        while space.used() + len > QUOTA {
            space.free(&live.swap_remove(rng.usize(..live.len())));
        }
        let extents = space.allocate(len, u64::MAX);
        assert_eq!(extents.iter().map(|extent| extent.len).sum::<u64>(), len);
        if step % 10_000 == 0 {
            space.abandon(&extents, true);
        } else {
            space.commit(&extents);
            live.push(extents);
        }
        if step % 20_000 == 19_000 {
            live.drain(live.len() / 10..).for_each(|extents| space.free(&extents));
        }
        trim(&mut space);
        assert!(space.file_bytes() <= QUOTA + QUOTA / 8);
        assert_eq!(space.footprint() + space.punched.total(), space.file_bytes());
    }

    let mut ranges: Vec<_> =
        live.iter().flatten().map(|e| ((e.segment.id, e.offset), e.len)).collect();
    assert!(ranges.len() < 2 * live.len(), "{} extents, {} blocks", ranges.len(), live.len());
    ranges.sort_unstable();
    assert!(ranges.is_sorted_by(|&((file, at), len), &(next, _)| (file, at + len) <= next));

    live.iter().for_each(|extents| space.free(extents));
    assert_eq!((space.used(), space.files.len()), (0, 1));
    assert_eq!(space.holes.total() + space.punched.total(), space.file_bytes());
}

#[test]
fn a_petabyte_from_many_writers_needs_few_files() {
    let (mut space, _) = Space::new();
    while space.used() < 1 << 50 {
        let len = MIB.max(space.used() / 4096);
        let writes: Vec<_> = (0..16).map(|_| space.allocate(len, u64::MAX)).collect();
        writes.iter().for_each(|extents| space.commit(extents));
    }
    assert!(space.files.len() < 256, "{} files", space.files.len());
}

#[test]
fn overlapping_writes_extend_different_files() {
    let (mut space, _) = Space::new();
    let (first, second) = (space.allocate(MIB, u64::MAX), space.allocate(MIB, u64::MAX));
    assert_ne!(first[0].segment.id, second[0].segment.id);
}

#[test]
fn at_the_limit_holes_are_used_before_the_disk_is_asked_for_more() {
    let (mut space, _) = Space::new();
    let blocks: Vec<_> = (0..100).map(|_| write(&mut space, 100)).collect();
    space.free(&blocks[10]);
    space.free(&blocks[20]);
    space.allocate(200, space.footprint());
    assert_eq!(space.file_bytes(), 100 * 100);
}

#[test]
fn a_huge_block_does_not_leave_its_space_behind() {
    let (mut space, _) = Space::new();
    let block = write(&mut space, 1024 * MIB);
    space.free(&block);
    assert_eq!(space.file_bytes(), 0);
    assert_eq!(write(&mut space, 1).len(), 1);
}
