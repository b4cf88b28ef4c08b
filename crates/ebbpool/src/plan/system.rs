//! The memory that this process may use.

use std::path::Path;

use sysinfo::System;

use super::{Figure, cgroup};
use crate::{SettingsError, SettingsErrorKind};

/// The tightest limit on the process's control group and its parents, or else the machine's RAM.
pub(super) fn memory() -> Result<Figure, SettingsError> {
    let mut system = System::new().map_err(|error| {
        let message = format!("cannot find this machine's memory ({error}); give a size");
        SettingsError::new(SettingsErrorKind::SystemMemory, message)
    })?;
    system.refresh_memory();
    Ok(tighter(system.total_memory(), cgroup::limit(Path::new("/"))))
}

fn tighter(ram_bytes: u64, limit_bytes: Option<u64>) -> Figure {
    match limit_bytes {
        Some(bytes) if bytes < ram_bytes => Figure::new(bytes, "the process's cgroup limit"),
        _ => Figure::new(ram_bytes, "the machine's RAM"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GIB;

    #[test]
    fn a_container_is_sized_by_its_limit_and_not_by_its_host() {
        let limited = Figure::new(2 * GIB, "the process's cgroup limit");
        assert_eq!(tighter(64 * GIB, Some(2 * GIB)), limited);
        assert_eq!(tighter(64 * GIB, Some(0)).bytes, 0);
        for no_limit in [None, Some(64 * GIB), Some(u64::MAX)] {
            assert_eq!(tighter(64 * GIB, no_limit), Figure::new(64 * GIB, "the machine's RAM"));
        }
    }
}
