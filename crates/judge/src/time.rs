//! Turns each process's reading of its clock into the run's estimate.

use std::collections::{BTreeMap, HashMap};

use vramscope_protocol::{clock::Reading, journal::Origin};
use vramscope_report::{EstimatedTiming, LineTime, Run};

const MAX_LINES: usize = 10;
const ALWAYS_LEFT_OUT: [&str; 2] = ["loading data", "other work on the CPU"];

/// Ranks wait for each other, so the slowest sets the pace.
pub fn add(run: &mut Run, rank: u32, reading: &Reading, origins: &HashMap<u32, Origin>) {
    if !reading.timeline.is_empty() {
        run.timelines.push((rank, reading.timeline.clone()));
    }
    // A process that trains says more than one that only prepares or evaluates.
    let rank_of = |timing: &EstimatedTiming| (std::cmp::Reverse(timing.of), timing.time.seconds);
    if run.estimated_timing.as_ref().is_some_and(|other| rank_of(other) >= rank_of(&reading.timing)) {
        return;
    }
    let mut timing = EstimatedTiming { lines: slowest_lines(reading, origins), ..reading.timing.clone() };
    timing.left_out.extend(ALWAYS_LEFT_OUT.map(Into::into));
    run.estimated_timing = Some(timing);
}

/// A program's one call of a library's model would be all of the time, so the library's lines are shown.
fn slowest_lines(reading: &Reading, origins: &HashMap<u32, Origin>) -> Vec<LineTime> {
    let mut by_line = BTreeMap::new();
    for (id, seconds) in &reading.origins {
        if let Some(line) = origins.get(id).and_then(Origin::innermost) {
            *by_line.entry(line).or_insert(0.0) += seconds;
        }
    }
    let mut lines: Vec<_> = by_line
        .into_iter()
        .map(|(at, seconds)| LineTime { file: at.file.clone(), line: at.line, seconds })
        .collect();
    lines.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    lines.truncate(MAX_LINES);
    lines
}
