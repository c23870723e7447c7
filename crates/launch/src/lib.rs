//! Starts a program or a worker under a guard, and owns its whole tree of processes.
//!
//! Each launch has a [`Scratch`] folder, where its processes leave their records.

mod child;
mod compile_cache;
mod doctor;
mod error;
pub mod guard;
mod interrupts;
pub mod keeper;
mod line;
mod measure;
mod program;
mod progress;
mod python;
mod runner;
mod scratch;
mod snapshots;
mod stderr;
mod supervise;
mod tree;
mod worker;

pub use doctor::check_setup;
pub use error::{Context, Error, Result};
pub use interrupts::was_interrupted;
pub use line::Line;
pub use measure::{Measured, measure_card};
pub use program::{Program, is_notebook};
pub use progress::Progress;
pub use python::default_python;
pub use runner::Runner;
pub use scratch::{Scratch, allocator_variables};
pub use worker::Worker;
