//! What a process can report about its run, beside its counters.
//!
//! A fact says what happened, with the bytes at stake where they are known. It has no wording and no rank: the
//! `judge` crate decides whether it could change the verdict, and what the user reads.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vramscope_report::Bytes;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Fact {
    // The environment.
    HookMissing { library: String, version: String, problem: String, on_miss: OnMiss },
    UntestedVersion { package: String, version: String, newest: String },
    NoKernelsForCard { torch: String, cuda: String, card: String, capability: (u8, u8), install: String },
    KeptOffline { tracker: String },
    HubCallSkipped { method: String },
    HubRequestStopped { method: String, path: String },

    // What could not be measured.
    NoSourceLines { python: String },
    AllocatorNotHooked { reason: String },
    DriverHidesProcess,
    NeighboursUnread { error: String },
    UncoveredCall { function: String },
    TimerRead,
    Mispredicted,
    RanOutInReplay,

    // Memory that is estimated, or left out.
    ConvolutionWorkspace { bytes: Bytes },
    CudnnWorkspaces,
    EmptySolverWorkspaces,
    EmptySparseWorkspaces,
    RecurrentScratch,
    AsyncPool,
    BlocksHeldForStreams,
    CpuAdamInFloat32,

    // Kernels that are absent.
    FlashStub { version: u8, hub_kernel: Option<String> },
    FlashStubScratchTight { version: u8 },
    WentWithoutFlash { version: u8 },
    HubLayersNotFetched { repository: String },
    FlashInferWorkspace { kernel: String },
    ServerLacks { package: String, install: Option<String> },

    // Memory that a change would avoid. The first two come with their line, or the first of their `lines`.
    // `scores` are those of one call, and are given if the line holds more than attention.
    MathAttention { usable: Vec<String>, reasons: Vec<String>, scores: Option<Bytes> },
    ReferenceKernel { function: String, package: String, lines: u32 },
    GraphUnused,

    // Values that no kernel computed. A guess comes from comparing unknown floats.
    FloatRead,
    EarlyStopping,
    IntegerRead { is_guess: bool, may_be_single: bool },
    CountRead { operator: String, is_guess: bool, is_zero: bool },
    NativeRead,
    PinnedWrite,
    SharedTensor,
    UntraceableFloat,
    FloatUsedElsewhere,
    FloatMayDecide,
    PlaceholderUsed(Placeholder),
    LoopEnded { was_growing: bool, had_more_items: bool },
    BroadcastSkipped { rank: u32 },

    // Work that did not run.
    LibraryThreadFailed { error: String },
    RetriesEnded { times: u32 },
    TooManyRanks { most: u32 },
    NoOptimizer { passes: u32 },
    IdleOptimizer,
    GrowingOptimizerState,
    WeightsWithoutState { share: f64 },
    RanOutOnEarlyBatch { batch: u64 },
    BatchesMayVary { reason: String },
    LastBatchesChanged,
    LoaderFailed { obstacle: String },
    LookedAhead { only_first: Option<u64>, largest: Option<(u64, String)> },

    // How the model differs from the one that was asked for.
    StaleCache { repository: String, files: Vec<String>, cause: String },
    WeightsFromConfig { model: String, dtype: String },
    WeightsNotSpared { file: Option<String> },
    RemoteCodeUnused { model_type: String },
    TaskGuessed { file: String, cause: String },
    NoArchitecture { built: String },
    HeadLeftOut { architecture: String },
    OtherArchitecture { architecture: String, built: String },
    Float16ForBfloat16,
    LanguageModelOnly,

    // How its input differs.
    InputGuessed { what: String, guess: String, cause: String, advice: String },
    ImagesNotFed { class_name: String },
    AudioNotFed { class_name: String, advice: String },
    NoImageToken,
    TowerResized { made_for: u64, pixels: u64 },
    ImageScaledDown { pixels: u64 },
    ClipCut { window: f64, windows: Option<u64>, is_generating: bool },
    SizeRounded { name: String, asked: u64, used: u64 },

    // Quantized weights. `cards` is how many they are spread over.
    Requantized { format: String },
    ExpertsInFloat32,
    ExpertsLeftWhole,
    CheckpointUnlisted,
    CheckpointDiffers { stored: Bytes, counted: Bytes, cards: u32 },
    CheckpointPartlyLoaded { loaded: Bytes, expected: Bytes, cards: u32 },
    FormatKernelsAbsent { format: String, largest_matrix: Bytes, reason: String },
    Fp8KernelsAbsent,
    WeightsUnpacked { format: String, growth: Bytes, reason: String },
    WeightsMayUnpack { risk: String, growth: Bytes, cards: u32 },
    ExpertsStacked { bytes: Bytes },
}

/// What is at stake without a patch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnMiss {
    Safety,
    Figure,
    Label,
    Speed,
}

/// A value that no kernel computed, at a line where it decides something.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Placeholder {
    pub used_as: Use,
    pub is_float: bool,
    /// Whether it is the shape of a tensor, as after `nonzero`.
    pub is_shape: bool,
    /// Whether a real card could have given it, as with a token, a route or a random draw.
    pub is_plausible: bool,
    /// Whether it counts what a mask selects, which runs with other placeholders take at both extremes.
    pub is_bounded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Use {
    Branch,
    Integer,
    Bound,
    Size,
}
