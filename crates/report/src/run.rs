use serde::{Deserialize, Serialize};

use crate::{Bytes, Caveat, Device, Graph, Host, Timing};

/// One cell of a sweep, or one run of a program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub source: Source,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length: Option<u64>,
    /// The program's own status; 128 plus the signal if one ended it.
    pub exit_code: Option<i32>,
    pub verdict: Verdict,
    /// Why the run failed, if not for want of memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The optimizer steps taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<u64>,
    /// After running out of memory: the allocated peak on a boundless card, plus the context.
    pub needed_at_least: Option<Bytes>,
    pub devices: Vec<Device>,
    /// After running out of memory: the fullest device of the same work on a boundless card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundless: Option<Device>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Host>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<Phase>,
    /// A virtual run has none: its clock means nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timing: Option<Timing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cuda_graph: Option<Graph>,
    /// The same work on the virtual GPU, to check a measurement against.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted: Option<Box<Run>>,
    pub ooms: Vec<Oom>,
    pub caveats: Vec<Caveat>,
}

impl Run {
    /// The device with the highest allocated peak.
    pub fn fullest(&self) -> Option<&Device> {
        self.devices.iter().rev().max_by_key(|device| device.peak_allocated)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    #[default]
    Virtual,
    Measured,
}

impl Source {
    /// The word that stands for it in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Virtual => "virtual",
            Self::Measured => "measured",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Fits,
    /// It finished, but the allocator had to free its cache, the program caught an out-of-memory
    /// error, or the margin is within the estimated parts.
    Tight,
    Oom,
    /// It failed for another reason, or never used the GPU.
    #[default]
    Unknown,
}

impl Verdict {
    pub fn finished(self) -> bool {
        matches!(self, Self::Fits | Self::Tight)
    }

    /// The word that stands for it in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fits => "fits",
            Self::Tight => "tight",
            Self::Oom => "oom",
            Self::Unknown => "unknown",
        }
    }
}

/// The highest peaks over all the times that a named part of a tracked block ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    pub calls: u64,
    pub peak_allocated: Bytes,
    pub peak_reserved: Bytes,
}

/// An allocation that failed, and the state of the card at that moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Oom {
    pub device: Option<u32>,
    pub requested: Option<Bytes>,
    pub capacity: Option<Bytes>,
    pub allocated: Option<Bytes>,
    pub reserved: Option<Bytes>,
    pub free: Option<Bytes>,
    /// The cap that `set_per_process_memory_fraction` put on the process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Bytes>,
    pub cause: Cause,
    pub file: Option<String>,
    pub line: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Full,
    Fragmentation,
    OtherProcesses,
    Limit,
    RequestTooLarge,
    #[default]
    Unknown,
}

impl Oom {
    /// No CUDA context is this large, so more than this outside the allocator is someone else's.
    const LARGEST_CONTEXT: Bytes = Bytes::gib(2);

    /// The cause that the figures support.
    pub fn diagnose(&self) -> Cause {
        let (Some(requested), Some(capacity)) = (self.requested, self.capacity) else {
            return Cause::Unknown;
        };
        if requested > capacity {
            return Cause::RequestTooLarge;
        }
        let (Some(allocated), Some(reserved), Some(free)) = (self.allocated, self.reserved, self.free) else {
            return Cause::Unknown;
        };
        let cached = reserved.saturating_sub(allocated);
        let outside = capacity.saturating_sub(reserved + free);
        if self.limit.is_some_and(|limit| reserved + requested > limit) && requested <= free {
            Cause::Limit
        } else if outside > Self::LARGEST_CONTEXT && outside > cached && outside + free > requested {
            Cause::OtherProcesses
        } else if cached + free >= requested && cached.share_of(capacity) > 0.05 {
            // Every allocator wastes a few percent. Removing that would only put off the failure.
            Cause::Fragmentation
        } else if requested <= free {
            Cause::Unknown
        } else {
            Cause::Full
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_24_gib(requested: u64, allocated: u64, reserved: u64, free: u64) -> Oom {
        let [requested, allocated, reserved, free] =
            [requested, allocated, reserved, free].map(|size| Some(Bytes::mib(size)));
        Oom { requested, allocated, reserved, free, capacity: Some(Bytes::gib(24)), ..Oom::default() }
    }

    #[test]
    fn the_figures_decide_the_cause() {
        assert_eq!(on_24_gib(500, 23_800, 23_900, 100).diagnose(), Cause::Full);
        assert_eq!(on_24_gib(2000, 15_000, 23_900, 100).diagnose(), Cause::Fragmentation);
        assert_eq!(on_24_gib(500, 2000, 2100, 100).diagnose(), Cause::OtherProcesses);
        assert_eq!(on_24_gib(30_000, 0, 0, 24_000).diagnose(), Cause::RequestTooLarge);
        let capped = Oom { limit: Some(Bytes::gib(12)), ..on_24_gib(500, 12_000, 12_100, 12_000) };
        assert_eq!(capped.diagnose(), Cause::Limit);
    }

    #[test]
    fn a_little_cache_on_a_full_card_is_not_fragmentation() {
        assert_eq!(on_24_gib(90, 23_800, 23_990, 10).diagnose(), Cause::Full);
    }

    #[test]
    fn a_verdict_has_the_same_name_in_json() {
        for verdict in [Verdict::Fits, Verdict::Tight, Verdict::Oom, Verdict::Unknown] {
            assert_eq!(serde_json::to_value(verdict).unwrap(), verdict.name());
        }
    }
}
