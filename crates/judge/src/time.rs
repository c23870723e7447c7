//! Turns each process's reading of its clock into the run's estimate.

use std::collections::{BTreeMap, HashMap};

use vramscope_protocol::{
    clock::{Meeting, Moment, Reading},
    journal::Origin,
};
use vramscope_report::{Estimate, EstimatedTiming, LineTime, Run, Stage};

use crate::pipeline;

const MAX_LINES: usize = 10;
const ALWAYS_LEFT_OUT: [&str; 2] = ["loading data", "other work on the CPU"];

/// The readings of a run's processes.
#[derive(Default)]
pub struct Clocks(Vec<(u32, EstimatedTiming, Vec<Meeting>)>);

impl Clocks {
    pub fn add(&mut self, run: &mut Run, rank: u32, reading: &Reading, origins: &HashMap<u32, Origin>) {
        if !reading.timeline.is_empty() {
            run.timelines.push((rank, reading.timeline.clone()));
        }
        let timing = EstimatedTiming { lines: slowest_lines(reading, origins), ..reading.timing.clone() };
        self.0.push((rank, timing, reading.meetings.clone()));
    }

    /// Ranks wait for each other, so the busiest sets the pace.
    pub fn estimate(mut self) -> Option<EstimatedTiming> {
        // A process that trains says more than one that only prepares or evaluates.
        self.0
            .sort_by(|(_, a, _), (_, b, _)| a.of.cmp(&b.of).then(b.time.seconds.total_cmp(&a.time.seconds)));
        let (_, mut timing, meetings) = self.0.first()?.clone();
        if !meetings.is_empty() {
            self.0.retain(|(_, _, meetings)| !meetings.is_empty());
            self.add_waits(&mut timing);
        }
        timing.left_out.extend(ALWAYS_LEFT_OUT.map(Into::into));
        Some(timing)
    }

    fn add_waits(&self, timing: &mut EstimatedTiming) {
        let waits = pipeline::waits(&Vec::from_iter(self.0.iter().map(|(.., meetings)| &meetings[..])));
        if !waits.is_whole {
            timing.left_out.push("waiting for other stages".into());
            timing.at_least = true;
        }
        let ([likely, low, high, graph], time) = (waits.idle[0], timing.time);
        let seconds = time.seconds + likely;
        timing.time =
            Estimate { seconds, low: seconds.min(time.low + low), high: seconds.max(time.high + high) };
        timing.cuda_graph_seconds = seconds.min(timing.cuda_graph_seconds + graph);
        timing.peak_flops_share *= time.seconds / seconds;
        let stage = |(&(rank, ..), idle): (&(u32, _, _), &Moment)| Stage { rank, idle_seconds: idle[0] };
        if waits.is_whole {
            timing.stages = self.0.iter().zip(&waits.idle).map(stage).collect();
        }
    }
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
