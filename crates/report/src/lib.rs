//! The report that every command produces and every renderer reads. This crate is the schema alone: the rules
//! that fill it in are in `judge` and `diagnose`.
//!
//! Its JSON form is a contract: fields may be added, never renamed or removed. What is not known
//! is left out or `null`, never 0.

mod bytes;
mod category;
mod caveat;
mod comparison;
mod detail;
mod device;
mod estimate;
mod host;
mod lines;
mod media;
mod planning;
mod plans;
mod reruns;
mod run;
mod serving;
mod setup;
mod snapshot;
mod statistics;
mod timing;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use bytes::{Bytes, ParseBytesError};
pub use category::Category;
pub use caveat::{Caveat, CaveatKind};
pub use comparison::{Allowance, Change, Comparison, PEAKS, Pair, Spending};
pub use detail::{Detail, Flame, Point, SegmentMap, Span, Timeline};
pub use device::{Device, Managed, Neighbours, OtherParts, Split};
pub use estimate::{
    Bottleneck, Cost, Doubt, Estimate, EstimatedTiming, KernelKind, KindTime, LineTime, Stage, Timed,
    TimelineEvent, Timer, Unpriced, Wiring,
};
pub use host::{Host, HostPeaks, RankOnHost};
pub use lines::{Line, Site};
pub use media::Media;
pub use planning::{Bound, Maximum, Suggestion};
pub use plans::{Dollars, Goal, Layout, Plan, Recipe, Rejected, Search};
pub use reruns::{Cure, Extreme, Guess, Leaning};
pub use run::{Activity, Cause, NoVerdict, Oom, Phase, Requester, Run, Source, Verdict};
pub use serving::{EngineSettings, Limits, Load, Serving, Speed};
pub use setup::{Assumption, Gpu, Guard, Machine, Mesh, Method, Mode, Model, Strategy, Techniques, Workload};
pub use snapshot::{Annotated, Fragmentation, Pin, Share, SnapshotFigures};
pub use statistics::Statistics;
pub use timing::{Graph, Latency, Timing};

/// The version of the JSON form.
pub const SCHEMA: u32 = 1;

/// The runs of one command, and what is needed to repeat them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub schema: u32,
    /// The name of a block of Python that was tracked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// The command line of the user's program.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub program: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<Model>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<Workload>,
    /// How a benchmark was taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<Method>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<Machine>,
    /// With several cards there is none here, and each run names its own.
    pub gpu: Option<Gpu>,
    /// Versions by package name, vramscope's and Python's among them.
    pub versions: BTreeMap<String, String>,
    /// The value of `PYTORCH_CUDA_ALLOC_CONF`.
    pub allocator_settings: Option<String>,
    pub guard: Option<Guard>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<Bytes>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub assumed: Vec<Assumption>,
    /// For `diff`. The runs are then those of both sides, in order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<Comparison>,
    /// The answer of the search, if there was only one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_batch: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_length: Option<u64>,
    /// For `--max`. The runs are then those at the largest value and at the next, for each in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub maxima: Vec<Maximum>,
    /// For `plan`: the question, and what was ruled out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub search: Option<Search>,
    /// For `plan`: those that fit, the best first. The runs are then theirs, in order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plans: Option<Vec<Plan>>,
    /// Whether a signal ended the command before its work was done.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub interrupted: bool,
    pub runs: Vec<Run>,
}

impl Report {
    /// A report with no runs, stamped with the current versions.
    pub fn new() -> Self {
        let versions = BTreeMap::from([("vramscope".into(), env!("CARGO_PKG_VERSION").into())]);
        Self { schema: SCHEMA, versions, ..Self::default() }
    }

    /// By how much the highest reserved peak exceeds the budget. The context, an estimate, is left out.
    pub fn over_budget(&self) -> Option<Bytes> {
        let used = self.runs.iter().flat_map(|run| &run.devices).filter_map(Device::reserved_by_all).max()?;
        self.budget.filter(|budget| used > *budget).map(|budget| used.saturating_sub(budget))
    }
}
