use serde::{Deserialize, Serialize};

use crate::{Bytes, Caveat, CaveatKind, Device, Gpu, Graph, Host, Site, Suggestion, Timing};

/// One cell of a sweep, or one run of a program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub source: Source,
    /// The file that it was read from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// For a replay of that file's trace: the allocator's settings, and the card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub what_if: Option<String>,
    /// The card, if the report is of several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<Gpu>,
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
    /// The other machines that a dry run's program contacted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub contacted: Vec<String>,
    pub ooms: Vec<Oom>,
    /// The least intrusive first.
    pub suggestions: Vec<Suggestion>,
    pub caveats: Vec<Caveat>,
}

impl Run {
    /// How `error` begins for a program that ended well, and never used the GPU.
    pub const NO_GPU_USED: &str = "it never put a tensor on";

    pub fn had_nothing_for_gpu(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.starts_with(Self::NO_GPU_USED))
    }

    /// The device with the highest allocated peak.
    pub fn fullest(&self) -> Option<&Device> {
        self.devices.iter().rev().max_by_key(|device| device.peak())
    }

    /// What was left of the card that had the least left.
    pub fn spare(&self) -> Option<Bytes> {
        self.devices.iter().filter_map(Device::spare).min()
    }

    /// The caveats that could turn its verdict. That more was left to run cannot help work that has run out.
    pub fn doubts(&self) -> impl Iterator<Item = &Caveat> {
        let could_excuse = |kind| {
            matches!(kind, CaveatKind::UnknownValue | CaveatKind::OtherProcesses | CaveatKind::Environment)
        };
        let matters = move |caveat: &&Caveat| self.verdict.finished() || could_excuse(caveat.kind);
        self.caveats.iter().filter(|caveat| caveat.decisive).filter(matters)
    }

    /// What tells it from the other cells of a sweep, if it is one.
    pub fn cell(&self) -> Option<String> {
        let card = self.gpu.as_ref().and_then(|gpu| gpu.id.clone());
        let (batch, length) = (format!("batch {}", self.batch?), self.length.map(|n| format!("length {n}")));
        Some(card.into_iter().chain([batch]).chain(length).collect::<Vec<_>>().join(", "))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    #[default]
    Virtual,
    Measured,
    Snapshot,
    Log,
}

impl Source {
    /// The word that stands for it in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Virtual => "virtual",
            Self::Measured => "measured",
            Self::Snapshot => "snapshot",
            Self::Log => "log",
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    pub device: Option<u32>,
    pub requested: Option<Bytes>,
    pub capacity: Option<Bytes>,
    pub allocated: Option<Bytes>,
    pub reserved: Option<Bytes>,
    pub free: Option<Bytes>,
    /// The cap that `set_per_process_memory_fraction` put on the process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Bytes>,
    /// All that the process held, with what was outside the allocator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<Bytes>,
    pub cause: Cause,
    /// If the cause is growth: the line that had piled up the most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub growth: Option<Site>,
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
    /// Memory piled up from one turn of a loop to the next.
    Growth,
    #[default]
    Unknown,
}

impl Oom {
    /// No CUDA context is this large, so more than this outside the allocator is someone else's.
    const LARGEST_CONTEXT: Bytes = Bytes::gib(2);

    /// What the allocator had reserved and was not using.
    pub fn cached(&self) -> Option<Bytes> {
        Some(self.reserved?.saturating_sub(self.allocated?))
    }

    /// What other processes held. If this one's own total is not known, its context is in the figure too.
    pub fn held_by_others(&self) -> Option<Bytes> {
        Some(self.capacity?.saturating_sub(self.process.or(self.reserved)? + self.free?))
    }

    /// The cause that these figures alone support.
    pub fn diagnose(&self) -> Cause {
        let Some(requested) = self.requested else { return Cause::Unknown };
        if self.capacity.is_some_and(|capacity| requested > capacity) {
            return Cause::RequestTooLarge;
        }
        let (Some(cached), Some(reserved), Some(free)) = (self.cached(), self.reserved, self.free) else {
            return Cause::Unknown;
        };
        let others = self.held_by_others().unwrap_or_default();
        if requested <= free {
            // The card had room, but the allocator asks for up to 20 MiB at a time.
            match self.limit {
                Some(limit) if reserved + requested.max(Bytes::mib(20)) > limit => Cause::Limit,
                _ if free > requested + Bytes::mib(20) => Cause::Unknown,
                _ if others > Self::LARGEST_CONTEXT => Cause::OtherProcesses,
                _ => Cause::Full,
            }
        } else if others > Self::LARGEST_CONTEXT && others > cached && others + free > requested {
            Cause::OtherProcesses
        } else if cached + free >= requested
            && cached.share_of(self.capacity.unwrap_or(reserved + free)) > 0.05
        {
            // Every allocator wastes a few percent. Removing that would only put off the failure.
            Cause::Fragmentation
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
