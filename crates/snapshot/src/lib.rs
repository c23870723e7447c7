//! Reads and analyses PyTorch's memory snapshots, profiler traces, statistics and out-of-memory messages. It needs
//! no torch, and never runs anything that a file names.

#![forbid(unsafe_code)]

mod analysis;
mod decode;
mod error;
mod input;
mod log;
mod model;
mod notebook;
mod pickle;
mod replay;
mod skipped;
mod statistics;
mod trace;

pub use error::Error;
pub use input::{Content, read};
pub use model::Snapshot;
pub use replay::{Script, Step};

/// The most bytes that are read from one file, after decompression.
pub const MAX_BYTES: u64 = 32 << 30;
/// The deepest that containers may nest in a pickle. A snapshot needs 7.
pub const MAX_NESTING: usize = 1000;

/// No card has this many bytes. The limit keeps every sum within 64 bits.
const MAX_SIZE: u64 = 1 << 50;
const MAX_DEVICES: usize = 256;
/// The most points on a timeline.
const MAX_POINTS: usize = 50_000;
const MAX_OOMS: usize = 1000;
