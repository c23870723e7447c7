//! All that passes between the Rust program, the libraries that it preloads, and Python.
//!
//! A message is one line of JSON, an object whose `type` is its name. `python/vramscope/_protocol` has
//! Python's side, file for file, and `tests/agreement.rs` fails if the two differ. Both sides ship in one
//! wheel, so none of this is a stored format.

pub mod clock;
pub mod files;
pub mod growth;
pub mod job;
pub mod journal;
pub mod variables;
pub mod work;
pub mod worker;
