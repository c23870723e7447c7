//! Finds the files and folders of other users and groups that a dry run may need to change.
//!
//! A user namespace knows one user and one group. An overlay in it cannot copy anything else to its upper
//! layer, so a write to such a file, or anywhere below such a folder, fails with `EOVERFLOW`. It works if the
//! upper layer has a copy from the start.

use std::{
    collections::{BTreeSet, VecDeque},
    fs::{self, DirEntry, File, Metadata, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use rustix::{
    fs::Access,
    process::{getgid, getuid},
};

use super::{entries, mirror::is_tooling};

/// Limits on each search, and on the entries that it reads in one folder.
const MAX_ENTRIES: usize = 5000;
const MAX_ENTRIES_IN_FOLDER: usize = 1000;
/// Limits on the bytes that are copied: in all, and of one file.
const MAX_COPIED: u64 = 64 << 20;
const MAX_FILE: u64 = 16 << 20;

/// What to copy, with every folder above it. In this order a folder comes before what it holds.
#[derive(Default)]
pub struct Foreign(BTreeSet<PathBuf>);

impl Foreign {
    /// Searches `projects` for files and folders, and the top of the whole tree, bar `skipped`, for folders.
    /// Of `places`, only the way to each is looked at. Call it before entering the namespace.
    pub fn find(projects: &[PathBuf], places: &[PathBuf], skipped: &[&str]) -> Self {
        let mut found = Self::default();
        projects.iter().chain(places).for_each(|folder| found.add_folder(folder));

        let mut room = MAX_COPIED;
        let projects = projects.iter().filter(|folder| is_writable(folder)).cloned().collect();
        walk(projects, skipped, |entry| {
            let (path, Ok(metadata)) = (entry.path(), entry.metadata()) else { return };
            if metadata.is_dir() {
                found.add_folder(&path);
            } else if (metadata.is_file() || metadata.is_symlink())
                && is_foreign(&metadata)
                && metadata.len() <= room.min(MAX_FILE)
                && (is_writable(&path) || path.parent().is_some_and(lets_delete))
            {
                room -= metadata.len();
                found.0.extend(path.ancestors().map(PathBuf::from));
            }
        });
        walk([PathBuf::from("/")].into(), skipped, |entry| {
            if is_folder(entry) {
                found.add_folder(&entry.path());
            }
        });
        found
    }

    fn add_folder(&mut self, folder: &Path) {
        if is_writable(folder) {
            let is_own = |path: &&Path| fs::metadata(path).is_ok_and(|metadata| !is_foreign(&metadata));
            self.0.extend(folder.ancestors().skip_while(is_own).map(PathBuf::from));
        }
    }

    /// Copies what lies below `lower` into the upper layer of its overlay.
    pub fn copy_up(&self, lower: &Path, upper: &Path) {
        for path in &self.0 {
            if let Ok(name) = path.strip_prefix(lower)
                && path != lower
            {
                // What has no copy can still be read, and a write to it fails loudly.
                let _ = copy(path, &upper.join(name));
            }
        }
    }
}

/// Copies a file, a link or an empty folder.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(from)?;
    if metadata.is_symlink() {
        return symlink(fs::read_link(from)?, to);
    }
    // The copy is the user's own, who may have had these rights through the group.
    let own_rights = if metadata.is_dir() { 0o700 } else { 0o600 };
    if metadata.is_dir() {
        fs::create_dir(to)?;
    } else if let Err(error) = fs::copy(from, to) {
        // Half a copy would hide the whole file.
        return fs::remove_file(to).and(Err(error));
    }
    fs::set_permissions(to, Permissions::from_mode(metadata.mode() | own_rights))?;
    File::open(to)?.set_modified(metadata.modified()?)
}

/// Visits what is in some folders, the nearest first.
fn walk(mut waiting: VecDeque<PathBuf>, skipped: &[&str], mut visit: impl FnMut(&DirEntry)) {
    let (mut left, mut seen) = (MAX_ENTRIES, BTreeSet::new());
    while let Some(folder) = waiting.pop_front().filter(|_| left > 0) {
        if skipped.iter().any(|tree| folder == Path::new(tree)) || is_tooling(&folder) {
            continue;
        }
        if !seen.insert(folder.clone()) {
            continue;
        }
        for entry in entries(&folder).take(left.min(MAX_ENTRIES_IN_FOLDER)) {
            left -= 1;
            visit(&entry);
            if is_folder(&entry) {
                waiting.push_back(entry.path());
            }
        }
    }
}

fn is_folder(entry: &DirEntry) -> bool {
    entry.file_type().is_ok_and(|kind| kind.is_dir())
}

fn is_foreign(metadata: &Metadata) -> bool {
    (metadata.uid(), metadata.gid()) != (getuid().as_raw(), getgid().as_raw())
}

/// Whether the user may delete what others have in a folder. The sticky bit, which `/tmp` has, forbids it.
fn lets_delete(folder: &Path) -> bool {
    is_writable(folder) && fs::metadata(folder).is_ok_and(|metadata| metadata.mode() & libc::S_ISVTX == 0)
}

pub fn is_writable(path: &Path) -> bool {
    rustix::fs::access(path, Access::WRITE_OK).is_ok()
}
