//! Growth: memory that a line keeps from one iteration of a loop to the next.

mod tracker;
mod warnings;

pub use tracker::{Allocation, BlockTag, GrowthTracker};
pub use warnings::{accumulation_warning, cache_warning, growth_warning};
