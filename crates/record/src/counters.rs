use bytemuck::{Pod, Zeroable};

pub const MAX_DEVICES: usize = 64;
/// The most combinations of device, category and source line that are told apart.
pub const MAX_TALLIES: usize = 1 << 15;

/// What a block of memory is for. The agent's `native.Category` has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Category {
    Other,
    Parameters,
    Gradients,
    Optimizer,
    Activations,
    KvCache,
    Buffers,
    OptimizerTemporaries,
    Workspaces,
}

impl Category {
    pub const ALL: [Self; 9] = [
        Self::Other,
        Self::Parameters,
        Self::Gradients,
        Self::Optimizer,
        Self::Activations,
        Self::KvCache,
        Self::Buffers,
        Self::OptimizerTemporaries,
        Self::Workspaces,
    ];

    pub fn from_number(number: u16) -> Self {
        Self::ALL.get(usize::from(number)).copied().unwrap_or(Self::Other)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Counters {
    pub summary: Summary,
    pub tallies: [Tally; MAX_TALLIES],
}

/// The head of the counters, which is enough for a progress line.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Summary {
    pub steps: u64,
    pub gauges: [Gauge; MAX_DEVICES],
}

/// The totals of one device.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Gauge {
    pub allocated: u64,
    pub reserved: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
    /// The parameters and buffers, as they were before the first forward pass.
    pub loaded: u64,
    /// The number of allocations so far. It serves as the device's clock.
    pub allocations: u64,
    /// The allocation that set `peak_allocated`.
    pub peak_time: u64,
}

/// The bytes of one category that one source line holds on one device.
///
/// Copying every tally at each new peak would be slow, because most allocations of a first forward
/// pass are new peaks. A tally saves its value when it first changes after a peak instead.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Tally {
    pub device: u16,
    pub category: u16,
    /// The `id` of an [`Entry::Origin`](crate::Entry::Origin); 0 if the line is not known.
    pub origin: u32,
    live: u64,
    saved: u64,
    saved_for: u64,
}

impl Tally {
    pub fn live(&self) -> u64 {
        self.live
    }

    /// The bytes that it held at the peak that was set at `peak_time`.
    pub fn at_peak(&self, peak_time: u64) -> u64 {
        if self.saved_for == peak_time { self.saved } else { self.live }
    }

    /// Changes what it holds now, and what it held at the peak.
    pub fn adjust(&mut self, peak_time: u64, now: i64, at_peak: i64) {
        self.saved = self.at_peak(peak_time).saturating_add_signed(at_peak);
        self.saved_for = peak_time;
        self.live = self.live.saturating_add_signed(now);
    }
}
