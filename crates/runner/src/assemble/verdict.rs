//! Decides whether a run fitted.

use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Run, Source, Verdict};

use super::{Findings, tidy};

/// How the process ended.
#[derive(Clone, Copy)]
pub struct Ending {
    pub exit_code: i32,
    /// Whether it was told to end, by the user or for lack of time.
    pub interrupted: bool,
}

impl Findings {
    pub fn judge(mut self, Ending { exit_code, interrupted }: Ending) -> Run {
        let ran_out = match &self.failures[..] {
            // A worker process can die without recording why.
            [] => !self.run.ooms.is_empty() && !self.stopped,
            failures => failures.iter().any(|(_, out_of_memory)| *out_of_memory),
        };
        // A launcher may take a worker's stop for a failure.
        let succeeded = exit_code == 0 || (self.stopped && self.failures.is_empty());
        self.run.exit_code = Some(exit_code);
        self.run.verdict = if interrupted {
            self.fail("it was interrupted".into())
        } else if !succeeded && ran_out {
            Verdict::Oom
        } else if !succeeded {
            let exception = self.failures.first().map(|(message, _)| message.clone());
            let said = self.last_words.as_ref().map(|words| format!(", after printing \"{words}\""));
            self.fail(exception.unwrap_or_else(|| describe_exit(exit_code) + &said.unwrap_or_default()))
        } else if self.run.devices.is_empty() {
            self.run.error = Some(match self.run.source {
                Source::Virtual => "it never put a tensor on the GPU".into(),
                _ => "it never put a tensor on a GPU. If this machine has none, add --gpu".into(),
            });
            Verdict::Unknown
        } else if let Some(reason) = self.why_tight() {
            self.note(CaveatKind::Tight, reason);
            Verdict::Tight
        } else {
            Verdict::Fits
        };
        if self.stopped && self.run.steps == Some(1) {
            let message = "It was stopped after one step. The second is the first to run beside the optimizer's \
                           state, and usually needs more.";
            self.note(CaveatKind::Incomplete, message);
        }
        tidy(&mut self.run.caveats);
        self.run
    }

    fn fail(&mut self, reason: String) -> Verdict {
        self.run.error = Some(reason);
        if !self.run.devices.is_empty() {
            self.note(
                CaveatKind::Incomplete,
                "The run did not get to its end. The figures cover the part that ran.",
            );
        }
        Verdict::Unknown
    }

    fn why_tight(&self) -> Option<&'static str> {
        let within_estimate = |device: &Device| device.spare() < device.context;
        if !self.run.ooms.is_empty() {
            Some("The program ran out of memory, caught the error and went on.")
        } else if self.cache_freed {
            Some("The allocator had to give its cache back to make room, which is slow on a real card.")
        } else if self.run.source == Source::Virtual && self.run.devices.iter().any(within_estimate) {
            Some("Less is left than the size of the CUDA context, which is an estimate.")
        } else {
            None
        }
    }

    fn note(&mut self, kind: CaveatKind, message: &str) {
        self.run.caveats.push(Caveat::new(kind, message));
    }
}

pub fn describe_exit(code: i32) -> String {
    match signal_hook::low_level::signal_name(code - 128) {
        Some(signal) => format!("it was ended by {signal}"),
        None => format!("it ended with status {code}"),
    }
}

/// Says how much a run that ran out of memory needs, given the same work on a boundless card.
pub fn add_need(run: &mut Run, boundless: Option<Run>) {
    let context = run.fullest().and_then(|device| device.context).unwrap_or_default();
    let asked = run.ooms.last().and_then(|oom| Some(oom.allocated? + oom.requested? + context));
    let finished = boundless.as_ref().is_some_and(|boundless| boundless.verdict.finished());
    run.boundless =
        boundless.as_ref().and_then(Run::fullest).cloned().filter(|device| device.peak() > Bytes::ZERO);
    let reached = run.boundless.as_ref().map(Device::least_needed);
    run.needed_at_least = if finished { reached } else { reached.max(asked) };
    if !finished {
        let message = match &boundless {
            Some(Run { error: Some(error), .. }) => {
                format!("On a boundless card the work did not finish either: {error}.")
            }
            Some(_) => "The work ran out of memory on a boundless card too.".into(),
            None => "The work was not run again on a boundless card.".into(),
        };
        run.caveats.push(Caveat::new(CaveatKind::Incomplete, message + " It may need much more than this."));
    }
    // What the second run says of its own ending is no news.
    let relevant = |caveat: &Caveat| !matches!(caveat.kind, CaveatKind::Tight | CaveatKind::Incomplete);
    run.caveats.extend(boundless.into_iter().flat_map(|boundless| boundless.caveats).filter(relevant));
    tidy(&mut run.caveats);
}
