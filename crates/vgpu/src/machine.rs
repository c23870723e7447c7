//! The state of the virtual machine: one for each process, made when CUDA is first used.

use std::{
    cell::Cell,
    collections::BTreeMap,
    ffi::c_int,
    io::{self, Write},
    mem,
    ops::Range,
    sync::{
        MutexGuard,
        atomic::{AtomicI32, AtomicU32, Ordering::Relaxed},
    },
};

use memmap2::MmapMut;
use vramscope_protocol::journal::FailedAllocation;
use vramscope_report::Bytes;

use crate::{
    abi::Handle,
    arena::Arena,
    config,
    constants::CUDA_SUCCESS,
    error::{Error, Result},
    global::{self, Global},
    ledger::{CardSize, Holder, Level, LevelMap, Memory, Streams, Strided},
    probe,
    shared_usage::SharedUsage,
    timing, transfer,
};

pub struct Machine {
    pub arena: Arena,
    pub memory: Memory,
    pub streams: Streams,
    /// Page-locked host memory, by start address.
    pinned: BTreeMap<usize, Pinned>,
    pub levels: LevelMap,
    /// Whether any bytes have been marked since the last unhooked kernel.
    has_new_marks: bool,
}

pub struct Pinned {
    pub end: usize,
    /// The device that was current when it was pinned.
    pub ordinal: c_int,
    /// Keeps the memory mapped. It is `None` for memory that the program allocated and then registered.
    pub mapping: Option<MmapMut>,
}

/// Variables that the agent reads directly around every operator, since a call would be too slow.
#[repr(C)]
pub struct Signals {
    /// Goes up whenever bytes stop being unknown.
    generation: AtomicU32,
    collectives: AtomicU32,
    /// 1 while a graph is being captured.
    capturing: AtomicI32,
}

#[unsafe(export_name = "vramscope_vgpu_signals")]
static SIGNALS: Signals =
    Signals { generation: AtomicU32::new(0), collectives: AtomicU32::new(0), capturing: AtomicI32::new(0) };

/// How many hooked operators are running. Their outputs are marked when they end.
static WATCHED: AtomicI32 = AtomicI32::new(0);
static MACHINE: Global<Machine> = Global::new();

thread_local! {
    /// The ordinal of this thread's current device.
    pub static CURRENT: Cell<c_int> = const { Cell::new(0) };
}

pub fn current_card() -> Result<u32> {
    config::card(CURRENT.get())
}

pub fn lock() -> Result<MutexGuard<'static, Machine>> {
    let gpu = config::freeze()?;
    MACHINE.lock_or_make(|| {
        global::bar_children();
        let arena = Arena::map(gpu.capacity.0 as usize * gpu.count as usize).unwrap_or_else(|error| {
            exit_with(format!(
                "cannot map addresses for the virtual GPU: {error}. It needs as many addresses as the card \
                 has bytes, but no RAM. Lift the limit with `ulimit -v unlimited`, and see that \
                 vm.overcommit_memory is not 2."
            ))
        });
        let (capacity, context) = (gpu.capacity.0 as usize, gpu.card.context().0 as usize);
        let card_size = CardSize { capacity, context, unlimited: gpu.is_unlimited };
        let others = SharedUsage::join().unwrap_or_else(|error| {
            exit_with(format!("cannot write its record: {error}. Free some space in TMPDIR."))
        });
        let memory = Memory::new(arena.range(), card_size, others);
        let (streams, pinned, levels) = Default::default();
        Machine { arena, memory, streams, pinned, levels, has_new_marks: false }
    })
}

/// The machine, if CUDA has been used.
pub fn lock_if_started() -> Option<MutexGuard<'static, Machine>> {
    MACHINE.lock_if_made()
}

/// Ends the process. Returning an error code would be mistaken for a full card.
fn exit_with(message: String) -> ! {
    let _ = writeln!(io::stderr(), "vramscope: {message}");
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

/// The machine, if any stream is capturing a graph.
pub fn lock_if_capturing() -> Option<MutexGuard<'static, Machine>> {
    (SIGNALS.capturing.load(Relaxed) != 0).then(lock_if_started)?
}

/// Called in place of a library's function that would run a kernel.
pub fn launch() -> c_int {
    launch_on(timing::LIBRARY_STREAM.get());
    CUDA_SUCCESS
}

/// Called in place of every kernel.
pub fn launch_on(stream: Handle) {
    timing::launch(stream);
    if let Some(mut machine) = lock_if_capturing() {
        machine.streams.note_kernel();
    }
    if WATCHED.load(Relaxed) == 0
        && let Some(mut machine) = lock_if_started()
    {
        machine.run_unhooked_kernel();
    }
}

pub fn count_collective() {
    SIGNALS.collectives.fetch_add(1, Relaxed);
}

pub fn watch(change: i32) -> i32 {
    WATCHED.fetch_add(change, Relaxed) + change
}

/// Runs a hooked operator, which may throw. Returns whether any bytes were given values meanwhile.
pub fn watching(operator: impl FnOnce()) -> bool {
    let generation = SIGNALS.generation.load(Relaxed);
    watch(1);
    scopeguard::defer! { watch(-1); }
    operator();
    SIGNALS.generation.load(Relaxed) != generation
}

/// Whether this is the address of a device's byte that has no value. An empty tensor's address is null.
pub fn is_unknown(address: usize) -> bool {
    let byte = address..address + 1;
    lock_if_started().is_some_and(|machine| machine.arena.contains(&byte) && !machine.levels.any(byte))
}

/// Sets the level of a tensor's bytes.
pub fn mark_tensor(tensor: &Strided, level: Level) {
    let Some(mut machine) = lock_if_started() else { return };
    if machine.is_pinned(tensor.span().start) {
        drop(machine);
        return transfer::wrote_to_host(level);
    }
    match tensor.runs() {
        _ if level == Level::Unknown && !machine.levels.any(tensor.span()) => {
            machine.invalidate(tensor.span())
        }
        Some(runs) if level == Level::Unknown => runs.for_each(|run| machine.invalidate(run)),
        Some(runs) => runs.for_each(|run| machine.mark(run, level)),
        None => {
            // The span includes the gaps between the elements, and their level must not rise.
            let lowest = level.min(machine.levels.level(tensor.span()));
            machine.mark(tensor.span(), lowest);
        }
    }
}

impl Machine {
    /// A kernel that runs outside the agent's operator hook, such as Triton's or an extension's, could write
    /// anywhere. It does so again each time that a graph that captured it is replayed.
    pub fn run_unhooked_kernel(&mut self) {
        self.streams.note_unhooked_kernel();
        if mem::take(&mut self.has_new_marks) {
            self.levels.downgrade_known();
        }
    }

    /// Sets the level of bytes that were just written.
    pub fn mark(&mut self, range: Range<usize>, level: Level) {
        // Captured work runs later, on other inputs.
        if level == Level::Unknown || self.streams.capturing() {
            self.arena.zero(range.clone());
            return self.invalidate(range);
        }
        self.levels.mark(range, level);
        self.has_new_marks = true;
        SIGNALS.generation.fetch_add(1, Relaxed);
    }

    /// Makes bytes unknown. They become zeros, so that no result depends on what was there before.
    pub fn invalidate(&mut self, range: Range<usize>) {
        self.streams.note_write(&range);
        self.levels.invalidate(range, |part| self.arena.zero(part));
    }

    /// The level of a range, and its bytes unless they are unknown.
    pub fn read(&self, range: Range<usize>) -> (Level, Vec<u8>) {
        match self.levels.level(range.clone()) {
            Level::Unknown => (Level::Unknown, Vec::new()),
            level => (level, self.arena.read(range)),
        }
    }

    pub fn write(&mut self, address: usize, bytes: &[u8], level: Level) {
        self.arena.write(address, bytes);
        self.mark(address..address + bytes.len(), level);
    }

    pub fn allocate(&mut self, holder: Holder, card: u32, size: usize) -> Result<usize> {
        let allocated = self.memory.allocate(holder, card, size);
        self.report(holder, card, size, allocated.is_ok());
        allocated
    }

    pub fn allocate_managed(&mut self, card: u32, size: usize) -> Result<usize> {
        let address = self.memory.allocate_managed(card, size)?;
        probe::card_usage(config::ordinal(card), self.memory.usage(card));
        Ok(address)
    }

    /// Allocates memory that has no addresses.
    pub fn create(&mut self, handle: usize, holder: Holder, card: u32, size: usize) -> Result {
        let created = self.memory.create(handle, holder, card, size);
        self.report(holder, card, size, created.is_ok());
        created
    }

    /// Tells the probe how a request for memory went.
    fn report(&self, holder: Holder, card: u32, size: usize, was_granted: bool) {
        let (usage, ordinal) = (self.memory.usage(card), config::ordinal(card));
        match holder {
            _ if was_granted => probe::card_usage(ordinal, usage),
            None => probe::allocation_failed(),
            requested_by => probe::out_of_memory(FailedAllocation {
                device: ordinal as u32,
                requested: Bytes(size as u64),
                capacity: config::gpu().map_or(Bytes::ZERO, |gpu| gpu.capacity),
                reserved: Bytes(usage.reserved()),
                free: Bytes(self.memory.available(card) as u64),
                process: Some(Bytes(usage.total + self.memory.context() as u64)),
                requested_by,
                ..FailedAllocation::default()
            }),
        }
    }

    pub fn free(&mut self, address: usize) -> Result {
        let range = self.memory.free(address)?;
        self.invalidate(range);
        Ok(())
    }

    /// Begins or ends a capture, and lets the agent know.
    pub fn change_capture<T>(&mut self, change: impl FnOnce(&mut Streams) -> T) -> T {
        let result = change(&mut self.streams);
        SIGNALS.capturing.store(self.streams.capturing().into(), Relaxed);
        result
    }

    /// A program may unmap memory that it never unregistered, and the system then hands the addresses out again.
    /// So the newer of two claims on an address holds, unless the older is a mapping of our own.
    pub fn pin(&mut self, start: usize, pinned: Pinned) -> Result {
        let earlier = self.pinned.range(..pinned.end).rev().take_while(|(_, other)| other.end > start);
        let overlapped: Vec<_> = earlier.map(|(start, other)| (*start, other.mapping.is_none())).collect();
        if overlapped.iter().any(|(_, is_registered)| !is_registered) {
            return Err(Error::AlreadyRegistered);
        }
        for (stale, _) in overlapped {
            self.unpin(stale, true);
        }
        probe::pinned((pinned.end - start) as i64, pinned.mapping.is_none());
        self.pinned.insert(start, pinned);
        Ok(())
    }

    /// Returns false, and does nothing, unless memory was pinned at this address in that way.
    pub fn unpin(&mut self, start: usize, is_registered: bool) -> bool {
        let found = self.pinned.get(&start).filter(|pinned| pinned.mapping.is_none() == is_registered);
        let Some(end) = found.map(|pinned| pinned.end) else { return false };
        self.pinned.remove(&start);
        probe::pinned(-((end - start) as i64), is_registered);
        true
    }

    pub fn pinned_at(&self, address: usize) -> Option<&Pinned> {
        let (_, pinned) = self.pinned.range(..=address).next_back()?;
        (address < pinned.end).then_some(pinned)
    }

    pub fn is_pinned(&self, address: usize) -> bool {
        self.pinned_at(address).is_some()
    }
}
