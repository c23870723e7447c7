//! What a benchmark finds. Times are seconds.

use serde::{Deserialize, Serialize};

use crate::Bytes;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timing {
    pub eager: Option<Latency>,
    pub cuda_graph: Option<Latency>,
}

/// The times of one way of running one cell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Latency {
    pub iterations: u32,
    pub median: f64,
    pub mean: f64,
    pub p95: f64,
    /// The interquartile range. One iteration has none.
    pub spread: Option<f64>,
    /// From the median, and for the whole batch.
    pub sequences_per_s: f64,
    /// The tokens fed; when generating, the new tokens. A model of images alone has none.
    pub tokens_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_to_first_token: Option<f64>,
    /// The tokens after the first, over the time after the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decode_tokens_per_s: Option<f64>,
}

/// The memory of a cell that is captured as a CUDA graph, or why it was not captured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Graph {
    pub peak_allocated: Option<Bytes>,
    pub peak_reserved: Option<Bytes>,
    pub error: Option<String>,
}
