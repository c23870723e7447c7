//! What the text of a failed job says: which error it is, its figures, and what the program was doing.

pub mod activity;
pub(crate) mod advice;
pub mod message;
mod sequence;
mod wordings;

pub use sequence::without_repeats;

/// Compiles a pattern that is part of the source.
pub fn regex(pattern: &str) -> regex::Regex {
    regex::Regex::new(pattern).expect("the pattern is valid")
}
