use anyhow::Result;
use clap::{Args, value_parser};
use vramscope_gpus::{Card, VirtualGpu};
use vramscope_report::{Assumption, Bytes};

use crate::status::bad_input;

/// The card that `--capacity` alone is like.
const STAND_IN: &str = "a100-80gb";

#[derive(Args)]
#[command(next_help_heading = "Virtual GPU")]
pub struct CardFlags {
    /// The card, such as h100, A100-80GB or 4090; `vramscope gpus` lists them
    #[arg(long, value_name = "NAME", value_parser = vramscope_gpus::find)]
    gpu: Option<&'static Card>,

    /// The card's memory, such as 48GiB, for a card that is not listed
    #[arg(long, value_name = "SIZE")]
    capacity: Option<Bytes>,

    /// How many cards there are [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(VirtualGpu::MAX_COUNT)))]
    count: Option<u32>,
}

impl CardFlags {
    /// The virtual GPU, if one is asked for.
    pub fn resolve(&self, assumed: &mut Vec<Assumption>) -> Result<Option<VirtualGpu>> {
        let card = match (self.gpu, self.capacity, self.count) {
            (Some(card), ..) => card,
            (None, Some(_), _) => {
                assumed.push(Assumption::new(
                    "--gpu",
                    STAND_IN,
                    "for all but the capacity; it decides the kernels",
                ));
                vramscope_gpus::find(STAND_IN)?
            }
            (None, None, Some(_)) => return Err(bad_input("--count is for virtual cards. Add --gpu NAME")),
            (None, None, None) => return Ok(None),
        };
        let capacity = self.capacity.unwrap_or(card.capacity);
        if capacity <= card.context() {
            return Err(bad_input(format!(
                "a capacity of {capacity} leaves nothing beside the CUDA context of {}. Give a size with its \
                 unit, such as 24GiB",
                card.context()
            )));
        }
        if capacity > VirtualGpu::MAX_CAPACITY {
            return Err(bad_input(format!("the largest capacity is {}", VirtualGpu::MAX_CAPACITY)));
        }
        Ok(Some(VirtualGpu { card, capacity, count: self.count.unwrap_or(1) }))
    }
}
