//! What a snapshot shows: its final state, the peak and who held it, fragmentation and leaks.

mod annotations;
mod growth;
mod holders;
mod lifetimes;
mod stacks;
mod state;

use vramscope_diagnose::{fragmentation, growth::accumulation_warning};
use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Oom, Run, Source, Timeline, Verdict};

pub use self::lifetimes::Lifetimes;
use self::{growth::Growth, holders::Holders, stacks::Stacks};
use crate::{
    MAX_OOMS, MAX_POINTS, Snapshot,
    model::{Action, DeviceRecord},
};

const NO_HISTORY: &str = "The snapshot has no history, so it has no peak, and the lines are those at its end. Call \
                          torch.cuda.memory._record_memory_history() at the start of the program.";
const NO_FREES: &str = "The snapshot's history has no frees, so it shows no peak and no leaks, and the lines are those \
                        at its end. Record it without \"free_completed\" in skip_actions.";

impl Snapshot {
    pub fn analyse(&self) -> Run {
        let mut run = Run { source: Source::Snapshot, ..Run::default() };
        let stacks = Stacks::new(self);
        for record in &self.devices {
            let device = self.device(record, &stacks, &mut run);
            run.devices.push(device);
        }
        if !run.ooms.is_empty() {
            run.verdict = Verdict::Oom;
        }
        run
    }

    fn device(&self, record: &DeviceRecord, stacks: &Stacks, run: &mut Run) -> Device {
        let mut device = Device { index: record.index, ..Device::default() };
        let mut figures = state::describe(record, stacks);
        let at_end = Holders::at_end(record, stacks);
        device.detail.end_sites = at_end.sites(stacks);
        device.detail.segments = state::map(record, stacks);
        figures.end_sites = device.detail.end_sites.iter().take(Device::MAX_SITES).cloned().collect();

        let (has_trace, lifetimes) = (record.has_trace(), Lifetimes::of(record));
        let mut growth = Growth::new(record, stacks);
        let peaks = self.walk_trace(record, &lifetimes, stacks, &mut growth, run);
        let holders = if has_trace {
            figures.peak_requested = Some(peaks.requested);
            device.peak_reserved = Some(peaks.reserved);
            figures.from_before_recording = Some(Bytes(lifetimes.initially_live()));
            figures.leaks = growth.leaks();
            figures.annotations = annotations::peaks(record, lifetimes.initially_live());
            figures.fragmentation.reserved_beyond_peak = Some(peaks.reserved.saturating_sub(peaks.requested));
            device.detail.timeline = peaks.timeline;
            device.detail.accumulated = growth.largest();
            let holders = Holders::at(peaks.event, record, &lifetimes, stacks);
            if holders.have_stacks() {
                device.split_peak(peaks.requested, |category| holders.held_by(category));
            }
            holders
        } else {
            device.peak_reserved = record.lacks_frees.then_some(peaks.reserved);
            add_caveat(run, CaveatKind::Unmeasured, if record.lacks_frees { NO_FREES } else { NO_HISTORY });
            at_end
        };
        if device.at_peak.is_some() {
            let message = "What each block was for is inferred from its stack and its lifetime.";
            add_caveat(run, CaveatKind::Estimated, message);
        }
        if has_trace && holders.share_without_stacks() > 0.1 {
            let message = "Much of the peak has no stack. It was allocated before recording began, or in a backward \
                           pass, or stacks were not recorded.";
            add_caveat(run, CaveatKind::Unmeasured, message);
        }
        figures.fragmentation.is_serious = match has_trace {
            true => fragmentation::is_serious(peaks.requested, peaks.reserved),
            false => fragmentation::is_serious(
                figures.reserved.saturating_sub(figures.fragmentation.unusable),
                figures.reserved,
            ),
        };
        device.detail.sites = holders.sites(stacks);
        device.detail.flame = holders.flame(self);
        device.top_sites = device.detail.sites.iter().take(Device::MAX_SITES).cloned().collect();
        device.snapshot = Some(figures);
        add_cycles(&mut device, run);
        device
    }

    /// Goes through the trace, and notes each out-of-memory event with the state that it met.
    fn walk_trace(
        &self,
        record: &DeviceRecord,
        lifetimes: &Lifetimes,
        stacks: &Stacks,
        growth: &mut Growth,
        run: &mut Run,
    ) -> Peaks {
        let (mut live, mut reserved) = (lifetimes.initially_live(), lifetimes.initially_reserved);
        let mut peaks = Peaks {
            requested: Bytes(live),
            event: None,
            reserved: Bytes(reserved),
            timeline: Timeline::new(record.events.len().div_ceil(MAX_POINTS) as u64),
        };
        for (index, event) in record.events.iter().enumerate() {
            match event.action {
                Action::Allocate => {
                    growth.allocate(index, event);
                    live += event.size;
                }
                Action::Free => {
                    growth.free(event);
                    live = live.saturating_sub(event.size);
                }
                Action::Reserve => reserved += event.size,
                Action::Release => reserved = reserved.saturating_sub(event.size),
                Action::OutOfMemory if run.ooms.len() < MAX_OOMS => {
                    let (file, line) =
                        stacks.line(event.stack).map(|line| (line.file.clone(), line.line)).unzip();
                    let [requested, allocated, reserved, free] =
                        [event.size, live, reserved, event.address].map(|size| Some(Bytes(size)));
                    let oom = Oom {
                        device: Some(record.index),
                        requested,
                        allocated: allocated.filter(|_| !record.lacks_frees),
                        reserved,
                        free,
                        file,
                        line,
                        ..Oom::default()
                    };
                    run.ooms.push(self.explain(oom, growth));
                }
                Action::OutOfMemory | Action::RequestFree | Action::Other => {}
            }
            if live > peaks.requested.0 {
                (peaks.requested, peaks.event) = (Bytes(live), Some(index));
            }
            peaks.reserved = peaks.reserved.max(Bytes(reserved));
            peaks.timeline.add(live, reserved);
        }
        peaks
    }

    fn explain(&self, oom: Oom, growth: &Growth) -> Oom {
        // The run that saved the snapshot may have explained this error already. It recorded the size of the
        // segment that was refused, which is at least that of the tensor in the trace.
        let is_same = |known: &&Oom| {
            (known.device, known.free) == (oom.device, oom.free) && known.requested >= oom.requested
        };
        match self.explained.iter().rev().filter(is_same).min_by_key(|known| known.requested).cloned() {
            Some(Oom { requested, capacity, limit, process, cause, growth, .. }) => {
                Oom { requested, capacity, limit, process, cause, growth, ..oom }
            }
            None => vramscope_diagnose::explain(oom, &growth.current()),
        }
    }
}

/// What a walk through a trace finds.
struct Peaks {
    requested: Bytes,
    /// The event that reached the requested peak; `None` if that was before the first.
    event: Option<usize>,
    reserved: Bytes,
    timeline: Timeline,
}

/// Counts what accumulated as a leak, if it made much of the peak. The memory of a reference cycle falls back
/// whenever the collector runs, so the rule for leaks misses it.
fn add_cycles(device: &mut Device, run: &mut Run) {
    let warning = accumulation_warning(device, &device.detail.accumulated);
    if let Some((warning, figures)) = warning.zip(device.snapshot.as_mut())
        && figures.leaks.is_empty()
    {
        figures.leaks.clone_from(&device.detail.accumulated);
        run.caveats.push(warning);
    }
}

fn add_caveat(run: &mut Run, kind: CaveatKind, message: &str) {
    let caveat = Caveat::new(kind, message);
    if !run.caveats.contains(&caveat) {
        run.caveats.push(caveat);
    }
}
