//! NCCL's collectives between the ranks on this machine. Small messages get their true values.
//!
//! Each rank writes what it sends to a file in a shared directory, and waits for the files of the others. A
//! large message only makes its target unknown. When one rank simulates a whole job, every other rank is
//! assumed to send the same message as it does.

use std::{
    collections::BTreeMap,
    env,
    ffi::c_int,
    fs, io,
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use vramscope_protocol::variables;

use crate::{
    abi::{Handle, new_handle},
    error::{Error, Result},
    ledger::{Level, reduction},
    liveness, machine, peers, probe,
};

/// Above this many bytes from one rank, no values move and no rank waits.
const MAX_COPIED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum Kind {
    Reduce { op: c_int, root: Option<usize> },
    ReduceScatter { op: c_int },
    Broadcast { root: usize },
    Gather { root: Option<usize> },
    AllToAll,
    Send { peer: usize },
    Receive { peer: usize },
}

pub struct Call {
    pub kind: Kind,
    pub from: usize,
    pub to: usize,
    pub count: usize,
    pub data_type: c_int,
    pub communicator: Handle,
    pub stream: Handle,
}

#[derive(Clone)]
struct Message {
    level: Level,
    bytes: Vec<u8>,
}

struct Communicator {
    name: String,
    size: usize,
    rank: usize,
    /// How many messages there have been on each channel: to all, or between two ranks.
    counts: BTreeMap<String, u64>,
}

fn communicators() -> MutexGuard<'static, BTreeMap<Handle, Communicator>> {
    static ALL: Mutex<BTreeMap<Handle, Communicator>> = Mutex::new(BTreeMap::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn join(name: String, size: usize, rank: usize) -> Handle {
    let handle = new_handle();
    communicators().insert(handle, Communicator { name, size, rank, counts: BTreeMap::new() });
    handle
}

/// Joins a communicator whose other ranks are other processes, and lets them see whether this one is alive.
pub fn join_others(name: String, size: usize, rank: usize) -> Result<Handle> {
    if message_directory().is_some() {
        let card = machine::current_card()?;
        match peers::join(&name, size, rank, card) {
            Ok(None) => {}
            // The run goes on, to see whether they would run out of memory first.
            Ok(Some(peer)) => probe::fail(
                format!(
                    "NCCL refuses two ranks on one card, and ranks {} and {} are both on card {card}",
                    rank.min(peer),
                    rank.max(peer)
                ),
                false,
            ),
            Err(error) => report_write_error(error)?,
        }
    }
    Ok(join(name, size, rank))
}

fn report_write_error(error: io::Error) -> Result {
    probe::unsupported(&format!("NCCL when TMPDIR cannot be written ({error})"))
}

/// The size of a communicator, and this rank in it.
pub fn size_and_rank(handle: Handle) -> Result<(usize, usize)> {
    communicators().get(&handle).map(|found| (found.size, found.rank)).ok_or(Error::InvalidHandle)
}

/// The name of the next exchange on a channel. Every rank computes the same name.
fn next_exchange(handle: Handle, channel: String) -> Result<String> {
    let mut all = communicators();
    let Communicator { name, counts, .. } = all.get_mut(&handle).ok_or(Error::InvalidHandle)?;
    let count = counts.entry(channel.clone()).and_modify(|count| *count += 1).or_insert(0);
    Ok(format!("{name}-{channel}-{count}"))
}

/// The directory through which ranks exchange messages. It is `None` if this rank simulates the whole job.
fn message_directory() -> Option<PathBuf> {
    liveness::shared_directory("messages").filter(|_| env::var_os(variables::WORLD_SIZE).is_none())
}

/// Writes a message, with a hard link for each reader. Each reader removes its own link.
fn write_message(
    exchange: &str,
    from: usize,
    readers: impl Iterator<Item = usize>,
    message: &Message,
) -> Result {
    let Some(directory) = message_directory() else { return Ok(()) };
    let write = || {
        let draft = directory.join(format!("{exchange}-{from}"));
        fs::create_dir_all(&directory)?;
        fs::write(&draft, [&[message.level as u8], &message.bytes[..]].concat())?;
        for reader in readers {
            fs::hard_link(&draft, directory.join(format!("{exchange}-{from}-{reader}")))?;
        }
        fs::remove_file(draft)
    };
    write().or_else(report_write_error)
}

/// Waits for one rank's message, for as long as that rank could still send it.
fn wait_for_message(handle: Handle, exchange: &str, from: usize, own: &Message) -> Result<Message> {
    const LONGEST_PAUSE: Duration = Duration::from_millis(5);
    let Some(directory) = message_directory() else { return Ok(own.clone()) };
    let (size, reader) = size_and_rank(handle)?;
    let name = communicators().get(&handle).ok_or(Error::InvalidHandle)?.name.clone();
    let (path, mut pause) =
        (directory.join(format!("{exchange}-{from}-{reader}")), Duration::from_micros(50));
    loop {
        // Check this before looking for the file, since the sender may write it and then exit.
        let is_gone = pause == LONGEST_PAUSE && peers::is_gone(&name, size, from);
        if let Some((level, bytes)) = fs::read(&path).ok().as_deref().and_then(<[u8]>::split_first) {
            let _ = fs::remove_file(&path);
            return Ok(Message { level: Level::from_number(*level), bytes: bytes.into() });
        } else if is_gone {
            probe::fail(format!("a collective waited for rank {from}, which had ended"), true);
            return Err(Error::PeerGone);
        }
        thread::sleep(pause);
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Makes a communicator of the ranks that pass the same color. `NCCL_SPLIT_NOCOLOR`, which is negative, gets
/// null.
pub fn split(parent: Handle, color: c_int, key: c_int) -> Result<Handle> {
    if message_directory().is_none() {
        return split_alone(color);
    }
    let ((size, rank), exchange) = (size_and_rank(parent)?, next_exchange(parent, "all".into())?);
    let own = Message { level: Level::Known, bytes: [color.to_be_bytes(), key.to_be_bytes()].concat() };
    write_message(&exchange, rank, 0..size, &own)?;
    let mut members: Vec<_> = (0..size)
        .map(|from| Ok((wait_for_message(parent, &exchange, from, &own)?.bytes, from)))
        .collect::<Result<_>>()?;
    members.retain(|(bytes, _)| bytes.starts_with(&color.to_be_bytes()));
    members.sort();
    let new_rank = members.iter().position(|(_, member)| *member == rank).filter(|_| color >= 0);
    new_rank.map_or(Ok(0), |new_rank| join_others(format!("{exchange}c{color}"), members.len(), new_rank))
}

/// The size of the next subgroup, and this rank in it. With no other rank to ask, only the agent knows them.
static NEXT_SPLIT: Mutex<Option<(usize, usize)>> = Mutex::new(None);

pub fn expect_split(size: usize, rank: usize) {
    *NEXT_SPLIT.lock().unwrap_or_else(PoisonError::into_inner) = Some((size, rank));
}

fn split_alone(color: c_int) -> Result<Handle> {
    match *NEXT_SPLIT.lock().unwrap_or_else(PoisonError::into_inner) {
        _ if color < 0 => Ok(0),
        Some((size, rank)) => Ok(join(String::new(), size, rank)),
        None => {
            probe::unsupported("ncclCommSplit from outside torch.distributed, under --world-size").map(|()| 0)
        }
    }
}

/// Runs a group of calls. All are sent before any is waited for, so that their order cannot deadlock.
pub fn run(calls: &[Call]) -> Result {
    let sent: Vec<_> = calls.iter().map(|call| call.send(call.source(calls))).collect::<Result<_>>()?;
    calls.iter().zip(sent).try_for_each(|(call, sent)| call.receive(sent))
}

impl Call {
    /// The bytes of `count` elements.
    pub fn chunk_bytes(&self) -> usize {
        self.count * reduction::width(self.data_type)
    }

    /// The address of the message to send. PyTorch builds some all-gathers from a group of broadcasts. When
    /// one rank simulates the whole job, only the buffer of its own broadcast has been filled, so the
    /// broadcasts of the other ranks use that buffer too.
    fn source(&self, group: &[Call]) -> usize {
        let rank = size_and_rank(self.communicator).map_or(0, |(_, rank)| rank);
        let is_own = |call: &&Call| {
            matches!(call.kind, Kind::Broadcast { root } if root == rank)
                && call.chunk_bytes() == self.chunk_bytes()
        };
        match self.kind {
            Kind::Broadcast { root } if root != rank && message_directory().is_none() => {
                group.iter().find(is_own).unwrap_or(self).from
            }
            _ => self.from,
        }
    }

    /// Returns the exchange and this rank's message, or `None` if the call is too large to move values.
    fn send(&self, from: usize) -> Result<Option<(String, Message)>> {
        let (size, rank) = size_and_rank(self.communicator)?;
        let (length, channel, readers) = match self.kind {
            Kind::ReduceScatter { .. } | Kind::AllToAll => (self.chunk_bytes() * size, "all".into(), 0..size),
            Kind::Send { peer } => (self.chunk_bytes(), format!("{rank}to{peer}"), peer..peer + 1),
            Kind::Receive { peer } => (self.chunk_bytes(), format!("{peer}to{rank}"), 0..0),
            _ => (self.chunk_bytes(), "all".into(), 0..size),
        };
        if length > MAX_COPIED_BYTES || machine::lock()?.streams.capturing() {
            return Ok(None);
        }
        let (level, bytes) = machine::lock()?.read(from..from + length);
        let (exchange, message) = (next_exchange(self.communicator, channel)?, Message { level, bytes });
        write_message(&exchange, rank, readers, &message)?;
        Ok(Some((exchange, message)))
    }

    fn receive(&self, sent: Option<(String, Message)>) -> Result {
        let ((size, rank), chunk) = (size_and_rank(self.communicator)?, self.chunk_bytes());
        let senders = match self.kind {
            Kind::Send { .. } => return Ok(()),
            Kind::Broadcast { root } if message_directory().is_none() => root..root + 1,
            Kind::Receive { peer } => peer..peer + 1,
            _ => 0..size,
        };
        let first = senders.start;
        let gather = |(exchange, own): (String, Message)| {
            senders
                .map(|from| wait_for_message(self.communicator, &exchange, from, &own))
                .collect::<Result<_>>()
        };
        let mut messages: Vec<Message> = sent.map(gather).transpose()?.unwrap_or_default();
        let length = match self.kind {
            Kind::Reduce { root: Some(root), .. } | Kind::Gather { root: Some(root) } if root != rank => {
                return Ok(());
            }
            Kind::Broadcast { root } if root == rank && self.from == self.to => return Ok(()),
            Kind::Gather { .. } | Kind::AllToAll => chunk * size,
            Kind::Broadcast { root } => {
                messages = messages.into_iter().skip(root - first).take(1).collect();
                chunk
            }
            _ => chunk,
        };
        let start =
            if matches!(self.kind, Kind::ReduceScatter { .. } | Kind::AllToAll) { rank * chunk } else { 0 };
        let chunks: Option<Vec<_>> =
            messages.iter().map(|message| message.bytes.get(start..start + chunk)).collect();
        let bytes = chunks.and_then(|chunks| match self.kind {
            Kind::Reduce { op, .. } | Kind::ReduceScatter { op } => {
                reduction::reduce(self.data_type, op, &chunks)
            }
            _ => Some(chunks.concat()),
        });
        let mut machine = machine::lock()?;
        match bytes
            .filter(|bytes| bytes.len() == length)
            .zip(messages.iter().map(|message| message.level).min())
        {
            Some((bytes, level)) => machine.write(self.to, &bytes, level),
            None => machine.invalidate(self.to..self.to + length),
        }
        Ok(())
    }
}
