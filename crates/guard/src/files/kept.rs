//! `--keep`: copies what a program wrote out of the guard. The program itself never reaches the real files.
//!
//! Only a process inside the guard sees those writes. So the helper leaves one behind, which waits for the command
//! to end and copies them to the scratch folder. From there vramscope puts them in place.

use std::{
    env,
    ffi::OsString,
    fs, io,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        process::{CommandExt, parent_id},
    },
    path::{Path, PathBuf},
    process::{self, Command, ExitCode, Stdio},
    thread,
    time::{Duration, SystemTime},
};

use vramscope_report::Guard;
use walkdir::WalkDir;

pub const COPIER_ARGUMENT: &str = "--copy-out";
/// In the scratch folder: the paths with a NUL between them, and a folder with a copy of each under its index.
const LIST: &str = "to-keep";
const COPIES: &str = "kept";
/// Under Landlock, a larger file cannot be overwritten.
const MAX_REWRITABLE: u64 = 64 << 20;

/// Asks the guard that will use this scratch folder to keep some paths.
pub fn ask(scratch: &Path, paths: &[PathBuf]) -> io::Result<()> {
    fs::write(
        scratch.join(LIST),
        Vec::from_iter(paths.iter().map(|path| path.as_os_str().as_bytes())).join(&0),
    )
}

fn asked(scratch: &Path) -> Vec<PathBuf> {
    let list = fs::read(scratch.join(LIST)).unwrap_or_default();
    let names = list.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    names.map(|name| OsString::from_vec(name.into()).into()).collect()
}

/// The helper calls this inside the guard, before it becomes the command.
pub(super) fn leave_copier(guard: Guard, scratch: &Path) -> io::Result<()> {
    let paths = asked(scratch);
    if paths.is_empty() {
        return Ok(());
    }
    // Landlock's mirror has links to the files that exist, and those cannot be written.
    let walk = |path| WalkDir::new(path).follow_root_links(false);
    for entry in paths.iter().filter(|_| guard == Guard::Landlock).flat_map(walk).flatten() {
        let link = entry.path();
        let old = fs::metadata(link).ok().filter(|it| it.is_file() && it.len() <= MAX_REWRITABLE);
        if let (Some(old), true) = (old, entry.path_is_symlink()) {
            let target = link.canonicalize()?;
            fs::remove_file(link).and_then(|()| fs::copy(target, link))?;
            fs::File::open(link)?.set_modified(old.modified()?)?;
        }
    }
    let mut copier = Command::new(env::current_exe()?);
    copier.arg(COPIER_ARGUMENT).arg(scratch).arg(process::id().to_string()).env_clear().process_group(0);
    copier.stdin(Stdio::null()).stdout(Stdio::null()).spawn().map(drop)
}

/// The copier's `main`. Its arguments are the scratch folder and the command's process.
pub fn copy_out(mut arguments: impl Iterator<Item = OsString>) -> ExitCode {
    let (Some(scratch), Some(command)) = (arguments.next().map(PathBuf::from), arguments.next()) else {
        return ExitCode::from(2);
    };
    let since =
        fs::metadata(scratch.join(LIST)).and_then(|list| list.modified()).unwrap_or(SystemTime::UNIX_EPOCH);
    while command == *parent_id().to_string() {
        thread::sleep(Duration::from_millis(50));
    }
    for (index, path) in asked(&scratch).iter().enumerate().filter(|(_, path)| path.exists()) {
        if let Err(error) = copy_files(path, &scratch.join(COPIES).join(index.to_string()), since) {
            eprintln!("vramscope: {} could not be kept whole: {error}", path.display());
        }
    }
    ExitCode::SUCCESS
}

/// Puts the copies in place once the run has ended, and says which paths were not kept.
pub fn deliver(scratch: &Path, paths: &[PathBuf]) -> Vec<String> {
    let problem = |(index, path): (usize, &PathBuf)| {
        let copy = scratch.join(COPIES).join(index.to_string());
        if copy.is_symlink() || !copy.exists() {
            return Some(format!(
                "Nothing was kept at {}: the program wrote no file there, or was ended.",
                path.display()
            ));
        }
        let error = copy_files(&copy, path, SystemTime::UNIX_EPOCH).err()?;
        Some(format!("{} could not be kept: {error}.", path.display()))
    };
    paths.iter().enumerate().filter_map(problem).collect()
}

/// Copies a file, or those in a folder, that changed since then. Each is replaced whole, and nothing is deleted.
fn copy_files(from: &Path, to: &Path, since: SystemTime) -> io::Result<()> {
    for entry in WalkDir::new(from) {
        let entry = entry?;
        if !entry.file_type().is_file() || entry.metadata()?.modified()? < since {
            continue;
        }
        let below = entry.path().strip_prefix(from).map_err(io::Error::other)?;
        let target = std::path::absolute(PathBuf::from_iter(to.iter().chain(below)))?;
        let folder = target.parent().unwrap_or(&target);
        fs::create_dir_all(folder)?;
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        fs::copy(entry.path(), draft.path())?;
        draft.persist(&target)?;
    }
    Ok(())
}
