//! One device's figures, from a process's counters.

use std::collections::{BTreeMap, HashMap};

use vramscope_diagnose::rank_sites;
use vramscope_gpus::{VirtualGpu, overheads};
use vramscope_protocol::journal::Origin;
use vramscope_record::Record;
use vramscope_report::{Bytes, Device};

/// The devices on which the probe saw allocations, by index.
pub fn with_allocations(record: &Record) -> BTreeMap<u32, Device> {
    let used = (0..).zip(&record.summary.devices).filter(|(_, counts)| counts.allocations > 0);
    used.map(|(index, counts)| {
        let device = Device {
            load_allocated: Some(Bytes(counts.loaded)).filter(|loaded| *loaded > Bytes::ZERO),
            peak_allocated: Some(Bytes(counts.peak_allocated)),
            peak_reserved: Some(Bytes(counts.peak_reserved)),
            first_step_peak: (record.summary.steps > 1).then_some(Bytes(counts.first_step_peak)),
            last_step_peak: (record.summary.steps > 1).then_some(Bytes(counts.last_step_peak())),
            ..Device::default()
        };
        (index, device)
    })
    .collect()
}

/// A device with no peaks has only a context, and is left out of the report.
pub fn mark_used(device: &mut Device) {
    device.peak_allocated.get_or_insert_default();
    device.peak_reserved.get_or_insert_default();
}

/// Fills in what the virtual GPU knows of a device, whose reserved peak is known.
pub fn add_ledger(device: &mut Device, record: &Record, gpu: VirtualGpu) {
    let peaks = record.summary.devices[device.index as usize].ledger_peaks;
    let [total, nccl, cuda_graphs, mut outside] =
        [peaks.total, peaks.nccl, peaks.cuda_graphs, peaks.other_code].map(Bytes);
    if device.peak_reserved.is_none() {
        // With PYTORCH_NO_CUDA_MEMORY_CACHING, even PyTorch's tensors go past its allocator.
        outside = outside.max(total.saturating_sub(nccl + cuda_graphs));
    }
    let managed = crate::managed::before_spilling(peaks);
    if outside > Bytes::ZERO || managed.is_some() {
        mark_used(device);
    }
    let sum = device.peak_reserved.unwrap_or_default() + nccl + cuda_graphs + outside;
    *device = Device {
        capacity: Some(gpu.capacity),
        context: Some(gpu.card.context()),
        nccl: Some(nccl),
        cuda_graphs: Some(cuda_graphs),
        outside_allocator: Some(outside),
        never_together: Some(sum.saturating_sub(total)).filter(|excess| *excess > Bytes::ZERO),
        managed,
        margin: Some(gpu.card.margin() + overheads::margin(nccl, cuda_graphs)),
        ..std::mem::take(device)
    };
}

/// Fills in what the peak was made of, and which lines held it.
pub fn explain_peak(device: &mut Device, record: &Record, origins: &HashMap<u32, Origin>) {
    let counts = record.summary.devices[device.index as usize];
    let lines = record.lines.iter().filter(|counter| u32::from(counter.device) == device.index);
    let held: Vec<_> = lines.map(|counter| (counter, Bytes(counter.at_peak(counts.peak_time)))).collect();

    device.split_peak(device.peak(), |category| {
        held.iter().filter(|(counter, _)| counter.category() == category).map(|(_, bytes)| *bytes).sum()
    });

    device.detail.sites = rank_sites(held.iter().filter_map(|(counter, bytes)| {
        let origin = origins.get(&counter.origin)?;
        Some((origin.line()?, origin.user.as_ref().and(origin.library.as_ref()), *bytes))
    }));
    device.top_sites = device.detail.sites.iter().take(Device::MAX_SITES).cloned().collect();
    for (counter, bytes) in held {
        if let Some(line) = origins.get(&counter.origin).and_then(Origin::innermost) {
            *device.detail.innermost.entry(line.clone()).or_default() += bytes;
        }
        let lines = origins
            .get(&counter.origin)
            .into_iter()
            .flat_map(|origin| [&origin.user, &origin.library])
            .flatten();
        let category = counter.category().name().to_owned();
        device.detail.flame.add([category].into_iter().chain(lines.map(ToString::to_string)), bytes);
    }
    let series = record.time_series.get(device.index as usize);
    device.detail.timeline = series.map(|series| series.timeline(counts.allocations)).unwrap_or_default();
}
