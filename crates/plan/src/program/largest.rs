//! `run --max`: searches over the user's own program, one hidden run at a time.

use std::collections::VecDeque;

use vramscope_launch::{Error, Program, Progress, Result, Runner};
use vramscope_protocol::job::Axis;
use vramscope_report::{Report, Run};

use super::{axis_called, filled, require_placeholder};
use crate::{
    search::{LIMIT, Search},
    sizes,
};

/// Finds the largest number that fits in place of `{name}` in the command.
pub fn search_program(
    program: &Program,
    name: &str,
    report: &mut Report,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let Some(gpu) = program.gpu else {
        return Err(Error::Input("--max runs the program many times, so only dry. Add --gpu NAME".into()));
    };
    require_placeholder(program, name)?;
    let at = |value: u64, gpu| Program { gpu: Some(gpu), ..filled(program, [(name, &*value.to_string())]) };

    let (mut runner, axis) = (Runner::new(program, report)?, axis_called(name));
    // Batch normalisation refuses a batch of one.
    let start = if axis == Some(Axis::Length) { [128, 512] } else { [2, 8] };
    let mut search = Search::new(gpu, 1.0, start, LIMIT);
    let mut waiting = VecDeque::from(search.next());
    while let Some(attempt) = waiting.pop_front() {
        progress(Progress::Trying(attempt.value));
        let Some(run) = runner.run_hidden(&at(attempt.value, attempt.gpu), report)? else { break };
        search.record(attempt, run);
        waiting.retain(|attempt| search.wants(*attempt));
        if waiting.is_empty() {
            waiting.extend(search.next());
        }
    }

    let (maximum, runs) = search.finish(name);
    report.maxima.push(maximum);
    if let Some(axis) = axis {
        sizes::note_answer(axis, report);
    }
    for (value, run) in runs {
        let run = runner.complete(&at(value, gpu), run, progress)?;
        let along = |wanted| (axis == Some(wanted)).then_some(value);
        report.runs.push(Run { batch: along(Axis::Batch), length: along(Axis::Length), ..run });
    }
    report.runs.iter_mut().for_each(|run| runner.contacts.describe(run));
    Ok(())
}
