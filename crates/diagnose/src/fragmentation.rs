//! When fragmentation is worth acting on.

use vramscope_report::{Bytes, Device};

/// Every allocator wastes some memory. A loss is serious from this size, and this share of what is reserved.
const LEAST_LOSS: Bytes = Bytes::mib(128);
const LEAST_SHARE: f64 = 0.25;

/// Whether enough of what was reserved could not be used to be worth acting on.
pub fn is_serious(usable: Bytes, reserved: Bytes) -> bool {
    let lost = reserved.saturating_sub(usable);
    lost >= LEAST_LOSS && lost.share_of(reserved) >= LEAST_SHARE
}

/// Whether a device's counters or its snapshot showed that.
pub fn is_fragmented(device: &Device) -> bool {
    device.statistics.is_some_and(|found| found.is_fragmented)
        || device.snapshot.as_ref().is_some_and(|found| found.fragmentation.is_serious)
}
