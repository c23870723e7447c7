//! The memory that a source line keeps from one iteration of a loop to the next.

use serde::{Deserialize, Serialize};

/// The memory that a line has accumulated over the iterations of a loop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Accumulation {
    pub line: u32,
    pub bytes: u64,
    /// The iterations in which it grew.
    pub iterations: u32,
    /// Whether the loop freed almost nothing, like one that only loads data.
    pub is_loading: bool,
    /// Whether no other call was repeated meanwhile, as in a loop over layers.
    pub is_only_loop: bool,
    /// Whether its iterations asked for very different amounts, as in a loop over weights and biases.
    pub is_uneven: bool,
}

/// What a line has gained over the last optimizer steps, in each of which it grew.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    pub line: u32,
    pub bytes: u64,
    pub steps: u32,
}
