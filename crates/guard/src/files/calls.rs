//! Refuses the changes to files that Landlock lets through.
//!
//! Shared memory needs new files in `/dev/shm`, and Landlock cannot tell those from the ones that were there. Nor
//! does it cover permissions, owners, times or extended attributes anywhere, or `truncate` before Linux 6.2.

use std::{
    collections::BTreeSet,
    ffi::{c_int, c_long},
    fs, io,
    path::{Path, PathBuf},
};

use libc::*;
use rustix::io::Errno;

use self::Change::*;
use crate::syscalls::{Address, Call, Trap};

#[derive(Clone, Copy, PartialEq)]
enum Change {
    /// Opens a file to write.
    Write,
    /// The same, and creates it if there is none.
    Touch,
    /// Makes an entry, and fails if there is one.
    Create,
    /// Makes an entry, in place of any other.
    Replace,
    Remove,
    /// Changes a file in a way that Landlock may not see.
    Alter,
    /// The same, without following a link.
    AlterEntry,
}

/// Which arguments name a file: a descriptor, a path, or a path that is relative to a descriptor.
type Operand = (Option<usize>, Option<usize>);

const fn path(index: usize) -> Operand {
    (None, Some(index))
}

const fn at(index: usize) -> Operand {
    (Some(index), Some(index + 1))
}

const DESCRIPTOR: Operand = (Some(0), None);
/// These have the same numbers on every architecture.
const FCHMODAT2: c_long = 452;
const SETXATTRAT: c_long = 463;
const REMOVEXATTRAT: c_long = 466;
/// Arm's C library has it, though the crate has no name for it.
const RENAMEAT: c_long = if cfg!(target_arch = "x86_64") { 264 } else { 38 };

const CALLS: &[(c_long, &[(Change, Operand)])] = &[
    (SYS_openat, &[(Write, at(0))]),
    (SYS_mkdirat, &[(Create, at(0))]),
    (SYS_mknodat, &[(Create, at(0))]),
    (SYS_symlinkat, &[(Create, at(1))]),
    // A file could be written through its new name.
    (SYS_linkat, &[(Write, at(0)), (Create, at(2))]),
    (SYS_unlinkat, &[(Remove, at(0))]),
    (RENAMEAT, &[(Replace, at(2)), (Remove, at(0))]),
    (SYS_renameat2, &[(Replace, at(2)), (Remove, at(0))]),
    (SYS_truncate, &[(Alter, path(0))]),
    (SYS_fchmod, &[(Alter, DESCRIPTOR)]),
    (SYS_fchmodat, &[(Alter, at(0))]),
    (SYS_fchown, &[(Alter, DESCRIPTOR)]),
    (SYS_fchownat, &[(Alter, at(0))]),
    (SYS_utimensat, &[(Alter, at(0))]),
    (SYS_setxattr, &[(Alter, path(0))]),
    (SYS_lsetxattr, &[(AlterEntry, path(0))]),
    (SYS_fsetxattr, &[(Alter, DESCRIPTOR)]),
    (SYS_removexattr, &[(Alter, path(0))]),
    (SYS_lremovexattr, &[(AlterEntry, path(0))]),
    (SYS_fremovexattr, &[(Alter, DESCRIPTOR)]),
    #[cfg(target_arch = "x86_64")]
    (SYS_open, &[(Write, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_creat, &[(Touch, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_mkdir, &[(Create, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_mknod, &[(Create, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_symlink, &[(Create, path(1))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_link, &[(Write, path(0)), (Create, path(1))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_unlink, &[(Remove, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_rmdir, &[(Remove, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_rename, &[(Replace, path(1)), (Remove, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_chmod, &[(Alter, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_chown, &[(Alter, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_lchown, &[(AlterEntry, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_utime, &[(Alter, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_utimes, &[(Alter, path(0))]),
    #[cfg(target_arch = "x86_64")]
    (SYS_futimesat, &[(Alter, at(0))]),
];

#[expect(non_upper_case_globals, reason = "the names of system calls")]
pub fn traps() -> impl Iterator<Item = Trap> {
    // Imports open thousands of files, and only to read.
    let bits = (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC) as u32;
    let trap = move |&(number, _): &(c_long, _)| match number {
        SYS_openat => Trap::If { number, argument: 2, bits },
        #[cfg(target_arch = "x86_64")]
        SYS_open => Trap::If { number, argument: 1, bits },
        _ => Trap::Always(number),
    };
    let newer = [SYS_openat2, FCHMODAT2, SETXATTRAT, REMOVEXATTRAT];
    // System V's segments and the message queues of other programs have no path to judge.
    let shared =
        [SYS_shmget, SYS_shmat, SYS_shmctl, SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink];
    CALLS.iter().map(trap).chain(newer.into_iter().chain(shared).map(Trap::Absent))
}

/// What a call's flags make of its change.
#[expect(non_upper_case_globals, reason = "the names of system calls")]
fn with_flags(change: Change, call: &Call) -> Change {
    let has = |argument: usize, flag: c_int| call.arguments[argument] as c_int & flag != 0;
    match call.number {
        SYS_openat if has(2, O_CREAT) => Touch,
        #[cfg(target_arch = "x86_64")]
        SYS_open if has(1, O_CREAT) => Touch,
        SYS_utimensat if has(3, AT_SYMLINK_NOFOLLOW) => AlterEntry,
        SYS_fchownat if has(4, AT_SYMLINK_NOFOLLOW) && !has(4, AT_EMPTY_PATH) => AlterEntry,
        _ => change,
    }
}

pub struct Files {
    writable: Vec<PathBuf>,
    shared_memory: PathBuf,
    /// Each entry below `shared_memory` that the run has made. Other programs may add theirs to its folders.
    new: BTreeSet<PathBuf>,
}

impl Files {
    pub fn new(writable: Vec<PathBuf>) -> Self {
        let real = |path: PathBuf| path.canonicalize().unwrap_or(path);
        let writable = writable.into_iter().map(real).collect();
        Self { writable, shared_memory: real("/dev/shm".into()), new: BTreeSet::new() }
    }

    /// Fails if the call would change a file that is not the run's own.
    pub fn check(&mut self, call: &Call) -> io::Result<()> {
        if call.number == SYS_bind
            && let Address::Path(socket) = call.address(call.arguments[1], call.arguments[2])?
        {
            return self.permit(&[(Create, call.descriptor(AT_FDCWD).join(socket))]);
        }
        let mut changes = Vec::new();
        let rows = CALLS.iter().filter(|(number, _)| *number == call.number);
        for &(change, (descriptor, path)) in rows.flat_map(|(_, each)| *each) {
            let mut file =
                call.descriptor(descriptor.map_or(AT_FDCWD, |index| call.arguments[index] as c_int));
            file.extend(&call.path(path.map_or(0, |index| call.arguments[index]))?);
            changes.push((with_flags(change, call), file));
        }
        self.permit(&changes)
    }

    fn permit(&mut self, changes: &[(Change, PathBuf)]) -> io::Result<()> {
        // With no such file the call fails by itself, or is about a pipe or the like.
        let resolved = changes.iter().filter_map(|(change, file)| Some((*change, resolve(*change, file)?)));
        let changes: Vec<_> = resolved.collect();
        if !changes.iter().all(|(change, file)| self.allows(*change, file)) {
            return Err(Errno::ACCESS.into());
        }
        match &changes[..] {
            [(Replace, to), (Remove, from)] => {
                let moved: Vec<_> =
                    self.new.iter().filter(|entry| entry.starts_with(from)).cloned().collect();
                for entry in moved {
                    // Out of shared memory it fails, and the program copies instead.
                    if to.starts_with(&self.shared_memory) {
                        self.new.remove(&entry);
                    }
                    self.add(
                        to.components().chain(entry.components().skip(from.components().count())).collect(),
                    );
                }
            }
            // The name is free again, for any other program to take. A folder goes only if it is empty.
            [(Remove, file)] if !fs::read_dir(file).is_ok_and(|mut inside| inside.next().is_some()) => {
                self.new.remove(file);
            }
            [.., (Touch | Create, file)] if file.symlink_metadata().is_err() => self.add(file.clone()),
            _ => {}
        }
        Ok(())
    }

    fn allows(&self, change: Change, file: &Path) -> bool {
        if self.new.contains(file) || self.writable.iter().any(|tree| file.starts_with(tree)) {
            return true;
        }
        let Some(folder) = file.parent().filter(|folder| folder.starts_with(&self.shared_memory)) else {
            // Landlock judges the rest.
            return !matches!(change, Alter | AlterEntry);
        };
        match (change, file.symlink_metadata()) {
            (Touch | Create | Replace, Err(_)) => folder == self.shared_memory || self.new.contains(folder),
            // These fail by themselves, with the error that the program expects.
            (Create, Ok(_)) | (_, Err(_)) => true,
            _ => false,
        }
    }

    fn add(&mut self, entry: PathBuf) {
        let is_elsewhere = self.writable.iter().any(|tree| entry.starts_with(tree));
        if entry.starts_with(&self.shared_memory) && !is_elsewhere {
            self.new.insert(entry);
        }
    }

    /// Throws away what the run has left in shared memory.
    pub fn remove_new(&self) {
        // What is in a folder comes first. One that has another program's files stays.
        for entry in self.new.iter().rev() {
            let _ = fs::remove_file(entry).or_else(|_| fs::remove_dir(entry));
        }
    }
}

/// The file that a change would reach, with no links in its path.
fn resolve(change: Change, file: &Path) -> Option<PathBuf> {
    let entry = || Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?));
    match change {
        Write | Alter => file.canonicalize().ok(),
        Touch => file.canonicalize().ok().or_else(entry),
        Create | Replace | Remove | AlterEntry => entry(),
    }
}
