//! The virtual GPU: a stand-in for the CUDA libraries, preloaded into the user's process.
//!
//! Kernels do nothing and `cudaMalloc` keeps books. [`api`] has the C entry points, one file for each
//! library. They are thin, over a [`ledger`] that is safe Rust. Every entry point sets its outputs or
//! fails, and one that is not covered says its name.

#[macro_use]
mod abi;
mod api;
mod arena;
mod board;
mod collectives;
mod config;
mod error;
mod ledger;
mod machine;
mod peers;
mod presence;
mod probe;
mod transfer;
