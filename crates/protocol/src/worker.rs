//! The requests that a worker reads from standard input, and the replies that it writes.
//!
//! | Role | Request | Replies |
//! |---|---|---|
//! | `fit` | `Build` | `Ready`; or the worker ends, if it is too stale for another |
//! | | `RunCells` | any number of `Tokens` and `Irregular`, and then one `Done` |
//! | | `Forget` | `Idle`, and then it takes another `Build`; or the worker ends |
//! | `bench` | `Load`, once | `Ready` |
//! | | `DescribeHardware` | `Hardware`, `Done` |
//! | | `Trial` | `Settled` |
//! | | `Time` | `Timed`; or `Done`, if it asks for no calls |
//! | `replay` | `Replay`, once | `Done` |
//! | `doctor` | none | a `Check` for each package |
//! | `card` | `ReadCard` | `CardReading` |
//! | | `ReadRates` | `CardRates` |
//! | `serve` | `StartEngine`, once | `Started`, if it starts and its model generates text |
//! | | `CountUsers` | `Users` |
//! | | `Benchmark`, and then `Turn` | `Turned`, for each turn |
//!
//! A trial may break off with `TrialFailed` and `Done`, and a worker with `Refused`, `Unusable` or `Crashed`.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;
use vramscope_report::{Bytes, Method, Recipe};

use crate::{
    fact::Fact,
    job::{Job, Resolved},
    journal::{FailedAllocation, Failure},
    serving::{Lengths, Started, Turn, Turned},
};

/// The module of `vramscope._worker` that serves the requests.
#[derive(Clone, Copy, Debug, IntoStaticStr, JsonSchema)]
#[strum(serialize_all = "lowercase")]
#[schemars(rename_all = "lowercase")]
pub enum Role {
    Fit,
    Bench,
    Replay,
    Doctor,
    Card,
    Serve,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
pub enum Request {
    /// Import the packages, and build the model with no weights.
    Build {
        job: Job,
        packages: Vec<String>,
        /// The variables that describe the first card.
        environment: BTreeMap<String, String>,
    },
    /// End the cells that are still running, and drop the model.
    Forget,
    /// Start each of these in a forked process, and wait until any cell that is running has ended.
    RunCells {
        cells: Vec<Cell>,
    },
    /// Import the packages, and load the model on the host.
    Load {
        job: Job,
        packages: Vec<String>,
        method: Method,
    },
    DescribeHardware,
    Trial(Trial),
    /// Time this many more calls in the trial that is running.
    Time {
        calls: usize,
    },
    /// Put the steps in this file to the allocator. [`crate::files`] has their form.
    Replay {
        path: PathBuf,
    },
    /// Run a small model on the first card, and keep its context.
    ReadCard,
    /// Time a few large kernels on it.
    ReadRates,
    /// Start vLLM with these flags and no weights.
    StartEngine {
        model: String,
        flags: Vec<String>,
    },
    /// How many requests of this length the cache holds.
    CountUsers {
        length: u64,
    },
    /// The requests from here on have these lengths.
    Benchmark(Lengths),
    Turn(Turn),
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
pub enum Reply {
    Idle,
    Ready {
        resolved: Box<Resolved>,
    },
    /// How many tokens a cell has generated.
    Tokens {
        id: usize,
        done: u64,
    },
    /// A cell has skipped steps from this token on, and a real step then differed. Its record is void.
    Irregular {
        id: usize,
        token: u64,
    },
    /// A cell, trial or replay has ended. The `id` is 0 for all but a cell.
    Done {
        id: usize,
        exit_code: i32,
    },
    Hardware(Hardware),
    Settled(Settled),
    Timed {
        samples: Vec<Sample>,
    },
    TrialFailed(TrialFailed),
    Check(Check),
    CardReading(CardReading),
    CardRates {
        float32_tflops: f64,
        half_tflops: f64,
        bfloat16_tflops: Option<f64>,
        memory_gb_per_s: f64,
        host_gb_per_s: f64,
    },
    Started(Started),
    Users {
        count: u64,
    },
    Turned(Turned),
    /// The user's input is wrong. The message gives the fix.
    Refused {
        message: String,
    },
    /// The interpreter or its packages cannot do the job. The message gives the fix.
    Unusable {
        message: String,
    },
    /// The same, for a reason that a dry run would only flag.
    CannotRun {
        fact: Fact,
    },
    /// vramscope's own code has failed. The traceback is on the worker's standard error.
    Crashed {
        message: String,
    },
}

/// One run of a job on the virtual GPU.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Cell {
    pub id: usize,
    pub job: Job,
    pub packages: Vec<String>,
    pub batch: u64,
    pub length: Option<u64>,
    /// If the job has a trainer.
    pub recipe: Option<Recipe>,
    /// The tokens that earlier tries of this cell found `Irregular`.
    pub mistakes: Vec<u64>,
    /// The variables that give the cell its own card and record.
    pub environment: BTreeMap<String, PathBuf>,
}

/// One way of running one cell of a benchmark.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Trial {
    pub batch: u64,
    pub length: Option<u64>,
    /// Whether to capture it as a CUDA graph.
    pub graph: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Hardware {
    pub card: Option<RealCard>,
    pub threads: u32,
    pub versions: BTreeMap<String, String>,
    pub allocator_settings: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RealCard {
    pub index: u32,
    pub name: String,
    pub uuid: String,
    pub capability: (u8, u8),
    pub capacity: Bytes,
    pub count: u32,
}

/// A card's properties, and its memory once a small model has run.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CardReading {
    pub name: String,
    pub capability: (u8, u8),
    pub multiprocessors: u16,
    pub capacity: Bytes,
    pub l2: Option<Bytes>,
    pub memory_clock_mhz: Option<u16>,
    pub memory_bus_bits: Option<u16>,
    /// Whether its memory is the host's RAM.
    pub is_integrated: bool,
    /// By every process on the card.
    pub used: Bytes,
    /// By this process's allocator.
    pub reserved: Bytes,
    pub torch: String,
}

/// The memory once a trial has reached its peaks. The allocator's figures are for CUDA alone.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Settled {
    /// The tokens in each sequence of the input, with those of an image.
    pub tokens: Option<u64>,
    pub loaded: Bytes,
    pub peak_allocated: Option<Bytes>,
    pub peak_reserved: Option<Bytes>,
    pub cache_freed: bool,
    pub peak_resident: Bytes,
    /// For a graph: how its attention differs from that of the eager pass, if it does.
    pub other_attention: Option<String>,
}

/// The times of one call.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Sample {
    pub seconds: f64,
    pub first_token: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct TrialFailed {
    pub failure: Failure,
    pub allocations: Vec<FailedAllocation>,
}

/// One line of `doctor`. It is also that command's JSON, which is released.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    /// What was found, or else the cause and the fix.
    pub detail: String,
}
