//! The RAM that this process may still take. A container or a batch scheduler can allow less than the host has.

use std::{fs, path::Path};

use vramscope_report::Bytes;

/// Where one version of cgroups keeps its figures.
struct Version {
    /// As `/proc/self/cgroup` names it. It is also the folder under the mount.
    controller: &'static str,
    limit: &'static str,
    /// The line of `memory.stat` for what cannot be given back. The total would include cached files.
    anonymous: &'static str,
}

const VERSIONS: [Version; 2] = [
    Version { controller: "", limit: "memory.max", anonymous: "anon " },
    Version { controller: "memory", limit: "memory.limit_in_bytes", anonymous: "total_rss " },
];

pub fn available_ram() -> Bytes {
    let on_host = crate::host::ram().available_memory();
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Bytes(room(&groups, "/sys/fs/cgroup".as_ref()).map_or(on_host, |room| room.min(on_host)))
}

/// The least that is left in any group above the process. sysinfo looks only at the root, which misses Slurm's.
fn room(groups: &str, mount: &Path) -> Option<u64> {
    let in_line = |line: &str| {
        let (controller, group) = line.split_once(':')?.1.split_once(":/")?;
        let version = VERSIONS.iter().find(|version| version.controller == controller)?;
        let folders = Path::new(group).ancestors().map(|group| mount.join(controller).join(group));
        folders.filter_map(|folder| version.room(&folder)).min()
    };
    groups.lines().filter_map(in_line).min()
}

impl Version {
    fn room(&self, folder: &Path) -> Option<u64> {
        let limit: u64 = fs::read_to_string(folder.join(self.limit)).ok()?.trim().parse().ok()?;
        let statistics = fs::read_to_string(folder.join("memory.stat")).ok()?;
        let used = statistics.lines().find_map(|line| line.strip_prefix(self.anonymous)?.parse().ok())?;
        Some(limit.saturating_sub(used))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_above_the_process_is_its_limit() {
        let mount = tempfile::tempdir().unwrap();
        for (group, file, limit, statistics) in [
            ("job", "memory.max", "900\n", "anon 200\nfile 700\n"),
            ("job/step", "memory.max", "max\n", "anon 100\n"),
            ("memory", "memory.limit_in_bytes", "500\n", "rss 1\ntotal_rss 50\n"),
        ] {
            let folder = mount.path().join(group);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join(file), limit).unwrap();
            fs::write(folder.join("memory.stat"), statistics).unwrap();
        }
        assert_eq!(room("0::/job/step\n", mount.path()), Some(700));
        // A container sees its own group at the root.
        assert_eq!(room("5:cpu:/docker/a\n4:memory:/docker/a\n", mount.path()), Some(450));
        assert_eq!(room("0::/\n", mount.path()), None);
    }
}
