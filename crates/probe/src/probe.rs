//! The state of the probe: one for each process, made at the first event.

use std::{
    cell::Cell,
    env,
    fmt::Display,
    io::{self, Write},
    mem::{self, Discriminant},
    path::Path,
    sync::{
        LazyLock, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use rustc_hash::FxHashMap;
use vramscope_protocol::{
    fact::Fact,
    journal::{Entry, Failure},
    variables,
};
use vramscope_record::{CardUsage, HostUsage, MAX_DEVICES, Totals, Writer};
use vramscope_report::{Bytes, Category, Line};

use crate::{
    growth::Growth,
    holdings::{Holder, Holdings},
    host, lifetime,
    origins::{Origins, Position},
    tape::{Change, Playback, Tape},
};

/// A loop can repeat a fact or an out-of-memory error without end. Past this many they are dropped.
const MAX_REPEATS: usize = 1000;

pub struct Probe {
    writer: Writer,
    holdings: Holdings,
    growth: Growth,
    pub origins: Option<Origins>,
    pub tape: Tape,
    playback: Option<Playback>,
    /// What a new block is taken to be for, until it is labelled.
    phase: Category,
    /// The line that began the phase. Autograd's threads have no Python stack of their own.
    phase_origin: u32,
    /// By their variant and their place, so that no number of one sort crowds out another.
    facts: FxHashMap<(Discriminant<Fact>, u32, Option<Line>), Vec<Fact>>,
    ooms: usize,
    /// Whether CUDA has refused memory to code other than the allocator, and nothing was allocated since.
    was_refused: bool,
}

/// Set in a child that was forked from a recording process. It shares the parent's mapped file,
/// and cannot use CUDA anyway.
static FORKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// An operator usually allocates its result, which saves reading the stack again to price it.
    pub static LAST_ALLOCATED_AT: Cell<Option<Position>> = const { Cell::new(None) };
}

static STARTED: AtomicBool = AtomicBool::new(false);

static PROBE: LazyLock<Option<Mutex<Probe>>> = LazyLock::new(|| {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    let begin = |folder: &Path| {
        let mut writer = Writer::create(folder)?;
        writer.append(&lifetime::watch(writer.share_journal()?))?;
        io::Result::Ok(writer)
    };
    let mut writer = begin(env::var_os(variables::RECORD)?.as_ref()).unwrap_or_else(|error| abort(error));
    // SAFETY: the handler only stores to an atomic, which is allowed after a fork.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    STARTED.store(true, Ordering::SeqCst);
    writer.counters().summary.host_peaks = host::peaks();
    Some(Mutex::new(Probe {
        writer,
        holdings: Holdings::default(),
        growth: Growth::default(),
        origins: None,
        tape: Tape::default(),
        playback: None,
        phase: Category::Other,
        phase_origin: 0,
        facts: Default::default(),
        ooms: 0,
        was_refused: false,
    }))
});

/// Runs `action` on the probe, if this process records.
pub fn with<T>(action: impl FnOnce(&mut Probe) -> T) -> Option<T> {
    if FORKED.load(Ordering::Relaxed) {
        return None;
    }
    Some(action(&mut PROBE.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// The same, for an event that is no sign that the process will use a GPU.
pub fn with_if_started(action: impl FnOnce(&mut Probe)) {
    if STARTED.load(Ordering::SeqCst) {
        with(action);
    }
}

/// Ends the process: to go on without a record would give a report that is wrong and looks right.
fn abort(error: impl Display) -> ! {
    let _ = writeln!(io::stderr(), "vramscope: cannot write its record: {error}. Free some space in TMPDIR.");
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

impl Probe {
    pub fn allocate(&mut self, device: u16, address: usize, size: i64, totals: Totals) {
        self.was_refused = false;
        if usize::from(device) < MAX_DEVICES {
            let position = self.position();
            LAST_ALLOCATED_AT.set(position);
            self.note(Change::Allocate { device, address, size, position, totals });
        }
    }

    pub fn note(&mut self, change: Change) {
        self.tape.record(change);
        let change = self.playback.as_mut().map_or(change, |playback| playback.follow(change));
        self.count(change);
        self.catch_up();
    }

    /// Follows the worker as it replays the step in `slot`. Returns false if that is not the step described.
    pub fn play(&mut self, slot: u32, device: u16, is_left_out: &[bool]) -> bool {
        let Some(now) = self.writer.counters().summary.devices.get(usize::from(device)) else { return false };
        let totals = Totals { allocated: now.allocated, reserved: now.reserved };
        self.playback = self.tape.play(slot, device, is_left_out, totals);
        let has_begun = self.playback.is_some();
        self.catch_up();
        has_begun
    }

    fn catch_up(&mut self) {
        while let Some(change) = self.playback.as_mut().and_then(Playback::advance) {
            self.count(change);
        }
        self.playback.take_if(|playback| playback.is_over());
    }

    fn count(&mut self, change: Change) {
        match change {
            Change::Allocate { device, address, size, position, totals } => {
                // The optimizer's state grows by design.
                if let Some(position) = position
                    && self.phase != Category::OptimizerTemporaries
                {
                    self.growth.allocate(device, address, size as u64, position);
                }
                let origin = position.map_or(self.phase_origin, |position| position.origin);
                let holder = Holder { device, category: self.phase, origin };
                self.holdings.allocate(self.writer.counters(), address, size, holder, totals);
            }
            Change::Free { address, totals, .. } => {
                self.holdings.free(self.writer.counters(), address, totals);
                self.growth.free(address, || self.origins.as_ref().is_some_and(Origins::is_native));
            }
            Change::Label { address, category } => {
                self.holdings.label(self.writer.counters(), address, category);
                self.growth.exempt(address);
            }
        }
    }

    pub fn note_host(&mut self, usage: HostUsage) {
        let peaks = &mut self.writer.counters().summary.host_peaks;
        *peaks = peaks.max(usage);
    }

    pub fn note_card(&mut self, device: usize, usage: CardUsage) {
        self.was_refused = false;
        if let Some(device) = self.writer.counters().summary.devices.get_mut(device) {
            device.ledger_peaks = device.ledger_peaks.max(usage);
        }
    }

    pub fn mark_loaded(&mut self) {
        self.holdings.mark_loaded(self.writer.counters());
    }

    pub fn enter(&mut self, phase: Category) {
        self.phase = phase;
        self.phase_origin = self.origin();
    }

    pub fn allocations(&mut self) -> u64 {
        self.writer.counters().summary.devices.iter().map(|device| device.allocations).sum()
    }

    /// An optimizer has stepped. `is_new` is true for the first optimizer to do so in an iteration.
    pub fn count_step(&mut self, is_new: bool) {
        let summary = &mut self.writer.counters().summary;
        summary.steps += u64::from(is_new);
        for device in &mut summary.devices {
            device.end_step(summary.steps, is_new);
        }
        if is_new {
            self.growth.end_step();
        }
    }

    /// The program is at its end. What Python frees from here on says nothing about it.
    pub fn record_growth(&mut self) {
        for entry in mem::take(&mut self.growth).into_entries() {
            self.append(&entry);
        }
    }

    /// Adds an entry to the journal. A fact and an out-of-memory error get the current origin.
    pub fn record(&mut self, mut entry: Entry) {
        let wanted = match &mut entry {
            Entry::Found { fact, line, origin } => {
                *origin = self.origin();
                let seen = self.facts.entry((mem::discriminant(fact), *origin, line.clone())).or_default();
                let is_new = seen.len() < MAX_REPEATS && !seen.contains(fact);
                seen.extend(is_new.then(|| fact.clone()));
                is_new
            }
            Entry::Oom { allocation, origin, accumulations } => {
                if allocation.requested_by.is_some() {
                    let device = self.writer.counters().summary.devices.get(allocation.device as usize);
                    (allocation.allocated, self.was_refused) =
                        (Bytes(device.map_or(0, |it| it.allocated)), true);
                } else {
                    *accumulations = self.growth.current_accumulations(allocation.device as u16);
                }
                (*origin, self.ooms) = (self.origin(), self.ooms + 1);
                self.ooms <= MAX_REPEATS
            }
            Entry::Failed(Failure { origin, out_of_memory, .. }) => {
                *origin = origin.map(|_| self.origin());
                // Code that calls CUDA itself has its own words for running out.
                *out_of_memory |= self.was_refused;
                true
            }
            _ => true,
        };
        if wanted {
            self.append(&entry);
        }
    }

    /// This thread's origin, and its place in a model.
    pub fn source(&mut self, known: Option<Position>) -> (u32, Option<u64>) {
        known
            .or_else(|| self.position())
            .map_or((self.phase_origin, None), |position| (position.origin, position.in_model))
    }

    fn position(&mut self) -> Option<Position> {
        if let Some(playback) = &self.playback {
            return playback.position();
        }
        let (position, definition) = self.origins.as_mut()?.current()?;
        if let Some(definition) = definition {
            self.append(&definition);
        }
        Some(position)
    }

    fn origin(&mut self) -> u32 {
        self.position().map_or(self.phase_origin, |position| position.origin)
    }

    fn append(&mut self, entry: &Entry) {
        self.writer.append(entry).unwrap_or_else(|error| abort(error));
    }
}
