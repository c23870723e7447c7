use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgAction, Args, builder::NonEmptyStringValueParser};
use vramscope_plan::{Pixels, Sizes, conflict};
use vramscope_protocol::job::{Axis, Choice, Job};
use vramscope_report::{Assumption, Mode};

use super::{
    LayoutFlags, ModelFlags,
    techniques::TechniqueFlags,
    values::{audio_seconds, count, fraction, named, pixels},
};
use crate::status::bad_input;

const MAX_CELLS: usize = 1000;

#[derive(Args)]
pub struct WorkloadFlags {
    /// A Hub id, a model's folder or a config file
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    model: String,

    /// The work to do [default: forward, or generate for a diffusion pipeline]
    #[arg(long, value_parser = named(Mode::ALL, Mode::name))]
    mode: Option<Mode>,

    /// Batch sizes, such as 1,8
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set, value_parser = count)]
    batch: Vec<u64>,

    /// Lengths in tokens, such as 512,2k; k is 1024
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set, value_parser = count)]
    length: Vec<u64>,

    /// The tokens to generate after the prompt [default: 128]
    #[arg(long, value_name = "N", value_parser = count)]
    new_tokens: Option<u64>,

    /// Sizes of images in pixels, such as 1024 or 832x480 [default: the model's]
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set, value_parser = pixels)]
    image_size: Vec<Pixels>,

    /// The frames of a video, such as 49,81 [default: the pipeline's]
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set, value_parser = count)]
    frames: Vec<u64>,

    /// The seconds of each clip, for a model that hears [default: 30]
    #[arg(
        long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set, value_parser = audio_seconds,
    )]
    audio_seconds: Vec<f64>,

    /// The denoising steps of a diffusion pipeline [default: the pipeline's]
    #[arg(long, value_name = "N", value_parser = count)]
    inference_steps: Option<u64>,

    /// Limit PyTorch to this share of the card, as set_per_process_memory_fraction does
    #[arg(long, value_name = "SHARE", value_parser = fraction)]
    memory_fraction: Option<f64>,

    #[command(flatten)]
    loading: ModelFlags,
    #[command(flatten)]
    techniques: TechniqueFlags,
}

impl WorkloadFlags {
    /// The job for this many cards.
    pub fn job(&self, cards: u32, layout: &LayoutFlags, assumed: &mut Vec<Assumption>) -> Result<Job> {
        if self.new_tokens.is_some() && self.mode != Some(Mode::Generate) {
            return Err(bad_input("--new-tokens is for generating. Add --mode generate"));
        }
        let job = Job {
            mode: self.mode,
            new_tokens: self.new_tokens,
            inference_steps: self.inference_steps,
            media: self.sizes()?.media()[0],
            memory_fraction: self.memory_fraction,
            ..self.loading.apply(&self.model, self.techniques.job())
        };
        let job = layout.apply(job, cards, assumed);
        conflict(&job).map_or(Ok(job), |conflict| Err(bad_input(conflict)))
    }

    pub fn sizes(&self) -> Result<Sizes> {
        let sizes = Sizes {
            batches: self.batch.clone(),
            lengths: self.length.clone(),
            images: self.image_size.clone(),
            frames: self.frames.clone(),
            audio_seconds: self.audio_seconds.clone(),
        }
        .without_repeats();
        if Axis::ALL.iter().map(|axis| sizes.given(*axis).max(1)).fold(1, usize::saturating_mul) > MAX_CELLS {
            return Err(bad_input(format!(
                "a sweep has at most {MAX_CELLS} cells. Give fewer batches or lengths"
            )));
        }
        Ok(sizes)
    }

    /// The files that the model may be read from.
    pub fn inputs(&self) -> Vec<PathBuf> {
        ModelFlags::files(&self.model)
    }
}
