//! What the operating system sees. Tests that change or lose their process run in a child.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ebbpool_disk::{Disk, Error};

const CHILD_FOLDER: &str = "EBBPOOL_TEST_FOLDER";

/// The folder that the parent gave, if this process is a child.
fn child_folder() -> Option<PathBuf> {
    std::env::var_os(CHILD_FOLDER).map(PathBuf::from)
}

/// Runs the current test again, in a child process.
fn child(folder: &Path) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env(CHILD_FOLDER, folder);
    command
}

#[test]
fn disks_share_a_folder_and_even_a_killed_process_leaves_nothing_in_it() {
    if let Some(folder) = child_folder() {
        let _block = Disk::new(folder).unwrap().write(&[3; 200]).unwrap();
        println!("spilled");
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("keep.txt"), "mine").unwrap();
    let [first, second] =
        [1, 2].map(|n| Disk::new(folder.path()).unwrap().write(&[n; 200]).unwrap());
    drop(first);

    let mut child =
        child(folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("spilled")));
    child.kill().unwrap();
    child.wait().unwrap();

    drop(Disk::new(folder.path()).unwrap());
    assert_eq!(second.read().unwrap(), [2; 200]);
    drop(second);
    let names = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.collect::<Vec<_>>(), ["keep.txt"]);
    assert_eq!(fs::read(folder.path().join("keep.txt")).unwrap(), b"mine");
}

#[test]
fn a_missing_folder_is_created_and_stays() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("spill/here");
    assert_eq!(Disk::new(&folder).unwrap().folder(), folder);
    assert!(folder.is_dir());
}

#[test]
fn an_unusable_folder_is_named_at_once() {
    let file = tempfile::Builder::new().prefix("not-a-folder").tempfile().unwrap();
    let error = Disk::new(file.path()).unwrap_err();
    assert!(matches!(error, Error::Io { .. }));
    assert!(error.to_string().contains("not-a-folder"), "{error}");
}

#[cfg(unix)]
#[test]
fn many_blocks_and_runs_need_few_open_files() {
    use std::io::Write;

    use rustix::process::{Resource, Rlimit, setrlimit};

    let Some(folder) = child_folder() else {
        let output = child(&std::env::temp_dir()).output().unwrap();
        return assert!(output.status.success(), "{output:?}");
    };
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    let disk = Disk::new(folder).unwrap();
    let blocks: Vec<_> = (0..100_000_u32).map(|n| disk.write(&n.to_le_bytes()).unwrap()).collect();
    let runs = (0..5000_u32).map(|n| {
        let mut writer = disk.spill_with_buffer(2);
        writer.write_all(&n.to_le_bytes()).unwrap();
        writer.finish().unwrap().into_reader()
    });
    let mut runs: Vec<_> = runs.collect();
    for byte in 0..4 {
        for (n, run) in (0_u32..).zip(&mut runs) {
            assert_eq!(run.bytes().next().unwrap().unwrap(), n.to_le_bytes()[byte]);
        }
    }
    assert!((0_u32..).zip(&blocks).all(|(n, block)| block.read().unwrap() == n.to_le_bytes()));
}

/// Only Linux can list files that have no name.
#[cfg(target_os = "linux")]
#[test]
fn files_are_private_stay_near_the_quota_and_are_given_back() {
    use std::os::unix::fs::MetadataExt;

    const QUOTA: u64 = 80 << 20;
    let folder = tempfile::tempdir().unwrap();
    let disk = Disk::builder(folder.path()).quota(QUOTA).build().unwrap();
    let real_bytes = || -> u64 {
        crate::device::open_files(folder.path())
            .inspect(|file| assert_eq!(file.mode() & 0o777, 0o600))
            .map(|file| file.len())
            .sum()
    };

    let mut rng = fastrand::Rng::with_seed(1);
    let bytes = vec![1; 1 << 20];
    let mut live = Vec::new();
    for _ in 0..1500 {
        match disk.write(&bytes[..rng.usize(..bytes.len())]) {
            Ok(block) => live.push(block),
            Err(_) => drop(live.swap_remove(rng.usize(..live.len()))),
        }
    }
    assert!((disk.used()..=QUOTA + QUOTA / 8).contains(&real_bytes()));
    live.clear();
    assert!(real_bytes() < QUOTA / 2);
}
