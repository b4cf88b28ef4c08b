//! What Linux tells of the process, and how glibc gives memory back.

#![allow(unsafe_code, reason = "std has no call for a thread's page faults or for glibc's heap")]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;

/// Reads what the process uses. The file stays open, since a full table of files must not blind it.
pub(crate) struct Gauge(File);

impl Gauge {
    pub(crate) fn open() -> io::Result<Self> {
        File::open("/proc/self/status").map(Self)
    }

    pub(crate) fn read(&self) -> io::Result<u64> {
        // The figures come after a list of the user's groups, which is rarely long.
        let mut buffer = vec![0; 4096];
        loop {
            let length = self.0.read_at(&mut buffer, 0)?;
            match resident(&String::from_utf8_lossy(&buffer[..length])) {
                Some(bytes) => return Ok(bytes),
                None if length == buffer.len() => buffer.resize(2 * length, 0),
                None => return Err(io::Error::other("/proc/self/status has no VmRSS")),
            }
        }
    }
}

/// The resident set, less the pages of mapped data files, which the kernel drops when it needs to.
/// The program's own pages count. They are its code, and at most as much again of constants.
fn resident(status: &str) -> Option<u64> {
    let bytes = |key| {
        let (value, _) = status.split_once(key)?.1.split_once("kB\n")?;
        value.trim().parse::<u64>().ok().map(|kib| kib << 10)
    };
    let [file, code, libraries] = ["\nRssFile:", "\nVmExe:", "\nVmLib:"].map(bytes);
    let program = 2 * (code.unwrap_or(0) + libraries.unwrap_or(0));
    Some(bytes("\nVmRSS:")?.saturating_sub(file.unwrap_or(0).saturating_sub(program)))
}

/// The bytes of the pages that this thread has been the first to touch.
pub(crate) fn touched_by_thread() -> i64 {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is valid for a write of one `rusage`.
    unsafe { libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr()) };
    // SAFETY: it is a struct of integers, so all zeros are valid too if the call has failed.
    let faults = unsafe { usage.assume_init() }.ru_minflt;
    (faults as usize).wrapping_mul(page_size::get()) as i64
}

/// Has glibc return its free pages.
///
/// `malloc_trim` leaves the free end of each thread's arena alone, and glibc lets that grow to
/// 64 MiB once large blocks have been freed. So the first purge fixes the two thresholds behind that.
#[cfg(target_env = "gnu")]
pub(crate) fn purge() {
    use std::sync::Once;

    static THRESHOLDS: Once = Once::new();
    THRESHOLDS.call_once(|| {
        for (name, bytes) in [(libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_TRIM_THRESHOLD, 8 << 20)]
        {
            // SAFETY: it sets one word that glibc itself rewrites while other threads allocate.
            unsafe { libc::mallopt(name, bytes) };
        }
    });
    // SAFETY: it takes no pointer, and locks each arena that it trims.
    unsafe { libc::malloc_trim(0) };
}

/// musl returns free pages by itself.
#[cfg(not(target_env = "gnu"))]
pub(crate) fn purge() {}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(file_kib: u64) -> String {
        let total = 9000 + file_kib;
        format!(
            "Name:\tVmRSS:\nVmRSS:\t{total:8} kB\nRssAnon:\t    8000 kB\nRssFile:\t{file_kib:8} kB\n\
             RssShmem:\t    1000 kB\nVmExe:\t     300 kB\nVmLib:\t     200 kB\n"
        )
    }

    #[test]
    fn the_programs_pages_count_and_those_of_a_large_mapped_file_do_not() {
        assert_eq!(resident(&status(700)), Some(9700 << 10));
        assert_eq!(resident(&status(5_000_000)), Some(10_000 << 10));
    }

    #[test]
    fn a_kernel_that_gives_only_the_total_is_understood() {
        assert_eq!(resident("Name:\tx\nVmRSS:\t12 kB\n"), Some(12 << 10));
        assert_eq!(resident("Name:\tx\nVmRSS:\t1"), None);
    }
}
