use clap::Args;
use vramscope_report::Techniques;

use super::values::{allocator_settings, count, one_of};

const OPTIMIZERS: &[&[&str]] = &[
    &["adamw", "adamw_torch", "AdamW"],
    &["adamw-fused", "adamw_fused", "adamw_torch_fused", "fused-adamw"],
    &["adamw-8bit", "adamw_8bit", "adamw8bit", "adamw_bnb_8bit"],
    &["adafactor", "Adafactor"],
    &["sgd", "SGD"],
];

#[derive(Args)]
#[command(next_help_heading = "Ways to train and to save memory")]
pub struct TechniqueFlags {
    /// The optimizer [default: adamw]
    #[arg(long, value_parser = one_of(OPTIMIZERS))]
    optimizer: Option<String>,

    /// Mixed precision; alone, it means bf16
    #[arg(
        long, value_name = "TYPE", num_args = 0..=1, default_missing_value = "bf16",
        value_parser = one_of(&[&["bf16", "bfloat16"], &["fp16", "float16"]]),
    )]
    amp: Option<String>,

    /// Keep only each layer's input, and compute the rest again in the backward pass
    #[arg(long, alias = "gradient-checkpointing")]
    checkpointing: bool,

    /// Add up the gradients of this many batches in each step
    #[arg(long, value_name = "N", value_parser = count)]
    accumulate: Option<u64>,

    /// Freeze the model, and add LoRA adapters of this rank. Needs peft
    #[arg(long, value_name = "RANK", value_parser = count)]
    lora: Option<u64>,

    /// Store the linear layers in 4 or 8 bits. Needs bitsandbytes
    #[arg(long, value_name = "TYPE", value_parser = one_of(&[&["nf4", "4bit"], &["int8", "8bit"]]))]
    quantize: Option<String>,

    /// Allocator settings, such as expandable_segments:True [default: PYTORCH_CUDA_ALLOC_CONF]
    #[arg(long, value_name = "SETTINGS", value_parser = allocator_settings)]
    pub alloc_conf: Option<String>,
}

impl TechniqueFlags {
    pub fn techniques(&self) -> Techniques {
        Techniques {
            optimizer: self.optimizer.clone(),
            amp: self.amp.clone(),
            checkpointing: self.checkpointing,
            accumulate: self.accumulate,
            lora: self.lora,
            quantize: self.quantize.clone(),
            strategy: None,
        }
    }
}
