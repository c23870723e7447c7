//! Turns a run's findings, and the way that it ended, into its verdict and caveats.

use vramscope_diagnose::logs::message;
use vramscope_report::{Caveat, CaveatKind, Device, NoVerdict, Oom, Run, Source};

use crate::{
    caveats::tidy_caveats,
    facts,
    findings::Findings,
    outcome::{self, Ending, Outcome, Stop, describe_exit},
    process::{End, Process},
    verdict::{Pressure, set_verdict},
};

/// How much of the command of a process that was left behind is shown.
const COMMAND: usize = 60;
const NO_SPACE: [&str; 2] = ["No space left on device", "Disk quota exceeded"];

/// A fault in vramscope's own code. `traceback` says where that was kept.
#[derive(Debug, thiserror::Error)]
#[error(
    "vramscope itself failed ({message}). This is a bug in vramscope: please report it with the traceback, which \
     is {traceback}"
)]
pub struct Bug {
    pub message: String,
    pub traceback: String,
}

impl Findings {
    pub fn judge(mut self, ending: Ending) -> Run {
        self.run.exit_code = Some(ending.exit_code);
        self.mark_internal_failures();
        let outcome = outcome::decide(&self.processes, &ending);
        facts::weigh(&self.facts, &mut self.run, outcome == Outcome::OutOfMemory);
        let pressure = Pressure {
            ran_out: outcome == Outcome::OutOfMemory,
            caught_error: !self.run.ooms.is_empty(),
            cache_freed: self.cache_freed,
        };
        match outcome {
            Outcome::OutOfMemory if self.run.ooms.is_empty() => self.read_errors(),
            Outcome::OutOfMemory => {}
            Outcome::Failed(reason) => self.fail(reason),
            Outcome::Unexplained => {
                let said = self.last_line.as_ref().map(|line| format!(", after printing \"{line}\""));
                self.fail(describe_exit(ending.exit_code) + &said.unwrap_or_default());
            }
            Outcome::Interrupted => {
                self.fail(Run::interrupted().error.unwrap_or_default());
                self.run.no_verdict = Some(NoVerdict::Interrupted);
            }
            Outcome::Finished(_) if self.run.devices.is_empty() => {
                self.fail(match self.run.source {
                    Source::Virtual => "it never put a tensor on the GPU".into(),
                    _ => "it never put a tensor on a GPU. If this machine has none, add --gpu".into(),
                });
                self.run.no_verdict = Some(NoVerdict::GpuUnused);
            }
            Outcome::Finished(left_out) => {
                // A program that loads a model and ends by itself does no more on a real card.
                let only_loads = self.processes.iter().all(|it| it.only_loaded || !it.used_gpu);
                let is_asked_for = only_loads && ending.stop.is_none() && left_out.len() == 1;
                let caveat = |work| Caveat { is_asked_for, ..Caveat::decisive(CaveatKind::Incomplete, work) };
                let left_out = left_out.into_iter().map(caveat);
                let cut_off = self.what_steps_left_out();
                self.run.caveats.extend(left_out.chain(cut_off));
            }
        }
        if ending.stop == Some(Stop::Time) {
            self.run.no_verdict = Some(NoVerdict::OutOfTime);
        }
        set_verdict(&mut self.run, pressure);
        log::info!("verdict: {}", self.run.verdict.name());
        if !self.run.verdict.finished() {
            self.run.estimated_timing = None;
        }

        if let Some(Stop::Idle(commands)) = ending.stop {
            let short: Vec<String> =
                commands.iter().map(|command| command.chars().take(COMMAND).collect()).collect();
            let message = format!("These were left waiting, and were ended: {}.", short.join("; "));
            self.run.caveats.push(Caveat::new(CaveatKind::Environment, message));
        }
        if self
            .processes
            .iter()
            .any(|process| process.used_gpu && process.is_daemon && process.end == End::Terminated)
        {
            self.unmeasured(
                "The program ended workers that had used the GPU. They count as far as they had got.",
            );
        }
        tidy_caveats(&mut self.run.caveats);
        self.run
    }

    /// No allocator saw it run out, so only the error's words can say why.
    fn read_errors(&mut self) {
        for process in &mut self.processes {
            let rank = process.rank;
            let read = process.errors_mut().filter_map(|failure| message::parse(&failure.message));
            self.run.ooms.extend(read.map(|oom| Oom { rank, ..oom }));
        }
        self.run.ooms.dedup();
    }

    fn fail(&mut self, reason: String) {
        // Shared memory is on a disk of its own.
        let names_the_disk = NO_SPACE.iter().any(|words| reason.contains(words))
            && !["shm", "</torch_"].iter().any(|words| reason.contains(words));
        self.run.error = Some(match self.full_scratch.take() {
            Some((advice, was_seen)) if was_seen || names_the_disk => {
                format!("{advice}. The failure was: {reason}")
            }
            _ => reason,
        });
        if !self.run.devices.is_empty() {
            let message = "The run did not get to its end. The figures cover the part that ran.";
            self.run.caveats.push(Caveat::new(CaveatKind::Incomplete, message));
        }
    }

    fn what_steps_left_out(&self) -> Option<Caveat> {
        let was_stopped = self.processes.iter().any(|process| process.stopped);
        let message = match self.run.steps {
            None | Some(1) => {
                "It was stopped after one step, and the rest of the program was not run. The second \
                               step is the first beside the optimizer's state, and usually needs more."
                    .into()
            }
            Some(steps) => format!(
                "It was stopped after {steps} steps. The rest of the program, such as evaluation, was not run."
            ),
        };
        // A second step adds only what the first left behind, which is less than its peak.
        let has_room = |device: &Device| device.spare() > device.peak_reserved;
        let caveat = Caveat {
            is_asked_for: self.run.steps > Some(1) || self.run.devices.iter().all(has_room),
            ..Caveat::decisive(CaveatKind::Incomplete, message)
        };
        (was_stopped && self.run.server().is_none()).then_some(caveat)
    }

    /// So that the user does not look for the fault in their own program.
    fn mark_internal_failures(&mut self) {
        let traceback = self.own_traceback.as_deref().unwrap_or("printed above");
        for failure in self.processes.iter_mut().flat_map(Process::errors_mut).filter(|it| it.is_internal) {
            let message = std::mem::take(&mut failure.message);
            failure.message = Bug { message, traceback: traceback.into() }.to_string();
        }
    }
}
