//! What an inference server makes of its cards.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, Estimate};

/// Sizes are for one card: the one that has the least room for the cache. They are the engine's own figures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Serving {
    #[serde(flatten)]
    pub settings: EngineSettings,
    /// Whether the server was all that ran. Otherwise it was one part of the user's program.
    pub standalone: bool,
    pub weights: Option<Bytes>,
    /// The peak of the largest step.
    pub activations: Option<Bytes>,
    /// Their tensors, and an estimate of what the driver holds for them.
    pub cuda_graphs: Option<Bytes>,
    pub kv_cache: Option<Bytes>,
    /// Over all the cards.
    pub kv_cache_tokens: Option<u64>,
    /// How many requests of the full length the cache holds.
    pub users: Option<u64>,
    /// If it holds none: the longest that it would hold. Under `run`, that is only the engine's forecast.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest_length: Option<u64>,
    /// The requests that it was given, and finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests_served: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speed: Option<Speed>,
}

/// What the virtual clock estimates for requests of the full length.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Speed {
    pub prompt_tokens: u64,
    pub new_tokens: u64,
    /// From one user up to the most that run at once.
    pub loads: Vec<Load>,
    /// Whether the card's rates are scaled from a similar card's.
    pub scaled: bool,
    pub left_out: Vec<String>,
    /// `--price`, for all the cards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_per_hour: Option<f64>,
}

/// What each of so many users sees, if each sends a request as soon as the last one has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub users: u64,
    pub first_token: Estimate,
    pub per_token: Estimate,
    /// From sending a request to its last token. The rate and the cost follow from it, and have its range.
    pub request: Estimate,
    /// The new tokens of all the users together.
    pub tokens_per_s: f64,
    /// For those tokens. The prompts are paid for in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_per_million_tokens: Option<f64>,
}

impl Serving {
    pub fn busiest(&self) -> Option<&Load> {
        self.speed.as_ref()?.loads.last()
    }
}

/// How the engine was set up, with every default filled in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EngineSettings {
    pub engine: String,
    pub model: String,
    pub architecture: String,
    pub quantization: Option<String>,
    pub dtype: String,
    /// `auto` is the model's own dtype.
    pub kv_cache_dtype: String,
    /// The most tokens of one request, with its prompt and its answer.
    pub length: u64,
    pub tensor_parallel: u32,
    pub pipeline_parallel: u32,
    pub data_parallel: u32,
    /// The most requests in one step of one replica.
    pub max_sequences: u64,
    /// The most tokens in one step.
    pub max_batched_tokens: u64,
    /// The share of each card that it may use.
    pub memory_utilization: f64,
    /// Whether it runs without CUDA graphs.
    pub eager: bool,
    /// Whether it decodes with a draft.
    pub speculative: bool,
}

impl EngineSettings {
    /// The cards of one replica.
    pub fn ranks(&self) -> u32 {
        self.tensor_parallel * self.pipeline_parallel
    }

    /// The most requests that it runs at once. The others wait.
    pub fn most_running(&self) -> u64 {
        self.max_sequences * u64::from(self.data_parallel)
    }
}
