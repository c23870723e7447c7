//! Lets a dry run's new downloads last, though the program cannot write to the download caches.
//!
//! Each cache gets an inbox: a scratch folder on the same disk, with the same layout. The agent downloads
//! into it, and dates each finished file to [`DOWNLOAD_FINISHED`]. Any later write changes that date. After the run,
//! the files that still have it move into the cache, and never in place of one that is there.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, symlink},
    path::{self, Path, PathBuf},
    time::SystemTime,
};

use tempfile::TempDir;
use vramscope_protocol::{files::DOWNLOAD_FINISHED, variables};

pub struct Inboxes(Vec<Inbox>);

struct Inbox {
    cache: PathBuf,
    folder: TempDir,
    link: PathBuf,
}

impl Inboxes {
    /// Puts a link to each in the folder `links`. A cache that the user may not write to gets none.
    pub fn open(links: &Path) -> io::Result<Self> {
        let mut inboxes = Vec::new();
        for (cache, existing) in caches().filter_map(|cache| resolve(&cache)) {
            if let Ok(folder) = tempfile::Builder::new().prefix(".vramscope-").tempdir_in(existing) {
                let link = links.join(inboxes.len().to_string());
                symlink(folder.path(), &link)?;
                inboxes.push(Inbox { cache, folder, link });
            }
        }
        Ok(Self(inboxes))
    }

    pub fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().map(|inbox| inbox.folder.path().into())
    }

    pub fn to_env(&self) -> String {
        let links = self.0.iter().filter_map(|inbox| Some((inbox.cache.to_str()?, inbox.link.to_str()?)));
        serde_json::json!(links.collect::<BTreeMap<_, _>>()).to_string()
    }

    /// Moves the finished downloads into the caches, and removes the inboxes.
    pub fn keep(&mut self) -> io::Result<()> {
        self.0.drain(..).map(Inbox::keep).fold(Ok(()), io::Result::and)
    }
}

/// What [`Inboxes::to_env`] wrote.
pub fn from_env() -> BTreeMap<PathBuf, PathBuf> {
    env::var(variables::INBOXES).ok().and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default()
}

impl Inbox {
    fn keep(self) -> io::Result<()> {
        let (mut waiting, mut links) = (vec![PathBuf::new()], Vec::new());
        while let Some(folder) = waiting.pop() {
            for entry in fs::read_dir(self.folder.path().join(&folder))? {
                let entry = entry?;
                let (name, metadata) = (folder.join(entry.file_name()), entry.metadata()?);
                if metadata.is_dir() {
                    waiting.push(name);
                } else if metadata.is_symlink() {
                    links.push(name);
                } else if metadata.mtime() == DOWNLOAD_FINISHED {
                    File::open(entry.path())?.set_modified(SystemTime::now())?;
                    self.move_in(&name)?;
                }
            }
        }
        // A snapshot's file is a link to `../../blobs/NAME`. It is kept if the cache now has that blob.
        for name in links {
            let blob = fs::read_link(self.folder.path().join(&name))?;
            if let (Some(repository), Some(blob)) = (name.iter().next(), blob.file_name())
                && self.cache.join(repository).join("blobs").join(blob).exists()
            {
                self.move_in(&name)?;
            }
        }
        Ok(())
    }

    fn move_in(&self, name: &Path) -> io::Result<()> {
        let target = self.cache.join(name);
        if target.symlink_metadata().is_ok() {
            return Ok(());
        }
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::rename(self.folder.path().join(name), target)
    }
}

/// The Hub's cache and torch's, as those libraries find them.
fn caches() -> impl Iterator<Item = PathBuf> {
    let torch = library_home("TORCH_HOME", "torch").map(|home| home.join("hub/checkpoints"));
    [hub_cache(), torch].into_iter().flatten()
}

pub fn hub_cache() -> Option<PathBuf> {
    path_in("HF_HUB_CACHE")
        .or(path_in("HUGGINGFACE_HUB_CACHE"))
        .or(library_home("HF_HOME", "huggingface").map(|home| home.join("hub")))
}

fn library_home(variable: &str, folder: &str) -> Option<PathBuf> {
    let all_caches = path_in("XDG_CACHE_HOME").or(env::home_dir().map(|home| home.join(".cache")));
    path_in(variable).or(all_caches.map(|caches| caches.join(folder)))
}

fn path_in(variable: &str) -> Option<PathBuf> {
    let path = env::var(variable).ok().filter(|value| !value.is_empty())?;
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(&path, home, |name| env::var(name).ok()).as_ref().into())
}

/// A path with no links in it, and as much of that as exists.
fn resolve(folder: &Path) -> Option<(PathBuf, PathBuf)> {
    let folder = path::absolute(folder).ok()?;
    let existing = folder.ancestors().find(|path| path.exists())?;
    let (real, rest) = (existing.canonicalize().ok()?, folder.strip_prefix(existing).ok()?);
    Some((real.components().chain(rest.components()).collect(), real))
}
