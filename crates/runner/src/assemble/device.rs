//! One device's figures, from a process's counters.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use vramscope_gpus::VirtualGpu;
use vramscope_record::{Category, Origin, Record};
use vramscope_report::{Bytes, Device, Line, OtherParts, Site, Split};

const MAX_SITES: usize = 10;
const MAX_SITES_WITHIN: usize = 3;

/// The devices on which the probe heard allocations, by index.
pub fn heard(record: &Record, gpu: Option<VirtualGpu>) -> BTreeMap<u32, Device> {
    let used = (0..).zip(&record.summary.gauges).filter(|(_, gauge)| gauge.allocations > 0);
    used.map(|(index, gauge)| {
        let device = Device {
            capacity: gpu.map(|gpu| gpu.capacity),
            context: gpu.map(|gpu| gpu.card.context()),
            load_allocated: Some(Bytes(gauge.loaded)).filter(|loaded| *loaded > Bytes::ZERO),
            peak_allocated: Bytes(gauge.peak_allocated),
            peak_reserved: Bytes(gauge.peak_reserved),
            ..Device::default()
        };
        (index, device)
    })
    .collect()
}

/// Fills in what the peak was made of, and which lines held it.
pub fn explain_peak(device: &mut Device, record: &Record, origins: &HashMap<u32, Origin>) {
    let peak_time = record.summary.gauges[device.index as usize].peak_time;
    let tallies = record.tallies.iter().filter(|tally| u32::from(tally.device) == device.index);
    let held: Vec<_> = tallies.map(|tally| (tally, Bytes(tally.at_peak(peak_time)))).collect();

    let total = |category: Category| -> Bytes {
        held.iter().filter(|(tally, _)| tally.category == category as u16).map(|(_, bytes)| *bytes).sum()
    };
    let [parameters, gradients, optimizer, activations, kv_cache] = [
        Category::Parameters,
        Category::Gradients,
        Category::Optimizer,
        Category::Activations,
        Category::KvCache,
    ]
    .map(total);
    device.at_peak = Some(Split {
        parameters,
        gradients,
        optimizer,
        activations,
        // Only the caches of transformers are recognised, so none found is not the same as none.
        kv_cache: Some(kv_cache).filter(|bytes| *bytes > Bytes::ZERO),
        other: device
            .peak_allocated
            .saturating_sub(parameters + gradients + optimizer + activations + kv_cache),
    });
    device.other_includes = Some(OtherParts {
        buffers: total(Category::Buffers),
        optimizer_temporaries: total(Category::OptimizerTemporaries),
        workspaces: total(Category::Workspaces),
    });

    let by_origin: Vec<_> =
        held.iter().filter_map(|(tally, bytes)| Some((origins.get(&tally.origin)?, *bytes))).collect();
    device.top_sites = largest(by_origin.iter().map(|(origin, bytes)| (origin.line(), *bytes)), MAX_SITES);
    for site in &mut device.top_sites {
        let is_site = |line: &Line| (&line.file, line.line) == (&site.file, site.line);
        let under = by_origin.iter().filter(|(origin, _)| origin.user.as_ref().is_some_and(is_site));
        site.within =
            largest(under.map(|(origin, bytes)| (origin.library.as_ref(), *bytes)), MAX_SITES_WITHIN);
    }
}

fn largest<'a>(held: impl Iterator<Item = (Option<&'a Line>, Bytes)>, count: usize) -> Vec<Site> {
    let mut totals = BTreeMap::<&Line, Bytes>::new();
    for (line, bytes) in held {
        if let Some(line) = line.filter(|_| bytes > Bytes::ZERO) {
            *totals.entry(line).or_default() += bytes;
        }
    }
    let site = |(line, bytes): (&Line, Bytes)| Site {
        file: line.file.clone(),
        line: line.line,
        bytes,
        within: vec![],
    };
    let mut sites: Vec<_> = totals.into_iter().map(site).collect();
    sites.sort_by_key(|site| Reverse(site.bytes));
    sites.truncate(count);
    sites
}
