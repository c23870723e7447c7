//! Exit statuses, and errors as the user sees them.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use vramscope_render::text::plain;
use vramscope_report::{Comparison, Report, Run, Spending, Verdict};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    OutOfMemory = 3,
}

impl Status {
    /// The status of a command that ran something.
    pub fn of(report: &Report) -> Self {
        let any = |wanted: fn(&Run) -> bool| report.runs.iter().any(wanted);
        if report.interrupted {
            Self::Failed
        } else if report.over_budget().is_some() {
            Self::OutOfMemory
        } else if any(|run| run.verdict.finished()) {
            Self::Done
        } else if any(|run| run.verdict == Verdict::Oom) {
            Self::OutOfMemory
        } else if report.budget.is_none() && any(Run::had_nothing_for_gpu) {
            // The program is done, although it never used the GPU.
            Self::Done
        } else {
            Self::Failed
        }
    }

    pub fn of_comparison(report: &Report) -> Self {
        match report.diff.as_ref().and_then(Comparison::against_budget) {
            None | Some(Spending::Within) => Self::Done,
            Some(Spending::Unknown) => Self::Failed,
            Some(Spending::Over | Spending::RanOut) => Self::OutOfMemory,
        }
    }

    /// As [`Self::of`], but under `--strict` a command is done only if every verdict is `fits`.
    pub fn of_dry_runs(report: &Report, is_strict: bool) -> Self {
        match Self::of(report) {
            Self::Done if is_strict && report.runs.iter().any(|run| run.verdict == Verdict::Oom) => {
                Self::OutOfMemory
            }
            Self::Done if is_strict && report.runs.iter().any(|run| run.verdict != Verdict::Fits) => {
                Self::Failed
            }
            status => status,
        }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}

/// An error in what the user gave. The message names the cause and the fix.
pub fn bad_input(message: impl Into<String>) -> anyhow::Error {
    vramscope_launch::Error::Input(message.into()).into()
}

pub fn report_error(error: anyhow::Error) -> Status {
    let label = console::style("error:").for_stderr().red().bold();
    let _ = writeln!(io::stderr(), "{label} {}", plain(&format!("{error:#}")));
    match error.downcast_ref() {
        Some(vramscope_launch::Error::Input(_)) => Status::BadInput,
        _ => Status::Failed,
    }
}
