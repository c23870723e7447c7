//! Reads and analyses PyTorch's memory snapshots and its out-of-memory messages. It needs no torch, and
//! never runs anything that a file names.

#![forbid(unsafe_code)]

mod analysis;
mod decode;
mod error;
mod input;
mod log;
mod model;
mod pickle;
mod replay;

pub use error::Error;
pub use input::{Content, read};
pub use model::Snapshot;
pub use replay::{Script, Step};

/// The most bytes that are read from one file, after decompression.
pub const MAX_BYTES: u64 = 32 << 30;
/// The deepest that containers may nest in a pickle. A snapshot needs 7.
pub const MAX_NESTING: usize = 1000;
