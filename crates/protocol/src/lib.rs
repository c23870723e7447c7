//! All that passes between the Rust program, the libraries that it preloads, and Python.
//!
//! A message is one line of JSON, an object whose `type` is its name. `tests/python.rs` generates Python's side,
//! in `python/vramscope/_protocol`. Both sides ship in one wheel, so none of this is a stored format.

pub mod clock;
pub mod fact;
pub mod files;
pub mod growth;
pub mod job;
pub mod journal;
pub mod network;
pub mod serving;
pub mod variables;
pub mod work;
pub mod worker;
