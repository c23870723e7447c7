//! The allocator at the moment of the snapshot.

use std::{cmp::Reverse, collections::BTreeMap};

use vramscope_report::{Bytes, Fragmentation, Pin, SegmentMap, Share, SnapshotFigures, Span};

use super::stacks::Stacks;
use crate::model::{DEFAULT_POOL, DeviceRecord, Segment, State};

/// A segment is pinned if it is at least this large and its blocks take no more than a tenth of it.
const LARGE_SEGMENT: u64 = 20 << 20;
const MAX_PINS: usize = 10;
const MAPPED_SEGMENTS: usize = 300;
/// On the map, a block is merged with the one before if its segment is more than this many times as large.
const MAP_RESOLUTION: u64 = 200;

fn active(segment: &Segment) -> u64 {
    segment.bytes(|state| state != State::Free)
}

pub fn describe(record: &DeviceRecord, stacks: &Stacks) -> SnapshotFigures {
    let segments = &record.segments;
    let sum = |bytes: &dyn Fn(&Segment) -> u64| Bytes(segments.iter().map(bytes).sum());
    let free = record.blocks().filter(|block| block.state == State::Free);
    let reserved = sum(&|segment| segment.size);
    // An expandable segment can give back its free pages, and an empty one can be given back whole.
    let stuck = segments.iter().filter(|segment| !segment.is_expandable && active(segment) > 0);
    SnapshotFigures {
        segments: segments.len() as u64,
        reserved,
        allocated: sum(&|segment| segment.bytes(|state| state == State::Allocated)),
        largest_free_block: Bytes(free.map(|block| block.size).max().unwrap_or(0)),
        active_ratio: (reserved > Bytes::ZERO).then(|| sum(&active).share_of(reserved)),
        events: record.events.len() as u64,
        fragmentation: Fragmentation {
            unusable: Bytes(stuck.clone().map(|segment| segment.bytes(|state| state == State::Free)).sum()),
            pins: pins(stuck, stacks),
            ..Fragmentation::default()
        },
        streams: shares(segments, |segment| Some(format!("{:#x}", segment.stream))),
        private_pools: shares(segments, |segment| {
            (segment.pool != DEFAULT_POOL).then(|| format!("{:?}", segment.pool))
        }),
        ..SnapshotFigures::default()
    }
}

fn pins<'a>(segments: impl Iterator<Item = &'a Segment>, stacks: &Stacks) -> Vec<Pin> {
    let mut by_line = BTreeMap::new();
    for segment in
        segments.filter(|segment| segment.size >= LARGE_SEGMENT && active(segment) <= segment.size / 10)
    {
        let in_use = segment.blocks.iter().filter(|block| block.state != State::Free);
        let holder = in_use.max_by_key(|block| block.size).and_then(|block| stacks.line(block.stack));
        let pin = by_line.entry(holder).or_insert_with(|| {
            let (file, line) = holder.map(|holder| (holder.file.clone(), holder.line)).unzip();
            Pin { file, line, bytes: Bytes::ZERO, pinned: Bytes::ZERO }
        });
        pin.bytes += Bytes(active(segment));
        pin.pinned += Bytes(segment.size);
    }
    let mut pins: Vec<_> = by_line.into_values().collect();
    pins.sort_by_key(|pin| Reverse(pin.pinned));
    pins.truncate(MAX_PINS);
    pins
}

fn shares(segments: &[Segment], id: impl Fn(&Segment) -> Option<String>) -> Vec<Share> {
    let mut by_id = BTreeMap::<String, Share>::new();
    for (id, segment) in segments.iter().filter_map(|segment| Some((id(segment)?, segment))) {
        let share = by_id.entry(id).or_insert_with_key(|id| Share { id: id.clone(), ..Share::default() });
        share.reserved += Bytes(segment.size);
        share.allocated += Bytes(segment.bytes(|state| state == State::Allocated));
    }
    let mut shares: Vec<_> = by_id.into_values().collect();
    shares.sort_by_key(|share| Reverse(share.reserved));
    shares
}

/// The largest segments, each as spans that are in use or free.
pub fn map(record: &DeviceRecord, stacks: &Stacks) -> Vec<SegmentMap> {
    let mut segments: Vec<_> = record.segments.iter().collect();
    segments.sort_by_key(|segment| Reverse(segment.size));
    let draw = |segment: &Segment| {
        let mut spans = Vec::<Span>::new();
        for block in &segment.blocks {
            let (is_free, finest) = (block.state == State::Free, segment.size / MAP_RESOLUTION);
            let merges =
                |last: &&mut Span| block.size < finest && (last.is_free == is_free || last.bytes.0 < finest);
            if let Some(last) = spans.last_mut().filter(merges) {
                last.bytes += Bytes(block.size);
            } else {
                let holder = stacks.line(block.stack).filter(|_| !is_free).map(ToString::to_string);
                spans.push(Span { bytes: Bytes(block.size), is_free, holder });
            }
        }
        SegmentMap { size: Bytes(segment.size), spans }
    };
    segments.into_iter().take(MAPPED_SEGMENTS).map(draw).collect()
}
