//! What a process writes in its journal. The agent and the virtual GPU give their entries to the probe.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vramscope_report::{Bytes, EngineSettings, Line, Oom, Requester};

use crate::{
    clock::Reading,
    fact::Fact,
    growth::{Accumulation, Growth},
};

/// Where in Python something happened.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The innermost line of the user's own code.
    pub user: Option<Line>,
    /// The innermost line, under that one, of a library other than torch.
    pub library: Option<Line>,
}

impl Origin {
    pub fn line(&self) -> Option<&Line> {
        self.user.as_ref().or(self.library.as_ref())
    }

    pub fn innermost(&self) -> Option<&Line> {
        self.library.as_ref().or(self.user.as_ref())
    }
}

/// An error that ended a process or one of its threads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Failure {
    pub message: String,
    pub out_of_memory: bool,
    /// Whether it only says that another process has gone.
    pub follows: bool,
    /// Whether it is a fault in vramscope's own code.
    pub is_internal: bool,
    /// Set where the message needs a place. The probe puts in the current one.
    pub origin: Option<u32>,
}

/// The state of the card when an allocation failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FailedAllocation {
    pub device: u32,
    pub requested: Bytes,
    pub capacity: Bytes,
    pub allocated: Bytes,
    pub reserved: Bytes,
    pub free: Bytes,
    /// The cap that `set_per_process_memory_fraction` put on the process.
    pub limit: Option<Bytes>,
    /// All that the process held, with what was outside the allocator.
    pub process: Option<Bytes>,
    /// Who asked, if it was not PyTorch's allocator. The probe then fills in `allocated`.
    #[schemars(skip)]
    pub requested_by: Option<Requester>,
}

impl From<FailedAllocation> for Oom {
    fn from(allocation: FailedAllocation) -> Self {
        Self {
            device: Some(allocation.device),
            requested: Some(allocation.requested),
            capacity: Some(allocation.capacity),
            allocated: Some(allocation.allocated),
            reserved: Some(allocation.reserved),
            free: Some(allocation.free),
            limit: allocation.limit,
            process: allocation.process,
            requested_by: allocation.requested_by,
            ..Self::default()
        }
    }
}

/// An inference engine, or one replica of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Engine {
    pub settings: EngineSettings,
    /// Whether the program is a server and nothing else.
    pub is_standalone: bool,
    /// It has one once it has started, unless its model needs none.
    pub cache: Option<EngineCache>,
    /// If the cache would not hold one request: the longest that it would.
    pub longest_length: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EngineCache {
    pub blocks: u64,
    pub tokens: u64,
    /// How many requests of the full length it holds by vLLM's own sum, which must be at least one.
    pub requests: f64,
    /// How many its cache manager holds. That is more if old keys leave a window.
    pub users: u64,
    /// Whether it was sized from what was left after the warm-up, and not from a forecast of that.
    pub is_sized_last: bool,
}

/// What one of an engine's ranks has taken so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EngineRank {
    pub weights: Option<Bytes>,
    pub activations: Option<Bytes>,
    pub cuda_graphs: Option<Bytes>,
    /// The size of one block of the cache.
    pub block: Option<Bytes>,
}

/// One line of a process's journal. Python writes those that the schema does not skip.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
pub enum Entry {
    /// When the process started, on the clock of the record crate's `now`.
    #[schemars(skip)]
    Began {
        at: u64,
    },
    Exited {
        status: i32,
        at: u64,
    },
    /// It was ended by SIGTERM.
    #[schemars(skip)]
    Terminated {
        at: u64,
    },
    /// Gives a number to an origin, for counters and other entries to refer to.
    #[schemars(skip)]
    Origin {
        id: u32,
        origin: Origin,
    },
    /// The process and its libraries. A later entry replaces an earlier one.
    Process {
        rank: Option<u32>,
        local_rank: Option<u32>,
        is_daemon: bool,
        is_one_liner: bool,
        is_compile_worker: bool,
        versions: BTreeMap<String, String>,
        allocator_settings: Option<String>,
    },
    /// The functions on the stack at the last failed allocation, outermost first.
    RanOutIn {
        functions: Vec<String>,
    },
    /// It trained with no checkpointing.
    KeptActivations,
    Card {
        index: u32,
        name: String,
        /// The threads that it can hold at once, which decide the size of its context.
        resident_threads: u32,
        capacity: Bytes,
    },
    /// The process has made a context on a virtual card, which it knows by this `index`.
    #[schemars(skip)]
    Context {
        index: u32,
        card: u32,
        /// Only a job under `--world-size` has more than one.
        machine: u32,
    },
    /// One reading of what the process holds on a real card outside PyTorch's allocator, with its context.
    Measured {
        index: u32,
        outside: Bytes,
    },
    /// The fact is about `line`, or with none about the origin, which the probe fills in.
    Found {
        fact: Fact,
        line: Option<Line>,
        #[serde(default)]
        #[schemars(skip)]
        origin: u32,
    },
    Oom {
        allocation: FailedAllocation,
        #[serde(default)]
        #[schemars(skip)]
        origin: u32,
        /// What was piling up at that moment. Lines are given by their origins.
        #[serde(default)]
        #[schemars(skip)]
        accumulations: Vec<Accumulation>,
    },
    /// What has piled up on a device over the whole run, and what was still climbing at its end.
    #[schemars(skip)]
    Growth {
        index: u32,
        accumulations: Vec<Accumulation>,
        growths: Vec<Growth>,
    },
    /// The allocator was refused memory, and gave its cache back to try again.
    CacheFreed,
    /// What the virtual clock made of the whole process.
    #[schemars(skip)]
    Clock(Box<Reading>),
    /// PyTorch's own peaks, for when the probe saw no allocation.
    Peaks {
        index: u32,
        allocated: Bytes,
        reserved: Bytes,
    },
    /// An error that the program did not catch, or that it would meet on a real card.
    Failed(Failure),
    /// An error that the program printed or exited on, after which it allocated nothing.
    LastError(Failure),
    /// The process made ready for work that it never did: a step, or else any pass of its model.
    Undone {
        has_optimizer: bool,
        /// Whether it asked a `DataLoader` for a batch, and so meant to run the model.
        wanted_data: bool,
    },
    /// The interpreter's torch cannot run on the virtual GPU. The message gives the fix.
    Unusable {
        message: String,
    },
    /// The process has done what was asked, and is ending for that reason: it took the steps of `--steps`, or
    /// its server is ready.
    Stopped,
    /// For each of these two, a later entry replaces an earlier one.
    Engine(Box<Engine>),
    EngineRank(EngineRank),
}

impl Entry {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("an entry has only string keys")
    }
}
