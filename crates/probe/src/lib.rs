//! Intercepts every allocation and free of PyTorch's CUDA allocator, on virtual and real GPUs.
//!
//! The library is preloaded into the user's process. `libc10_cuda` reports each event to a function
//! in `libc10` that feeds the profiler; [`allocator`] defines a function of the same name, which the
//! loader finds first. [`agent`] is what the Python agent and the virtual GPU call.

mod agent;
mod allocator;
mod daemons;
mod files;
mod frames;
mod growth;
mod holdings;
mod host;
mod layout;
mod lifetime;
mod network;
mod origins;
mod oversized;
mod probe;
mod python_path;
mod real_cards;
mod tape;
