use clap::{Args, builder::NonEmptyStringValueParser};
use vramscope_protocol::job::{Amp, Job, Offload, Optimizer, Quantization};

use super::values::{allocator_settings, choice, count};

#[derive(Args)]
#[command(next_help_heading = "Ways to train and to save memory")]
pub struct TrainingFlags {
    /// The optimizer [default: adamw]
    #[arg(long, value_parser = choice::<Optimizer>())]
    optimizer: Option<Optimizer>,

    /// Mixed precision; alone, it means bf16 [default: on to train a quantized model or under FSDP, else off]
    #[arg(
        long, value_name = "TYPE", num_args = 0..=1, default_missing_value = "bf16",
        value_parser = choice::<Amp>(),
    )]
    amp: Option<Amp>,

    /// Keep only each layer's input, and compute the rest again in the backward pass
    #[arg(long, alias = "gradient-checkpointing")]
    checkpointing: bool,

    /// Freeze the model, and add LoRA adapters of this rank. Needs peft
    #[arg(long, value_name = "RANK", value_parser = count)]
    lora: Option<u64>,

    /// The layers that get adapters, such as q_proj,v_proj [default: every linear layer that can have one]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    lora_targets: Vec<String>,

    /// Quantize the weights as they load. All but fp8 need bitsandbytes
    #[arg(long, value_name = "TYPE", value_parser = choice::<Quantization>())]
    quantize: Option<Quantization>,

    /// Compute the loss in chunks, and never hold all the logits. Needs liger-kernel
    #[arg(long)]
    liger: bool,

    /// Allocator settings, such as expandable_segments:True [default: PYTORCH_CUDA_ALLOC_CONF]
    #[arg(long, value_name = "SETTINGS", value_parser = allocator_settings)]
    alloc_conf: Option<String>,
}

impl TrainingFlags {
    /// A job that has only these flags set.
    pub fn job(&self) -> Job {
        Job {
            optimizer: self.optimizer,
            amp: self.amp,
            checkpointing: self.checkpointing,
            lora: self.lora,
            lora_targets: self.lora_targets.clone(),
            quantize: self.quantize,
            liger: self.liger,
            alloc_conf: self.alloc_conf.clone(),
            ..Job::default()
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Ways to train and to save memory")]
pub struct TechniqueFlags {
    #[command(flatten)]
    training: TrainingFlags,

    /// Add up the gradients of this many batches in each step
    #[arg(long, value_name = "N", value_parser = count)]
    accumulate: Option<u64>,

    /// Keep a diffusion pipeline in RAM, and put one model or one layer on the card at a time
    #[arg(
        long, alias = "cpu-offload", value_name = "WHAT", num_args = 0..=1, default_missing_value = "model",
        value_parser = choice::<Offload>(),
    )]
    offload: Option<Offload>,

    /// Decode a diffusion pipeline's images in tiles
    #[arg(long)]
    vae_tiling: bool,

    /// Decode them one at a time
    #[arg(long)]
    vae_slicing: bool,
}

impl TechniqueFlags {
    /// A job that has only these flags set.
    pub fn job(&self) -> Job {
        let Self { accumulate, offload, vae_tiling, vae_slicing, .. } = *self;
        Job { accumulate, offload, vae_tiling, vae_slicing, ..self.training.job() }
    }
}
