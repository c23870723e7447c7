//! How the processes of a run share their cards. Each keeps a file in a shared directory, named by its pid,
//! with one `u64` for each card: the bytes that it holds there.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::{Path, PathBuf},
    process,
};

use vramscope_protocol::fact::Fact;
use vramscope_protocol::journal::Entry;
use vramscope_record::MAX_DEVICES;

use crate::{
    config,
    ledger::{NoOtherProcesses, OtherProcesses},
    liveness, probe,
};

const ENTRY_BYTES: usize = size_of::<u64>();

/// This process's file, and the directory that has the files of the others.
pub struct SharedUsage {
    directory: PathBuf,
    own: File,
    /// A bit for each card on which this process has a context.
    cards: u64,
}

impl SharedUsage {
    /// Outside a run there are no other processes.
    pub fn join() -> io::Result<Box<dyn OtherProcesses>> {
        let Some(directory) = directory() else { return Ok(Box::new(NoOtherProcesses)) };
        let own =
            liveness::create_locked(&directory, &process::id().to_string(), &[0; ENTRY_BYTES * MAX_DEVICES])?;
        Ok(Box::new(Self { directory, own, cards: 0 }))
    }
}

impl OtherProcesses for SharedUsage {
    fn held(&self, card: u32) -> usize {
        others(card).iter().map(|(_, held)| *held as usize).sum()
    }

    fn try_publish(&mut self, card: u32, held: usize, capacity: usize) -> bool {
        // Locking the directory stops two processes from both taking the last free bytes. Closing it unlocks
        // it.
        let _lock = lock(&self.directory).inspect_err(flag);
        let fits = held.saturating_add(self.held(card)) <= capacity;
        if fits {
            self.publish(card, held);
        }
        fits
    }

    fn publish(&mut self, card: u32, held: usize) {
        // The file was written at its full size when it was made, so this cannot fail on a full disk.
        let _ = self.own.write_all_at(&(held as u64).to_le_bytes(), offset(card));
        if self.cards & (1 << card) == 0 {
            self.cards |= 1 << card;
            probe::record(&Entry::Context {
                index: config::ordinal(card) as u32,
                card,
                machine: config::machine(),
            });
        }
    }
}

fn directory() -> Option<PathBuf> {
    liveness::shared_directory(&format!("usage/{}", config::machine()))
}

fn offset(card: u32) -> u64 {
    u64::from(card) * ENTRY_BYTES as u64
}

/// The pid of each other live process on a card, and the bytes that it holds.
pub fn others(card: u32) -> Vec<(u32, u64)> {
    let mut others = Vec::new();
    if let Some(Err(error)) = directory().map(|directory| read_others(&directory, card, &mut others))
        // No process has used a card yet.
        && error.kind() != io::ErrorKind::NotFound
    {
        flag(&error);
    }
    others
}

fn read_others(directory: &Path, card: u32, others: &mut Vec<(u32, u64)>) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
        let Some(pid) = pid.filter(|pid| *pid != process::id()) else { continue };
        let (file, mut held) = (File::open(entry.path())?, [0; ENTRY_BYTES]);
        if liveness::is_alive(&file)? {
            file.read_exact_at(&mut held, offset(card))?;
        }
        others.extend(Some((pid, u64::from_le_bytes(held))).filter(|(_, held)| *held > 0));
    }
    Ok(())
}

fn lock(directory: &Path) -> io::Result<File> {
    let lock = File::open(directory)?;
    // SAFETY: the descriptor is open.
    while unsafe { libc::flock(lock.as_raw_fd(), libc::LOCK_EX) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(lock)
}

fn flag(error: &io::Error) {
    probe::report_once(Fact::NeighboursUnread { error: error.to_string() });
}
