//! NCCL's collectives between the ranks on this machine. Small messages get their true values.
//!
//! Each rank writes what it sends to a file in a shared directory, and waits for the files of the others. A
//! large message only makes its target unknown. When one rank simulates a whole job, every other rank is
//! assumed to send the same message as it does.

use std::{collections::BTreeMap, env, ffi::c_int, fs, io, path::PathBuf, thread, time::Duration};

use vramscope_protocol::variables;

use crate::{
    abi::{Handle, new_handle},
    error::{Error, Result},
    global::Global,
    ledger::{Level, reduction},
    liveness, machine,
    members::{self, Members},
    nccl_buffers::Buffers,
    nccl_times::Route,
    peers, probe,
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
    /// Under `--world-size`, the rank in the job at the other end of a send or a receive.
    pub peer_in_job: Option<u32>,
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
    buffers: Buffers,
    route: Route,
}

static COMMUNICATORS: Global<BTreeMap<Handle, Communicator>> = Global::new();

fn with<T>(handle: Handle, action: impl FnOnce(&mut Communicator) -> T) -> Result<T> {
    COMMUNICATORS.lock()?.get_mut(&handle).map(action).ok_or(Error::InvalidHandle)
}

pub fn join(name: String, size: usize, rank: usize, card: u32) -> Result<Handle> {
    let (handle, buffers) = (new_handle(), Buffers::new(card, size, rank)?);
    let route = Route::new(&name, size, rank);
    let counts = BTreeMap::new();
    COMMUNICATORS.lock()?.insert(handle, Communicator { name, size, rank, counts, buffers, route });
    Ok(handle)
}

/// Says which ranks of the job a communicator has. A pair that PyTorch makes for two of a group has other ones.
pub fn set_members(handle: Handle, members: Option<Members>) -> Result<Handle> {
    with(handle, |found| {
        if let Some(members) = members.filter(|it| (it.ranks.len(), it.own) == (found.size, found.rank)) {
            found.route.set_members(members);
        }
        handle
    })
}

pub fn with_route<T>(handle: Handle, action: impl FnOnce(&mut Route) -> T) -> Result<T> {
    with(handle, |found| action(&mut found.route))
}

/// Joins a communicator whose other ranks are other processes, and lets them see whether this one is alive.
pub fn join_others(name: String, size: usize, rank: usize) -> Result<Handle> {
    let card = machine::current_card()?;
    match message_directory().map(|_| peers::join(&name, size, rank, card as usize)) {
        None | Some(Ok(None)) => {}
        // The run goes on, to see whether they would run out of memory first.
        Some(Ok(Some(peer))) => {
            let (low, high) = (rank.min(peer), rank.max(peer));
            let message = format!(
                "NCCL refuses two ranks on one card, and ranks {low} and {high} are both on card {card}"
            );
            probe::fail(message, false);
        }
        Some(Err(error)) => report_write_error(error)?,
    }
    join(name, size, rank, card)
}

/// A watchdog may abort a communicator that another thread is waiting on, so only its buffers go.
pub fn destroy(handle: Handle) -> Result {
    with(handle, |found| found.buffers.release()).unwrap_or(Ok(()))
}

fn report_write_error(error: io::Error) -> Result {
    probe::unsupported(&format!("NCCL when TMPDIR cannot be written ({error})"))
}

/// The size of a communicator, and this rank in it.
pub fn size_and_rank(handle: Handle) -> Result<(usize, usize)> {
    with(handle, |found| (found.size, found.rank))
}

/// The name of the next exchange on a channel. Every rank computes the same name.
fn next_exchange(handle: Handle, channel: String) -> Result<String> {
    with(handle, |Communicator { name, counts, .. }| {
        let count = counts.entry(channel.clone()).and_modify(|count| *count += 1).or_insert(0);
        format!("{name}-{channel}-{count}")
    })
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
    let (name, size, reader) = with(handle, |found| (found.name.clone(), found.size, found.rank))?;
    let path = directory.join(format!("{exchange}-{from}-{reader}"));
    let mut pause = Duration::from_micros(50);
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

fn split_alone(color: c_int) -> Result<Handle> {
    match members::find(None) {
        _ if color < 0 => Ok(0),
        Some(group) => {
            let handle = join(String::new(), group.ranks.len(), group.own, machine::current_card()?)?;
            set_members(handle, Some(group))
        }
        None => {
            probe::unsupported("ncclCommSplit from outside torch.distributed, under --world-size").map(|()| 0)
        }
    }
}

/// Runs a group of calls. All are sent before any is waited for, so that their order cannot deadlock.
pub fn run(calls: &[Call]) -> Result {
    machine::count_collective();
    let sent: Vec<_> = calls.iter().map(|call| call.send(call.source(calls))).collect::<Result<_>>()?;
    calls.iter().zip(sent).try_for_each(|(call, sent)| call.receive(sent))
}

impl Call {
    /// Books the buffers that this call is the first to use.
    pub fn connect(&self) -> Result {
        with(self.communicator, |found| found.buffers.connect_for(self.kind))?
    }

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
