//! The memory events in a Chrome trace from `torch.profiler`.

mod scan;

use std::{cmp::Reverse, collections::BTreeMap, io::Read};

use vramscope_diagnose::{fragmentation, growth::growth_warning};
use vramscope_protocol::growth::Growth;
use vramscope_report::{
    Bytes, Caveat, CaveatKind, Device, Oom, Phase, Run, Source, Statistics, Timeline, Verdict,
};

use crate::{
    MAX_OOMS, MAX_POINTS,
    error::{Error, Result},
};

/// The name of the ranges that `profiler.step()` marks.
const STEP: &str = "ProfilerStep";
/// How many ends of steps must rise to show growth.
const MIN_STEPS: usize = 4;
/// Any program may have this much outside the allocator.
const OVERHEAD: Bytes = Bytes::gib(2);

#[derive(Default)]
struct Trace {
    rank: Option<u32>,
    devices: BTreeMap<u32, Record>,
    capacities: BTreeMap<u32, u64>,
    /// With only the figures that their events have.
    failures: Vec<Oom>,
    /// What the program marked with `record_function`, by name.
    ranges: BTreeMap<String, Vec<Range>>,
    unread_ranges: u64,
    has_host_events: bool,
}

/// The events of one device.
#[derive(Default)]
struct Record {
    changes: Vec<Change>,
    lacks_allocated: bool,
    lacks_reserved: bool,
}

/// An allocation or a free, and the totals after it.
#[derive(Clone, Copy)]
struct Change {
    time: f64,
    /// Negative for a free.
    bytes: i64,
    allocated: u64,
    reserved: u64,
}

/// In microseconds.
struct Range {
    start: f64,
    end: f64,
}

/// Whether the start of a text is that of a Chrome trace.
pub fn is_trace(head: &[u8]) -> bool {
    let head = String::from_utf8_lossy(head);
    match head.trim_start().split_at_checked(1) {
        // In a large job, the list of its ranks comes before the events and can be long.
        Some(("{", rest)) => rest.contains(r#""traceEvents""#) || rest.contains(r#""deviceProperties""#),
        Some(("[", rest)) => rest.trim_start().starts_with('{') && rest.contains(r#""ph""#),
        _ => false,
    }
}

pub fn read(source: impl Read) -> Result<Run> {
    let mut trace = scan::scan(source)?;
    if trace.devices.is_empty() && trace.failures.is_empty() {
        return Err(if trace.has_host_events { Error::HostOnlyTrace } else { Error::TraceWithoutMemory });
    }
    trace.devices.values_mut().for_each(Record::put_in_order);
    trace.ranges.values_mut().for_each(|ranges| ranges.sort_by(|a, b| a.start.total_cmp(&b.start)));
    Ok(trace.run())
}

impl Trace {
    fn run(&self) -> Run {
        let mut run = Run { source: Source::Trace, ..Run::default() };
        for (&index, record) in &self.devices {
            let (rank, capacity) = (self.rank.unwrap_or(0), self.capacity(index));
            run.devices.push(Device { index, rank, capacity, ..record.device() });
        }
        run.ooms = self.failures.iter().take(MAX_OOMS).map(|failure| self.oom(failure)).collect();
        if !run.ooms.is_empty() {
            run.verdict = Verdict::Oom;
        }
        if let Some(fullest) = run.fullest() {
            let record = &self.devices[&fullest.index];
            let growth = self.ranges.get(STEP).and_then(|steps| record.growth(steps));
            let warning = growth_warning(fullest, growth.as_slice(), &[], false);
            run.caveats.extend(warning);
            run.phases = self.phases(record);
        }
        let mut warn = |message: &str| run.caveats.push(Caveat::new(CaveatKind::Unmeasured, message));
        if self.devices.values().any(|record| record.lacks_allocated) {
            warn("The trace has no totals, so the peak may leave out what was allocated before it began.");
        }
        if self.unread_ranges > 0 {
            warn("Some of the trace's named ranges are not valid JSON, and are left out of the phases.");
        }
        warn(
            "A profiler trace covers only the time that was profiled, and does not say which lines hold the \
             memory. A snapshot does: record one with `vramscope run --snapshot`.",
        );
        run
    }

    fn capacity(&self, device: u32) -> Option<Bytes> {
        self.capacities.get(&device).copied().filter(|bytes| *bytes > 0).map(Bytes)
    }

    fn oom(&self, failure: &Oom) -> Oom {
        let capacity = failure.device.and_then(|device| self.capacity(device));
        let oom = Oom { rank: self.rank, capacity, ..failure.clone() };
        // A trace does not say what was free. If the allocator had nearly all of the card, little can have been.
        let left =
            oom.capacity.zip(oom.reserved).map(|(all, reserved)| all.saturating_sub(reserved + OVERHEAD));
        let free = left.filter(|left| Some(*left) < oom.requested);
        Oom { free: None, ..vramscope_diagnose::explain(Oom { free, ..oom }, &[]) }
    }

    /// The highest peak first.
    fn phases(&self, record: &Record) -> Vec<Phase> {
        let with_totals = self.ranges.iter().filter(|_| !record.lacks_reserved);
        let mut phases: Vec<_> = with_totals.map(|(name, ranges)| record.phase(name, ranges)).collect();
        phases.sort_by_key(|phase| Reverse(phase.peak_allocated));
        phases
    }
}

impl Record {
    /// Puts the events of all threads in order, works out the totals if they are missing, and adds the state before
    /// the first event as an event of its own.
    fn put_in_order(&mut self) {
        self.changes.sort_by(|a, b| a.time.total_cmp(&b.time));
        if self.lacks_allocated {
            self.lacks_reserved = true;
            // What was freed and never allocated must have been there at the start.
            let (mut sum, mut lowest) = (0i64, 0);
            for change in &self.changes {
                sum = sum.saturating_add(change.bytes);
                lowest = lowest.min(sum);
            }
            let mut allocated = lowest.unsigned_abs();
            for change in &mut self.changes {
                allocated = allocated.saturating_add_signed(change.bytes);
                change.allocated = allocated;
            }
        }
        let first = self.changes[0];
        let allocated = first.allocated.saturating_add_signed(-first.bytes);
        self.changes.insert(0, Change { time: f64::NEG_INFINITY, bytes: 0, allocated, ..first });
    }

    fn device(&self) -> Device {
        let mut device = Device::default();
        device.detail.timeline = Timeline::new(self.changes.len().div_ceil(MAX_POINTS) as u64);
        for change in &self.changes {
            device.detail.timeline.add(change.allocated, change.reserved);
        }
        let reserved = |bytes: Bytes| (!self.lacks_reserved).then_some(bytes);
        let (peak_allocated, peak_reserved) = peaks(&self.changes);
        // What was reserved before the trace may have been needed then.
        let has_reserved_more = !self.lacks_reserved && peak_reserved.0 > self.changes[0].reserved;
        let last = self.changes[self.changes.len() - 1];
        Device {
            peak_allocated: Some(peak_allocated),
            peak_reserved: reserved(peak_reserved),
            statistics: Some(Statistics {
                allocated: Some(Bytes(last.allocated)),
                reserved: reserved(Bytes(last.reserved)),
                is_fragmented: has_reserved_more && fragmentation::is_serious(peak_allocated, peak_reserved),
                ..Statistics::default()
            }),
            ..device
        }
    }

    /// The index of the event whose totals hold at a time.
    fn at(&self, time: f64) -> usize {
        self.changes.partition_point(|change| change.time <= time).saturating_sub(1)
    }

    /// `ranges` are in the order of their starts.
    fn phase(&self, name: &str, ranges: &[Range]) -> Phase {
        let (mut peak_allocated, mut peak_reserved) = Default::default();
        // Ranges can nest, and no event need be looked at twice.
        let mut seen = 0;
        for range in ranges {
            let end = seen.max(self.at(range.end) + 1);
            let (allocated, reserved) = peaks(&self.changes[self.at(range.start).clamp(seen, end)..end]);
            (peak_allocated, peak_reserved) = (allocated.max(peak_allocated), reserved.max(peak_reserved));
            seen = end;
        }
        Phase { name: name.into(), calls: ranges.len() as u64, peak_allocated, peak_reserved }
    }

    /// What was gained over the steps, if each ended with more than the one before.
    fn growth(&self, steps: &[Range]) -> Option<Growth> {
        let ends: Vec<_> = steps.iter().map(|step| self.changes[self.at(step.end)].allocated).collect();
        let rises = ends.len() >= MIN_STEPS && ends.is_sorted_by(|earlier, later| earlier < later);
        rises.then(|| Growth { line: 0, bytes: ends[ends.len() - 1] - ends[0], steps: ends.len() as u32 - 1 })
    }
}

/// The allocated and the reserved peak.
fn peaks(changes: &[Change]) -> (Bytes, Bytes) {
    let highest = |total: fn(&Change) -> u64| Bytes(changes.iter().map(total).max().unwrap_or(0));
    (highest(|change| change.allocated), highest(|change| change.reserved))
}
