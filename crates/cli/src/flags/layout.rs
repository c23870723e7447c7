use clap::{Args, value_parser};
use vramscope_protocol::job::{Choice, Job, Trainer};
use vramscope_report::{Assumption, Mesh, Strategy};

use super::values::{choice, named};

#[derive(Args, Default)]
#[command(next_help_heading = "Several cards")]
pub struct LayoutFlags {
    /// How --count cards share the model [default: ddp for training, and otherwise split]
    #[arg(long, value_parser = named(Strategy::ALL, Strategy::name))]
    pub strategy: Option<Strategy>,

    /// Split each product among this many cards, as transformers does
    #[arg(long, alias = "tp", value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 10))]
    tensor_parallel: Option<u32>,

    /// Split each sequence among this many cards, as accelerate does
    #[arg(long, alias = "cp", value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 10))]
    context_parallel: Option<u32>,

    /// Keep this many copies of the model, each sharded over its own cards
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 16))]
    replicas: Option<u32>,

    /// Train with transformers' Trainer or TRL's SFTTrainer, and not in a plain loop. Needs accelerate
    #[arg(long, value_parser = choice::<Trainer>(), help_heading = "Ways to train and to save memory")]
    trainer: Option<Trainer>,
}

impl LayoutFlags {
    pub fn mesh(&self) -> Mesh {
        let [tensor_parallel, context_parallel, replicas] =
            [self.tensor_parallel, self.context_parallel, self.replicas].map(|size| size.filter(|n| *n > 1));
        Mesh { tensor_parallel, context_parallel, replicas }
    }

    /// Puts the job on this many cards.
    pub fn apply(&self, job: Job, cards: u32, assumed: &mut Vec<Assumption>) -> Job {
        let mesh = self.mesh();
        let (usual, reason) = if !mesh.is_plain() {
            (Strategy::Fsdp, "over the cards that are left")
        } else if job.trains() {
            (Strategy::Ddp, "each card holds the whole model, and a batch of its own")
        } else {
            (Strategy::Split, "the layers are dealt out, as by device_map=\"auto\"")
        };
        if cards > mesh.cards() && self.strategy.is_none() {
            assumed.push(Assumption::new("--strategy", usual.name(), reason));
        }
        let mut trainer = self.trainer;
        if trainer.is_none() && job.trains() && !mesh.is_plain() {
            let name = trainer.insert(Trainer::Transformers).name();
            assumed.push(Assumption::new("--trainer", name, "these layouts are a trainer's work"));
        }
        Job { cards, strategy: (cards > 1).then_some(self.strategy.unwrap_or(usual)), mesh, trainer, ..job }
    }
}
