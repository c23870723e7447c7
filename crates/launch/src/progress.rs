//! How a command is getting on.

use vramscope_report::Bytes;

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
    /// An inference engine is starting, which takes a minute or more.
    StartingEngine,
    /// A search is running this value.
    Trying(u64),
    /// So many layouts have been run, and so many of them fit.
    Planning {
        ran: usize,
        fit: usize,
    },
    /// Changes that may make the work fit are being run.
    Suggesting,
    /// The work ran out of memory, and is running again on a card with no limit.
    FindingNeed,
    /// A placeholder decided something, and the program is running again with others.
    Bounding,
    /// Steps of a generation were skipped wrongly, and the program is running again with them all.
    Unshortening,
    /// A benchmark is running its cells on the virtual GPU too.
    Predicting,
    Replaying,
}
