use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;
use clap::{Args, builder::NonEmptyStringValueParser, value_parser};
use vramscope_gpus::overheads::CARDS_IN_A_MACHINE;
use vramscope_launch::Program;
use vramscope_report::{Bytes, Guard, Report};

use crate::{
    flags::{CardFlags, GuardFlags, TimeFlags, values::named},
    outputs::{self, Outputs},
    progress::{self, StatusLine},
    status::{Status, bad_input},
};

/// What does my own program take? On a virtual GPU with --gpu, or else on the real one
#[derive(Args)]
pub struct Arguments {
    /// The program and its arguments, unmodified
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,

    /// Stop after this many steps of the training loop, and the largest batch of the epoch
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    steps: Option<u64>,

    /// How long --steps may look through the epoch for its largest batch
    #[arg(long, value_name = "SECONDS", default_value_t = 20, requires = "steps")]
    look_ahead: u32,

    /// Find the largest number that fits in place of {NAME} in the command
    #[arg(long, value_name = "NAME", conflicts_with_all = ["budget", "snapshot"], value_parser = NonEmptyStringValueParser::new())]
    max: Option<String>,

    /// Exit with status 3 if the reserved peak is above this size, such as 20GiB
    #[arg(long, value_name = "SIZE")]
    budget: Option<Bytes>,

    /// Exit with status 0 only if every verdict is `fits`
    #[arg(long, conflicts_with = "max")]
    strict: bool,

    /// Save a snapshot with its history, for `explain` or PyTorch's viewer
    #[arg(long, value_name = "FILE")]
    snapshot: Option<PathBuf>,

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

    #[command(flatten)]
    card: CardFlags,
    #[command(flatten)]
    time: TimeFlags,
    #[command(flatten)]
    limits: GuardFlags,
    #[command(flatten)]
    outputs: Outputs,
}

impl Arguments {
    pub fn run(self) -> Result<Status> {
        let mut report = Report { budget: self.budget, ..Report::new() };
        let mut gpu = self.card.resolve(&mut report.assumed)?;
        if let (Some(gpu), Some(size), None) = (&mut gpu, self.world_size, self.card.count) {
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
        if gpu.is_none() && !self.limits.network().allowed.is_empty() {
            return Err(bad_input(
                "a run on the real device may send anything. Add --gpu NAME, or drop --allow-host",
            ));
        }
        if gpu.is_none() && (self.world_size.is_some() || self.no_weights) {
            return Err(bad_input("--world-size and --no-weights are for dry runs. Add --gpu NAME"));
        }
        if gpu.is_none() && self.time.wants_trace() {
            return Err(bad_input(
                "--trace is the virtual GPU's timeline. Add --gpu NAME, or use torch.profiler",
            ));
        }
        let prices = self.time.price.resolve(gpu.as_slice())?;
        if self.outputs.use_stdout() || self.snapshot.as_deref().is_some_and(outputs::is_stdout) {
            return Err(bad_input(
                "standard output belongs to the program. Give a file name in place of `-`",
            ));
        }
        let mut taken: Vec<_> = self.command.iter().map(PathBuf::from).chain(self.card.inputs()).collect();
        if let Some(snapshot) = &self.snapshot {
            outputs::check_free(snapshot, &taken)?;
            taken.push(snapshot.clone());
        }
        self.time.check(&mut taken)?;
        self.outputs.check(&taken)?;

        let program = Program {
            command: self.command,
            gpu,
            guard: self.limits.files().or(self.guard),
            steps: self.steps,
            look_ahead: self.look_ahead,
            snapshot: self.snapshot,
            world_size: self.world_size,
            rank: self.rank.unwrap_or(0),
            no_weights: self.no_weights,
            network: self.limits.network(),
            trace: self.time.wants_trace(),
        };
        if let Some(name) = &self.max {
            let name = name.trim_matches(['{', '}']);
            vramscope_plan::search_program(&program, name, &mut report, &mut progress::bar())?;
        } else {
            let mut line = StatusLine::default();
            program.run(&mut report, &mut |progress| line.show(progress))?;
        }
        report.interrupted = vramscope_launch::was_interrupted();
        prices.apply(&mut report, self.world_size.unwrap_or(self.card.count()));
        self.outputs.deliver(&report, true).and(self.time.save_trace(&report))?;
        Ok(Status::of_dry_runs(&report, self.strict))
    }
}
