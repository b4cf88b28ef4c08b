use std::io::{self, ErrorKind, Read, Write};

use ebbpool_disk::Error;

use crate::{builder, noise};

fn read_all(mut reader: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_stream_reads_back_however_it_was_cut_into_writes() {
    let mut rng = fastrand::Rng::with_seed(1);
    for lz4 in [false, true] {
        let disk = builder().lz4(lz4).build().unwrap();
        for (buffer, len) in [(0, 9), (64, 0), (64, 63), (64, 64), (64, 6400), (1000, 54_321)] {
            let bytes = [noise(2, len / 2), vec![b'x'; len - len / 2]].concat();
            let mut writer = disk.spill_with_buffer(buffer);
            let mut rest = &bytes[..];
            while let Some(part) = rest.split_off(..rng.usize(..200).min(rest.len())) {
                writer.write_all(part).unwrap();
                if rest.is_empty() {
                    break;
                }
            }
            let file = writer.finish().unwrap();
            assert_eq!((file.len(), file.stored_len()), (len as u64, disk.used()));
            assert_eq!(file.is_empty(), len == 0);
            assert_eq!(read_all(file.reader()), bytes);
            assert_eq!(read_all(file.into_reader()), bytes);
            assert_eq!(disk.used(), 0);
        }
    }
}

#[test]
fn a_file_can_be_copied_within_a_quota_that_holds_it_once() {
    let disk = builder().quota(10_000).build().unwrap();
    let bytes = noise(1, 10_000);
    let (mut first, mut second) = (disk.spill_with_buffer(100), disk.spill_with_buffer(100));
    first.write_all(&bytes).unwrap();
    io::copy(&mut first.finish().unwrap().into_reader(), &mut second).unwrap();
    assert_eq!(read_all(second.finish().unwrap().reader()), bytes);
}

#[test]
fn an_unfinished_file_returns_its_quota() {
    let disk = builder().build().unwrap();
    let mut writer = disk.spill_with_buffer(100);
    writer.write_all(&[0; 250]).unwrap();
    assert_eq!(disk.used(), 200);
    drop(writer);
    assert_eq!(disk.used(), 0);
}

#[test]
fn a_writer_that_failed_holds_nothing_and_cannot_finish() {
    let disk = builder().quota(250).build().unwrap();
    let mut writer = disk.spill_with_buffer(100);
    writer.write_all(&[0; 50]).unwrap();
    let error = writer.write_all(&[0; 300]).unwrap_err();
    assert!(matches!(error.downcast(), Ok(Error::Quota { needed: 100, used: 200, quota: 250 })));
    assert_eq!(disk.used(), 0);
    assert_eq!(writer.write(&[0]).unwrap_err().kind(), ErrorKind::QuotaExceeded);
    assert!(matches!(writer.finish(), Err(Error::Quota { .. })));
}

#[test]
fn a_buffer_that_cannot_be_allocated_is_an_error() {
    let mut writer = builder().build().unwrap().spill_with_buffer(usize::MAX);
    assert_eq!(writer.write(&[0]).unwrap_err().kind(), ErrorKind::OutOfMemory);
}
