//! The download caches, which are the only folders that a dry run may really change.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    path::{Path, PathBuf},
};

use rustix::fs::{FlockOperation, flock};

/// Hands the list to the helper.
pub const VARIABLE: &str = "VRAMSCOPE_WRITABLE";

pub struct DownloadCaches(Vec<Cache>);

impl DownloadCaches {
    pub fn prepare() -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let all_caches = variable("XDG_CACHE_HOME").or(env::home_dir().map(|home| home.join(".cache")));
        let home = |name, folder| variable(name).or(all_caches.as_ref().map(|caches| caches.join(folder)));
        let hub =
            variable("HF_HUB_CACHE")
                .or(variable("HUGGINGFACE_HUB_CACHE"))
                .or(home("HF_HOME", "huggingface").map(|home| home.join("hub")));
        let torch = home("TORCH_HOME", "torch").map(|home| home.join("hub/checkpoints"));

        // A cache that cannot be made is guarded like any other folder, and so is one that holds the
        // user's own work.
        let users_own = [env::current_dir().ok(), env::home_dir()];
        let is_apart = |cache: &Cache| !users_own.iter().flatten().any(|own| own.starts_with(&cache.path));
        Self(
            [hub, torch].iter().flatten().filter_map(|folder| Cache::open(folder)).filter(is_apart).collect(),
        )
    }

    pub fn to_env(&self) -> OsString {
        env::join_paths(self.0.iter().map(|cache| &cache.path)).unwrap_or_default()
    }
}

impl Drop for DownloadCaches {
    fn drop(&mut self) {
        // The first may have made the folder that holds the second.
        while self.0.pop().is_some() {}
    }
}

pub fn from_env() -> Vec<PathBuf> {
    env::split_paths(&env::var_os(VARIABLE).unwrap_or_default()).filter(|path| path.is_dir()).collect()
}

struct Cache {
    path: PathBuf,
    /// The folders that had to be made, innermost first. They go again if nothing was downloaded.
    made: Vec<PathBuf>,
    /// Every run that uses the folder holds a shared lock on it, so that no other takes it away.
    lock: File,
}

impl Cache {
    fn open(folder: &Path) -> Option<Self> {
        let made = folder.ancestors().take_while(|path| !path.exists()).map(PathBuf::from).collect();
        let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder)).ok()?;
        let _ = flock(&lock, FlockOperation::LockShared);
        Some(Self { path: folder.canonicalize().ok()?, made, lock })
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        if flock(&self.lock, FlockOperation::NonBlockingLockExclusive).is_ok() {
            let _ = self.made.iter().try_for_each(fs::remove_dir);
        }
    }
}
