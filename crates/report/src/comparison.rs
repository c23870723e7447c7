//! What changed between two sets of runs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Bytes, Device, Latency, Run, Site, Verdict};

const MAX_LINES: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub before: String,
    pub after: String,
    pub pairs: Vec<Pair>,
    /// The runs that have no counterpart.
    pub unmatched: Vec<String>,
}

/// One run and its counterpart. Each is taken by its fullest device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    pub name: String,
    pub verdicts: [Verdict; 2],
    pub totals: Vec<Change<Bytes>>,
    pub categories: Vec<Change<Bytes>>,
    /// The lines that changed, at the peak and at the end, by how much they grew.
    pub sites: Vec<Change<Bytes>>,
    pub end_sites: Vec<Change<Bytes>>,
    /// Seconds.
    pub times: Vec<Change<f64>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change<T> {
    pub name: String,
    pub before: Option<T>,
    pub after: Option<T>,
}

impl Change<Bytes> {
    pub fn growth(&self) -> Option<i128> {
        Some(i128::from(self.after?.0) - i128::from(self.before?.0))
    }
}

type Figure<T> = (&'static str, fn(&Run) -> Option<T>);

/// After running out of memory, the figures of the whole work are those from the boundless card.
fn device(run: &Run) -> Option<&Device> {
    run.boundless.as_ref().or(run.fullest())
}

const TOTALS: [Figure<Bytes>; 11] = [
    ("peak allocated", |run| device(run)?.peak_allocated),
    ("peak requested", |run| device(run)?.snapshot.as_ref()?.peak_requested),
    ("peak reserved", |run| device(run)?.peak_reserved),
    ("after loading", |run| device(run)?.load_allocated),
    ("allocated at the end", |run| Some(device(run)?.snapshot.as_ref()?.allocated)),
    ("reserved at the end", |run| Some(device(run)?.snapshot.as_ref()?.reserved)),
    ("graph's peak reserved", |run| run.cuda_graph.as_ref()?.peak_reserved),
    ("peak resident", |run| Some(run.host?.peak_resident)),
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

impl Comparison {
    /// Cells of a sweep are paired by card, batch and length, and other runs by their order.
    pub fn new(names: [String; 2], before: &[Run], after: &[Run]) -> Self {
        let are_single = before.len() == 1 && after.len() == 1;
        let keyed = |runs| -> Vec<(String, &Run)> {
            let key = |(place, run): (usize, &Run)| match run.cell() {
                _ if are_single => String::new(),
                Some(cell) => cell,
                None => format!("run {}", place + 1),
            };
            <[Run]>::iter(runs).enumerate().map(|each| (key(each), each.1)).collect()
        };
        let (old, mut new) = (keyed(before), keyed(after));
        let (mut pairs, mut unmatched) = (Vec::new(), Vec::new());
        for (key, run) in old {
            match new.iter().position(|(other, _)| *other == key) {
                Some(place) => pairs.push(Pair::new(key, [run, new.remove(place).1])),
                None => unmatched.push(format!("{key} is only in {}", names[0])),
            }
        }
        unmatched.extend(new.iter().map(|(key, _)| format!("{key} is only in {}", names[1])));
        let [before, after] = names;
        Self { before, after, pairs, unmatched }
    }
}

impl Pair {
    fn new(name: String, runs: [&Run; 2]) -> Self {
        let devices = runs.map(device);
        let parts = devices.map(|device| device.map(Device::parts).unwrap_or_default());
        let categories = parts[0].iter().zip(&parts[1]).filter(|(old, new)| old.1 + new.1 > Bytes::ZERO);
        let at_end = |device: &Device| {
            device.snapshot.as_ref().map(|found| holdings(&device.detail.end_sites, &found.end_sites))
        };
        let at_peak =
            |device: &Device| device.at_peak.map(|_| holdings(&device.detail.sites, &device.top_sites));
        Self {
            name,
            verdicts: runs.map(|run| run.verdict),
            totals: figures(&TOTALS, runs),
            categories: categories
                .map(|(old, new)| Change { name: old.0.into(), before: Some(old.1), after: Some(new.1) })
                .collect(),
            sites: lines(devices.map(|device| device.and_then(at_peak))),
            end_sites: lines(devices.map(|device| device.and_then(at_end))),
            times: figures(&TIMES, runs),
        }
    }
}

fn figures<T: Copy>(figures: &[Figure<T>], runs: [&Run; 2]) -> Vec<Change<T>> {
    let change = |(name, figure): &Figure<T>| Change {
        name: name.to_string(),
        before: figure(runs[0]),
        after: figure(runs[1]),
    };
    figures.iter().map(change).filter(|change| change.before.or(change.after).is_some()).collect()
}

/// Bytes by line, and what a line that is not listed holds: nothing, or an unknown amount if the list was cut.
type Holdings = (BTreeMap<String, Bytes>, Option<Bytes>);

fn holdings(all: &[Site], top: &[Site]) -> Holdings {
    let (sites, is_whole) = if all.is_empty() { (top, top.len() < Device::MAX_SITES) } else { (all, true) };
    (sites.iter().map(|site| (site.place(), site.bytes)).collect(), is_whole.then_some(Bytes::ZERO))
}

fn lines(holdings: [Option<Holdings>; 2]) -> Vec<Change<Bytes>> {
    let [Some(old), Some(new)] = holdings else { return Vec::new() };
    let held = |(sites, otherwise): &Holdings, place| sites.get(place).copied().or(*otherwise);
    let places: BTreeSet<_> = old.0.keys().chain(new.0.keys()).collect();
    let change =
        |place| Change { before: held(&old, place), after: held(&new, place), name: String::clone(place) };
    let mut changes: Vec<_> =
        places.into_iter().map(change).filter(|change| change.before != change.after).collect();
    let moved = |change: &Change<Bytes>| {
        i128::from(change.after.unwrap_or_default().0) - i128::from(change.before.unwrap_or_default().0)
    };
    changes.sort_by_key(|change| -moved(change).abs());
    changes.truncate(MAX_LINES);
    changes.sort_by_key(|change| -moved(change));
    changes
}
