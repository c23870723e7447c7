//! Keeps what Triton and `torch.compile` made in one dry run, for later ones.
//!
//! A dry run only reads the cache, so the file guards need no exception for it. The agent leaves each new entry
//! in the scratch folder's outbox, and an empty file for each old one that it used. They are taken in when the run is over.
//! An entry is one file that is replaced whole, so runs need no lock, and any file may be deleted at any time.

use std::{
    cmp::Reverse,
    env,
    fs::{self, DirBuilder, DirEntry, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use tempfile::NamedTempFile;
use vramscope_report::Bytes;

/// Beyond this size, the entries that have gone unused for longest are deleted.
const MAX_SIZE: Bytes = Bytes::gib(1);

pub struct CompileCache {
    /// It has a folder for each installation of vramscope, since a graph depends on the clock's estimates.
    root: PathBuf,
    /// When the program's file was written.
    installed: Duration,
    max_size: Bytes,
}

impl CompileCache {
    /// A user with no home has none.
    pub fn of_user() -> Option<Self> {
        let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let caches = named.or_else(|| Some(env::home_dir()?.join(".cache")))?;
        let installed = fs::metadata(env::current_exe().ok()?).ok()?.modified().ok()?;
        let installed = installed.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Some(Self { root: caches.join("vramscope/compiled"), installed, max_size: MAX_SIZE })
    }

    /// The folder of this installation's entries. It need not exist.
    pub fn folder(&self) -> PathBuf {
        self.root.join(format!("{}-{}", env!("CARGO_PKG_VERSION"), self.installed.as_secs()))
    }

    /// No result depends on the cache, so a failure to write to it is only logged.
    pub fn take_in(&self, outbox: &Path) {
        // The agent writes an entry under a hidden name, until it is whole.
        let is_whole = |entry: &DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
        let entries: Vec<_> = listing(outbox).filter(is_whole).collect();
        for entry in &entries {
            if let Err(error) = self.add(entry) {
                log::info!("{:?} is not kept in {:?}: {error}", entry.file_name(), self.root);
            }
        }
        if !entries.is_empty() {
            self.trim();
        }
    }

    fn add(&self, entry: &DirEntry) -> io::Result<()> {
        let folder = self.folder();
        let target = folder.join(entry.file_name());
        if entry.metadata()?.len() == 0 {
            return File::open(target)?.set_modified(SystemTime::now());
        }
        // Entries hold code that later runs load, so nobody else may write there.
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut copy = NamedTempFile::new_in(folder)?;
        io::copy(&mut File::open(entry.path())?, &mut copy)?;
        copy.persist(target)?;
        Ok(())
    }

    fn trim(&self) {
        let versions = listing(&self.root).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let mut files: Vec<_> = versions
            .flat_map(|version| listing(&version.path()))
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
            .collect();
        files.sort_by_key(|(_, metadata)| Reverse(metadata.modified().ok()));
        let mut room = self.max_size.0;
        for (path, metadata) in files {
            if metadata.len() <= room {
                room -= metadata.len();
            } else if let Err(error) = fs::remove_file(&path) {
                log::info!("{path:?} is not deleted: {error}");
            }
        }
        for other in listing(&self.root).map(|entry| entry.path()).filter(|path| *path != self.folder()) {
            // It fails unless the folder is empty.
            let _ = fs::remove_dir(other);
        }
    }
}

fn listing(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

#[cfg(test)]
mod tests {
    use tempfile::tempdir;

    use super::*;

    fn run(cache: &CompileCache, files: &[(&str, &str)]) {
        let outbox = tempdir().unwrap();
        for (name, contents) in files {
            fs::write(outbox.path().join(name), contents).unwrap();
        }
        cache.take_in(outbox.path());
    }

    fn names(folder: &Path) -> Vec<String> {
        let mut names: Vec<_> =
            listing(folder).map(|entry| entry.file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn write_dated(path: PathBuf, seconds: u64) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "four").unwrap();
        File::open(path)
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
            .unwrap();
    }

    #[test]
    fn a_full_cache_drops_what_has_gone_unused_for_longest_in_any_version() {
        let home = tempdir().unwrap();
        let cache = CompileCache { root: home.path().into(), installed: Duration::ZERO, max_size: Bytes(8) };
        write_dated(cache.folder().join("used"), 1);
        write_dated(cache.folder().join("unused"), 2);
        write_dated(home.path().join("0.0.0/older"), 3);
        run(&cache, &[("used", ""), ("new", "four"), ("huge", "larger than the cache")]);
        assert_eq!(names(&cache.folder()), ["new", "used"]);
        assert_eq!(fs::read_to_string(cache.folder().join("used")).unwrap(), "four");
        assert!(!home.path().join("0.0.0").exists());
    }

    #[test]
    fn another_installation_of_the_same_version_has_its_own_entries() {
        let home = tempdir().unwrap();
        let [old, new] = [1, 2].map(Duration::from_secs).map(|installed| CompileCache {
            root: home.path().into(),
            installed,
            max_size: MAX_SIZE,
        });
        run(&old, &[("graph", "padded")]);
        assert_eq!([old, new].map(|cache| names(&cache.folder()).len()), [1, 0]);
    }

    #[test]
    fn a_half_written_entry_and_the_use_of_a_deleted_one_leave_nothing() {
        let home = tempdir().unwrap();
        let cache = CompileCache { root: home.path().into(), installed: Duration::ZERO, max_size: MAX_SIZE };
        run(&cache, &[(".half", "wri"), ("deleted", "")]);
        assert!(names(home.path()).is_empty());
    }
}
