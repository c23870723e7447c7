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
        fs::MetadataExt,
        process::{CommandExt, parent_id},
    },
    path::{Path, PathBuf},
    process::{self, Command, ExitCode, Stdio},
    thread,
    time::Duration,
};

use vramscope_report::Guard;
use walkdir::WalkDir;

pub const COPIER_ARGUMENT: &str = "--copy-out";
/// In the scratch folder: the paths with a NUL between them, and a folder with a copy of each under its index.
const LIST: &str = "to-keep";
const COPIES: &str = "kept";
/// A file that is made as the command starts.
const STARTED: &str = "started";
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
        if old.is_some() && entry.path_is_symlink() {
            let target = link.canonicalize()?;
            fs::remove_file(link).and_then(|()| fs::copy(target, link))?;
        }
    }
    // The times of files are coarse.
    thread::sleep(Duration::from_millis(10));
    fs::write(scratch.join(STARTED), "")?;
    let mut copier = Command::new(env::current_exe()?);
    copier.arg(COPIER_ARGUMENT).arg(scratch).arg(process::id().to_string()).env_clear().process_group(0);
    copier.stdin(Stdio::null()).stdout(Stdio::null()).spawn().map(drop)
}

/// The copier's `main`. Its arguments are the scratch folder and the command's process.
pub fn copy_out(mut arguments: impl Iterator<Item = OsString>) -> ExitCode {
    let (Some(scratch), Some(command)) = (arguments.next().map(PathBuf::from), arguments.next()) else {
        return ExitCode::from(2);
    };
    while command == *parent_id().to_string() {
        thread::sleep(Duration::from_millis(50));
    }
    for (index, path) in asked(&scratch).iter().enumerate().filter(|(_, path)| path.exists()) {
        // A copy that is cut short is not delivered.
        let copy = scratch.join(COPIES).join(index.to_string());
        let draft = copy.with_extension("part");
        let copied = copy_files(path, &draft, |file, _| has_changed(file, &scratch));
        if let Err(error) =
            copied.and_then(|()| if draft.exists() { fs::rename(&draft, copy) } else { Ok(()) })
        {
            eprintln!("vramscope: {} could not be kept: {error}", path.display());
        }
    }
    ExitCode::SUCCESS
}

/// Whether a file has been written, made or moved since the command started.
fn has_changed(file: &Path, scratch: &Path) -> bool {
    let changed = |path: &Path| fs::metadata(path).ok().map(|it| (it.ctime(), it.ctime_nsec()));
    changed(file) >= changed(&scratch.join(STARTED))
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
        // Another program may still be writing to such a file.
        let mut in_use = None;
        let copied = copy_files(&copy, path, |_, target| {
            let is_in_use = has_changed(target, scratch);
            in_use = in_use.take().or(is_in_use.then(|| target.to_owned()));
            !is_in_use
        });
        match copied {
            Err(error) => Some(format!("{} could not be kept: {error}.", path.display())),
            Ok(()) => in_use
                .map(|file| format!("{} was not kept, since it changed outside the run.", file.display())),
        }
    };
    paths.iter().enumerate().filter_map(problem).collect()
}

/// Copies a file, or those in a folder, if `is_wanted` takes it and its target. Each is replaced whole, and nothing is deleted.
fn copy_files(from: &Path, to: &Path, mut is_wanted: impl FnMut(&Path, &Path) -> bool) -> io::Result<()> {
    for entry in WalkDir::new(from) {
        let entry = entry?;
        let below = entry.path().strip_prefix(from).map_err(io::Error::other)?;
        let target = std::path::absolute(PathBuf::from_iter(to.iter().chain(below)))?;
        if !entry.file_type().is_file() || !is_wanted(entry.path(), &target) {
            continue;
        }
        let folder = target.parent().unwrap_or(&target);
        fs::create_dir_all(folder)?;
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        fs::copy(entry.path(), draft.path())?;
        draft.persist(&target)?;
    }
    Ok(())
}
