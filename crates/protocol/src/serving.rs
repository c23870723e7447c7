//! A running engine, and the turns that its scheduler takes in a benchmark. The program keeps the time.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::work::{Attention, Matmul};

/// An engine that has started, and has served a request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Started {
    /// The most tokens of one request.
    pub length: u64,
    /// The most requests that it runs at once, and the most tokens in a step.
    pub max_sequences: u64,
    pub max_batched_tokens: u64,
    /// How many steps may have been scheduled and not have ended.
    pub steps_in_flight: usize,
    /// A step of up to so many tokens replays a graph for the work between its attention layers.
    pub piecewise_graphs_up_to: u64,
    /// One that only decodes replays a single graph.
    pub full_graphs_up_to: u64,
    pub tensor_parallel: u64,
    pub stages: Vec<Stage>,
}

/// The layers of one rank, for each stage of a pipeline.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stage {
    pub layers: u64,
    /// The elements of a token between layers.
    pub width: u64,
    pub products: Vec<Products>,
    pub attention: Vec<Heads>,
    /// The head's product, in the last stage.
    pub head: Option<Matmul>,
    /// The bytes that recurrent layers keep for each request.
    pub state: u64,
    /// Whether it has layers whose arithmetic is not known.
    pub has_unpriced_layers: bool,
}

/// So many layers with the same weights' shape.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Products {
    pub count: u64,
    /// Its `m` is left open, and its `batch` is the rank's experts.
    pub each: Matmul,
    /// For experts: the share of them that a token picks.
    pub picked: Option<f64>,
}

/// So many layers with the same attention. Their batch, queries and keys are left open.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Heads {
    pub count: u64,
    pub for_prompts: Attention,
    pub for_decoding: Attention,
    /// A query sees only the keys in its own chunk of so many.
    pub chunk: Option<u64>,
}

/// The lengths of every request in a benchmark.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Lengths {
    pub prompt_tokens: u64,
    pub new_tokens: u64,
    /// How many tokens at the start of the prompt are the same for all.
    pub prefix_tokens: u64,
}

/// What has happened since the last turn. Requests are numbered from 0 as they arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Turn {
    pub arrivals: usize,
    /// Whether the oldest step in flight has ended.
    pub has_step_ended: bool,
    /// No request will arrive in so many steps, so they may be scheduled as one.
    pub quiet_steps: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Turned {
    /// The requests that the step which ended gave their first token, and their last.
    pub began: Vec<usize>,
    pub ended: Vec<usize>,
    /// The next step, if there is anything to run.
    pub step: Option<Step>,
    pub running: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    /// It stands for so many in a row.
    pub times: u64,
    /// The length of each request that gets one token, halfway through those steps.
    pub decoding: Vec<u64>,
    /// For each of the others: the tokens that are read, and its length with them.
    pub chunks: Vec<(u64, u64)>,
    /// The latest of the steps in flight whose tokens it needs, counted from the oldest.
    pub follows: Option<usize>,
}
