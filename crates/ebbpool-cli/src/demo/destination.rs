//! Files that appear whole or not at all.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use same_file::Handle;

/// Temporary files that an interruption must remove. Whoever creates, renames or removes one
/// holds the lock meanwhile.
static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn drafts() -> MutexGuard<'static, Vec<PathBuf>> {
    DRAFTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes Ctrl-C and its kin remove every unfinished file before the process ends.
pub(super) fn discard_on_interrupt() -> Result<()> {
    // Once this signal is handled, a write past `ulimit -f` fails as on a full disk.
    #[cfg(unix)]
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default())?;

    Ok(ctrlc::set_handler(|| {
        let drafts = drafts();
        for path in &*drafts {
            let _ = fs::remove_file(path);
        }
        crate::tell("error", "interrupted; no unfinished file was left");
        std::process::exit(130);
    })?)
}

/// A file that the user asked for. It is written under another name and replaces the real one on
/// [`commit`](Self::commit); devices and pipes, which cannot be replaced, are written directly.
pub(super) struct Destination {
    name: PathBuf,
    file: File,
    draft: Option<Draft>,
    is_stdout: bool,
}

struct Draft {
    path: PathBuf,
    target: PathBuf,
}

impl Destination {
    pub(super) fn create(name: &Path) -> Result<Self> {
        Self::open(name).with_context(|| format!("cannot write {}", name.display()))
    }

    fn open(name: &Path) -> io::Result<Self> {
        if name == "-" {
            let file = Handle::stdout()?.as_file().try_clone()?;
            return Ok(Self { name: "standard output".into(), file, draft: None, is_stdout: true });
        }
        let mut permissions = None;
        // Opening an existing file, without truncating it, shows whether we may write to it.
        match OpenOptions::new().append(true).open(name) {
            Ok(file) => {
                let metadata = file.metadata()?;
                let is_stdout = Handle::from_file(file.try_clone()?)
                    .is_ok_and(|file| Handle::stdout().is_ok_and(|stdout| file == stdout));
                if is_stdout || !metadata.is_file() {
                    return Ok(Self { name: name.to_owned(), file, draft: None, is_stdout });
                }
                permissions = Some(metadata.permissions());
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }

        let (file, draft) = Draft::beside(resolve(name)?)?;
        if let Some(permissions) = permissions {
            file.set_permissions(permissions)?;
        }
        Ok(Self { name: name.to_owned(), file, draft: Some(draft), is_stdout: false })
    }

    pub(super) fn is_stdout(&self) -> bool {
        self.is_stdout
    }

    /// Whether both would replace the same file.
    pub(super) fn collides_with(&self, other: &Self) -> bool {
        matches!((&self.draft, &other.draft), (Some(a), Some(b)) if a.target == b.target)
    }

    pub(super) fn commit(self) -> Result<()> {
        let Self { name, file, draft, .. } = self;
        drop(file);
        let Some(draft) = draft else { return Ok(()) };
        let _drafts = drafts();
        fs::rename(&draft.path, &draft.target)
            .with_context(|| format!("cannot write {}", name.display()))
    }
}

impl Write for Destination {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot write {}: {error}", self.name.display()))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Draft {
    fn beside(target: PathBuf) -> io::Result<(File, Self)> {
        let mut drafts = drafts();
        let folder = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
        // `create_new` gives the file the user's usual permissions, which `tempfile_in` would not.
        let draft = tempfile::Builder::new()
            .prefix(".ebbpool-")
            .make_in(folder, |path| File::create_new(path))?;
        let (file, path) = draft.keep()?;
        drafts.push(path.clone());
        Ok((file, Self { path, target }))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let mut drafts = drafts();
        // After a commit there is nothing left to remove.
        let _ = fs::remove_file(&self.path);
        drafts.retain(|path| *path != self.path);
    }
}

/// The file that writing to `name` would reach, through any symbolic links. It need not exist.
fn resolve(name: &Path) -> io::Result<PathBuf> {
    let name = std::path::absolute(name)?;
    let (folder, file) = name.parent().zip(name.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
    match fs::read_link(&name) {
        Ok(target) => resolve(&folder.join(target)),
        Err(_) => Ok(folder.canonicalize()?.join(file)),
    }
}
