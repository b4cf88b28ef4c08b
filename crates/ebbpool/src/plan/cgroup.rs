//! The memory limit of a control group, under either version.
//!
//! `sysinfo` is not enough: it ignores `memory.high`, and finds nothing if the process's own group
//! has no memory controller.

use std::fs;
use std::path::{Component, Path, PathBuf};

use procfs_core::process::MountInfo;
use procfs_core::{FromRead, ProcessCGroup, ProcessCGroups};

/// The files of a group that can hold a limit. Above `memory.high`, a process that has no swap is
/// throttled almost to a stop.
const V1_LIMITS: [&str; 1] = ["memory.limit_in_bytes"];
const V2_LIMITS: [&str; 2] = ["memory.max", "memory.high"];

/// The tightest limit on this process's group and those above it, in the file system at `root`.
pub(super) fn limit(root: &Path) -> Option<u64> {
    let groups = ProcessCGroups::from_file(root.join("proc/self/cgroup")).ok()?;
    let mounts = fs::read(root.join("proc/self/mountinfo")).ok()?;
    let mounts = String::from_utf8_lossy(&mounts);
    let mounts = mounts.lines().filter_map(|line| MountInfo::from_line(line).ok());
    mounts.flat_map(|mount| groups.0.iter().filter_map(move |it| limit_in(root, &mount, it))).min()
}

/// The tightest limit on `group` that can be seen through `mount`.
fn limit_in(root: &Path, mount: &MountInfo, group: &ProcessCGroup) -> Option<u64> {
    let has_memory = group.controllers.iter().any(|name| name == "memory");
    let files: &[&str] = match &*mount.fs_type {
        "cgroup" if has_memory && mount.super_options.contains_key("memory") => &V1_LIMITS,
        "cgroup2" if group.hierarchy == 0 => &V2_LIMITS,
        _ => return None,
    };
    let top = root.join(unescape(mount.mount_point.to_str()?).strip_prefix("/").ok()?);
    let own = Path::new(&group.pathname).strip_prefix(unescape(&mount.root)).ok()?;
    if own.components().any(|part| part == Component::ParentDir) {
        return None;
    }
    let read =
        |group: &Path, file| fs::read_to_string(top.join(group).join(file)).unwrap_or_default();
    // Version 1 also tells of the groups that are hidden above a container's own.
    let stat = read(own, "memory.stat");
    let inherited = stat.lines().filter_map(|line| line.strip_prefix("hierarchical_memory_limit"));
    let limits = own.ancestors().flat_map(|group| files.iter().map(move |file| read(group, file)));
    // Where there is no limit, version 2 says "max".
    limits.chain(inherited.map(String::from)).filter_map(|text| text.trim().parse().ok()).min()
}

/// A path as `mountinfo` writes it.
fn unescape(path: &str) -> PathBuf {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.iter().fold(path.to_owned(), |path, (escape, plain)| path.replace(escape, plain)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &str = "40 36 0:36 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory";
    const V2: &str = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw";
    const V1_NONE: &str = "9223372036854771712\n";

    /// The limit of a process in `groups`. The `files` are named from `/sys/fs/cgroup`.
    fn limit_with(groups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let mounts = format!("22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}\n");
        let own = [("proc/self/cgroup".into(), groups), ("proc/self/mountinfo".into(), &*mounts)];
        let files = files.iter().map(|&(name, text)| (format!("sys/fs/cgroup/{name}"), text));
        for (name, text) in files.chain(own) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        limit(root.path())
    }

    #[test]
    fn a_container_sees_its_own_group_as_the_root() {
        assert_eq!(limit_with("0::/\n", V2, &[("memory.max", "2048\n")]), Some(2048));
        assert_eq!(limit_with("0::/\n", V2, &[("memory.max", "0\n")]), Some(0));
        let unlimited = [("memory.max", "max\n"), ("memory.high", "max\n")];
        assert_eq!(limit_with("0::/\n", V2, &unlimited), None);
    }

    #[test]
    fn the_tightest_of_nested_groups_wins_even_if_the_innermost_has_no_controller() {
        let files = [
            ("pods/memory.max", "9000\n"),
            ("pods/pod/memory.max", "3000\n"),
            ("pods/pod/box/memory.max", "max\n"),
            ("pods/other/memory.max", "1\n"),
        ];
        assert_eq!(limit_with("0::/pods/pod/box\n", V2, &files), Some(3000));
        assert_eq!(limit_with("0::/pods/pod/box/worker\n", V2, &files), Some(3000));
    }

    #[test]
    fn memory_high_is_a_limit_at_any_level() {
        let files = [("a/memory.high", "2000\n"), ("a/b/memory.max", "3000\n")];
        assert_eq!(limit_with("0::/a/b\n", V2, &files), Some(2000));
        let files = [("a/b/memory.high", "4000\n"), ("a/b/memory.max", "3000\n")];
        assert_eq!(limit_with("0::/a/b\n", V2, &files), Some(3000));
    }

    #[test]
    fn version_1_is_found_beside_version_2_and_other_controllers() {
        let mounts = format!(
            "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n{V1}\n\
             46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
        );
        let files = [
            ("memory/memory.limit_in_bytes", V1_NONE),
            ("memory/a/memory.limit_in_bytes", "5000\n"),
            ("memory/a/b/memory.limit_in_bytes", V1_NONE),
            ("memory/c/memory.limit_in_bytes", "1\n"),
        ];
        let groups = "4:memory:/a/b\n1:cpu,cpuacct:/c\n0::/c\n";
        assert_eq!(limit_with(groups, &mounts, &files), Some(5000));
    }

    #[test]
    fn a_version_1_container_has_its_group_mounted_and_inherits_from_hidden_ones() {
        let mount = V1.replace(" / ", " /machine\\134x2done/box ");
        let groups = "4:memory:/machine\\x2done/box\n";
        let own = ("memory/memory.limit_in_bytes", "7000\n");
        assert_eq!(limit_with(groups, &mount, &[own]), Some(7000));
        let stat = ("memory/memory.stat", "rss 5\nhierarchical_memory_limit 6000\n");
        assert_eq!(limit_with(groups, &mount, &[own, stat]), Some(6000));
    }

    #[test]
    fn a_group_that_is_out_of_sight_has_no_known_limit() {
        let files = [("memory.max", "1\n")];
        assert_eq!(limit_with("0::/../elsewhere\n", V2, &files), None);
        assert_eq!(limit_with("0::/b\n", &V2.replace(" / ", " /a "), &files), None);
        assert_eq!(limit_with("", "", &[]), None);
    }
}
