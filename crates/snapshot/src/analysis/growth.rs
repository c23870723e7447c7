//! Follows a trace with the tracker of a live run, to find its leaks and what accumulates in its loops.

use std::mem;

use rustc_hash::FxHashMap;
use vramscope_diagnose::{
    growth::{Allocation, BlockTag, GrowthTracker},
    rank_sites,
};
use vramscope_protocol::growth::Accumulation;
use vramscope_report::{Bytes, Site};

use super::stacks::{Activity, Stacks, Summary};
use crate::model::{Action, DeviceRecord, Event};

/// A backward pass frees a line's blocks a few at a time, between its allocations. The cycle collector frees them all
/// at once, and may do so just after a backward pass. It is recognised by this many among the latest frees.
const COLLECTED: usize = 4;
const LATEST_FREES: usize = 1000;

#[derive(Clone, Copy)]
struct Block {
    tag: BlockTag,
    line: u32,
    size: u64,
}

/// The events from the first allocation of a line in one call to its last.
#[derive(Default)]
struct Interval {
    first: usize,
    last: usize,
    tag: Option<BlockTag>,
    quarter: usize,
    /// What the line held after the last.
    held: u64,
    /// Its largest block in each quarter.
    largest: [u64; 4],
    /// Whether, in the second half, it made a large block that was not its largest yet, as a model's layers do.
    repeats_sizes: bool,
}

impl Interval {
    /// Passes the line's allocation at an event on to the tracker, and ends the quarters that are over.
    fn allocate(&mut self, index: usize, allocation: Allocation, tracker: &mut GrowthTracker) -> BlockTag {
        let quarter = (index - self.first) * 4 / (self.last - self.first + 1);
        if let Some(tag) = self.tag {
            (mem::replace(&mut self.quarter, quarter)..quarter).for_each(|_| _ = tracker.end_quarter(tag));
        }
        let largest = self.largest.into_iter().fold(0, u64::max);
        self.repeats_sizes |= quarter >= 2 && (largest / 2 + 1..=largest).contains(&allocation.size);
        self.largest[quarter] = self.largest[quarter].max(allocation.size);

        let tag = *self.tag.insert(tracker.allocate(allocation));
        if index == self.last {
            self.held = tracker.end_quarter(tag);
        }
        tag
    }
}

pub struct Growth<'a> {
    record: &'a DeviceRecord,
    stacks: &'a Stacks<'a>,
    tracker: GrowthTracker,
    /// By line and call. Only an interval of at least a quarter of the trace can show a leak.
    intervals: FxHashMap<(u32, u64), Interval>,
    /// The live blocks, by address.
    blocks: FxHashMap<u64, Block>,
    /// The blocks that were freed since the last allocation.
    just_freed: Vec<Block>,
    in_backward: bool,
}

/// The line and the call of an allocation. Loading, gradients, the optimizer's state and KV caches grow by design,
/// and have none.
fn line_and_call(Summary { activity, site, caller, .. }: Summary) -> Option<(u32, u64)> {
    // A line that both calls the model and allocates by itself counts as two calls.
    let call = u64::from(caller?) << 1 | u64::from(activity == Activity::Forward);
    matches!(activity, Activity::Forward | Activity::Other).then_some((site?, call))
}

impl<'a> Growth<'a> {
    pub fn new(record: &'a DeviceRecord, stacks: &'a Stacks<'a>) -> Self {
        let mut intervals = FxHashMap::default();
        for (index, event) in
            record.events.iter().enumerate().filter(|(_, event)| event.action == Action::Allocate)
        {
            if let Some(key) = line_and_call(stacks.get(event.stack)) {
                intervals.entry(key).or_insert(Interval { first: index, ..Interval::default() }).last = index;
            }
        }
        intervals.retain(|_, interval| (interval.last - interval.first) * 4 >= record.events.len());
        let (tracker, blocks, just_freed) = Default::default();
        Self { record, stacks, tracker, intervals, blocks, just_freed, in_backward: false }
    }

    pub fn allocate(&mut self, index: usize, &Event { address, size, stack, .. }: &Event) {
        let summary = self.stacks.get(stack);
        self.in_backward = summary.activity == Activity::Backward;
        self.just_freed.clear();
        let Some((line, call)) = line_and_call(summary) else { return };
        let allocation = Allocation { line, call, place: stack.into(), size };
        let tag = match self.intervals.get_mut(&(line, call)) {
            Some(interval) => interval.allocate(index, allocation, &mut self.tracker),
            None => self.tracker.allocate(allocation),
        };
        self.blocks.insert(address, Block { tag, line, size });
    }

    pub fn free(&mut self, event: &Event) {
        let Some(block) = self.blocks.remove(&event.address) else { return };
        self.just_freed.push(block);
        let is_like = |other: &&Block| other.line == block.line && other.size >= block.size / 2;
        let is_collected =
            || self.just_freed.iter().rev().take(LATEST_FREES).filter(is_like).count() >= COLLECTED;
        self.tracker.free(block.tag, block.size, || self.in_backward && !is_collected());
    }

    /// The lines that leak, largest first. Call it at the end of the trace.
    pub fn leaks(&self) -> Vec<Site> {
        let tagged =
            self.intervals.iter().filter_map(|(&(line, _), interval)| Some((line, interval.tag?, interval)));
        let looping = tagged.filter(|(_, tag, _)| self.tracker.is_in_loop(*tag));
        // One tensor that is replaced by a larger one is a leak too, unless the inputs themselves are growing. Then
        // most lines make larger blocks, and some of those are temporaries.
        let mut enlarging =
            looping.clone().filter(|(.., interval)| interval.largest[0] < interval.largest[3]);
        let inputs_grow = enlarging.clone().count() * 2 > looping.clone().count()
            && enlarging
                .any(|(_, tag, interval)| interval.repeats_sizes || !self.tracker.has_grown(tag, false));
        let leaks = looping.filter(|(_, tag, _)| self.tracker.has_grown(*tag, inputs_grow));
        self.sites(leaks.map(|(line, _, interval)| (line, interval.held)))
    }

    /// The lines whose memory is accumulating now, largest first.
    pub fn current(&self) -> Vec<Site> {
        self.outside_layers(self.tracker.current_accumulations())
    }

    /// The most that each line has accumulated so far, largest first. A loop that only loads data is meant to grow,
    /// and so is one that makes a tensor for each parameter.
    pub fn largest(&self) -> Vec<Site> {
        let mut found = self.tracker.largest_accumulations();
        found.retain(|each| !each.is_loading && !each.is_uneven);
        self.outside_layers(found)
    }

    /// A stack does not say which layer is running, so a loop over layers looks like any other. But each layer has
    /// weights of its own, so such a loop cannot have more iterations than there are other blocks.
    fn outside_layers(&self, found: Vec<Accumulation>) -> Vec<Site> {
        let is_layers = |each: &Accumulation| {
            let others = self
                .record
                .live_blocks()
                .filter(|block| self.stacks.get(block.stack).site != Some(each.line));
            each.is_only_loop && others.count() >= each.iterations as usize
        };
        self.sites(found.iter().filter(|each| !is_layers(each)).map(|each| (each.line, each.bytes)))
    }

    fn sites(&self, held: impl Iterator<Item = (u32, u64)>) -> Vec<Site> {
        rank_sites(held.map(|(line, bytes)| (self.stacks.lines[line as usize], None, Bytes(bytes))))
    }
}
