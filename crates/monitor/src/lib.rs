//! Memory as a running process or the system sees it: cards through NVML, the host's RAM, and the
//! peaks of PyTorch's allocator.

pub mod allocator;
mod cards;
pub mod cgroup;
mod driver;
pub mod host;
mod jump_slot;
mod meter;
mod sampler;

pub use cards::{Card, Memory, Process};
pub use driver::{Driver, Error, Holding};
pub use meter::Meter;
pub use sampler::Sampler;
