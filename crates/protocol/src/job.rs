//! A model and the work to do with it: what is asked, and what the worker makes of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vramscope_report::{Assumption, Bytes, Media, Mesh, Mode, Strategy};

use crate::fact::Fact;

/// What the user asked for. Each field is the value of the flag of its name, and `None` leaves a choice to
/// the worker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Job {
    /// A Hub id, a folder or a config file.
    pub model: String,
    pub revision: Option<String>,
    pub mode: Option<Mode>,
    pub task: Option<String>,
    pub dtype: Option<String>,
    pub attention: Option<String>,
    pub new_tokens: Option<u64>,
    pub inference_steps: Option<u64>,
    pub media: Media,
    pub optimizer: Option<Optimizer>,
    pub amp: Option<Amp>,
    pub checkpointing: bool,
    pub accumulate: Option<u64>,
    pub lora: Option<u64>,
    pub lora_targets: Vec<String>,
    pub quantize: Option<Quantization>,
    pub liger: bool,
    pub offload: Option<Offload>,
    pub vae_tiling: bool,
    pub vae_slicing: bool,
    /// How many cards share the work.
    pub cards: u32,
    pub strategy: Option<Strategy>,
    pub mesh: Mesh,
    pub trainer: Option<Trainer>,
    pub alloc_conf: Option<String>,
    pub memory_fraction: Option<f64>,
    pub trust_remote_code: bool,
    pub compile: bool,
    /// This is no flag: the card is from before Ampere, and so has no tensor cores for bfloat16.
    pub lacks_bfloat16: bool,
}

impl Job {
    pub fn trains(&self) -> bool {
        self.mode == Some(Mode::Train)
    }

    /// Whether one process stands for a job of several ranks.
    pub fn has_ranks(&self) -> bool {
        matches!(self.strategy, Some(Strategy::Ddp | Strategy::Fsdp))
    }

    /// How many ranks or groups of ranks each have a batch of their own.
    pub fn batches_at_once(&self) -> u32 {
        if self.has_ranks() { self.cards / self.mesh.cards_per_sequence() } else { 1 }
    }

    /// Whether the trained weights are sharded in float32, and gathered in 16 bits.
    pub fn has_master_weights(&self) -> bool {
        let is_mixed = self.amp.map_or(self.dtype.as_deref() != Some("float32"), |amp| amp != Amp::Off);
        self.trains() && self.strategy == Some(Strategy::Fsdp) && is_mixed
    }

    /// The Python packages that it imports.
    pub fn packages(&self) -> Vec<String> {
        let needs = [
            ("torch", true),
            ("transformers", true),
            ("peft", self.lora.is_some()),
            (
                "bitsandbytes",
                self.quantize.is_some_and(|kind| kind != Quantization::Fp8)
                    || self.optimizer == Some(Optimizer::Adamw8bit),
            ),
            (
                "accelerate",
                self.strategy == Some(Strategy::Split)
                    || self.offload.is_some()
                    || self.quantize.is_some()
                    || self.trainer.is_some(),
            ),
            ("trl", self.trainer == Some(Trainer::Trl)),
            ("liger_kernel", self.liger),
        ];
        needs.into_iter().filter(|(_, is_needed)| *is_needed).map(|(package, _)| package.into()).collect()
    }
}

/// The values of one flag. Each has a name, and other spellings that the flag takes.
pub trait Choice: Copy + Send + Sync + 'static {
    const ALL: &[Self];

    fn name(self) -> &'static str;
    fn other_spellings(self) -> &'static [&'static str];
}

macro_rules! choices {
    ($(#[$meta:meta])* $kind:ident { $($value:ident = $name:literal $(| $other:literal)*,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema)]
        pub enum $kind {
            $(#[serde(rename = $name)] $value,)*
        }

        impl Choice for $kind {
            const ALL: &[Self] = &[$(Self::$value),*];

            fn name(self) -> &'static str {
                match self {
                    $(Self::$value => $name,)*
                }
            }

            fn other_spellings(self) -> &'static [&'static str] {
                match self {
                    $(Self::$value => &[$($other),*],)*
                }
            }
        }
    };
}

choices! {
    /// From the one that takes the most memory to the one that takes the least.
    Optimizer {
        Adamw = "adamw" | "adamw_torch" | "AdamW",
        AdamwFused = "adamw-fused" | "adamw_fused" | "adamw_torch_fused" | "fused-adamw",
        Adamw8bit = "adamw-8bit" | "adamw_8bit" | "adamw8bit" | "adamw_bnb_8bit",
        Adafactor = "adafactor" | "Adafactor",
        Sgd = "sgd" | "SGD",
    }
}

choices! {
    Quantization {
        Nf4 = "nf4" | "4bit",
        Int8 = "int8" | "8bit",
        Fp8 = "fp8",
        Nf4Experts = "nf4-experts",
    }
}

choices! {
    /// The type that mixed precision computes in.
    Amp {
        Bf16 = "bf16" | "bfloat16",
        Fp16 = "fp16" | "float16",
        Off = "off" | "no" | "none",
    }
}

choices! {
    /// Whose training loop runs: transformers' `Trainer`, or TRL's `SFTTrainer`.
    Trainer {
        Transformers = "transformers" | "hf" | "Trainer",
        Trl = "trl" | "sft" | "SFTTrainer",
    }
}

choices! {
    /// What a diffusion pipeline keeps on the card: one model at a time, or one layer.
    Offload {
        Model = "model",
        Sequential = "sequential",
    }
}

choices! {
    /// One of the sizes of an input.
    Axis {
        Batch = "batch",
        Length = "length",
        Size = "size" | "image-size",
        Frames = "frames",
        AudioSeconds = "audio-seconds" | "seconds",
    }
}

impl Axis {
    /// The flag that sets it.
    pub fn flag(self) -> String {
        if self == Self::Size { "--image-size".into() } else { format!("--{}", self.name()) }
    }
}

choices! {
    /// A way to save memory that only some models take.
    Technique {
        Checkpointing = "checkpointing",
        Liger = "liger",
        Quantize = "quantize",
        Offload = "offload",
        VaeTiling = "vae-tiling",
        VaeSlicing = "vae-slicing",
        Cards = "cards",
        TensorParallel = "tensor-parallel",
        ContextParallel = "context-parallel",
    }
}

/// The values that a model takes along an axis: `least`, and every `step` from there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Scale {
    pub axis: Axis,
    pub least: u64,
    pub step: u64,
    /// With none, only memory limits it.
    pub most: Option<u64>,
}

impl Scale {
    /// The value at a position, which counts from 1. Position 0 stands for no value, and gives 0.
    pub fn value(self, position: u64) -> u64 {
        position.checked_sub(1).map_or(0, |steps| self.least + steps * self.step)
    }

    /// The position of the largest value that is no more than this one, or else of the least.
    pub fn position(self, value: u64) -> u64 {
        value.saturating_sub(self.least) / self.step + 1
    }
}

/// The weights that are sure to be on the card together. They only spare runs that cannot fit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Weights {
    /// The parameters that are kept in the job's dtype.
    pub plain: u64,
    /// How many of those are in linear layers that `--quantize` would shrink.
    pub quantizable: u64,
    /// How many are in stacks of experts, which only some kinds shrink.
    pub experts: u64,
    /// The size of those that are quantized in the checkpoint.
    pub packed: Bytes,
}

/// The sizes of a decoder. They only spare runs that cannot win.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Decoder {
    pub layers: u64,
    pub width: u64,
    pub vocabulary: u64,
    pub kv_heads: u64,
    /// The matrices that each token is multiplied by.
    pub products: Vec<Product>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Product {
    pub inputs: u64,
    pub outputs: u64,
    /// How many of this shape a token meets in the whole model.
    pub count: u64,
    pub is_head: bool,
}

/// The job with every choice made, and what the worker knows of its model.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Resolved {
    pub class_name: String,
    pub parameters: u64,
    pub weights: Weights,
    /// If it predicts the next token.
    pub decoder: Option<Decoder>,
    /// The format of a checkpoint that is quantized already.
    pub quantization: Option<String>,
    pub mode: Mode,
    pub task: String,
    pub dtype: String,
    /// The mixed precision that runs. It is never `Off`.
    pub amp: Option<Amp>,
    /// Whether a 16-bit model was widened for training, and has no autocast to narrow it again.
    pub float32_activations: bool,
    pub attention: String,
    /// There is none unless it trains.
    pub optimizer: Option<Optimizer>,
    pub new_tokens: Option<u64>,
    pub inference_steps: Option<u64>,
    pub media: Media,
    /// One for each size that its input has, but for the batch.
    pub scales: Vec<Scale>,
    pub techniques: Vec<Technique>,
    /// The tokens that a sequence has beyond its `--length`: an image's, and those that are generated.
    pub added_tokens: u64,
    /// The longest sequence that the model was made for. Some configs give -1.
    pub positions: Option<i64>,
    /// The optional packages that are not installed.
    pub missing: Vec<String>,
    pub assumed: Vec<Assumption>,
    pub facts: Vec<Fact>,
}

impl Resolved {
    pub fn scale(&self, axis: Axis) -> Option<Scale> {
        let batch = Scale { axis: Axis::Batch, least: 1, step: 1, most: None };
        self.scales.iter().copied().chain([batch]).find(|scale| scale.axis == axis)
    }
}
