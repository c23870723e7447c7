//! A trace as a script of requests, to put to another allocator.

use vramscope_report::Bytes;

use crate::{
    Snapshot,
    analysis::Lifetimes,
    model::{Action, DEFAULT_POOL},
};

/// A block is numbered by the order of its `Allocate` in the script.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Allocate { size: u64, stream: u64 },
    Free { block: u64 },
    EmptyCache,
}

pub struct Script {
    pub device: u32,
    pub steps: Vec<Step>,
    /// The bytes that were live before the trace. Where the allocator had put them is not known.
    pub from_before_recording: Bytes,
    /// What the allocator could have had at the last out-of-memory event, if there was one.
    pub room: Option<Bytes>,
    pub has_private_pools: bool,
}

impl Snapshot {
    /// The script of the device that has the longest trace; `None` if none has one.
    pub fn replay_script(&self) -> Option<Script> {
        let record = self
            .devices
            .iter()
            .filter(|record| record.has_trace())
            .max_by_key(|record| record.events.len())?;
        let mut lifetimes = Lifetimes::of(record);
        let mut script = Script {
            device: record.index,
            steps: Vec::new(),
            from_before_recording: Bytes(lifetimes.initially_live()),
            room: None,
            has_private_pools: record.segments.iter().any(|segment| segment.pool != DEFAULT_POOL),
        };
        // The block that each event frees.
        let (mut freed_by, mut blocks) = (vec![None; record.events.len()], 0..);
        let mut allocate = |steps: &mut Vec<Step>, size, stream| {
            steps.push(Step::Allocate { size, stream });
            blocks.next()
        };
        lifetimes.earlier_blocks.sort_by_key(|earlier| std::cmp::Reverse(earlier.address));
        for earlier in &lifetimes.earlier_blocks {
            let block = allocate(&mut script.steps, earlier.size, earlier.stream);
            if let Some(slot) = freed_by.get_mut(earlier.freed_at as usize) {
                *slot = block;
            }
        }
        let mut reserved = lifetimes.initially_reserved;
        for (index, event) in record.events.iter().enumerate() {
            match event.action {
                Action::Allocate => {
                    let block = allocate(&mut script.steps, event.size, event.stream);
                    if let Some(slot) = freed_by.get_mut(lifetimes.partners[index] as usize) {
                        *slot = block;
                    }
                }
                Action::Free => script.steps.extend(freed_by[index].map(|block| Step::Free { block })),
                Action::Reserve => reserved += event.size,
                Action::Release => {
                    reserved = reserved.saturating_sub(event.size);
                    // The allocator made the other releases by itself, when it was short of memory.
                    let was_asked =
                        self.stack(event.stack).take(64).any(|frame| frame.function == "empty_cache");
                    if was_asked && script.steps.last() != Some(&Step::EmptyCache) {
                        script.steps.push(Step::EmptyCache);
                    }
                }
                Action::OutOfMemory => {
                    script.room = Some(Bytes(reserved + event.address));
                    let block = allocate(&mut script.steps, event.size, event.stream);
                    script.steps.extend(block.map(|block| Step::Free { block }));
                }
                Action::RequestFree | Action::Other => {}
            }
        }
        Some(script)
    }
}
