//! A growth tracker for each device, and the live blocks that they follow.

use rustc_hash::FxHashMap;
use vramscope_diagnose::growth::{Allocation, BlockTag, GrowthTracker};
use vramscope_protocol::{growth::Accumulation, journal::Entry};

use crate::origins::Position;

struct Block {
    device: u16,
    tag: BlockTag,
    size: u64,
}

#[derive(Default)]
pub struct Growth {
    trackers: FxHashMap<u16, GrowthTracker>,
    blocks: FxHashMap<usize, Block>,
}

impl Growth {
    pub fn allocate(&mut self, device: u16, address: usize, size: u64, position: Position) {
        let Position { origin, call, place, .. } = position;
        let tag = self.tracker(device).allocate(Allocation { line: origin, call, place, size });
        self.blocks.insert(address, Block { device, tag, size });
    }

    pub fn free(&mut self, address: usize, is_autograd: impl FnOnce() -> bool) {
        if let Some(Block { device, tag, size }) = self.blocks.remove(&address) {
            self.tracker(device).free(tag, size, is_autograd);
        }
    }

    /// Stops following a block that is meant to stay, such as a parameter.
    pub fn exempt(&mut self, address: usize) {
        if let Some(Block { device, tag, size }) = self.blocks.remove(&address) {
            self.tracker(device).exempt(tag, size);
        }
    }

    pub fn end_step(&mut self) {
        self.trackers.values_mut().for_each(GrowthTracker::end_step);
    }

    pub fn current_accumulations(&self, device: u16) -> Vec<Accumulation> {
        self.trackers.get(&device).map(GrowthTracker::current_accumulations).unwrap_or_default()
    }

    /// The growth on each device over the whole run.
    pub fn into_entries(self) -> impl Iterator<Item = Entry> {
        self.trackers.into_iter().map(|(device, tracker)| Entry::Growth {
            index: device.into(),
            accumulations: tracker.largest_accumulations(),
            growths: tracker.growth(),
        })
    }

    fn tracker(&mut self, device: u16) -> &mut GrowthTracker {
        self.trackers.entry(device).or_default()
    }
}
