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
    /// The most users whose medians are within the speed's limits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub users_within_limits: Option<u64>,
    /// What starts this server for real.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
}

/// What is estimated for benchmarks whose requests have these lengths.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Speed {
    pub prompt_tokens: u64,
    pub new_tokens: u64,
    /// The part of the prompt that all requests share.
    pub prefix_tokens: u64,
    /// Those at a rate, and then the others by their users.
    pub loads: Vec<Load>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    /// Whether the card's rates are scaled from a similar card's.
    pub scaled: bool,
    pub left_out: Vec<String>,
    /// `--price`, for all the cards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_per_hour: Option<f64>,
}

/// The longest medians that the user accepts, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub first_token: Option<f64>,
    pub per_token: Option<f64>,
}

impl Limits {
    /// The larger share of its limit that either time takes.
    fn share(self, load: &Load, at: fn(Estimate) -> f64) -> f64 {
        let share = |time, limit: Option<f64>| limit.map_or(0.0, |limit| at(time) / limit);
        share(load.first_token, self.first_token).max(share(load.per_token, self.per_token))
    }

    pub fn allow(self, load: &Load) -> bool {
        self.share(load, |time| time.seconds) <= 1.0
    }

    pub fn surely_allow(self, load: &Load) -> bool {
        self.share(load, |time| time.high) <= 1.0
    }
}

/// One benchmark. Its users start together, and each sends again when it is answered. The times are medians.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    /// For a stream at a `rate` with no limit on them: the most that were waiting for answers at once.
    pub users: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests: Option<u64>,
    /// Requests a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<f64>,
    /// The most requests that the scheduler ran at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub most_running: Option<u64>,
    pub first_token: Estimate,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_token_p99: Option<Estimate>,
    pub per_token: Estimate,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_token_p99: Option<Estimate>,
    /// From sending a request to its last token. The rate of tokens and the cost have its range.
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

    pub fn load_within_limits(&self) -> Option<&Load> {
        let is_it = |load: &&Load| load.rate.is_none() && Some(load.users) == self.users_within_limits;
        self.speed.as_ref()?.loads.iter().find(is_it)
    }

    /// Lower is better: how far one user is over the limits, and then the dollars or card-seconds for a token within them.
    pub fn rank(&self) -> Option<(f64, f64)> {
        let (speed, cards) = (self.speed.as_ref()?, f64::from(self.settings.ranks()));
        Some(match self.load_within_limits() {
            Some(load) => (0.0, load.cost_per_million_tokens.unwrap_or(cards / load.tokens_per_s)),
            None => (
                speed.limits?.share(speed.loads.iter().min_by_key(|load| load.users)?, |time| time.seconds),
                0.0,
            ),
        })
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
