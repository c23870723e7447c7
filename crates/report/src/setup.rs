//! What was run, and on what.

use std::ops::Not;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{Bytes, Media};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// The value of `--gpu` that selects this card, if it is a virtual one.
    pub id: Option<String>,
    pub name: String,
    pub capacity: Bytes,
    pub count: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// As the user gave it: a Hub id or a path.
    pub name: String,
    pub class: String,
    /// Tied parameters count once.
    pub parameters: u64,
    /// The format of a checkpoint that is quantized already, such as `awq`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantization: Option<String>,
    /// The Hub's branch, tag or commit, if one was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
}

/// The work done with a model, with every default filled in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    pub mode: Mode,
    pub task: String,
    pub dtype: String,
    /// Whether FSDP keeps the trained weights, their gradients and the optimizer's state in float32.
    #[serde(skip_serializing_if = "Not::not")]
    pub master_weights: bool,
    /// Whether all but the quantized products compute in float32, though `dtype` has 16 bits.
    #[serde(skip_serializing_if = "Not::not")]
    pub float32_activations: bool,
    pub attention: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_tokens: Option<u64>,
    /// The denoising steps of a diffusion pipeline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inference_steps: Option<u64>,
    /// The sizes that all runs share.
    #[serde(flatten)]
    pub media: Media,
    #[serde(flatten)]
    pub techniques: Techniques,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_fraction: Option<f64>,
    pub trust_remote_code: bool,
    pub compile: bool,
}

/// The ways of doing the same work in less memory. Each field is the value of the flag of its name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Techniques {
    pub optimizer: Option<String>,
    pub amp: Option<String>,
    pub checkpointing: bool,
    pub accumulate: Option<u64>,
    pub lora: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lora_targets: Vec<String>,
    pub quantize: Option<String>,
    pub strategy: Option<Strategy>,
    #[serde(flatten)]
    pub mesh: Mesh,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trainer: Option<String>,
    #[serde(skip_serializing_if = "Not::not")]
    pub liger: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offload: Option<String>,
    #[serde(skip_serializing_if = "Not::not")]
    pub vae_tiling: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub vae_slicing: bool,
}

/// How several cards share a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Strategy {
    /// Each holds all of it.
    Ddp,
    /// Each holds a shard of every layer.
    Fsdp,
    /// Each holds some of the layers, in one process.
    Split,
}

impl Strategy {
    pub const ALL: [Self; 3] = [Self::Ddp, Self::Fsdp, Self::Split];

    /// The value of `--strategy` that selects it.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The ways, beside FSDP's shards, in which a job's cards are divided. Each field is the flag of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Mesh {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensor_parallel: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_parallel: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u32>,
}

impl Mesh {
    pub fn is_plain(self) -> bool {
        self == Self::default()
    }

    /// How many cards work on each sequence.
    pub fn cards_per_sequence(self) -> u32 {
        self.tensor_parallel.unwrap_or(1).saturating_mul(self.context_parallel.unwrap_or(1))
    }

    /// The fewest cards that have this mesh. A job has a multiple of it.
    pub fn cards(self) -> u32 {
        self.cards_per_sequence().saturating_mul(self.replicas.unwrap_or(1))
    }

    /// The name of each flag that is given, with its value.
    pub fn flags(self) -> impl Iterator<Item = (&'static str, u32)> {
        let all = [
            ("tensor-parallel", self.tensor_parallel),
            ("context-parallel", self.context_parallel),
            ("replicas", self.replicas),
        ];
        all.into_iter().filter_map(|(name, size)| Some((name, size?)))
    }
}

/// How a benchmark is taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Method {
    /// `cpu` or `cuda:N`; `auto` until it is known.
    pub device: String,
    pub random_weights: bool,
    /// With none, the tokens are random.
    pub text: Option<String>,
    pub seed: u64,
    pub tf32: bool,
    pub threads: Option<u32>,
    /// With none, these two follow from the time budget.
    pub warmup: Option<u32>,
    pub iterations: Option<u32>,
    /// Seconds, for each way of running each cell.
    pub time_budget: f64,
}

/// The host that a benchmark ran on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub cpu: String,
    pub cores: u32,
    pub memory: Bytes,
    pub system: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    #[default]
    Forward,
    ForwardGrad,
    Generate,
    Train,
}

impl Mode {
    pub const ALL: [Self; 4] = [Self::Forward, Self::ForwardGrad, Self::Generate, Self::Train];

    /// The value of `--mode` that selects it.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A choice that the user left to us.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Assumption {
    /// The flag that overrides it, such as `--dtype`; or a plain noun where there is none.
    pub name: String,
    pub value: String,
    pub reason: String,
}

impl Assumption {
    pub fn new(name: &str, value: impl ToString, reason: &str) -> Self {
        Self { name: name.into(), value: value.to_string(), reason: reason.into() }
    }
}

/// How a dry run is kept from changing the user's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Guard {
    /// Writes succeed, and land in a scratch layer that is thrown away.
    Overlay,
    /// New files land in a scratch mirror of the working directory. Overwriting fails.
    Landlock,
    None,
}

impl Guard {
    pub fn name(self) -> &'static str {
        self.into()
    }
}
