//! The ledger that the processes of a run share: each keeps a file with the bytes that it holds on every card.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::PathBuf,
    process,
};

use vramscope_record::{Entry, MAX_DEVICES};

use crate::{config, ledger::Neighbours, presence, probe};

const FOLDER: &str = "board";

/// This process's place on the board.
pub struct Board {
    folder: PathBuf,
    own: File,
    /// The cards on which it has a context, as bits.
    cards: u64,
}

impl Board {
    /// `None` outside a run.
    pub fn join() -> Option<io::Result<Self>> {
        let folder = presence::folder(FOLDER)?;
        let own = presence::announce(&folder, &process::id().to_string(), &[0; 8 * MAX_DEVICES]);
        Some(own.map(|own| Self { folder, own, cards: 0 }))
    }
}

impl Neighbours for Board {
    fn held(&self, card: u32) -> usize {
        others(card).iter().map(|(_, held)| *held as usize).sum()
    }

    fn claim(&mut self, card: u32, held: usize, capacity: usize) -> bool {
        // Two processes must not both take the last of a card. The lock goes with the handle.
        let turn = File::open(&self.folder);
        // SAFETY: the descriptor is open.
        let _ = turn.as_ref().map(|turn| unsafe { libc::flock(turn.as_raw_fd(), libc::LOCK_EX) });
        let fits = held.saturating_add(self.held(card)) <= capacity;
        if fits {
            self.post(card, held);
        }
        fits
    }

    fn post(&mut self, card: u32, held: usize) {
        // The file has had these bytes from the start, so a full disk cannot refuse them.
        let _ = self.own.write_all_at(&(held as u64).to_le_bytes(), u64::from(card) * 8);
        if self.cards & (1 << card) == 0 {
            self.cards |= 1 << card;
            probe::tell(&Entry::Context { index: config::ordinal(card) as u32, card });
        }
    }
}

/// The other living processes on a card, and what each holds.
pub fn others(card: u32) -> Vec<(u32, u64)> {
    let read = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok().filter(|pid| *pid != process::id())?;
        let (file, mut held) = (File::open(entry.path()).ok().filter(presence::is_alive)?, [0; 8]);
        file.read_exact_at(&mut held, u64::from(card) * 8).ok()?;
        Some((pid, u64::from_le_bytes(held))).filter(|(_, held)| *held > 0)
    };
    presence::folder(FOLDER).into_iter().flat_map(fs::read_dir).flatten().flatten().filter_map(read).collect()
}
