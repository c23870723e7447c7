//! The virtual GPU: a replacement for the CUDA libraries, preloaded into the user's process.
//!
//! Kernels do nothing, and `cudaMalloc` only counts bytes. [`api`] has the C entry points, one file for each
//! library. They are thin wrappers over the [`ledger`], which is safe Rust, and the [`clock`]. Every entry point either sets its
//! outputs or fails, and an unsupported one prints its name.

#[macro_use]
mod abi;
mod api;
mod arena;
mod caller;
mod clock;
mod collectives;
mod config;
mod constants;
mod error;
mod global;
mod ledger;
mod liveness;
mod machine;
mod members;
mod nccl_buffers;
mod nccl_times;
mod operators;
mod peers;
mod probe;
mod shared_usage;
mod timing;
mod transfer;
mod workspaces;
