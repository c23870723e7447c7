//! Launches programs and workloads, and turns their records into reports.

mod assemble;
mod bench;
mod child;
mod doctor;
mod error;
mod fit;
pub mod guard;
mod interrupts;
mod job;
pub mod keeper;
mod program;
mod python;
mod search;
mod snapshots;
mod stage;
mod supervise;
mod tree;
mod what_if;
mod worker;

pub use bench::Bench;
pub use doctor::{Check, check_setup};
pub use error::Error;
pub use fit::Fit;
pub use job::{Job, Sizes};
pub use program::Program;
pub use python::default_python;
pub use search::Axis;
pub use what_if::WhatIf;

use vramscope_report::Bytes;

/// How a command is getting on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// Importing libraries and building the model.
    Starting,
    /// The fullest device of a running program.
    Running {
        steps: u64,
        allocated: Bytes,
        peak_allocated: Bytes,
        peak_reserved: Bytes,
    },
    Cells {
        done: usize,
        total: usize,
    },
    /// The tokens of all the cells that are running.
    Generating {
        done: u64,
        total: u64,
    },
    /// A search is running this value.
    Trying(u64),
    /// Changes that may make the work fit are being run.
    Suggesting,
    /// The work ran out of memory, and is running again on a boundless card.
    Sizing,
    /// A benchmark is running its cells on the virtual GPU too.
    Predicting,
    Replaying,
}
