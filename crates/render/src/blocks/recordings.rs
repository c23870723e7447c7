//! What only PyTorch's recordings show: snapshots, summaries and profiler traces.

use itertools::Itertools;
use vramscope_diagnose::fragmentation::is_fragmented;
use vramscope_report::{
    Bytes, Device, Pin, Report, Run, Share, SnapshotFigures, Source, Statistics, Verdict,
};

use super::{Block, is_worst};
use crate::{
    table::{Table, row},
    text::known,
};

const ROWS: usize = 6;
const PARTLY_USED: &str = "in segments that are partly in use";

/// A row for each of several recordings.
pub fn overview(report: &Report) -> Table {
    let runs: Vec<_> = report.runs.iter().filter(|run| run.source.is_recording()).collect();
    let row = |run: &&Run| {
        let device = run.fullest();
        let found = device.and_then(|device| device.snapshot.as_ref());
        let remarks = [
            is_worst(report, run).then_some("worst"),
            (run.verdict == Verdict::Oom).then_some("ran out"),
            found.is_some_and(|found| !found.leaks.is_empty()).then_some("leaks"),
            device.is_some_and(is_fragmented).then_some("fragmented"),
        ];
        vec![
            run.file.clone().unwrap_or_default(),
            known(device.and_then(|device| device.peak_allocated.or_else(|| found?.peak_requested))),
            known(device.and_then(|device| device.peak_reserved)),
            known(device.and_then(Device::allocated_at_end)),
            remarks.iter().flatten().join(", "),
        ]
    };
    let are_snapshots = runs.iter().all(|run| run.source == Source::Snapshot);
    let peak = if are_snapshots { "peak requested" } else { "peak allocated" };
    let head = ["file", peak, "peak reserved", "at the end", ""];
    Table::new("", "lrrrl", &head, runs.iter().filter(|_| runs.len() > 1).map(row))
}

pub fn snapshot(found: &SnapshotFigures) -> [Table; 5] {
    let active = found.active_ratio.map(|ratio| format!(", {:.0}% active", 100.0 * ratio));
    let segments = format!("in {} segments{}", found.segments, active.unwrap_or_default());
    let end = [
        ("allocated", Some(found.allocated), ""),
        ("reserved", Some(found.reserved), &segments),
        ("largest free block", Some(found.largest_free_block), ""),
        ("free but stuck", Some(found.fragmentation.unusable), PARTLY_USED),
    ];
    let pins = found.fragmentation.pins.iter().take(ROWS).map(|Pin { file, line, bytes, pinned }| {
        let place = file.as_ref().zip(*line).map(|(file, line)| format!("{file}:{line}"));
        row![pinned, format!("by {bytes}"), place.unwrap_or("no stack".into())]
    });
    let shares = |name, shares: &[Share]| {
        let rows = shares.iter().take(ROWS).map(|share| row![share.id, share.reserved, share.allocated]);
        Table::new("", "lrr", &[name, "reserved", "allocated"], rows)
    };
    let ranges =
        found.annotations.iter().take(ROWS).map(|each| row![each.name, each.calls, each.peak_requested]);
    [
        Table::of_figures("At the end", end),
        Table::new("Segments pinned by small blocks", "rll", &[], pins),
        shares("stream", if found.streams.len() > 1 { &found.streams } else { &[] }),
        shares("private pool", &found.private_pools),
        Table::new("", "lrr", &["annotation", "calls", "peak requested"], ranges),
    ]
}

pub fn counters(Statistics { allocated, reserved, non_releasable, ooms, retries, .. }: Statistics) -> Table {
    let size = |bytes: Option<Bytes>| bytes.map(|bytes| bytes.to_string());
    let times = |count: Option<u64>| count.filter(|count| *count > 0).map(|count| count.to_string());
    let rows = [
        ("allocated", size(allocated), ""),
        ("reserved", size(reserved), ""),
        ("free but stuck", size(non_releasable), PARTLY_USED),
        ("out-of-memory errors", times(ooms), "the program may have caught them"),
        ("retries", times(retries), "the allocator had to empty its cache, which is slow"),
    ];
    Table::of_figures("At the end", rows)
}

/// What counters cannot say about running out, and how to find it.
pub fn advice(run: &Run) -> Option<Block> {
    let text = "The counters do not say which request failed, or what else was on the card. The error's own message \
                does: give `vramscope explain` the whole log.";
    (run.verdict == Verdict::Oom && run.source == Source::Statistics).then(|| Block::Paragraph(text.into()))
}
