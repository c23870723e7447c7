//! A server's speed. The engine's own scheduler says what each step holds, and this keeps the time.

mod benchmark;
mod step;

use vramscope_protocol::serving::{Lengths, Turn, Turned};

pub use self::benchmark::{Benchmark, Server};

/// Decides which requests each step works on.
pub trait Scheduler {
    type Error;

    /// Starts a benchmark, whose requests are numbered from 0.
    fn begin(&mut self, lengths: Lengths) -> Result<(), Self::Error>;
    fn take(&mut self, turn: Turn) -> Result<Turned, Self::Error>;
}
