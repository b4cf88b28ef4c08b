use std::fmt;

/// A count of bytes that displays as `900 B` or `1.5 MiB`. It honours width and alignment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ByteSize(pub u64);

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        match self.0.checked_ilog(1024).unwrap_or(0) {
            0 => f.pad(&format!("{} B", self.0)),
            power => {
                let scaled = self.0 as f64 / (1_u64 << (10 * power)) as f64;
                f.pad(&format!("{scaled:.1} {}", UNITS[power as usize - 1]))
            }
        }
    }
}
