//! A mirror of the working directory, for the Landlock guard.
//!
//! It has real folders and links to the files. So new files work, and overwriting a file fails loudly.

use std::{
    collections::VecDeque,
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::entries;

/// Past this many entries, a folder is linked whole and takes no new files.
const MAX_ENTRIES: usize = 20_000;

/// Mirrors `folder` at the same path under `root`, and returns that path. `scratch` is left out.
pub fn build(folder: &Path, root: &Path, scratch: &Path) -> io::Result<PathBuf> {
    let mirrored = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
    fs::create_dir_all(mirrored(folder))?;

    // The neighbours of each folder above are linked, so that `../data` is still found.
    for entry in folder.ancestors().skip(1).flat_map(entries) {
        if !folder.starts_with(entry.path()) {
            symlink(entry.path(), mirrored(&entry.path()))?;
        }
    }

    let (mut waiting, mut count) = (VecDeque::from([folder.to_owned()]), 0);
    while let Some(path) = waiting.pop_front() {
        let room = if path == folder { usize::MAX } else { MAX_ENTRIES.saturating_sub(count) };
        let inside: Vec<_> = entries(&path).take(room).collect();
        if path != folder && (inside.len() == room || is_tooling(&path)) {
            symlink(&path, mirrored(&path))?;
            continue;
        }
        fs::create_dir_all(mirrored(&path))?;
        count += inside.len();
        for entry in inside.iter().filter(|entry| entry.path() != scratch) {
            if entry.file_type()?.is_dir() {
                waiting.push_back(entry.path());
            } else {
                symlink(entry.path(), mirrored(&entry.path()))?;
            }
        }
    }
    Ok(mirrored(folder))
}

/// Large folders in which no program puts its results.
pub fn is_tooling(folder: &Path) -> bool {
    folder.ends_with(".git") || ["pyvenv.cfg", "conda-meta"].iter().any(|mark| folder.join(mark).exists())
}
