//! Lines of source, and how much they hold.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Bytes;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Line {
    pub file: String,
    pub line: u32,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// A line of source, and the bytes that it allocated and that are still held.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub file: String,
    pub line: u32,
    pub bytes: Bytes,
    /// The library lines under this one that hold the most of it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub within: Vec<Site>,
}

impl Site {
    pub fn new(line: &Line, bytes: Bytes) -> Self {
        Self { file: line.file.clone(), line: line.line, bytes, within: Vec::new() }
    }

    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }
}
