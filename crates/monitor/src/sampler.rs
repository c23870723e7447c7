//! A thread that samples the peaks of this process's RAM, and of its memory as the driver sees it.
//! It keeps no history, and never needs Python.

use std::{
    collections::BTreeMap,
    io, mem, process,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    thread::{self, Thread},
    time::Duration,
};

use vramscope_report::Bytes;

use crate::{
    Driver, Holding,
    host::{self, Resident},
};

const INTERVAL: Duration = Duration::from_millis(50);
/// NVML is slower to ask, so it is asked at every other sample.
const CARD_EVERY: usize = 2;

#[derive(Default)]
struct State {
    resident_peak: Bytes,
    /// The system's own peak for the process, when ours was last taken.
    lifetime_peak: Bytes,
    /// By UUID; `None` until the driver has listed this process.
    cards: BTreeMap<String, Option<Bytes>>,
    stopped: bool,
}

pub struct Sampler {
    state: Arc<Mutex<State>>,
    thread: Thread,
    /// A forked child has a copy of the state, perhaps locked, and no thread.
    owner: u32,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn sample_cards(state: &Mutex<State>) {
    let uuids: Vec<_> = lock(state).cards.keys().cloned().collect();
    for uuid in uuids {
        if let Ok(Holding::Own(used)) =
            Driver::shared().and_then(|driver| driver.holding(&uuid, process::id()))
        {
            lock(state).cards.entry(uuid).and_modify(|peak| *peak = Some(used).max(*peak));
        }
    }
}

/// Samples until the sampler is stopped or dropped.
fn sample(shared: &Weak<Mutex<State>>) {
    for tick in 0.. {
        thread::park_timeout(INTERVAL);
        let Some(shared) = shared.upgrade().filter(|shared| !lock(shared).stopped) else { return };
        let mut state = lock(&shared);
        state.resident_peak = state.resident_peak.max(host::resident().map_or(Bytes::ZERO, |read| read.now));
        drop(state);
        if tick % CARD_EVERY == 0 {
            sample_cards(&shared);
        }
    }
}

impl Sampler {
    pub fn start() -> io::Result<Self> {
        let Resident { now, peak } = host::resident()?;
        let state =
            Arc::new(Mutex::new(State { resident_peak: now, lifetime_peak: peak, ..State::default() }));
        let shared = Arc::downgrade(&state);
        let spawned = thread::Builder::new().name("vramscope".into()).spawn(move || sample(&shared))?;
        Ok(Self { state, thread: spawned.thread().clone(), owner: process::id() })
    }

    fn state(&self) -> Option<MutexGuard<'_, State>> {
        (self.owner == process::id()).then(|| lock(&self.state))
    }

    /// The most RAM that the process has held since the last call.
    pub fn take_resident_peak(&self) -> io::Result<Bytes> {
        let Resident { now, peak } = host::resident()?;
        let Some(mut state) = self.state() else { return Ok(now) };
        // A spike between two samples is caught too, if it is the highest yet.
        let highest = state.resident_peak.max(if peak > state.lifetime_peak { peak } else { now });
        (state.resident_peak, state.lifetime_peak) = (now, peak);
        Ok(highest)
    }

    pub fn watch_card(&self, uuid: String) {
        if let Some(mut state) = self.state() {
            state.cards.entry(uuid).or_default();
        }
    }

    /// The most that the driver has shown this process to hold on a card.
    pub fn card_peak(&self, uuid: &str) -> Option<Bytes> {
        *self.state()?.cards.get(uuid)?
    }

    /// Takes a last sample of the cards, and ends the thread.
    pub fn stop(&self) {
        if self.state().is_some_and(|mut state| !mem::replace(&mut state.stopped, true)) {
            self.thread.unpark();
            sample_cards(&self.state);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spike_counts_once() {
        let sampler = Sampler::start().unwrap();
        let before = sampler.take_resident_peak().unwrap();
        drop(std::hint::black_box(vec![1u8; 200 << 20]));
        assert!(sampler.take_resident_peak().unwrap() > before + Bytes::mib(150));
        assert!(sampler.take_resident_peak().unwrap() < before + Bytes::mib(50));
    }
}
