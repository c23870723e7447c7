//! What the virtual clock estimates. Times are seconds.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One step or call, as it would run on a real card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EstimatedTiming {
    pub of: Timed,
    #[serde(flatten)]
    pub time: Estimate,
    pub bound: Bottleneck,
    /// The tokens fed, or when generating the new tokens, on all ranks together.
    pub tokens_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequences_per_s: Option<f64>,
    /// The same work with no wait for the host.
    pub cuda_graph_seconds: f64,
    /// The same kernels at the datasheet's rates.
    pub roofline_seconds: f64,
    /// The share of the card's peak FLOP/s. What checkpointing computes again counts twice.
    pub peak_flops_share: f64,
    pub launches: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_token: Option<Estimate>,
    /// The mean for the tokens after the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_token: Option<Estimate>,
    /// How long the card is busy with each. Streams overlap, so they can add up to more than the whole.
    pub kinds: Vec<KindTime>,
    /// The slowest lines. Each has the time of its backward pass too.
    pub lines: Vec<LineTime>,
    /// Work of which only a lower bound is known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unpriced: Vec<Unpriced>,
    /// Whether the card's rates are scaled from a similar card's.
    pub scaled: bool,
    /// Whether work with only a lower bound may be a large share, so that the range has no true high end.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub at_least: bool,
    /// Large parts of the time that often fall outside their range on a real machine.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub doubts: Vec<Doubt>,
    /// Whether products ran in bfloat16 on a card with no tensor cores for it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub emulated_bfloat16: bool,
    /// The part of the collectives and copies that no kernel hid.
    pub exposed_communication_seconds: f64,
    /// What the program waited for a `DataLoader`, as measured on this machine. It is no part of the time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_seconds: Option<f64>,
    /// For a job of several ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wiring: Option<Wiring>,
    /// For a pipeline, the busiest first. The other figures are of that one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<Stage>,
    pub left_out: Vec<String>,
    /// The last intervals that the program timed with CUDA events.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub timers: Vec<Timer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Cost>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// The host is busy launching kernels for most of the time.
    Host,
    /// Those that are grouped, have channels that are no multiple of 8, or do not run on tensor cores.
    Convolutions,
}

/// How a job's cards were taken to be joined.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wiring {
    pub machines: u32,
    pub cards_per_machine: u32,
    /// Otherwise the cards of a machine share PCIe.
    pub nvlink: bool,
    /// For each card.
    pub network_gbits: f64,
    pub network_is_assumed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub rank: u32,
    /// How long it waits for other stages in a step.
    pub idle_seconds: f64,
}

/// A time, and the range in which the real one should lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Estimate {
    pub seconds: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    pub fn times(self, factor: f64) -> Self {
        Self { seconds: self.seconds * factor, low: self.low * factor, high: self.high * factor }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Timed {
    /// From one step of the optimizer to the next.
    Step,
    /// The only step that was taken. It also makes the optimizer's state.
    FirstStep,
    /// A call of the model, or under `fit` of `generate` or of a pipeline.
    Call,
    /// All from the first forward pass to the end, for a program that repeats nothing.
    #[default]
    Program,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    #[default]
    Compute,
    Memory,
    /// The card waits for Python to launch kernels.
    Host,
    /// The card waits for an offloaded optimizer.
    HostOptimizer,
    /// Collectives, or copies to and from the host.
    Communication,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KernelKind {
    Matmul,
    Attention,
    Convolution,
    Elementwise,
    /// With softmax, normalization and pooling.
    Reduction,
    Indexing,
    /// With the other `foreach` kernels, such as those that clip gradients.
    Optimizer,
    /// An offloaded optimizer, for which the card waits.
    HostOptimizer,
    Triton,
    Copy,
    Collective,
    Other,
}

impl KernelKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Matmul => "matrix products",
            Self::Attention => "attention",
            Self::Convolution => "convolutions",
            Self::Elementwise => "elementwise",
            Self::Reduction => "reductions, norms",
            Self::Indexing => "indexing",
            Self::Optimizer => "optimizer",
            Self::HostOptimizer => "optimizer, on the CPU",
            Self::Triton => "Triton's kernels",
            Self::Copy => "copies to or from the card",
            Self::Collective => "collectives",
            Self::Other => "other kernels",
        }
    }

    /// Whether it takes a link's time, and not the multiprocessors'.
    pub fn is_communication(self) -> bool {
        matches!(self, Self::Copy | Self::Collective)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct KindTime {
    pub kind: KernelKind,
    pub seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LineTime {
    pub file: String,
    pub line: u32,
    pub seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unpriced {
    pub name: String,
    pub launches: u64,
    /// The lower bound that was counted.
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timer {
    #[serde(flatten)]
    pub time: Estimate,
    pub roofline_seconds: f64,
}

/// In the currency of `--price`, for all the cards of the job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    pub per_hour: f64,
    /// Of a thousand of what was timed. Its range is in proportion to the time's.
    pub per_thousand_steps: f64,
    pub per_million_tokens: Option<f64>,
}

/// One kernel on the estimated timeline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimelineEvent {
    pub name: String,
    pub kind: KernelKind,
    pub card: u32,
    /// In the order of their first use.
    pub stream: u32,
    /// When the host launched it.
    pub launched: f64,
    pub start: f64,
    pub end: f64,
}
