use bytemuck::{Pod, Zeroable};
use vramscope_report::Timeline;

pub const MAX_DEVICES: usize = 64;
const CHARTED_DEVICES: usize = 16;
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

    pub fn name(self) -> &'static str {
        match self {
            Self::Other | Self::Buffers => "other",
            Self::Parameters => "parameters",
            Self::Gradients => "gradients",
            Self::Optimizer => "optimizer state",
            Self::Activations => "activations",
            Self::KvCache => "KV cache",
            Self::OptimizerTemporaries => "optimizer temporaries",
            Self::Workspaces => "cuBLAS workspaces",
        }
    }

    pub fn from_number(number: u16) -> Self {
        Self::ALL.get(usize::from(number)).copied().unwrap_or(Self::Other)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Counters {
    pub summary: Summary,
    pub courses: [Course; CHARTED_DEVICES],
    pub tallies: [Tally; MAX_TALLIES],
}

/// The highest allocated and reserved totals over each stretch of allocations. When the points run out,
/// neighbours are merged, so that a run of any length takes the same room and keeps its peaks.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Course([[u64; 2]; Course::POINTS]);

impl Course {
    const POINTS: usize = 2048;

    /// How many allocations each point stands for, once there have been this many.
    fn stride(allocations: u64) -> u64 {
        allocations.div_ceil(Self::POINTS as u64).next_power_of_two()
    }

    /// Notes the totals after the allocation with this number, counted from 1.
    pub fn note(&mut self, allocation: u64, totals: [u64; 2]) {
        let highest = |one: [u64; 2], other: [u64; 2]| [one[0].max(other[0]), one[1].max(other[1])];
        if Self::stride(allocation) != Self::stride(allocation - 1) {
            for index in 0..Self::POINTS {
                let pair = self.0.get(2 * index..2 * index + 2);
                self.0[index] = pair.map_or([0; 2], |pair| highest(pair[0], pair[1]));
            }
        }
        let point = &mut self.0[((allocation - 1) / Self::stride(allocation)) as usize];
        *point = highest(*point, totals);
    }

    pub fn timeline(&self, allocations: u64) -> Timeline {
        let stride = Self::stride(allocations);
        Timeline::from_points(stride, self.0[..allocations.div_ceil(stride) as usize].to_vec())
    }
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
    /// The allocated peak since the last optimizer step, and that of the first.
    pub step_peak: u64,
    pub first_step_peak: u64,
    /// The latest steps, oldest first: the allocated peak, and what was reserved at the end.
    pub recent_steps: [[u64; 2]; 4],
}

impl Gauge {
    /// Ends a step. Unless it `is_new`, another optimizer has ended it before, and it has gone on until now.
    pub fn end_step(&mut self, steps: u64, is_new: bool) {
        let mut peak = self.step_peak;
        match is_new {
            true => self.recent_steps.rotate_left(1),
            false => peak = peak.max(self.recent_steps[3][0]),
        }
        if steps == 1 {
            self.first_step_peak = peak;
        }
        self.recent_steps[3] = [peak, self.reserved];
        self.step_peak = self.allocated;
    }

    /// How much the reserved total grew over the latest steps, if it did in every one and their peaks did not.
    pub fn cache_climb(&self) -> Option<u64> {
        let [[first_peak, first], .., [_, last]] = self.recent_steps;
        let only_cache_rises = |pair: &[[u64; 2]]| pair[0][1] < pair[1][1] && pair[1][0] <= first_peak;
        (first > 0 && self.recent_steps.windows(2).all(only_cache_rises)).then(|| last - first)
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_course_keeps_a_single_spike_in_its_place() {
        let mut course = Course::zeroed();
        (1..=100_000).for_each(|allocation| course.note(allocation, [1 + u64::from(allocation == 777), 5]));
        let timeline = course.timeline(100_000);
        assert_eq!(timeline.points.iter().position(|point| *point != [1, 5]), Some(776 / 64));
        assert_eq!((timeline.events_per_point, timeline.points.len()), (64, 1563));
    }
}
