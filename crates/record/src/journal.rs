use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vramscope_report::{Bytes, CaveatKind, Line, Oom};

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
}

/// One line of a process's journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Entry {
    /// Gives a number to an origin, for tallies and other entries to refer to.
    Origin {
        id: u32,
        origin: Origin,
    },
    /// The process and its libraries. A later entry replaces an earlier one.
    Process {
        rank: u32,
        versions: BTreeMap<String, String>,
        allocator_settings: Option<String>,
    },
    Card {
        index: u32,
        name: String,
        major: u8,
        capacity: Bytes,
    },
    Caveat {
        kind: CaveatKind,
        message: String,
        #[serde(default)]
        decisive: bool,
        #[serde(default)]
        origin: u32,
    },
    /// The process cannot get on without real values, and is ending for that reason.
    Stuck {
        message: String,
        #[serde(default)]
        origin: u32,
    },
    Oom {
        oom: Oom,
        #[serde(default)]
        origin: u32,
    },
    /// The allocator was refused memory, and gave its cache back to try again.
    CacheFreed,
    /// PyTorch's own peaks, for when the probe heard nothing.
    Peaks {
        index: u32,
        allocated: Bytes,
        reserved: Bytes,
    },
    /// An exception that the program did not catch.
    Failed {
        message: String,
        out_of_memory: bool,
    },
    /// The interpreter's torch cannot run on the virtual GPU. The message gives the fix.
    Unusable {
        message: String,
    },
    /// The process took the steps that `--steps` asks for, and is ending for that reason.
    Stopped,
}

impl Entry {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("an entry has only string keys")
    }
}
