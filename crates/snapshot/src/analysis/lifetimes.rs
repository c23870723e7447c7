//! When each block was freed, and what was there before the trace began.

use rustc_hash::FxHashMap;

use crate::model::{Action, DeviceRecord, Event, State};

/// In place of the index of an event that is not in the trace.
pub const NEVER: u32 = u32::MAX;

/// A block from before the trace: it was already live at the oldest event that was kept.
pub struct EarlierBlock {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub stack: u32,
    pub freed_at: u32,
}

pub struct Lifetimes {
    /// For an allocation, the event that freed it; for a free, the event that allocated it.
    pub partners: Vec<u32>,
    pub earlier_blocks: Vec<EarlierBlock>,
    pub initially_reserved: u64,
}

impl Lifetimes {
    pub fn of(record: &DeviceRecord) -> Self {
        let (mut partners, mut earlier_blocks) = (vec![NEVER; record.events.len()], Vec::new());
        // The latest allocation at each address that the trace has touched, or `NEVER` once it is freed.
        let mut latest = FxHashMap::<u64, u32>::default();
        let (mut growth, mut lowest_growth) = (0i64, 0);
        for (index, event) in (0..).zip(&record.events) {
            match event.action {
                Action::Allocate => {
                    latest.insert(event.address, index);
                }
                Action::Free => match latest.insert(event.address, NEVER).filter(|start| *start != NEVER) {
                    Some(start) => {
                        partners[start as usize] = index;
                        partners[index as usize] = start;
                    }
                    None => {
                        let Event { address, size, stream, .. } = *event;
                        let earlier = EarlierBlock { address, size, stream, stack: 0, freed_at: index };
                        earlier_blocks.push(earlier);
                    }
                },
                Action::Reserve => growth += event.size as i64,
                Action::Release => {
                    growth -= event.size as i64;
                    lowest_growth = lowest_growth.min(growth);
                }
                Action::OutOfMemory | Action::RequestFree | Action::Other => {}
            }
        }
        for segment in &record.segments {
            let live = segment.blocks.iter().filter(|block| block.state != State::Free);
            let untouched = live.filter(|block| !latest.contains_key(&block.address));
            earlier_blocks.extend(untouched.map(|block| EarlierBlock {
                address: block.address,
                size: block.requested,
                stream: segment.stream,
                stack: block.stack,
                freed_at: NEVER,
            }));
        }
        let finally_reserved: u64 = record.segments.iter().map(|segment| segment.size).sum();
        // If the segments are missing, the trace still shows how much there must have been.
        let initially_reserved = (finally_reserved as i64 - growth).max(-lowest_growth) as u64;
        Self { partners, earlier_blocks, initially_reserved }
    }

    pub fn initially_live(&self) -> u64 {
        self.earlier_blocks.iter().map(|earlier| earlier.size).sum()
    }
}
