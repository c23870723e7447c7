//! The download caches, which are the only folders that a dry run may really change.

use std::{env, ffi::OsString, fs, path::PathBuf};

/// Hands the list to the helper.
pub const VARIABLE: &str = "VRAMSCOPE_WRITABLE";

pub struct DownloadCaches {
    folders: Vec<PathBuf>,
    /// The folders that had to be made, innermost first. They go again if nothing was downloaded.
    made: Vec<PathBuf>,
}

impl DownloadCaches {
    pub fn prepare() -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let cache = |name| {
            Some(variable("XDG_CACHE_HOME").or(env::home_dir().map(|home| home.join(".cache")))?.join(name))
        };
        let hub = variable("HF_HUB_CACHE")
            .or(variable("HUGGINGFACE_HUB_CACHE"))
            .or(variable("HF_HOME").or(cache("huggingface")).map(|home| home.join("hub")));
        let torch = variable("TORCH_HOME").or(cache("torch")).map(|home| home.join("hub/checkpoints"));

        let mut caches = Self { folders: Vec::new(), made: Vec::new() };
        let users_own = [env::current_dir().ok(), env::home_dir()];
        for folder in [hub, torch].into_iter().flatten() {
            let missing = folder.ancestors().take_while(|path| !path.exists()).map(PathBuf::from);
            caches.made.splice(..0, missing);
            // A cache that cannot be made is guarded like any other folder, and so is one that holds the
            // user's own work.
            let ready = fs::create_dir_all(&folder).and_then(|()| folder.canonicalize()).ok();
            caches
                .folders
                .extend(ready.filter(|cache| !users_own.iter().flatten().any(|own| own.starts_with(cache))));
        }
        caches
    }

    pub fn to_env(&self) -> OsString {
        env::join_paths(&self.folders).unwrap_or_default()
    }
}

impl Drop for DownloadCaches {
    fn drop(&mut self) {
        for folder in &self.made {
            let _ = fs::remove_dir(folder);
        }
    }
}

pub fn from_env() -> Vec<PathBuf> {
    env::split_paths(&env::var_os(VARIABLE).unwrap_or_default()).filter(|path| path.is_absolute()).collect()
}
