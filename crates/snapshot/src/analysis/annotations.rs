//! The peak within each range that the program named with `record_function`.

use std::collections::BTreeMap;

use vramscope_report::{Annotated, Bytes};

use crate::model::{Action, DeviceRecord};

/// Ranges with further names are left out.
const MAX_NAMES: usize = 100;

pub fn peaks(record: &DeviceRecord, initially_live: u64) -> Vec<Annotated> {
    let mut marks: Vec<_> = record.annotations.iter().collect();
    marks.sort_by_key(|mark| mark.time);
    // For each name: how many of its ranges are open, how many there were, and their peak.
    let mut ranges = BTreeMap::<&str, (u64, u64, u64)>::new();
    let (mut events, mut live) = (record.events.iter().peekable(), initially_live);
    let began = record.events.first().map_or(0, |event| event.time);
    // Annotations can be older than the oldest event that was kept.
    for mark in marks.into_iter().filter(|mark| began > 0 && mark.time >= began) {
        let mut highest = live;
        while let Some(event) = events.next_if(|event| event.time < mark.time) {
            match event.action {
                Action::Allocate => live += event.size,
                Action::Free => live = live.saturating_sub(event.size),
                _ => {}
            }
            highest = highest.max(live);
        }
        ranges.values_mut().filter(|(open, ..)| *open > 0).for_each(|(.., peak)| *peak = highest.max(*peak));
        if mark.is_start && ranges.len() < MAX_NAMES {
            ranges.entry(&mark.name).or_default();
        }
        match ranges.get_mut(mark.name.as_str()) {
            Some((open, calls, peak)) if mark.is_start => {
                (*open, *calls, *peak) = (*open + 1, *calls + 1, live.max(*peak))
            }
            Some((open, ..)) => *open = open.saturating_sub(1),
            None => {}
        }
    }
    let annotated = |(name, (_, calls, peak)): (&str, _)| Annotated {
        name: name.into(),
        calls,
        peak_requested: Bytes(peak),
    };
    let mut found: Vec<_> = ranges.into_iter().map(annotated).collect();
    found.sort_by_key(|each| std::cmp::Reverse(each.peak_requested));
    found
}
