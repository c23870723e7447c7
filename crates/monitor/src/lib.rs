//! Memory as the system sees it: cards through NVML, and the host's RAM.

mod cards;
pub mod host;

pub use cards::{Card, Driver, Error, Holding, Process};
