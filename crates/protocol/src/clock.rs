//! What the agent tells the virtual clock, and what that leaves in the journal.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vramscope_report::{EstimatedTiming, TimelineEvent};

/// A point in the program that says what is to be timed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
pub enum Mark {
    /// Loading is over, and nothing before this counts. With `is_one_call`, the rest is not searched for repeats.
    Begin {
        is_one_call: bool,
    },
    /// An iteration of training has ended.
    Step,
    /// A piece of work that may be repeated has ended.
    Lap,
    /// The last lap counts this many more times, for others like it that are not run.
    Repeat {
        times: f64,
    },
    FirstToken,
    /// The program is at its end.
    End,
}

/// One process's estimate. Its lines are given by their origins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub timing: EstimatedTiming,
    pub origins: Vec<(u32, f64)>,
    pub timeline: Vec<TimelineEvent>,
}
