//! Why a read or a write failed.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

/// Why a read or a write failed. A failed write holds no quota.
///
/// Spill files report through [`io::Error`]; [`io::Error::downcast`] gives this back.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The write would pass the quota, even if cached blocks were evicted for it.
    #[error(
        "cannot write {needed} B to disk: {used} B of the {quota} B quota are in use; \
         raise the quota or spill less"
    )]
    Quota {
        /// The size of the write, after compression.
        needed: u64,
        /// The bytes in use at the time.
        used: u64,
        /// The limit.
        quota: u64,
    },
    /// The file system has no room, or a cached block would take some of its margin.
    #[error("the disk that holds {folder:?} is full; free some space or spill to another folder")]
    Full {
        /// The disk's folder.
        folder: Arc<Path>,
    },
    /// The bytes on disk are not those that were written.
    #[error(
        "data spilled to {folder:?} is damaged or cut short; compute it again and check the disk"
    )]
    Damaged {
        /// The disk's folder.
        folder: Arc<Path>,
    },
    /// The operating system refused for another reason.
    #[error("cannot use {folder:?} for spilling: {cause}; check it or spill to another folder")]
    Io {
        /// The disk's folder.
        folder: Arc<Path>,
        /// What the operating system said.
        cause: Arc<io::Error>,
    },
}

impl Error {
    pub(crate) fn from_io(folder: &Arc<Path>, cause: io::Error) -> Self {
        let folder = Arc::clone(folder);
        match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::Full { folder },
            ErrorKind::UnexpectedEof | ErrorKind::InvalidData => Self::Damaged { folder },
            _ => Self::Io { folder, cause: Arc::new(cause) },
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Quota { .. } => ErrorKind::QuotaExceeded,
            Error::Full { .. } => ErrorKind::StorageFull,
            Error::Damaged { .. } => ErrorKind::InvalidData,
            // `write_all` would retry an interruption for ever on a writer that has failed.
            Error::Io { cause, .. } if cause.kind() == ErrorKind::Interrupted => ErrorKind::Other,
            Error::Io { cause, .. } => cause.kind(),
        };
        Self::new(kind, error)
    }
}
