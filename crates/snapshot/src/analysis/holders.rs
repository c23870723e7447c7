//! Who holds the memory at one moment: by line, by purpose, and as a tree of calls.

use std::collections::BTreeMap;

use vramscope_report::{Bytes, Flame, OtherParts, Owner, Site, Split};

use super::{
    lifetimes::{Lifetimes, NEVER},
    purposes::{Activity, Stacks},
};
use crate::{
    Snapshot,
    model::{Action, DeviceRecord, Frame, State},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Parameters,
    Gradients,
    Optimizer,
    OptimizerTemporaries,
    Activations,
    KvCache,
    Other,
}

impl Purpose {
    /// `outlasts` says whether the block was still live when the program moved on to something else.
    fn of(activity: Activity, outlasts: bool) -> Self {
        match activity {
            Activity::Loading => Self::Parameters,
            Activity::Backward if outlasts => Self::Gradients,
            Activity::Forward | Activity::Backward => Self::Activations,
            Activity::Caching => Self::KvCache,
            Activity::Stepping if outlasts => Self::Optimizer,
            Activity::Stepping => Self::OptimizerTemporaries,
            Activity::Other => Self::Other,
        }
    }

    /// A block from before the trace. With no stack, nothing is known of it.
    fn of_elder(stack: u32, stacks: &Stacks) -> Self {
        if stack == 0 { Self::Other } else { Self::of(stacks.get(stack).activity, true) }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::Gradients => "gradients",
            Self::Optimizer => "optimizer state",
            Self::OptimizerTemporaries => "optimizer temporaries",
            Self::Activations => "activations",
            Self::KvCache => "KV cache",
            Self::Other => "other",
        }
    }
}

/// Bytes by purpose and stack.
#[derive(Default)]
pub struct Holders(BTreeMap<(Purpose, u32), Bytes>);

impl Holders {
    pub fn at_end(record: &DeviceRecord, stacks: &Stacks) -> Self {
        let mut holders = Self::default();
        for block in
            record.segments.iter().flat_map(|segment| &segment.blocks).filter(|b| b.state != State::Free)
        {
            holders.add(Purpose::of_elder(block.stack, stacks), block.stack, block.size);
        }
        holders
    }

    /// Just after an event, or with `None` before the first.
    pub fn at(event: Option<usize>, record: &DeviceRecord, lifetimes: &Lifetimes, stacks: &Stacks) -> Self {
        let (mut holders, end) = (Self::default(), event.map_or(0, |event| event + 1));
        for elder in lifetimes.elders.iter().filter(|elder| elder.freed_at as usize >= end) {
            holders.add(Purpose::of_elder(elder.stack, stacks), elder.stack, elder.size);
        }
        let allocations =
            || record.events.iter().enumerate().filter(|(_, event)| event.action == Action::Allocate);
        let has_stacks = allocations().any(|(_, event)| event.stack != 0);
        // Going backwards: the activity of the next allocation, and where a different one begins.
        let (mut next, mut change) = ((Activity::Other, NEVER), NEVER);
        for (index, event) in allocations().rev() {
            let activity = if has_stacks { stacks.get(event.stack).activity } else { Activity::Other };
            if activity != next.0 {
                change = next.1;
            }
            next = (activity, index as u32);
            let freed_at = lifetimes.partners[index];
            if index < end && freed_at as usize >= end {
                holders.add(Purpose::of(activity, freed_at >= change), event.stack, event.size);
            }
        }
        holders
    }

    fn add(&mut self, purpose: Purpose, stack: u32, size: u64) {
        *self.0.entry((purpose, stack)).or_default() += Bytes(size);
    }

    fn total(&self, wanted: impl Fn(Purpose, u32) -> bool) -> Bytes {
        self.0.iter().filter(|((purpose, stack), _)| wanted(*purpose, *stack)).map(|(_, bytes)| *bytes).sum()
    }

    pub fn have_stacks(&self) -> bool {
        self.0.keys().any(|(_, stack)| *stack != 0)
    }

    pub fn share_without_stacks(&self) -> f64 {
        self.total(|purpose, stack| stack == 0 && purpose == Purpose::Other).share_of(self.total(|_, _| true))
    }

    pub fn split(&self, peak: Bytes) -> (Split, OtherParts) {
        let of = |wanted| self.total(|purpose, _| purpose == wanted);
        let named = [
            Purpose::Parameters,
            Purpose::Gradients,
            Purpose::Optimizer,
            Purpose::Activations,
            Purpose::KvCache,
        ];
        let optimizer_temporaries = of(Purpose::OptimizerTemporaries);
        (Split::of(peak, named.map(of)), OtherParts { optimizer_temporaries, ..OtherParts::default() })
    }

    pub fn sites(&self, stacks: &Stacks) -> Vec<Site> {
        let line = |index: Option<u32>| index.map(|index| stacks.lines[index as usize]);
        Site::rank(self.0.iter().filter_map(|(&(_, stack), &bytes)| {
            Some((stacks.line(stack)?, line(stacks.get(stack).within), bytes))
        }))
    }

    pub fn flame(&self, snapshot: &Snapshot) -> Flame {
        let mut flame = Flame::default();
        for (&(purpose, stack), &bytes) in &self.0 {
            let shown = snapshot.stack(stack).rev().filter(|frame| is_worth_showing(frame));
            let calls = shown.map(|frame| format!("{} ({})", frame.function, frame.place));
            flame.add([purpose.name().into()].into_iter().chain(calls), bytes);
        }
        flame
    }
}

/// A library's decorators would take up most of a flame graph.
fn is_worth_showing(frame: &Frame) -> bool {
    let is_decorator =
        ["wrap", "decorat", "new_f", "inner", "__call__"].iter().any(|part| frame.function.contains(part));
    frame.owner == Owner::User || (frame.owner == Owner::Library && !is_decorator)
}
