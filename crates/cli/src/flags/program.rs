use std::{ffi::OsString, path::Path};

use anyhow::Result;
use clap::{Args, value_parser};
use vramscope_gpus::overheads::CARDS_IN_A_MACHINE;
use vramscope_launch::{Program, default_python, is_notebook};
use vramscope_report::{Assumption, Guard};

use super::{CardFlags, GuardFlags, values::named};
use crate::status::bad_input;

#[derive(Args)]
#[command(next_help_heading = "Your own program")]
pub struct ProgramFlags {
    /// Stop after this many steps of the training loop, and the largest batch of the epoch
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    steps: Option<u64>,

    /// How long --steps may look through the epoch for its largest batch
    #[arg(long, value_name = "SECONDS", default_value_t = 20, requires = "steps")]
    look_ahead: u32,

    /// Run one rank that stands for a job of this many
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 17))]
    world_size: Option<u32>,

    /// Which rank of that job to run [default: 0]
    #[arg(long, value_name = "R", requires = "world_size")]
    rank: Option<u32>,

    /// Load models without their weights: a config is enough, and no RAM is taken
    #[arg(long)]
    no_weights: bool,

    /// Use this file guard, and no other [default: the best that the system offers]
    #[arg(long, conflicts_with = "allow_writes", value_parser = named([Guard::Overlay, Guard::Landlock], Guard::name), help_heading = "Guard")]
    guard: Option<Guard>,
}

impl ProgramFlags {
    pub fn resolve(
        &self,
        mut command: Vec<OsString>,
        card: &CardFlags,
        limits: &GuardFlags,
        assumed: &mut Vec<Assumption>,
    ) -> Result<Program> {
        if let Some(notebook) = command.first().filter(|word| is_notebook(word)).map(Path::new) {
            if !notebook.is_file() {
                return Err(bad_input(format!(
                    "there is no notebook {}. Check the path",
                    notebook.display()
                )));
            }
            command.insert(0, default_python("torch").into());
        }
        let mut gpu = card.resolve(assumed)?;
        if let (Some(gpu), Some(size), None) = (&mut gpu, self.world_size, card.count()?) {
            gpu.count = size.min(CARDS_IN_A_MACHINE);
        }
        if self.world_size.is_none() && gpu.is_some_and(|gpu| gpu.cluster.cards_per_machine.is_some()) {
            return Err(bad_input(
                "ranks that all run here share one machine. Add --world-size, or drop --cards-per-machine",
            ));
        }
        if let Some((rank, size)) = self.rank.zip(self.world_size).filter(|(rank, size)| rank >= size) {
            return Err(bad_input(format!(
                "a job of {size} has no rank {rank}. Give --rank 0 to {}",
                size - 1
            )));
        }
        if gpu.is_none() && self.guard.is_some() {
            return Err(bad_input(
                "a run on the real device has no file guard. Add --gpu NAME, or drop --guard",
            ));
        }
        if gpu.is_none() && !limits.network().allowed.is_empty() {
            return Err(bad_input(
                "a run on the real device may send anything. Add --gpu NAME, or drop --allow-host",
            ));
        }
        if gpu.is_none() && (self.world_size.is_some() || self.no_weights) {
            return Err(bad_input("--world-size and --no-weights are for dry runs. Add --gpu NAME"));
        }
        Ok(Program {
            command,
            gpu,
            guard: limits.files().or(self.guard),
            steps: self.steps,
            look_ahead: self.look_ahead,
            snapshot: None,
            world_size: self.world_size,
            rank: self.rank.unwrap_or(0),
            no_weights: self.no_weights,
            network: limits.network(),
            trace: false,
            keep: Vec::new(),
            other_commit: None,
        })
    }
}
