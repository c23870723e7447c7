//! Keeps a dry run from changing the user's files: with an overlay if the system offers one, or else with Landlock.

pub(crate) mod calls;
mod downloads;
mod foreign;
mod helper;
pub mod kept;
mod landlock;
mod login;
mod mirror;
mod namespaces;
mod overlay;

use std::{
    env,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::Command,
};

use vramscope_protocol::{files, variables};
use vramscope_report::Guard;

use self::downloads::Inboxes;
pub use self::{
    downloads::hub_cache,
    helper::{HELPER_ARGUMENT, Trial, enter, try_out},
};

/// The guard of one command. Unasked, only two kinds of write outlast it: new downloads, and a refreshed login.
pub struct FileGuard {
    /// Under Landlock: the folder below which the program sees the working directory.
    pub mirror: Option<PathBuf>,
    /// Under Landlock: the trees that the run may change.
    pub writable: Option<Vec<PathBuf>>,
    inboxes: Inboxes,
    login_notes: PathBuf,
}

impl FileGuard {
    /// Also gives a command that enters the guard, and then becomes the one that is added to it.
    pub fn new(guard: Guard, scratch: &Path) -> io::Result<(Self, Command)> {
        let folder = |name| {
            let path = scratch.join(name);
            DirBuilder::new().recursive(true).mode(0o700).create(&path).map(|()| path)
        };
        let (inboxes, login_notes) = (Inboxes::open(&folder("inboxes")?)?, folder(files::LOGIN_FOLDER)?);
        let mut command = helper::command(guard, scratch)?;
        command.env(variables::GUARD, guard.name()).env(variables::INBOXES, inboxes.to_env());
        // A blob that repositories share would lie outside the layout that is kept.
        command.env("HF_HUB_DISABLE_SHARED_BLOBS", "1");

        let (mut mirror, mut writable) = (None, None);
        if guard == Guard::Landlock {
            let root = mirror.insert(folder(files::MIRROR_FOLDER)?);
            let here = mirror::build(&env::current_dir()?, root, scratch)?;
            command.current_dir(&here).env("PWD", here).env("TMPDIR", folder("tmp")?);
            command.env("HF_MODULES_CACHE", folder("modules")?);
            writable = Some(inboxes.folders().chain([scratch.into()]).collect());
        }
        Ok((Self { mirror, writable, inboxes, login_notes }, command))
    }

    /// Keeps the writes that outlast the run, and says which could not be kept. A second call finds none left.
    pub fn keep(&mut self) -> Vec<String> {
        let login = login::keep(&self.login_notes).err().map(|error| {
            format!("The Hub's login was refreshed and could not be saved: {error}. Run `hf auth login`.")
        });
        let downloads =
            self.inboxes.keep().err().map(|error| format!("New downloads could not be kept: {error}."));
        login.into_iter().chain(downloads).collect()
    }
}

impl Drop for FileGuard {
    /// They are kept after an error too, which has a message of its own.
    fn drop(&mut self) {
        self.keep();
    }
}

/// The entries of a folder that may be listed.
fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn explain(what: &str, error: io::Error) -> io::Error {
    io::Error::other(format!("{what}: {error}"))
}
