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
    /// The program has waited this long for a `DataLoader`, by the real clock.
    DataWait {
        seconds: f64,
    },
    /// The program is at its end.
    End,
}

/// One process's estimate. Its lines are given by their origins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub timing: EstimatedTiming,
    pub origins: Vec<(u32, f64)>,
    pub timeline: Vec<TimelineEvent>,
    /// It is empty unless the process sent to or received from one other rank.
    pub meetings: Vec<Meeting>,
}

/// A time on a process's own clock, which waits for no other: as is likely, at each end of the range, and with a
/// host that takes no time.
pub type Moment = [f64; 4];

/// Where a process's clock depends on others, in the order of its program. Both ends give a message one number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Meeting {
    /// Its part of a message is ready.
    Gives {
        message: u64,
        at: Moment,
    },
    /// It goes on only once every part is ready, and the message has taken its time.
    Needs {
        message: u64,
        at: Moment,
        takes: Moment,
    },
    Step,
}
