//! Reads from a real card's driver what the process holds outside PyTorch's allocator.
//!
//! The readings are taken during allocations. The allocator is locked then, so its own part cannot change
//! meanwhile. The first comes just after the context is made.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use vramscope_monitor::Meter;
use vramscope_protocol::journal::Entry;
use vramscope_report::Bytes;

use crate::probe;

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
/// Each pause is this many times as long as the reading before it, so that a slow driver costs the program 1%.
const PAUSE_PER_READING: u32 = 100;

struct Card {
    meter: Meter,
    due: Instant,
    /// The most that has been recorded.
    most: Bytes,
}

static IS_WATCHING: AtomicBool = AtomicBool::new(false);

/// By CUDA's index.
fn cards() -> MutexGuard<'static, BTreeMap<u32, Card>> {
    static CARDS: Mutex<BTreeMap<u32, Card>> = Mutex::new(BTreeMap::new());
    CARDS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn on_allocation(index: u32, reserved: Bytes) {
    if !IS_WATCHING.load(Ordering::Relaxed) {
        return;
    }
    let (mut cards, began) = (cards(), Instant::now());
    let Some(card) = cards.get_mut(&index).filter(|card| card.due <= began) else { return };
    let outside = card.meter.read(reserved).map(|held| held.saturating_sub(reserved));
    card.due = began + SHORTEST_PAUSE.max(began.elapsed() * PAUSE_PER_READING);
    if let Some(outside) = outside.filter(|outside| *outside > card.most) {
        card.most = outside;
        probe::with(|probe| probe.record(Entry::Measured { index, outside }));
    }
}

/// Starts the readings of a card.
///
/// # Safety
/// `uuid` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramscope_probe_watch_card(index: u32, uuid: *const c_char, has_context: bool) {
    // SAFETY: the caller's promise.
    let meter = Meter::new(unsafe { CStr::from_ptr(uuid) }.to_string_lossy().into(), has_context);
    cards().insert(index, Card { meter, due: Instant::now(), most: Bytes::ZERO });
    IS_WATCHING.store(true, Ordering::Relaxed);
}

/// All that the process holds on a card where it has a context, or 0 if the driver does not show that.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_probe_process_total(index: u32, reserved: u64) -> u64 {
    cards().get_mut(&index).and_then(|card| card.meter.read(Bytes(reserved))).unwrap_or_default().0
}
