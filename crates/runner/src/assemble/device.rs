//! One device's figures, from a process's counters.

use std::collections::{BTreeMap, HashMap};

use vramscope_gpus::VirtualGpu;
use vramscope_record::{Category, Origin, Record};
use vramscope_report::{Bytes, Device, OtherParts, Site, Split};

/// The devices on which the probe heard allocations, by index.
pub fn heard(record: &Record, gpu: Option<VirtualGpu>) -> BTreeMap<u32, Device> {
    let used = (0..).zip(&record.summary.gauges).filter(|(_, gauge)| gauge.allocations > 0);
    used.map(|(index, gauge)| {
        let device = Device {
            capacity: gpu.map(|gpu| gpu.capacity),
            context: gpu.map(|gpu| gpu.card.context()),
            load_allocated: Some(Bytes(gauge.loaded)).filter(|loaded| *loaded > Bytes::ZERO),
            peak_allocated: Some(Bytes(gauge.peak_allocated)),
            peak_reserved: Some(Bytes(gauge.peak_reserved)),
            first_step_peak: (record.summary.steps > 1).then_some(Bytes(gauge.first_step_peak)),
            last_step_peak: (record.summary.steps > 1).then_some(Bytes(gauge.recent_steps[3][0])),
            ..Device::default()
        };
        (index, device)
    })
    .collect()
}

/// Fills in what the peak was made of, and which lines held it.
pub fn explain_peak(device: &mut Device, record: &Record, origins: &HashMap<u32, Origin>) {
    let gauge = record.summary.gauges[device.index as usize];
    let tallies = record.tallies.iter().filter(|tally| u32::from(tally.device) == device.index);
    let held: Vec<_> = tallies.map(|tally| (tally, Bytes(tally.at_peak(gauge.peak_time)))).collect();

    let total = |category: Category| -> Bytes {
        held.iter().filter(|(tally, _)| tally.category == category as u16).map(|(_, bytes)| *bytes).sum()
    };
    let named = [
        Category::Parameters,
        Category::Gradients,
        Category::Optimizer,
        Category::Activations,
        Category::KvCache,
    ];
    device.at_peak = Some(Split::of(device.peak(), named.map(total)));
    device.other_includes = Some(OtherParts {
        buffers: total(Category::Buffers),
        optimizer_temporaries: total(Category::OptimizerTemporaries),
        workspaces: total(Category::Workspaces),
    });

    device.detail.sites = Site::rank(held.iter().filter_map(|(tally, bytes)| {
        let origin = origins.get(&tally.origin)?;
        Some((origin.line()?, origin.user.as_ref().and(origin.library.as_ref()), *bytes))
    }));
    device.top_sites = device.detail.sites.iter().take(Device::MAX_SITES).cloned().collect();
    for (tally, bytes) in held {
        let lines = origins
            .get(&tally.origin)
            .into_iter()
            .flat_map(|origin| [&origin.user, &origin.library])
            .flatten();
        let category = Category::from_number(tally.category).name().to_owned();
        device.detail.flame.add([category].into_iter().chain(lines.map(ToString::to_string)), bytes);
    }
    let course = record.courses.get(device.index as usize);
    device.detail.timeline = course.map(|course| course.timeline(gauge.allocations)).unwrap_or_default();
}
