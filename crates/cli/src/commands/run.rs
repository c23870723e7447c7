use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::{Args, builder::NonEmptyStringValueParser};
use vramscope_launch::Program;
use vramscope_report::{Bytes, Report};

use crate::{
    flags::{CardFlags, GuardFlags, ProgramFlags, TimeFlags},
    outputs::{self, Outputs},
    progress::{self, StatusLine},
    status::{Status, bad_input},
};

/// What does my own program take? On a virtual GPU with --gpu, or else on the real one
#[derive(Args)]
pub struct Arguments {
    /// The program and its arguments, unmodified; or a notebook
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,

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

    /// Keep what the program writes in this file or folder, such as a test report. It can be given several times
    #[arg(long, value_name = "PATH", conflicts_with = "max", help_heading = "Guard")]
    keep: Vec<PathBuf>,

    #[command(flatten)]
    program: ProgramFlags,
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
        let program = self.program.resolve(self.command, &self.card, &self.limits, &mut report.assumed)?;
        let gpu = program.gpu;
        if gpu.is_none() && self.time.wants_trace() {
            return Err(bad_input(
                "--trace is the virtual GPU's timeline. Add --gpu NAME, or use torch.profiler",
            ));
        }
        let prices = self.time.price.resolve(gpu.as_slice())?;
        self.snapshot.as_deref().map_or(Ok(()), outputs::leave_stdout)?;
        let mut taken = self.card.inputs_with(&program.command);
        if let Some(snapshot) = &self.snapshot {
            outputs::check_free(snapshot, &taken)?;
            taken.push(snapshot.clone());
        }
        self.time.check(&mut taken)?;
        self.outputs.check_beside_program(&taken)?;

        // Under Landlock the program has a working directory of its own.
        let here = env::current_dir()?;
        let keep = self
            .keep
            .iter()
            .map(|path| Path::new(".").join(path.strip_prefix(&here).unwrap_or(path)))
            .collect();
        let program = Program { keep, snapshot: self.snapshot, trace: self.time.wants_trace(), ..program };
        if let Some(name) = &self.max {
            let name = name.trim_matches(['{', '}']);
            vramscope_plan::search_program(&program, name, &mut report, &mut progress::bar())?;
        } else {
            let mut line = StatusLine::default();
            program.run(&mut report, &mut |progress| line.show(progress))?;
        }
        report.interrupted = vramscope_launch::was_interrupted();
        prices.apply(&mut report, program.cards());
        self.outputs.deliver(&report, true).and(self.time.save_trace(&report))?;
        Ok(Status::of_dry_runs(&report, self.strict))
    }
}
