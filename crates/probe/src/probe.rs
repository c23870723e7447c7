//! The state of the probe: one for each process, made at the first event.

use std::{
    env,
    fmt::Display,
    io::{self, Write},
    path::Path,
    sync::{
        LazyLock, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use rustc_hash::FxHashSet;
use vramscope_record::{Category, Entry, FOLDER_VARIABLE, Gauge, MAX_DEVICES, Writer};
use vramscope_report::CaveatKind;

use crate::{
    holdings::{Holder, Holdings, Totals},
    origins::Origins,
};

/// A loop can repeat a caveat or an out-of-memory error without end. Past this many they are dropped.
const MAX_REMARKS: usize = 1000;

pub struct Probe {
    writer: Writer,
    holdings: Holdings,
    pub origins: Option<Origins>,
    /// What a new block is taken to be for, until it is labelled.
    phase: Category,
    /// The line that began the phase. Autograd's threads have no Python stack of their own.
    phase_origin: u32,
    caveats: FxHashSet<(CaveatKind, String, u32)>,
    ooms: usize,
}

/// Set in a child that was forked from a recording process. It shares the parent's mapped file,
/// and cannot use CUDA anyway.
static FORKED: AtomicBool = AtomicBool::new(false);

static PROBE: LazyLock<Option<Mutex<Probe>>> = LazyLock::new(|| {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    let writer =
        Writer::create(Path::new(&env::var_os(FOLDER_VARIABLE)?)).unwrap_or_else(|error| give_up(error));
    // SAFETY: the handler only stores to an atomic, which is allowed after a fork.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    Some(Mutex::new(Probe {
        writer,
        holdings: Holdings::default(),
        origins: None,
        phase: Category::Other,
        phase_origin: 0,
        caveats: FxHashSet::default(),
        ooms: 0,
    }))
});

/// Runs `action` on the probe, if this process records.
pub fn with<T>(action: impl FnOnce(&mut Probe) -> T) -> Option<T> {
    if FORKED.load(Ordering::Relaxed) {
        return None;
    }
    Some(action(&mut PROBE.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// Ends the process: to go on without a record would give a report that is wrong and looks right.
fn give_up(error: impl Display) -> ! {
    let _ = writeln!(io::stderr(), "vramscope: cannot write its record: {error}. Free some space in TMPDIR.");
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

impl Probe {
    pub fn heard(&mut self, device: u16, address: usize, size: i64, totals: Totals) {
        if size < 0 {
            self.holdings.free(self.writer.counters(), address, totals);
        } else if usize::from(device) < MAX_DEVICES {
            let holder = Holder { device, category: self.phase, origin: self.origin() };
            self.holdings.allocate(self.writer.counters(), address, size, holder, totals);
        }
    }

    pub fn label(&mut self, address: usize, category: Category) {
        self.holdings.label(self.writer.counters(), address, category);
    }

    pub fn mark_loaded(&mut self) {
        self.holdings.mark_loaded(self.writer.counters());
    }

    pub fn enter(&mut self, phase: Category) {
        (self.phase, self.phase_origin) = (phase, self.origin());
    }

    pub fn count_step(&mut self) {
        let summary = &mut self.writer.counters().summary;
        summary.steps += 1;
        summary.gauges.iter_mut().for_each(Gauge::end_step);
    }

    /// Journals an entry. A caveat about a place, and an out-of-memory error, get the current origin.
    pub fn tell(&mut self, mut entry: Entry) {
        let wanted = match &mut entry {
            Entry::Caveat { kind, message, origin, .. } => {
                if matches!(
                    kind,
                    CaveatKind::UnknownValue | CaveatKind::UnknownFloat | CaveatKind::UncoveredCall
                ) {
                    *origin = self.origin();
                }
                self.caveats.len() < MAX_REMARKS && self.caveats.insert((*kind, message.clone(), *origin))
            }
            Entry::Oom { origin, .. } => {
                *origin = self.origin();
                self.ooms += 1;
                self.ooms <= MAX_REMARKS
            }
            Entry::Stuck { origin, .. } => {
                *origin = self.origin();
                true
            }
            _ => true,
        };
        if wanted {
            self.append(&entry);
        }
    }

    fn origin(&mut self) -> u32 {
        let (id, definition) = self.origins.as_mut().map(Origins::current).unwrap_or_default();
        if let Some(definition) = definition {
            self.append(&definition);
        }
        if id == 0 { self.phase_origin } else { id }
    }

    fn append(&mut self, entry: &Entry) {
        self.writer.append(entry).unwrap_or_else(|error| give_up(error));
    }
}
