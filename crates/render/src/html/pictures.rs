//! The pictures that are made of boxes, and need no script.

use std::{cmp::Reverse, collections::BTreeSet};

use itertools::Itertools;
use minijinja::{Value, context};
use vramscope_report::{Bytes, Device, Flame, Report, Run};

use crate::grid;

/// A thinner box could not be seen.
const THINNEST: f64 = 0.002;

/// The boxes of a flame graph, each with its place as shares of the whole width.
pub fn flame(root: &Flame) -> Vec<Value> {
    let mut boxes = Vec::new();
    let mut waiting = vec![(root, Bytes::ZERO, 0, None)];
    while let Some((node, mut start, depth, purpose)) = waiting.pop() {
        let visible = node.children.iter().filter(|(_, child)| child.bytes.share_of(root.bytes) >= THINNEST);
        for (name, child) in visible.sorted_by_key(|(_, child)| Reverse(child.bytes)) {
            let (purpose, size) = (purpose.unwrap_or(name), child.bytes.to_string());
            let (left, width) = (start.share_of(root.bytes), child.bytes.share_of(root.bytes));
            let (lead, place) = label(name);
            boxes.push(context! { name, lead, place, size, depth, left, width, purpose });
            waiting.push((child, start, depth + 1, Some(purpose)));
            start += child.bytes;
        }
    }
    boxes
}

/// Splits `function (folder/file:line)` into what may be cut from a narrow box, and the file and line, which stay.
fn label(name: &str) -> (String, &str) {
    let (function, path) =
        name.strip_suffix(')').and_then(|call| call.split_once(" (")).unwrap_or(("", name));
    let (folder, place) = path.split_at(path.rfind(['/', '\\']).map_or(0, |slash| slash + 1));
    let gap = if function.is_empty() { "" } else { " " };
    (format!("{function}{gap}{folder}"), place)
}

/// The segments to scale, to be laid in rows.
pub fn segments(device: &Device) -> Vec<Value> {
    const ROWS: f64 = 8.0;
    let segments = &device.detail.segments;
    let total: Bytes = segments.iter().map(|segment| segment.size).sum();
    let largest = segments.first().map_or(0.0, |segment| segment.size.share_of(total));
    let scale = ROWS.min(1.0 / largest);
    let draw = |segment: &vramscope_report::SegmentMap| {
        let spans = segment.spans.iter().map(|span| {
            let what = if span.is_free { "free" } else { span.holder.as_deref().unwrap_or("in use") };
            let title = format!("{}, {what}, in a segment of {}", span.bytes, segment.size);
            context! { title, free => span.is_free, width => span.bytes.share_of(segment.size) }
        });
        context! { width => scale * segment.size.share_of(total), spans => spans.collect::<Vec<_>>() }
    };
    segments.iter().map(draw).collect()
}

/// The verdicts, with a column for each length, and a row for each card and each of the other sizes.
pub fn fit_grid(report: &Report) -> Value {
    let row_of =
        |run: &Run| Run { gpu: run.gpu.clone(), batch: run.batch, media: run.media, ..Run::default() }.cell();
    let mut runs: Vec<_> = report.runs.iter().collect();
    runs.sort_by_key(|run| (run.gpu.as_ref().map(|gpu| (gpu.capacity, gpu.id.clone())), run.batch));
    let lengths: BTreeSet<_> = runs.iter().map(|run| run.length).collect();
    let row = |runs: &[&Run]| {
        let cell = |length: &Option<u64>| {
            let run = runs.iter().find(|run| run.length == *length)?;
            let taken = grid::finished(run).and_then(|device| device.peak_reserved).or(run.peak_resident());
            let size = taken
                .map(|size| size.to_string())
                .or(run.needed_at_least.map(|size| format!("needs {size}")));
            Some(context! { verdict => run.verdict.name(), size })
        };
        context! { name => row_of(runs[0]), cells => lengths.iter().map(cell).collect::<Vec<_>>() }
    };
    let rows: Vec<_> = runs.chunk_by(|one, other| row_of(one) == row_of(other)).map(row).collect();
    context! { lengths, rows }
}
