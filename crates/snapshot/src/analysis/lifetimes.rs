//! When each block was freed, and what was there before the trace began.

use rustc_hash::FxHashMap;

use crate::model::{Action, DeviceRecord, State};

/// In place of an event's index.
pub const NEVER: u32 = u32::MAX;

/// A block that was live when recording began, or when the oldest event that was kept happened.
pub struct Elder {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub stack: u32,
    pub freed_at: u32,
}

pub struct Lifetimes {
    /// For an allocation, the event that freed it; for a free, the event that allocated it.
    pub partners: Vec<u32>,
    pub elders: Vec<Elder>,
    pub initially_reserved: u64,
}

impl Lifetimes {
    pub fn of(record: &DeviceRecord) -> Self {
        let (mut partners, mut elders) = (vec![NEVER; record.events.len()], Vec::new());
        // The latest allocation at each address that the trace has touched, or `NEVER` once it is freed.
        let mut latest = FxHashMap::<u64, u32>::default();
        let (mut growth, mut lowest_growth) = (0i64, 0);
        for (index, event) in (0..).zip(&record.events) {
            match event.action {
                Action::Allocate => _ = latest.insert(event.address, index),
                Action::Free => match latest.insert(event.address, NEVER).filter(|start| *start != NEVER) {
                    Some(start) => (partners[start as usize], partners[index as usize]) = (index, start),
                    None => {
                        let (address, size, stream) = (event.address, event.size, event.stream);
                        elders.push(Elder { address, size, stream, stack: 0, freed_at: index });
                    }
                },
                Action::Reserve => growth += event.size as i64,
                Action::Release => {
                    growth -= event.size as i64;
                    lowest_growth = lowest_growth.min(growth);
                }
                Action::OutOfMemory | Action::Other => {}
            }
        }
        for segment in &record.segments {
            let untouched =
                segment.blocks.iter().filter(|b| b.state != State::Free && !latest.contains_key(&b.address));
            elders.extend(untouched.map(|block| Elder {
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
        Self { partners, elders, initially_reserved }
    }

    pub fn initially_live(&self) -> u64 {
        self.elders.iter().map(|elder| elder.size).sum()
    }
}
