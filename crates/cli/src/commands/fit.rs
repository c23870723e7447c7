use anyhow::Result;
use clap::Args;
use vramscope_report::{Assumption, Report};
use vramscope_runner::Fit;

use crate::{
    flags::{CardFlags, PythonFlag, WorkloadFlags},
    outputs::Outputs,
    progress,
    status::{Status, bad_input},
};

/// Will this Hugging Face model fit? Needs its config, and no weights or GPU
#[derive(Args)]
#[command(after_help = "Without --batch and --length, it runs one sequence of 512 tokens.")]
pub struct Arguments {
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    python: PythonFlag,
    #[command(flatten)]
    card: CardFlags,
    #[command(flatten)]
    outputs: Outputs,
}

impl Arguments {
    pub fn run(self) -> Result<Status> {
        let mut report = Report::new();
        let no_card =
            || bad_input("name a card with --gpu, such as `--gpu h100`. `vramscope gpus` lists them");
        let gpu = self.card.resolve(&mut report.assumed)?.ok_or_else(no_card)?;
        if gpu.count > 1 {
            report.assumed.push(Assumption::new("placement", "the first card", "the model is not split"));
        }
        let job = self.workload.job(&mut report.assumed)?;
        let [batches, lengths] = self.workload.sweep([&[1], &[512]], &mut report.assumed)?;
        self.outputs.check(&self.workload.inputs())?;

        Fit { python: self.python.path(), gpu, job, batches, lengths }
            .run(&mut report, &mut progress::bar())?;
        self.outputs.deliver(&report, false)?;
        Ok(Status::of(&report))
    }
}
