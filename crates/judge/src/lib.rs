//! Turns what the processes of a run recorded into its verdict, its margin and its caveats.
//!
//! [`Findings`] gathers the records, and judges them once it is told how the command ended. It reads no file and
//! starts no process.

mod avoidable;
mod caveats;
mod contacts;
mod cures;
mod device;
mod ending;
mod estimates;
mod extremes;
mod facts;
mod findings;
mod growth;
mod host;
mod managed;
mod measured;
mod need;
mod outcome;
mod paths;
mod pipeline;
mod process;
mod serving;
mod sharing;
mod time;
mod verdict;
mod words;

pub use caveats::{decisive_caveats, tidy_caveats};
pub use contacts::{Closure, Contacts};
pub use cures::try_cures;
pub use ending::Bug;
pub use estimates::{absent_ranks_caveat, stand_for_ranks};
pub use extremes::bound_guesses;
pub use facts::{caveat_of, weigh};
pub use findings::{Findings, Unusable};
pub use need::find_needs;
pub use outcome::{Ending, Stop, describe_exit};
pub use process::Process;
pub use verdict::{Pressure, set_verdict};
