//! The books of the virtual machine, in safe Rust that knows nothing of C.

#![forbid(unsafe_code)]

mod knowledge;
mod memory;
pub mod reduction;
mod space;
mod streams;

pub use knowledge::{Knowledge, Level, Strided};
pub use memory::{Alone, Memory, Neighbours, Room};
pub use space::GRANULE;
pub use streams::{CaptureStatus, Streams};
