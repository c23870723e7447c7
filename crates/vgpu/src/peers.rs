//! Tracks which card each rank of a communicator is on, and whether its process is still alive.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    os::unix::process::parent_id,
    path::PathBuf,
    process,
};

use vramscope_protocol::files::RANKS_FOLDER;

use crate::{global::Global, liveness};

const DIRECTORY: &str = "peers";

/// The card and the locked file of each member that is in this process, by the name of the file.
static OWN: Global<BTreeMap<String, (usize, File)>> = Global::new();

/// Joins a communicator. If another of its ranks is on the same card, returns that rank.
pub fn join(communicator: &str, size: usize, rank: usize, card: usize) -> io::Result<Option<usize>> {
    let Some(directory) = liveness::shared_directory(DIRECTORY) else { return Ok(None) };
    let name = format!("{communicator}-{rank}");
    let file = liveness::create_locked(&directory, &name, card.to_string().as_bytes())?;
    OWN.lock().map_err(|_| io::ErrorKind::Unsupported)?.insert(name, (card, file));
    Ok((0..size).find(|&peer| peer != rank && member(communicator, peer).is_some_and(|(on, _)| on == card)))
}

/// Whether a rank will never send anything more.
pub fn is_gone(communicator: &str, size: usize, peer: usize) -> bool {
    match member(communicator, peer) {
        Some((_, is_alive)) => !is_alive,
        // NCCL starts lazily, so it may have ended before it joined.
        None => ranks_left().is_some_and(|left| left < size),
    }
}

/// The card of a rank that has joined, and whether its process is alive.
fn member(communicator: &str, rank: usize) -> Option<(usize, bool)> {
    let name = format!("{communicator}-{rank}");
    let own = OWN.lock().ok()?.get(&name).map(|(card, _)| (*card, true));
    own.or_else(|| read(liveness::shared_directory(DIRECTORY)?.join(name)))
}

/// How many ranks of the job are still running, or `None` if none has ended. The agent keeps a file for each
/// rank, named `RANK.PID`, that holds the world size.
fn ranks_left() -> Option<usize> {
    let job = liveness::shared_directory(RANKS_FOLDER)?.join(parent_id().to_string());
    let files = fs::read_dir(job).ok()?.flatten().map(|entry| entry.path());
    let others = files.filter(|path| path.extension().is_some_and(|pid| *pid != *process::id().to_string()));
    let ended: Vec<_> = others.filter_map(read).filter(|(_, is_alive)| !is_alive).collect();
    Some(ended.first()?.0.saturating_sub(ended.len()))
}

/// The number in a file, and whether its process is alive.
fn read(path: PathBuf) -> Option<(usize, bool)> {
    let (mut file, mut text) = (File::open(path).ok()?, String::new());
    file.read_to_string(&mut text).ok()?;
    Some((text.parse().ok()?, liveness::is_alive(&file).unwrap_or(false)))
}
