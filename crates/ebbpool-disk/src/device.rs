//! How much room the file system has for cached blocks.

use std::fmt;
use std::path::PathBuf;

/// The size of a device and the bytes free on it, if they can be known.
pub(crate) struct Gauge(pub(crate) Box<dyn Fn() -> Option<(u64, u64)> + Send + Sync>);

impl Gauge {
    /// Asks the file system that holds `folder`.
    pub(crate) fn of(folder: PathBuf) -> Self {
        Self(Box::new(move || {
            // Some file systems have no figures, and report zeros.
            let stats = fs4::statvfs(&folder).ok().filter(|stats| stats.total_space() > 0)?;
            Some((stats.total_space(), stats.available_space()))
        }))
    }
}

impl fmt::Debug for Gauge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gauge").finish_non_exhaustive()
    }
}

/// The device that holds a disk's folder.
#[derive(Debug)]
pub(crate) struct Device {
    gauge: Gauge,
    /// The bytes that cached blocks leave free.
    margin: u64,
}

impl Device {
    /// Without a `margin` it leaves a tenth of the device. So that a device which is nearly full
    /// of other things is still of use, that is at most half of what is free now.
    pub(crate) fn new(gauge: Gauge, margin: Option<u64>) -> Self {
        let default = || gauge.0().map(|(size, free)| (size / 10).min(free / 2));
        Self { margin: margin.or_else(default).unwrap_or(0), gauge }
    }

    /// The free bytes beyond the margin: negative inside it, and `None` if it cannot be known.
    pub(crate) fn headroom(&self) -> Option<i128> {
        self.gauge.0().map(|(_, free)| i128::from(free) - i128::from(self.margin))
    }
}
