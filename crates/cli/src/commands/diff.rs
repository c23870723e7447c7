use std::{path::PathBuf, slice};

use anyhow::Result;
use clap::Args;
use vramscope_report::{Allowance, Comparison, Report};

use crate::{inputs, outputs::Outputs, status::Status};

/// What changed between two snapshots, logs, profiler traces or saved reports? Needs no torch and no GPU
#[derive(Args)]
pub struct Arguments {
    /// A file, or a folder of ranks
    before: PathBuf,
    /// A file, or a folder of ranks
    after: PathBuf,

    /// Exit with status 3 if the allocated peak grew by more than this, such as 10% or 500MiB
    #[arg(long, value_name = "GROWTH")]
    budget: Option<Allowance>,

    #[command(flatten)]
    outputs: Outputs,
}

impl Arguments {
    pub fn run(self) -> Result<Status> {
        let paths = [self.before, self.after];
        self.outputs.check(&paths)?;
        let read = |path| inputs::read(slice::from_ref(path), |_, _, _| Ok(())).map(|report| report.runs);
        let (before, after) = (read(&paths[0])?, read(&paths[1])?);

        let diff = vramscope_diagnose::compare(
            paths.each_ref().map(|path| path.display().to_string()),
            &before,
            &after,
        );
        let report = Report {
            diff: Some(Comparison { budget: self.budget, ..diff }),
            runs: [before, after].concat(),
            ..Report::new()
        };
        self.outputs.deliver(&report, false)?;
        Ok(Status::of_comparison(&report))
    }
}
