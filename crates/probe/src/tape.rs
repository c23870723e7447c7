//! Records the steps of a generation, so that a step that is skipped counts as it would have.
//!
//! The worker replays a skipped step's requests on PyTorch's allocator, from no line of the model. The tape gives
//! each block the line and the label that it had. It also plays the small temporaries that the worker leaves out,
//! so that they are in the allocated total.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use vramscope_record::Totals;
use vramscope_report::Category;

use crate::origins::Position;

/// What the probe counts.
#[derive(Clone, Copy)]
pub enum Change {
    Allocate { device: u16, address: usize, size: i64, position: Option<Position>, totals: Totals },
    Free { device: u16, address: usize, totals: Totals },
    Label { address: usize, category: Category },
}

/// A step's blocks on one device are numbered in order of allocation.
#[derive(Clone, Copy)]
enum Event {
    Allocate { size: i64, position: Option<Position> },
    Free { block: usize, size: i64 },
    FreeOlder,
    Label { block: usize, category: Category },
}

#[derive(Clone, Copy)]
struct Block {
    device: u16,
    number: usize,
    size: i64,
}

#[derive(Default)]
struct Track {
    events: Vec<Event>,
    allocations: usize,
}

#[derive(Default)]
struct Recording {
    slot: u32,
    tracks: FxHashMap<u16, Track>,
    live: FxHashMap<usize, Block>,
}

#[derive(Default)]
pub struct Tape {
    recording: Option<Recording>,
    /// By slot and device.
    steps: FxHashMap<(u32, u16), Arc<[Event]>>,
}

impl Tape {
    /// Ends the step that is being recorded. Given a `slot`, it begins another, which replaces the one there.
    pub fn cut(&mut self, slot: Option<u32>) {
        let next = slot.map(|slot| Recording { slot, ..Recording::default() });
        if let Some(Recording { slot, tracks, .. }) = std::mem::replace(&mut self.recording, next) {
            self.steps.retain(|(other, _), _| *other != slot);
            self.steps
                .extend(tracks.into_iter().map(|(device, track)| ((slot, device), track.events.into())));
        }
    }

    pub fn record(&mut self, change: Change) {
        let Some(Recording { tracks, live, .. }) = &mut self.recording else { return };
        let (device, event) = match change {
            Change::Allocate { device, address, size, position, .. } => {
                let track = tracks.entry(device).or_default();
                live.insert(address, Block { device, number: track.allocations, size });
                track.allocations += 1;
                (device, Event::Allocate { size, position })
            }
            Change::Free { device, address, .. } => match live.remove(&address) {
                Some(Block { number, size, .. }) => (device, Event::Free { block: number, size }),
                None => (device, Event::FreeOlder),
            },
            Change::Label { address, category } => match live.get(&address) {
                Some(block) => (block.device, Event::Label { block: block.number, category }),
                None => return,
            },
        };
        tracks.entry(device).or_default().events.push(event);
    }

    /// `is_left_out` has a flag for each of the step's blocks on the device. Gives `None` if it has not as many.
    pub fn play(&self, slot: u32, device: u16, is_left_out: &[bool], totals: Totals) -> Option<Playback> {
        let events = self.steps.get(&(slot, device))?;
        let blocks = events.iter().filter(|event| matches!(event, Event::Allocate { .. })).count();
        (blocks == is_left_out.len()).then(|| Playback {
            device,
            events: events.clone(),
            played: 0,
            is_left_out: is_left_out.into(),
            addresses: Vec::with_capacity(blocks),
            allocators: totals,
            left_out: 0,
        })
    }
}

/// One step on one device, which keeps pace with the worker's replay of it.
pub struct Playback {
    device: u16,
    events: Arc<[Event]>,
    played: usize,
    is_left_out: Vec<bool>,
    /// Those of the blocks so far. A block that is left out has an odd one, which no real block has.
    addresses: Vec<usize>,
    /// The allocator's own totals, and the live bytes that it has not been asked for.
    allocators: Totals,
    left_out: u64,
}

impl Playback {
    pub fn is_over(&self) -> bool {
        self.played == self.events.len()
    }

    /// Where the block that is being requested was first allocated.
    pub fn position(&self) -> Option<Position> {
        match self.events.get(self.played)? {
            Event::Allocate { position, .. } => *position,
            _ => None,
        }
    }

    /// Takes a change that the allocator has made, and gives it with the totals of the whole step.
    pub fn follow(&mut self, mut change: Change) -> Change {
        let (Change::Allocate { device, totals, .. } | Change::Free { device, totals, .. }) = &mut change
        else {
            return change;
        };
        if *device != self.device {
            return change;
        }
        self.allocators = *totals;
        *totals = self.totals();
        match (change, self.events[self.played]) {
            (Change::Allocate { address, .. }, Event::Allocate { .. }) => {
                self.addresses.push(address);
                self.played += 1;
            }
            (Change::Free { .. }, Event::Free { .. } | Event::FreeOlder) => self.played += 1,
            // An allocation has failed, and the program's tensors are being freed.
            _ => {}
        }
        change
    }

    /// The next change, unless it is for the allocator to make.
    pub fn advance(&mut self) -> Option<Change> {
        let (device, next_block) = (self.device, self.addresses.len());
        let change = match *self.events.get(self.played)? {
            Event::Allocate { size, position } if self.is_left_out[next_block] => {
                let address = 2 * next_block + 1;
                self.addresses.push(address);
                self.left_out += size as u64;
                Change::Allocate { device, address, size, position, totals: self.totals() }
            }
            Event::Free { block, size } if self.is_left_out[block] => {
                self.left_out -= size as u64;
                Change::Free { device, address: self.addresses[block], totals: self.totals() }
            }
            Event::Label { block, category } => Change::Label { address: self.addresses[block], category },
            _ => return None,
        };
        self.played += 1;
        Some(change)
    }

    fn totals(&self) -> Totals {
        Totals { allocated: self.allocators.allocated + self.left_out, ..self.allocators }
    }
}
