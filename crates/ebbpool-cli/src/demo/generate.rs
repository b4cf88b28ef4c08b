//! Text to work on when the user names no file.

use std::fs::File;
use std::io::{self, BufWriter, Write};

/// Writes about `bytes` of a made-up access log, the same on every run, to an unnamed file.
pub(super) fn access_log(bytes: u64) -> io::Result<File> {
    const METHODS: [&str; 4] = ["GET", "GET", "PUT", "POST"];
    const TABLES: [&str; 5] = ["orders", "customers", "parts", "suppliers", "shipments"];
    const STATUSES: [u16; 5] = [200, 200, 200, 304, 404];

    let mut random = fastrand::Rng::with_seed(1);
    let mut file =
        BufWriter::with_capacity(1 << 16, tempfile::tempfile_in(ebbpool::Disk::temp_dir())?);
    let mut line = Vec::new();
    let mut left = bytes;
    loop {
        line.clear();
        writeln!(
            line,
            "session-{:08x} {} /v1/{}/{} {} {} bytes in {} ms",
            random.u32(..),
            METHODS[random.usize(..METHODS.len())],
            TABLES[random.usize(..TABLES.len())],
            random.u32(..1_000_000),
            STATUSES[random.usize(..STATUSES.len())],
            random.u32(..100_000),
            random.u32(1..900),
        )?;
        let Some(rest) = left.checked_sub(line.len() as u64) else {
            return Ok(file.into_inner()?);
        };
        file.write_all(&line)?;
        left = rest;
    }
}
