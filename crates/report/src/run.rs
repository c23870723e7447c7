//! One run: its verdict, its devices and its failed allocations.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{
    Bytes, Caveat, CaveatKind, Device, EstimatedTiming, Extreme, Gpu, Graph, Host, Leaning, Media, Serving,
    Site, Suggestion, TimelineEvent, Timing,
};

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
    /// The sizes that differ from run to run. The workload has the rest.
    #[serde(flatten)]
    pub media: Media,
    /// The program's own status; 128 plus the signal if one ended it.
    pub exit_code: Option<i32>,
    pub verdict: Verdict,
    /// Why the run failed, if it did not run out of memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Set if that was no fault of the program's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_verdict: Option<NoVerdict>,
    /// The optimizer steps taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<u64>,
    /// After running out of memory: the allocated peak on a card with no limit, plus what is outside the allocator.
    pub needed_at_least: Option<Bytes>,
    pub devices: Vec<Device>,
    /// After running out of memory: the fullest device of the same work on a card with no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundless: Option<Device>,
    /// If placeholders decided something: each run that was made. This one is the one that needs the most.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extremes: Vec<Extreme>,
    #[serde(skip_serializing_if = "Leaning::is_usual")]
    pub placeholders: Leaning,
    /// Whether it trains with no gradient checkpointing.
    #[serde(skip)]
    pub could_recompute: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Host>,
    /// If it started an inference server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serving: Option<Serving>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<Phase>,
    /// What a benchmark measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timing: Option<Timing>,
    /// For a dry run that got to its end. Of several ranks, it is the slowest one's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_timing: Option<EstimatedTiming>,
    /// After running out of memory: the estimated time of the same work on a card with no limit.
    #[serde(skip)]
    pub seconds_with_no_limit: Option<f64>,
    /// For `--trace`: the kernels of each rank.
    #[serde(skip)]
    pub timelines: Vec<(u32, Vec<TimelineEvent>)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cuda_graph: Option<Graph>,
    /// The same work on the virtual GPU, to check a measurement against.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted: Option<Box<Run>>,
    /// The hosts that any dry run behind this result contacted, or tried to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub contacted: Vec<String>,
    /// Those that `--allow-host` let it send anything to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sent_to: Vec<String>,
    pub ooms: Vec<Oom>,
    /// The least intrusive first.
    pub suggestions: Vec<Suggestion>,
    pub caveats: Vec<Caveat>,
}

impl Run {
    /// One that a signal kept from ending, or from starting.
    pub fn interrupted() -> Self {
        let (error, no_verdict) = (Some("it was interrupted".into()), Some(NoVerdict::Interrupted));
        Self { error, no_verdict, ..Self::default() }
    }

    pub fn was_interrupted(&self) -> bool {
        self.no_verdict == Some(NoVerdict::Interrupted)
    }

    pub fn had_nothing_for_gpu(&self) -> bool {
        self.no_verdict == Some(NoVerdict::GpuUnused)
    }

    /// Whether the verdict is `tight` for a doubt, and not for want of room.
    pub fn is_in_doubt(&self) -> bool {
        let doubts = self.caveats.iter().any(|caveat| caveat.decisive);
        self.verdict == Verdict::Tight && doubts && self.caveats.iter().all(|it| it.kind != CaveatKind::Tight)
    }

    /// Its server, if that was all that ran.
    pub fn server(&self) -> Option<&Serving> {
        self.serving.as_ref().filter(|serving| serving.standalone)
    }

    /// The device with the highest allocated peak.
    pub fn fullest(&self) -> Option<&Device> {
        self.devices.iter().rev().max_by_key(|device| device.peak())
    }

    /// The device to describe. After running out of memory, only the one with no limit shows the whole work.
    pub fn main_device(&self) -> Option<&Device> {
        self.boundless.as_ref().or(self.fullest())
    }

    /// What was left of the card that had the least left.
    pub fn spare(&self) -> Option<Bytes> {
        self.devices.iter().filter_map(Device::spare).min()
    }

    /// The most that a measured process held in the host's RAM.
    pub fn peak_resident(&self) -> Option<Bytes> {
        self.host.as_ref()?.peak_resident
    }

    /// Its card and sizes, if it is a cell of a sweep.
    pub fn cell(&self) -> Option<String> {
        let card = self.gpu.as_ref().and_then(|gpu| gpu.id.clone());
        let (batch, length) = (format!("batch {}", self.batch?), self.length.map(|n| format!("length {n}")));
        let parts = card.into_iter().chain([batch]).chain(length).chain(self.media.phrases());
        Some(parts.collect::<Vec<_>>().join(", "))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    #[default]
    Virtual,
    Measured,
    Snapshot,
    Log,
    /// `memory_summary()` or `memory_stats()`.
    Statistics,
    /// A trace from `torch.profiler`.
    Trace,
}

impl Source {
    /// Its name in JSON.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether it is a file in which PyTorch recorded its allocator's state.
    pub fn is_recording(self) -> bool {
        matches!(self, Self::Snapshot | Self::Statistics | Self::Trace)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Fits,
    /// It finished, but the allocator had to free its cache, the program caught an out-of-memory
    /// error, the margin is within the estimated parts, or a caveat could turn the verdict.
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

    /// Its name in JSON.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NoVerdict {
    Interrupted,
    /// The program ended well, and never put a tensor on the GPU.
    GpuUnused,
    /// Of a run that the user did not ask for, and that has a limit.
    OutOfTime,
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
    /// Who asked, if it was not PyTorch's allocator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_by: Option<Requester>,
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
    /// Whether something other than memory can give the same error.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub probable: bool,
    /// If it was read from text: which library's wording it had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reported_by: Option<String>,
    /// What its traceback shows the program doing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub during: Option<Activity>,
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
    /// Memory piled up from one iteration of a loop to the next.
    Growth,
    /// Memory outside PyTorch's allocator: there was no room for it, or it left none. It is the program's own
    /// if `process` is known.
    OutsideAllocator,
    /// An inference server had too little left for its cache.
    KvCache,
    /// The host's RAM, and not the card's.
    HostMemory,
    /// A kernel asked for more shared memory than a multiprocessor has.
    SharedMemory,
    #[default]
    Unknown,
}

/// A part of the work that has a fix of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Loss,
    Attention,
    /// In `scaled_dot_product_attention` itself.
    Sdpa,
    /// Turning quantized weights into plain ones.
    Unpacking,
    Optimizer,
    /// Reading a file with `torch.load`.
    Checkpoint,
    /// Putting a model on the card.
    Weights,
    /// Gathering the outputs of an evaluation.
    Evaluation,
    /// vLLM's capture of CUDA graphs.
    GraphCapture,
    /// Passing messages over a graph, or making its adjacency matrix.
    GraphNetwork,
}

/// What takes memory from a card without going through PyTorch's allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Requester {
    Nccl,
    CudaGraphs,
    /// An extension or a library that calls CUDA itself.
    OtherCode,
}

impl Oom {
    /// What the allocator had reserved and was not using.
    pub fn cached(&self) -> Option<Bytes> {
        Some(self.reserved?.saturating_sub(self.allocated?))
    }

    /// What other processes held. It is known only if this process's own total is.
    pub fn held_by_others(&self) -> Option<Bytes> {
        Some(self.capacity?.saturating_sub(self.process? + self.free?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_has_the_same_name_in_json() {
        for verdict in [Verdict::Fits, Verdict::Tight, Verdict::Oom, Verdict::Unknown] {
            assert_eq!(serde_json::to_value(verdict).unwrap(), verdict.name());
        }
    }
}
