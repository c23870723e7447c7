//! The peak within each range that the program named with `record_function`.

use std::{cmp::Reverse, collections::BTreeMap};

use vramscope_report::{Annotated, Bytes};

use crate::model::{Action, DeviceRecord};

/// Ranges with further names are left out.
const MAX_NAMES: usize = 100;

/// The highest peak first.
pub fn peaks(record: &DeviceRecord, initially_live: u64) -> Vec<Annotated> {
    let began = record.events.first().map_or(0, |event| event.time);
    // Annotations can be older than the oldest event that was kept.
    let mut marks: Vec<_> =
        record.annotations.iter().filter(|mark| began > 0 && mark.time >= began).collect();
    marks.sort_by_key(|mark| mark.time);

    // With each name, how many of its ranges are open.
    let mut by_name = BTreeMap::<&str, (u64, Annotated)>::new();
    let mut events = record.events.iter().peekable();
    let mut live = initially_live;
    for mark in marks {
        let mut highest = live;
        while let Some(event) = events.next_if(|event| event.time < mark.time) {
            match event.action {
                Action::Allocate => live += event.size,
                Action::Free => live = live.saturating_sub(event.size),
                _ => {}
            }
            highest = highest.max(live);
        }
        for (_, ranges) in by_name.values_mut().filter(|(open, _)| *open > 0) {
            ranges.peak_requested = ranges.peak_requested.max(Bytes(highest));
        }
        if mark.is_start && by_name.len() < MAX_NAMES {
            let unseen = || Annotated { name: mark.name.clone(), calls: 0, peak_requested: Bytes::ZERO };
            by_name.entry(&mark.name).or_insert_with(|| (0, unseen()));
        }
        let Some((open, ranges)) = by_name.get_mut(mark.name.as_str()) else { continue };
        if mark.is_start {
            *open += 1;
            ranges.calls += 1;
            ranges.peak_requested = ranges.peak_requested.max(Bytes(live));
        } else {
            *open = open.saturating_sub(1);
        }
    }
    let mut found: Vec<_> = by_name.into_values().map(|(_, ranges)| ranges).collect();
    found.sort_by_key(|each| Reverse(each.peak_requested));
    found
}
