use std::io::{ErrorKind, Read, Write};
use std::sync::{Arc, Barrier, Mutex, mpsc};

use ebbpool_disk::{Disk, DiskBuilder, Error, Fault, Operation};

use crate::{builder, noise};

/// A disk whose next operations each suffer one of the faults that were sent.
fn faulty(builder: DiskBuilder) -> (Disk, mpsc::Sender<Fault>) {
    let (sender, faults) = mpsc::channel();
    let faults = Mutex::new(faults);
    (builder.faults(move |_| faults.lock().unwrap().try_recv().ok()).build().unwrap(), sender)
}

#[test]
fn failed_writes_return_their_quota() {
    let (disk, faults) = faulty(builder().quota(1000));
    let first = disk.write(&[1; 400]).unwrap();
    faults.send(Fault::Fail(ErrorKind::StorageFull)).unwrap();
    assert!(matches!(disk.write(&[2; 600]), Err(Error::Full { .. })));
    assert_eq!(disk.used(), 400);
    faults.send(Fault::Fail(ErrorKind::WriteZero)).unwrap();
    assert!(matches!(disk.write(&[3; 600]), Err(Error::Io { .. })));
    assert_eq!(disk.used(), 400);
    let second = disk.write(&[4; 500]).unwrap();
    assert_eq!(disk.used(), 900);
    assert_eq!((first.read().unwrap(), second.read().unwrap()), (vec![1; 400], vec![4; 500]));
    drop((first, second));
    assert_eq!(disk.used(), 0);
}

#[test]
fn damaged_blocks_give_errors_and_their_space_works_again() {
    for lz4 in [false, true] {
        let (disk, faults) = faulty(builder().quota(800).lz4(lz4));
        let [intact, lost, flipped, cut] = [1, 2, 3, 4].map(|n| disk.write(&[n; 200]).unwrap());
        faults.send(Fault::Fail(ErrorKind::NotFound)).unwrap();
        assert!(matches!(lost.read(), Err(Error::Io { .. })));
        for (block, fault) in [(flipped, Fault::FlipByte), (cut, Fault::Truncate)] {
            faults.send(fault).unwrap();
            assert!(matches!(block.read(), Err(Error::Damaged { .. })));
            assert!(matches!(block.read(), Err(Error::Damaged { .. })));
        }
        drop(lost);
        assert_eq!(disk.write(&noise(1, 600)).unwrap().read().unwrap(), noise(1, 600));
        assert_eq!(intact.read().unwrap(), [1; 200]);
    }
}

#[test]
fn a_reader_neither_hands_out_nor_skips_damaged_bytes() {
    let (disk, faults) = faulty(builder());
    let mut writer = disk.spill_with_buffer(100);
    writer.write_all(&[1; 100]).unwrap();
    faults.send(Fault::FlipByte).unwrap();
    writer.write_all(&[2; 200]).unwrap();
    let mut reader = writer.finish().unwrap().into_reader();
    let mut bytes = Vec::new();
    for _ in 0..2 {
        let error = reader.read_to_end(&mut bytes).unwrap_err();
        assert!(matches!(error.downcast(), Ok(Error::Damaged { .. })));
        assert_eq!(bytes, [1; 100]);
    }
}

#[test]
fn a_stalled_write_is_charged_and_holds_up_nobody() {
    let barrier = Arc::new(Barrier::new(2));
    let (stall, main_thread) = (Arc::clone(&barrier), std::thread::current().id());
    let hook = move |operation| {
        if operation == Operation::Write && std::thread::current().id() != main_thread {
            stall.wait();
            stall.wait();
        }
        None
    };
    let disk = builder().faults(hook).build().unwrap();
    std::thread::scope(|scope| {
        let slow = scope.spawn(|| disk.write(&[1; 200]).unwrap());
        barrier.wait();
        let other = disk.write(b"other").unwrap().read().unwrap();
        let used = disk.used();
        barrier.wait();
        assert_eq!((&other[..], used), (&b"other"[..], 200));
        assert_eq!(slow.join().unwrap().read().unwrap(), [1; 200]);
    });
}

#[test]
fn a_write_that_panics_returns_its_quota() {
    let disk = builder().faults(|_| panic!("injected")).build().unwrap();
    let writer = disk.clone();
    assert!(std::thread::spawn(move || writer.write(&[0; 100])).join().is_err());
    assert_eq!(disk.used(), 0);
}
