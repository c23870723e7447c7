//! Files that say that a process is alive. It holds a lock on each, which the kernel lifts when it ends.
//!
//! A process must not look at one of its own: closing any handle on a file gives up the lock.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    mem,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    process,
};

use vramscope_record::FOLDER_VARIABLE;

/// A folder beside the records, which all the processes of a run see.
pub fn folder(name: &str) -> Option<PathBuf> {
    env::var_os(FOLDER_VARIABLE).map(|records| Path::new(&records).join(name))
}

/// Makes such a file. Nobody sees it before it is locked and written.
pub fn announce(folder: &Path, name: &str, content: &[u8]) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let draft = folder.join(format!("draft-{}-{name}", process::id()));
    let mut file = File::create(&draft)?;
    file.write_all(content)?;
    lock_call(&file, libc::F_SETLK)?;
    fs::rename(draft, folder.join(name))?;
    Ok(file)
}

pub fn is_alive(file: &File) -> bool {
    lock_call(file, libc::F_GETLK).is_ok_and(|holder| i32::from(holder.l_type) != libc::F_UNLCK)
}

fn lock_call(file: &File, command: i32) -> io::Result<libc::flock> {
    // SAFETY: zeros are a valid `flock`, and stand for the whole file.
    let mut lock = libc::flock { l_type: libc::F_WRLCK as i16, ..unsafe { mem::zeroed() } };
    // SAFETY: both commands take a pointer to a `flock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) };
    if status == 0 { Ok(lock) } else { Err(io::Error::last_os_error()) }
}
