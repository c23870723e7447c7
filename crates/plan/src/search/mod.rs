//! Searches for the largest value that fits, and then for one that leaves a margin. It runs nothing itself.

mod bracket;

use std::collections::BTreeMap;

use vramscope_gpus::VirtualGpu;
use vramscope_report::{Bound, Bytes, Device, Maximum, Run, Verdict};

use self::bracket::{Bracket, Outcome};

/// The highest value that is tried.
pub const LIMIT: u64 = 1 << 24;

/// A run that the search asks for.
#[derive(Clone, Copy)]
pub struct Attempt {
    pub value: u64,
    pub gpu: VirtualGpu,
    /// Whether, if it fails, it is likely to be the first value that does.
    pub may_be_shown: bool,
}

pub struct Search {
    gpu: VirtualGpu,
    /// The room to leave for what is only estimated: the most that any run has asked for.
    margin: Bytes,
    room: Bytes,
    limit: u64,
    bracket: Bracket,
    runs: BTreeMap<u64, Run>,
    /// Whether each value finished on the card that is smaller by the margin.
    with_margin: BTreeMap<u64, bool>,
}

impl Search {
    /// `share` is the part of the card that PyTorch may use.
    pub fn new(gpu: VirtualGpu, share: f64, start: [u64; 2], limit: u64) -> Self {
        let (context, margin) = (gpu.card.context(), gpu.card.margin());
        let room = gpu.capacity.saturating_sub(context).min(Bytes((gpu.capacity.0 as f64 * share) as u64));
        let bracket = Bracket::new(start, limit, room.0);
        Self { gpu, margin, room, limit, bracket, runs: BTreeMap::new(), with_margin: BTreeMap::new() }
    }

    /// What to run next. They may run side by side; if in turn, `wants` says which are still of use.
    pub fn next(&mut self) -> Vec<Attempt> {
        let values = self.bracket.next();
        if !values.is_empty() {
            let follows = |value: u64| value == self.bracket.largest() + 1 || values.contains(&(value - 1));
            let attempt = |&value: &u64| Attempt { value, gpu: self.gpu, may_be_shown: follows(value) };
            return values.iter().map(attempt).collect();
        }
        let gpu = VirtualGpu { capacity: self.gpu.capacity.saturating_sub(self.margin), ..self.gpu };
        let open = self.careful_candidates().take_while(|value| self.leaves_margin(*value) != Some(true));
        open.filter(|value| self.leaves_margin(*value).is_none())
            .take(2)
            .map(|value| Attempt { value, gpu, may_be_shown: false })
            .collect()
    }

    pub fn wants(&self, attempt: Attempt) -> bool {
        if attempt.gpu == self.gpu { self.bracket.is_open(attempt.value) } else { self.careful().is_none() }
    }

    pub fn record(&mut self, attempt: Attempt, mut run: Run) {
        log::info!("{} on a card of {}: {}", attempt.value, attempt.gpu.capacity, run.verdict.name());
        // A program that skips what does not fit finishes at any size.
        if run.verdict.finished() && (!run.ooms.is_empty() || run.devices.iter().any(Device::is_overbooked)) {
            run.verdict = Verdict::Oom;
        }
        if attempt.gpu != self.gpu {
            self.with_margin.insert(attempt.value, run.verdict.finished());
            return;
        }
        self.margin = run.devices.iter().filter_map(|device| device.margin).fold(self.margin, Bytes::max);
        let outcome = match run.fullest().filter(|_| run.verdict.finished()) {
            Some(device) => {
                Outcome::Finished { peak: device.least_needed().saturating_sub(self.gpu.card.context()).0 }
            }
            None => Outcome::Failed {
                unusable: run.ooms.last().and_then(|oom| oom.cached()).unwrap_or_default().0,
            },
        };
        self.bracket.record(attempt.value, outcome);
        self.runs.insert(attempt.value, run);
    }

    /// The values that may leave the margin. The first is below the largest by what the margin is worth, and the
    /// rest go down to 1 in steps that double.
    fn careful_candidates(&self) -> impl Iterator<Item = u64> {
        let largest = self.bracket.largest();
        let in_margin = self.bracket.slope().map_or(0, |slope| (self.margin.0 as f64 / slope) as u64);
        let drop = if self.leaves_margin(largest) == Some(true) { 0 } else { in_margin.min(largest / 2) };
        let lower =
            |&(value, step): &(u64, u64)| (value > 1).then(|| (value.saturating_sub(step).max(1), 2 * step));
        let first = (largest > 0).then_some((largest - drop, largest.div_ceil(32)));
        std::iter::successors(first, lower).map(|(value, _)| value)
    }

    /// Whether a value leaves the margin, if that is known. A run that never came within the margin of its limit
    /// would be the same on the smaller card.
    fn leaves_margin(&self, value: u64) -> Option<bool> {
        let is_clear = |run: &Run| {
            let taken = run.devices.iter().filter_map(Device::taken).max();
            let reserved = taken.map(|taken| taken.saturating_sub(self.gpu.card.context()));
            let has_room = run.verdict == Verdict::Fits || run.is_in_doubt();
            has_room && reserved.is_some_and(|peak| peak + self.margin <= self.room)
        };
        match self.runs.get(&value) {
            Some(run) if is_clear(run) => Some(true),
            _ if self.room <= self.margin => Some(false),
            _ => self.with_margin.get(&value).copied(),
        }
    }

    /// The largest candidate that leaves the margin, or 0; `None` while it is not known.
    fn careful(&self) -> Option<u64> {
        for value in self.careful_candidates() {
            if self.leaves_margin(value)? {
                return Some(value);
            }
        }
        Some(0)
    }

    /// The result, and the runs that show it: at the largest value, and at the first above it that failed.
    pub fn finish(mut self, of: &str) -> (Maximum, Vec<(u64, Run)>) {
        let largest = self.bracket.largest();
        let bound = match self.runs.get(&(largest + 1)).map(|run| run.verdict) {
            Some(Verdict::Oom) => Bound::Memory,
            Some(_) => Bound::Failure,
            None if !self.bracket.next().is_empty() => Bound::Interruption,
            None if largest == self.limit && self.limit < LIMIT => Bound::Model,
            None => Bound::Search,
        };
        let careful = self.careful().filter(|_| bound != Bound::Interruption && largest > 0);
        let failure = self.bracket.failure().map(|(value, _)| value);
        let failed_at = failure.filter(|_| bound == Bound::Interruption);
        let runs =
            [largest].iter().chain(&failure).filter_map(|value| self.runs.remove_entry(value)).collect();
        let (of, margin) = (of.into(), self.margin);
        (Maximum { of, largest, failed_at, bound, careful, margin, ..Maximum::default() }, runs)
    }
}
