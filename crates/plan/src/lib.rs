//! Answers that take many runs on the virtual GPU: sweeps, searches, suggestions, replays and servers.

mod fit;
mod job;
mod parallel;
mod program;
mod search;
mod serve;
mod sizes;
mod suggestions;
mod what_if;

pub use fit::{Fit, IdleWorker, Planner};
pub use job::{Prepared, conflict};
pub use program::{Variable, search_program, vary_program};
pub use search::LIMIT;
pub use serve::{Demand, EngineFlags, Serve};
pub use sizes::{Pixels, Shape, Sizes};
pub use what_if::WhatIf;
