//! Keeps a dry run from changing anything outside it: the user's files, and other hosts.
//!
//! A [`FileGuard`] confines the command, and a [`Supervisor`] judges the system calls that it leaves open.

mod files;
mod libraries;
mod network;
mod supervisor;
mod syscalls;

pub use files::{FileGuard, HELPER_ARGUMENT, Trial, enter, hub_cache, kept, try_out};
pub use libraries::quiet_libraries;
pub use network::{Host, Policy, take_log};
pub use supervisor::{Rules, Supervisor};
pub use syscalls::check_support;
