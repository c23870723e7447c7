//! The state of the virtual machine: one for each process, made when CUDA is first used.

use std::{
    cell::Cell,
    collections::BTreeMap,
    env,
    ffi::c_int,
    io::{self, Write},
    mem,
    ops::Range,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicI32, AtomicU32, Ordering::Relaxed},
    },
};

use memmap2::MmapMut;
use vramscope_record::BOUNDLESS_VARIABLE;

use crate::{
    arena::Arena,
    board::Board,
    config,
    error::Result,
    ledger::{Alone, Knowledge, Level, Memory, Neighbours, Room, Streams},
};

pub struct Machine {
    pub arena: Arena,
    pub memory: Memory,
    pub streams: Streams,
    /// Page-locked host memory: the end by the start, and the mapping if it is ours.
    pub pinned: BTreeMap<usize, (usize, Option<MmapMut>)>,
    knowledge: Knowledge,
    /// Whether any bytes have been marked since the last unwatched kernel.
    confident: bool,
}

/// What the agent reads and writes around every operator, where a call would cost too much.
#[repr(C)]
pub struct Signals {
    /// How many operators are running whose outputs the agent will see to.
    watched: AtomicI32,
    /// Goes up whenever bytes stop being unknown.
    generation: AtomicU32,
    /// 1 while a graph is being captured.
    capturing: AtomicI32,
}

#[unsafe(export_name = "vramscope_vgpu_signals")]
static SIGNALS: Signals =
    Signals { watched: AtomicI32::new(0), generation: AtomicU32::new(0), capturing: AtomicI32::new(0) };

static MACHINE: OnceLock<Mutex<Machine>> = OnceLock::new();

thread_local! {
    /// The ordinal of this thread's current device.
    pub static CURRENT: Cell<c_int> = const { Cell::new(0) };
}

pub fn current_card() -> Result<u32> {
    config::card(CURRENT.get())
}

pub fn lock() -> Result<MutexGuard<'static, Machine>> {
    let gpu = config::fix()?;
    let machine = MACHINE.get_or_init(|| {
        let arena =
            Arena::map(gpu.capacity.0 as usize * gpu.count as usize).unwrap_or_else(|error| {
            give_up(format!(
                "cannot map addresses for the virtual GPU: {error}. It needs as many addresses as the card has \
                 bytes, but no RAM. Lift the limit with `ulimit -v unlimited`, and see that \
                 vm.overcommit_memory is not 2."
            ))
        });
        let (capacity, context) = (gpu.capacity.0 as usize, gpu.card.context().0 as usize);
        let room = Room { capacity, context, boundless: env::var_os(BOUNDLESS_VARIABLE).is_some() };
        let neighbours: Box<dyn Neighbours> = match Board::join() {
            Some(Ok(board)) => Box::new(board),
            Some(Err(error)) => give_up(format!("cannot write its record: {error}. Free some space in TMPDIR.")),
            None => Box::new(Alone),
        };
        let memory = Memory::new(arena.range(), room, neighbours);
        let (streams, pinned, knowledge) = Default::default();
        Mutex::new(Machine { arena, memory, streams, pinned, knowledge, confident: false })
    });
    Ok(machine.lock().unwrap_or_else(PoisonError::into_inner))
}

/// The machine, if CUDA has been used.
pub fn peek() -> Option<MutexGuard<'static, Machine>> {
    MACHINE.get().map(|machine| machine.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Ends the process: an error code would pass for a card that is full.
fn give_up(message: String) -> ! {
    let _ = writeln!(io::stderr(), "vramscope: {message}");
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

/// Stands for running a kernel.
pub fn launch(_name: &str) -> c_int {
    if SIGNALS.watched.load(Relaxed) == 0
        && let Some(mut machine) = peek()
    {
        machine.run_unwatched_kernel();
    }
    0
}

impl Machine {
    /// A kernel that the agent does not watch, such as Triton's or an extension's, could write anywhere:
    /// now, and whenever a graph that captured it is replayed.
    pub fn run_unwatched_kernel(&mut self) {
        self.streams.note_unwatched_kernel();
        if mem::take(&mut self.confident) {
            self.knowledge.distrust_everything();
        }
    }

    pub fn level(&self, range: Range<usize>) -> Level {
        self.knowledge.level(range)
    }

    pub fn knows_any(&self, range: Range<usize>) -> bool {
        self.knowledge.any(range)
    }

    /// Says how far to trust bytes that were just written.
    pub fn learn(&mut self, range: Range<usize>, level: Level) {
        // Captured work runs later, on other inputs.
        if level == Level::Unknown || self.streams.capturing() {
            self.arena.zero(range.clone());
            return self.forget(range);
        }
        self.knowledge.learn(range, level);
        self.confident = true;
        SIGNALS.generation.fetch_add(1, Relaxed);
    }

    /// Makes bytes unknown. They become zeros, so that no result depends on what was there before.
    pub fn forget(&mut self, range: Range<usize>) {
        self.streams.note_write(&range);
        self.knowledge.forget(range, |lost| self.arena.zero(lost));
    }

    /// The level of a range, and its bytes unless they are unknown.
    pub fn read(&self, range: Range<usize>) -> (Level, Vec<u8>) {
        match self.level(range.clone()) {
            Level::Unknown => (Level::Unknown, Vec::new()),
            level => (level, self.arena.read(range)),
        }
    }

    pub fn write(&mut self, address: usize, bytes: &[u8], level: Level) {
        self.arena.write(address, bytes);
        self.learn(address..address + bytes.len(), level);
    }

    pub fn free(&mut self, address: usize) -> Result {
        let range = self.memory.free(address)?;
        self.forget(range);
        Ok(())
    }

    /// Begins or ends a capture, and lets the agent know.
    pub fn change_capture<T>(&mut self, change: impl FnOnce(&mut Streams) -> T) -> T {
        let result = change(&mut self.streams);
        SIGNALS.capturing.store(self.streams.capturing().into(), Relaxed);
        result
    }

    pub fn is_pinned(&self, address: usize) -> bool {
        self.pinned.range(..=address).next_back().is_some_and(|(_, (end, _))| address < *end)
    }
}
