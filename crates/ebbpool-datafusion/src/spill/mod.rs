//! Spill files that hold no file descriptor.
//!
//! Each of DataFusion's own keeps one open for as long as it lives. A sort in a small budget has
//! thousands of runs, so the whole process would run out of descriptors.

mod file;
mod quota;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use datafusion::error::Result;
use datafusion::execution::SpillFile;
use datafusion::execution::disk_manager::DiskManager;
use ebbpool_sync::Mutex;

use self::file::ClosedFile;
use self::quota::Quota;
use crate::sharing::Share;

/// The [`SpillArea`] of each disk manager that a budget's plans are using.
#[derive(Debug, Default)]
pub(crate) struct SpillAreas(Mutex<Vec<Weak<Quota>>>);

impl SpillAreas {
    pub(crate) fn on(&self, disk: &Arc<DiskManager>, share: &Arc<Share>) -> Arc<SpillArea> {
        let mut quotas = self.0.lock();
        quotas.retain(|quota| quota.strong_count() > 0);
        let known = quotas.iter().filter_map(Weak::upgrade).find(|it| Arc::ptr_eq(&it.disk, disk));
        let quota = known.unwrap_or_else(|| {
            let quota = Arc::new(Quota::new(Arc::clone(disk)));
            quotas.push(Arc::downgrade(&quota));
            quota
        });
        Arc::new(SpillArea { quota, share: Arc::clone(share), files: AtomicUsize::new(0) })
    }
}

/// Makes one query's files in the folders of a disk manager, within its quota.
pub(crate) struct SpillArea {
    quota: Arc<Quota>,
    share: Arc<Share>,
    /// Relaxed: it only spreads the files over the folders.
    files: AtomicUsize,
}

impl SpillArea {
    pub(crate) fn disk(&self) -> &Arc<DiskManager> {
        &self.quota.disk
    }

    pub(crate) fn create(&self, description: &str) -> Result<Arc<dyn SpillFile>> {
        let folders = self.disk().temp_dir_paths();
        if folders.is_empty() {
            // Either this makes the folders, or the user has a factory that keeps files elsewhere.
            let file = self.disk().create_tmp_file(description)?;
            let has_folders = !self.disk().temp_dir_paths().is_empty();
            return if has_folders { self.create(description) } else { Ok(file) };
        }
        let folder = &folders[self.files.fetch_add(1, Relaxed) % folders.len()];
        Ok(Arc::new(ClosedFile::create(folder, Arc::clone(&self.quota), Arc::clone(&self.share))?))
    }
}
