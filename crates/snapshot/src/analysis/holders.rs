//! Who holds the memory at one moment: by line, by category, and as a tree of calls.

use std::collections::BTreeMap;

use vramscope_diagnose::{Owner, rank_sites};
use vramscope_report::{Bytes, Category, Flame, Site};

use super::{
    lifetimes::{Lifetimes, NEVER},
    stacks::{Activity, Stacks},
};
use crate::{
    Snapshot,
    model::{Action, DeviceRecord, Frame},
};

/// Bytes by category and stack.
#[derive(Default)]
pub struct Holders(BTreeMap<(Category, u32), Bytes>);

impl Holders {
    pub fn at_end(record: &DeviceRecord, stacks: &Stacks) -> Self {
        let mut holders = Self::default();
        for block in record.live_blocks() {
            holders.add(category_by_stack(block.stack, stacks), block.stack, block.size);
        }
        holders
    }

    /// Just after an event, or with `None` before the first.
    pub fn at(event: Option<usize>, record: &DeviceRecord, lifetimes: &Lifetimes, stacks: &Stacks) -> Self {
        let (mut holders, end) = (Self::default(), event.map_or(0, |event| event + 1));
        for earlier in lifetimes.earlier_blocks.iter().filter(|earlier| earlier.freed_at as usize >= end) {
            holders.add(category_by_stack(earlier.stack, stacks), earlier.stack, earlier.size);
        }
        let allocations =
            || record.events.iter().enumerate().filter(|(_, event)| event.action == Action::Allocate);
        let has_stacks = allocations().any(|(_, event)| event.stack != 0);
        // Going backwards, keep the next allocation, and the first one after this that has another activity.
        let (mut next_activity, mut next_index) = (Activity::Other, NEVER);
        let mut activity_ends = NEVER;
        for (index, event) in allocations().rev() {
            let activity = if has_stacks { stacks.get(event.stack).activity } else { Activity::Other };
            if activity != next_activity {
                activity_ends = next_index;
            }
            (next_activity, next_index) = (activity, index as u32);
            let freed_at = lifetimes.partners[index];
            if index < end && freed_at as usize >= end {
                holders.add(category(activity, freed_at >= activity_ends), event.stack, event.size);
            }
        }
        holders
    }

    fn add(&mut self, category: Category, stack: u32, size: u64) {
        *self.0.entry((category, stack)).or_default() += Bytes(size);
    }

    fn total(&self, wanted: impl Fn(Category, u32) -> bool) -> Bytes {
        self.0.iter().filter(|(key, _)| wanted(key.0, key.1)).map(|(_, bytes)| *bytes).sum()
    }

    pub fn have_stacks(&self) -> bool {
        self.0.keys().any(|(_, stack)| *stack != 0)
    }

    pub fn share_without_stacks(&self) -> f64 {
        self.total(|category, stack| stack == 0 && category == Category::Other)
            .share_of(self.total(|_, _| true))
    }

    pub fn held_by(&self, wanted: Category) -> Bytes {
        self.total(|category, _| category == wanted)
    }

    pub fn sites(&self, stacks: &Stacks) -> Vec<Site> {
        let line = |index: Option<u32>| index.map(|index| stacks.lines[index as usize]);
        rank_sites(self.0.iter().filter_map(|(&(_, stack), &bytes)| {
            Some((stacks.line(stack)?, line(stacks.get(stack).within), bytes))
        }))
    }

    pub fn flame(&self, snapshot: &Snapshot) -> Flame {
        let mut flame = Flame::default();
        for (&(category, stack), &bytes) in &self.0 {
            let shown = snapshot.stack(stack).rev().filter(|frame| is_worth_showing(frame));
            let calls = shown.map(|frame| format!("{} ({})", frame.function, frame.place));
            flame.add([category.name().into()].into_iter().chain(calls), bytes);
        }
        flame
    }
}

/// `outlasts` says whether the block was still live when the program moved on to another activity.
fn category(activity: Activity, outlasts: bool) -> Category {
    match activity {
        Activity::Loading => Category::Parameters,
        Activity::Backward if outlasts => Category::Gradients,
        Activity::Forward | Activity::Backward => Category::Activations,
        Activity::Caching => Category::KvCache,
        Activity::Stepping if outlasts => Category::Optimizer,
        Activity::Stepping => Category::OptimizerTemporaries,
        Activity::Other => Category::Other,
    }
}

/// The category of a block whose allocation is not in the trace. With no stack, nothing is known of it.
fn category_by_stack(stack: u32, stacks: &Stacks) -> Category {
    if stack == 0 { Category::Other } else { category(stacks.get(stack).activity, true) }
}

/// A library's decorators would take up most of a flame graph.
fn is_worth_showing(frame: &Frame) -> bool {
    let is_decorator =
        ["wrap", "decorat", "new_f", "inner", "__call__"].iter().any(|part| frame.function.contains(part));
    frame.owner == Owner::User || (frame.owner == Owner::Library && !is_decorator)
}
