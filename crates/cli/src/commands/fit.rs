use anyhow::Result;
use clap::Args;
use vramscope_plan::{Fit, IdleWorker};
use vramscope_protocol::job::Axis;
use vramscope_report::Report;

use crate::{
    flags::{CardFlags, GuardFlags, LayoutFlags, PythonFlag, TimeFlags, WorkloadFlags, values::choice},
    outputs::Outputs,
    progress,
    status::{Status, bad_input},
};

/// Will this Hugging Face model fit, and what is the largest batch? Needs its config, and no weights or GPU
#[derive(Args)]
#[command(after_help = "With no sizes, it runs one sequence of 512 tokens, one image or one clip.")]
pub struct Arguments {
    /// Find the largest that fits, starting from the size that is given
    #[arg(long, value_name = "WHAT", value_parser = choice::<Axis>())]
    max: Option<Axis>,

    /// Exit with status 0 only if every verdict is `fits`
    #[arg(long, conflicts_with = "max")]
    strict: bool,

    /// If it does not fit, do not look for changes that do
    #[arg(long)]
    no_suggestions: bool,

    #[command(flatten)]
    python: PythonFlag,
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    card: CardFlags,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    time: TimeFlags,
    #[command(flatten)]
    guard: GuardFlags,
    #[command(flatten)]
    outputs: Outputs,
}

impl Arguments {
    pub fn run(self, idle: &mut Option<IdleWorker>) -> Result<Status> {
        let mut report = Report::new();
        let gpus = self.card.resolve_some(&mut report.assumed)?;
        let given = self.card.count()?;
        let cards = given.unwrap_or(self.layout.mesh().cards());
        if self.layout.strategy.is_some() && given.is_none() && cards == 1 {
            return Err(bad_input("--strategy is for several cards. Add --count N"));
        }
        let job = self.workload.job(cards, &self.layout, &mut report.assumed)?;
        let sizes = self.workload.sizes()?;
        let prices = self.time.price.resolve(&gpus)?;
        let mut taken = [self.workload.inputs(), self.card.inputs()].concat();
        self.time.check(&mut taken)?;
        self.outputs.check(&taken)?;

        let (python, suggest, trace) = (self.python.path(), !self.no_suggestions, self.time.wants_trace());
        Fit {
            python,
            gpus,
            job,
            sizes,
            max: self.max,
            suggest,
            guard: self.guard.files(),
            network: self.guard.network(),
            trace,
            tf32: false,
        }
        .run(idle, &mut report, &mut progress::bar())?;
        report.interrupted = vramscope_launch::was_interrupted();
        prices.apply(&mut report, cards);
        self.outputs.deliver(&report, false).and(self.time.save_trace(&report))?;
        Ok(Status::of_dry_runs(&report, self.strict))
    }
}
