//! Gives small messages their true values, between the ranks on this machine.
//!
//! Each rank leaves what it sends in a file beside the records, and waits for the others'. A large message
//! only makes its target unknown. A rank that stands for a whole job takes every other rank to be like itself.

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

use vramscope_record::WORLD_VARIABLE;

use crate::{
    abi::{Handle, new_handle},
    error::{Error, Result},
    ledger::{Level, reduction},
    machine, peers, presence, probe,
};

/// Above this many bytes from one rank, no values move and no rank waits.
const LARGEST_CARRIED: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum Kind {
    Reduce { how: c_int, root: Option<usize> },
    ReduceScatter { how: c_int },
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

/// Joins as the only rank of this process, where the others can see whether it is alive.
pub fn join_others(name: String, size: usize, rank: usize) -> Result<Handle> {
    if post_office().is_some() {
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
            Err(error) => unwritable(error)?,
        }
    }
    Ok(join(name, size, rank))
}

fn unwritable(error: io::Error) -> Result {
    probe::uncovered(&format!("NCCL when TMPDIR cannot be written ({error})"))
}

/// The size of a communicator, and this rank in it.
pub fn place(handle: Handle) -> Result<(usize, usize)> {
    communicators().get(&handle).map(|found| (found.size, found.rank)).ok_or(Error::InvalidHandle)
}

/// The name of the next exchange on a channel. Every rank arrives at the same.
fn next_exchange(handle: Handle, channel: String) -> Result<String> {
    let mut all = communicators();
    let Communicator { name, counts, .. } = all.get_mut(&handle).ok_or(Error::InvalidHandle)?;
    let count = counts.entry(channel.clone()).and_modify(|count| *count += 1).or_insert(0);
    Ok(format!("{name}-{channel}-{count}"))
}

/// Where the ranks meet; `None` if this one stands for them all.
fn post_office() -> Option<PathBuf> {
    presence::folder("messages").filter(|_| env::var_os(WORLD_VARIABLE).is_none())
}

/// Leaves a copy for each reader, who removes it.
fn post(exchange: &str, from: usize, readers: impl Iterator<Item = usize>, message: &Message) -> Result {
    let Some(office) = post_office() else { return Ok(()) };
    let write = || {
        let draft = office.join(format!("{exchange}-{from}"));
        fs::create_dir_all(&office)?;
        fs::write(&draft, [&[message.level as u8], &message.bytes[..]].concat())?;
        for reader in readers {
            fs::hard_link(&draft, office.join(format!("{exchange}-{from}-{reader}")))?;
        }
        fs::remove_file(draft)
    };
    write().or_else(unwritable)
}

/// Waits for one rank's message, for as long as that rank could still send it.
fn collect(handle: Handle, exchange: &str, from: usize, own: &Message) -> Result<Message> {
    const LONGEST_PAUSE: Duration = Duration::from_millis(5);
    let Some(office) = post_office() else { return Ok(own.clone()) };
    let (size, reader) = place(handle)?;
    let name = communicators().get(&handle).ok_or(Error::InvalidHandle)?.name.clone();
    let (path, mut pause) = (office.join(format!("{exchange}-{from}-{reader}")), Duration::from_micros(50));
    loop {
        // This is asked first, because the message may be the last thing that it did.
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

/// Makes the communicator of the ranks that give the same colour; 0 for a colour of -1.
pub fn split(parent: Handle, colour: c_int, key: c_int) -> Result<Handle> {
    if post_office().is_none() {
        probe::uncovered("ncclCommSplit on a rank that stands for a whole job")?;
    }
    let ((size, rank), exchange) = (place(parent)?, next_exchange(parent, "all".into())?);
    let own = Message { level: Level::Known, bytes: [colour.to_be_bytes(), key.to_be_bytes()].concat() };
    post(&exchange, rank, 0..size, &own)?;
    let mut members: Vec<_> = (0..size)
        .map(|from| Ok((collect(parent, &exchange, from, &own)?.bytes, from)))
        .collect::<Result<_>>()?;
    members.retain(|(bytes, _)| bytes.starts_with(&colour.to_be_bytes()));
    members.sort();
    let new_rank = members.iter().position(|(_, member)| *member == rank).filter(|_| colour >= 0);
    new_rank.map_or(Ok(0), |new_rank| join_others(format!("{exchange}c{colour}"), members.len(), new_rank))
}

/// Runs a group of calls. All are sent before any is waited for, so that their order cannot deadlock.
pub fn run(calls: &[Call]) -> Result {
    let sent: Vec<_> = calls.iter().map(|call| call.send(call.source(calls))).collect::<Result<_>>()?;
    calls.iter().zip(sent).try_for_each(|(call, sent)| call.receive(sent))
}

impl Call {
    /// The bytes of `count` elements.
    fn part(&self) -> usize {
        self.count * reduction::width(self.data_type)
    }

    /// Where its message comes from. A lone rank, which is rank 0, has only its own buffers to go by; and in
    /// an all-gather that is made of broadcasts, only the one that it is the root of has been filled.
    fn source(&self, group: &[Call]) -> usize {
        let is_own =
            |call: &&Call| matches!(call.kind, Kind::Broadcast { root: 0 }) && call.part() == self.part();
        match self.kind {
            Kind::Broadcast { root: 1.. } if post_office().is_none() => {
                group.iter().find(is_own).unwrap_or(self).from
            }
            _ => self.from,
        }
    }

    /// Returns the exchange and this rank's message, unless the call is too large to carry values.
    fn send(&self, from: usize) -> Result<Option<(String, Message)>> {
        let (size, rank) = place(self.communicator)?;
        let (length, channel, readers) = match self.kind {
            Kind::ReduceScatter { .. } | Kind::AllToAll => (self.part() * size, "all".into(), 0..size),
            Kind::Send { peer } => (self.part(), format!("{rank}to{peer}"), peer..peer + 1),
            Kind::Receive { peer } => (self.part(), format!("{peer}to{rank}"), 0..0),
            _ => (self.part(), "all".into(), 0..size),
        };
        if length > LARGEST_CARRIED || machine::lock()?.streams.capturing() {
            return Ok(None);
        }
        let (level, bytes) = machine::lock()?.read(from..from + length);
        let (exchange, message) = (next_exchange(self.communicator, channel)?, Message { level, bytes });
        post(&exchange, rank, readers, &message)?;
        Ok(Some((exchange, message)))
    }

    fn receive(&self, sent: Option<(String, Message)>) -> Result {
        let ((size, rank), part) = (place(self.communicator)?, self.part());
        let senders = match self.kind {
            Kind::Send { .. } => return Ok(()),
            Kind::Broadcast { root } if post_office().is_none() => root..root + 1,
            Kind::Receive { peer } => peer..peer + 1,
            _ => 0..size,
        };
        let first = senders.start;
        let gather = |(exchange, own): (String, Message)| {
            senders.map(|from| collect(self.communicator, &exchange, from, &own)).collect::<Result<_>>()
        };
        let mut messages: Vec<Message> = sent.map(gather).transpose()?.unwrap_or_default();
        let length = match self.kind {
            Kind::Reduce { root: Some(root), .. } | Kind::Gather { root: Some(root) } if root != rank => {
                return Ok(());
            }
            Kind::Broadcast { root } if root == rank && self.from == self.to => return Ok(()),
            Kind::Gather { .. } | Kind::AllToAll => part * size,
            Kind::Broadcast { root } => {
                messages = messages.into_iter().skip(root - first).take(1).collect();
                part
            }
            _ => part,
        };
        let start =
            if matches!(self.kind, Kind::ReduceScatter { .. } | Kind::AllToAll) { rank * part } else { 0 };
        let parts: Option<Vec<_>> =
            messages.iter().map(|message| message.bytes.get(start..start + part)).collect();
        let bytes = parts.and_then(|parts| match self.kind {
            Kind::Reduce { how, .. } | Kind::ReduceScatter { how } => {
                reduction::reduce(self.data_type, how, &parts)
            }
            _ => Some(parts.concat()),
        });
        let mut machine = machine::lock()?;
        match bytes
            .filter(|bytes| bytes.len() == length)
            .zip(messages.iter().map(|message| message.level).min())
        {
            Some((bytes, level)) => machine.write(self.to, &bytes, level),
            None => machine.forget(self.to..self.to + length),
        }
        Ok(())
    }
}
