//! What the figures mean: causes, growth and advice. One set of rules serves runs, logs and snapshots.

pub mod advice;
mod cause;
mod comparison;
pub mod fragmentation;
pub mod growth;
pub mod logs;
mod sites;
mod source;

pub use cause::{cause, explain, weigh_outside};
pub use comparison::compare;
pub use sites::rank_sites;
pub use source::{Owner, import_path, is_console_script, traceback_line};
