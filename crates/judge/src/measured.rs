//! What a real card's driver showed a process to hold outside PyTorch's allocator.

use vramscope_protocol::journal::Entry;
use vramscope_record::Record;
use vramscope_report::Device;

/// Fills in a device whose context has been estimated.
pub fn add_readings(device: &mut Device, record: &Record) {
    let readings = record.entries.iter().filter_map(|entry| match *entry {
        Entry::Measured { index, outside } if index == device.index => Some(outside),
        _ => None,
    });
    let (Some(least), Some(most)) = (readings.clone().min(), readings.max()) else { return };
    // A larger reading shows that NCCL or an extension came before the first tensor.
    if device.context.is_some_and(|estimate| least < estimate + estimate) {
        (device.context, device.context_measured) = (Some(least), true);
    }
    device.outside_allocator = Some(most.saturating_sub(device.context.unwrap_or_default()));
    // More than the card was never held at once.
    device.never_together = device.excess();
}
