//! What changed between two sets of runs.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use vramscope_report::{Bytes, Change, Comparison, Device, Latency, PEAKS, Pair, Run, Site};

const MAX_LINES: usize = 20;

/// The name of a figure, and how to read it from a run.
type Figure<T> = (&'static str, fn(&Run) -> Option<T>);

const TOTALS: [Figure<Bytes>; 11] = [
    (PEAKS[0], |run| run.main_device()?.peak_allocated),
    (PEAKS[1], |run| run.main_device()?.snapshot.as_ref()?.peak_requested),
    ("peak reserved", |run| run.main_device()?.peak_reserved),
    ("after loading", |run| run.main_device()?.load_allocated),
    ("allocated at the end", |run| run.main_device()?.allocated_at_end()),
    ("reserved at the end", |run| run.main_device()?.reserved_at_end()),
    ("graph's peak reserved", |run| run.cuda_graph.as_ref()?.peak_reserved),
    ("peak resident", Run::peak_resident),
    ("needed at least", |run| run.needed_at_least),
    ("allocated when it ran out", |run| run.ooms.last()?.allocated),
    ("the request that failed", |run| run.ooms.last()?.requested),
];

const TIMES: [Figure<f64>; 4] = [
    ("median", |run| Some(eager(run)?.median)),
    ("p95", |run| Some(eager(run)?.p95)),
    ("first token", |run| eager(run)?.time_to_first_token),
    ("graph's median", |run| Some(run.timing.as_ref()?.cuda_graph?.median)),
];

fn eager(run: &Run) -> Option<Latency> {
    run.timing.as_ref()?.eager
}

/// Pairs the cells of sweeps by card, batch and length, and other runs by their order.
pub fn compare([before_name, after_name]: [String; 2], before: &[Run], after: &[Run]) -> Comparison {
    let are_single = before.len() == 1 && after.len() == 1;
    let key = |index: usize, run: &Run| match run.cell() {
        _ if are_single => String::new(),
        Some(cell) => cell,
        None => format!("run {}", index + 1),
    };
    let mut unpaired: Vec<_> = after.iter().enumerate().map(|(index, run)| (key(index, run), run)).collect();
    let (mut pairs, mut unmatched) = (Vec::new(), Vec::new());
    for (index, run) in before.iter().enumerate() {
        let name = key(index, run);
        match unpaired.iter().position(|(other, _)| *other == name) {
            Some(found) => {
                let (_, counterpart) = unpaired.remove(found);
                pairs.push(pair(name, run, counterpart));
            }
            None => unmatched.push(format!("{name} is only in {before_name}")),
        }
    }
    unmatched.extend(unpaired.iter().map(|(name, _)| format!("{name} is only in {after_name}")));
    Comparison { before: before_name, after: after_name, pairs, unmatched, budget: None }
}

fn pair(name: String, before: &Run, after: &Run) -> Pair {
    let mut pair = Pair {
        name,
        verdicts: [before.verdict, after.verdict],
        totals: figures(&TOTALS, before, after),
        times: figures(&TIMES, before, after),
        ..Pair::default()
    };
    if let (Some(before), Some(after)) = (before.main_device(), after.main_device()) {
        pair.categories = categories(before, after);
        pair.sites = lines(Holdings::at_peak(before), Holdings::at_peak(after));
        pair.end_sites = lines(Holdings::at_end(before), Holdings::at_end(after));
    }
    pair
}

/// The figures that either run has.
fn figures<T: Copy>(figures: &[Figure<T>], before: &Run, after: &Run) -> Vec<Change<T>> {
    figures
        .iter()
        .map(|(name, read)| Change { name: name.to_string(), before: read(before), after: read(after) })
        .filter(|change| change.before.or(change.after).is_some())
        .collect()
}

fn categories(before: &Device, after: &Device) -> Vec<Change<Bytes>> {
    let mut changes = Vec::new();
    for ((category, before), (_, after)) in before.parts().into_iter().zip(after.parts()) {
        if before + after > Bytes::ZERO {
            changes.push(Change { name: category.name().into(), before: Some(before), after: Some(after) });
        }
    }
    changes
}

/// The lines that changed the most, from the one that grew most to the one that shrank most.
fn lines(before: Option<Holdings>, after: Option<Holdings>) -> Vec<Change<Bytes>> {
    let (Some(before), Some(after)) = (before, after) else { return Vec::new() };
    let lines: BTreeSet<_> = before.by_line.keys().chain(after.by_line.keys()).collect();
    let mut changes: Vec<_> = lines
        .into_iter()
        .map(|line| Change { name: line.clone(), before: before.get(line), after: after.get(line) })
        .filter(|change| change.before != change.after)
        .collect();
    let difference = |change: &Change<Bytes>| {
        i128::from(change.after.unwrap_or_default().0) - i128::from(change.before.unwrap_or_default().0)
    };
    changes.sort_by_key(|change| Reverse(difference(change).abs()));
    changes.truncate(MAX_LINES);
    changes.sort_by_key(|change| Reverse(difference(change)));
    changes
}

/// What each line holds at one moment.
struct Holdings {
    by_line: BTreeMap<String, Bytes>,
    /// A saved report has only the top lines, so what the others hold is not known.
    is_complete: bool,
}

impl Holdings {
    fn at_peak(device: &Device) -> Option<Self> {
        device.at_peak.map(|_| Self::new(&device.detail.sites, &device.top_sites))
    }

    fn at_end(device: &Device) -> Option<Self> {
        device.snapshot.as_ref().map(|found| Self::new(&device.detail.end_sites, &found.end_sites))
    }

    fn new(all: &[Site], top: &[Site]) -> Self {
        let sites = if all.is_empty() { top } else { all };
        Self {
            by_line: sites.iter().map(|site| (site.place(), site.bytes)).collect(),
            is_complete: !all.is_empty() || top.len() < Device::MAX_SITES,
        }
    }

    fn get(&self, line: &str) -> Option<Bytes> {
        self.by_line.get(line).copied().or(self.is_complete.then_some(Bytes::ZERO))
    }
}
