//! `serve`: asks the user's own vLLM what a card holds.

mod flags;
mod launcher;
mod remedies;
mod speed;

use std::{path::PathBuf, sync::Mutex};

use vramscope_gpus::VirtualGpu;
use vramscope_guard::Policy;
use vramscope_launch::{Error, Progress, Result, guard};
use vramscope_monitor::cgroup;
use vramscope_report::{Assumption, Bytes, Cause, Caveat, CaveatKind, Device, Guard, Report, Run, Verdict};

pub use self::flags::EngineFlags;
use self::{launcher::Launcher, remedies::Remedy};
use crate::{
    parallel::{self, side_by_side},
    suggestions::{self, Tried},
};

/// What one rank takes of this machine's RAM, at most.
const RAM_OF_A_RANK: Bytes = Bytes::gib(2);

pub struct Serve {
    pub python: PathBuf,
    /// A config file, a model's folder, or a Hub id.
    pub model: String,
    /// One of each kind to compare. The flags say how many there are.
    pub gpus: Vec<VirtualGpu>,
    pub flags: EngineFlags,
    /// How many of a request's tokens are its answer, for the speed.
    pub new_tokens: Option<u64>,
    /// Whether to look for changes that start, if it does not. That is done for one kind of card only.
    pub suggest: bool,
    /// With none, the best that the system offers.
    pub guard: Option<Guard>,
    pub network: Policy,
}

impl Serve {
    pub fn run(self, report: &mut Report, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let (count, guard) = (self.flags.cards()?, guard::choose(self.guard)?);
        guard::check_network(&self.network)?;
        let launcher = Launcher { serve: &self, guard, seen: Mutex::default() };
        let describe = |gpu: &VirtualGpu| VirtualGpu { count, ..*gpu }.describe();

        progress(Progress::StartingEngine);
        if let [gpu] = self.gpus[..] {
            let mut run = launcher.start_and_find_longest(gpu, &self.flags)?;
            if run.verdict == Verdict::Oom {
                match self.explain(&launcher, gpu, &mut run, progress) {
                    // The report says that it was interrupted.
                    Err(Error::Interrupted) => {}
                    other => other?,
                }
            }
            (report.gpu, report.runs) = (Some(describe(&gpu)), vec![run]);
        } else {
            let total = self.gpus.len();
            let on_done = |done| progress(Progress::Cells { done, total });
            let start = |gpu: &VirtualGpu| launcher.start_and_find_longest(*gpu, &self.flags);
            let results = side_by_side(&self.gpus, engines_at_once(count), start, on_done);
            let runs = one_row_each(results)?.into_iter().zip(&self.gpus);
            report.runs = runs.map(|(run, gpu)| Run { gpu: Some(describe(gpu)), ..run }).collect();
        }

        let (contacts, setup) = launcher.seen.into_inner().expect("nothing panics under this lock");
        report.runs.iter_mut().for_each(|run| contacts.describe(run));
        report.versions.extend(setup.versions);
        (report.allocator_settings, report.guard) = (setup.allocator_settings, Some(guard));
        self.note_defaults(report);
        Ok(())
    }

    /// Adds the size of weights that did not load, and the changes that start.
    fn explain(
        &self,
        launcher: &Launcher,
        gpu: VirtualGpu,
        run: &mut Run,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let has_tried_to_load = run.ooms.iter().all(|oom| oom.cause != Cause::OtherProcesses);
        let overhead = run.fullest().map(Device::overhead).unwrap_or_default();
        if let Some(serving) = run.serving.as_mut().filter(|it| it.weights.is_none() && has_tried_to_load) {
            progress(Progress::FindingNeed);
            let unlimited =
                launcher.start(gpu.without_limit(), &self.flags.with(&["--enforce-eager".into()]))?;
            serving.weights = unlimited.serving.and_then(|serving| serving.weights);
            run.needed_at_least = serving.weights.map(|weights| weights + overhead);
        }
        let Some(serving) = run.serving.as_ref().filter(|_| self.suggest) else { return Ok(()) };

        progress(Progress::Suggesting);
        let mut candidates = remedies::candidates(run, serving, gpu);
        let ranks = serving.settings.ranks();
        let most_ranks = (cgroup::available_ram().0 / RAM_OF_A_RANK.0).max(ranks.into());
        for list in &mut candidates {
            let can_run = |remedy: &Remedy| {
                self.flags.with(&remedy.flags).cards().is_ok_and(|cards| u64::from(cards) <= most_ranks)
            };
            if let Some(remedy) = list.first().filter(|remedy| !can_run(remedy)) {
                let message = format!("This machine has too little RAM to try {}.", remedy.trade_off);
                run.caveats.push(Caveat::new(CaveatKind::Environment, message));
            }
            list.retain(can_run);
        }
        let start =
            |(remedy, _): &(&Remedy, Option<&Remedy>)| launcher.start(gpu, &self.flags.with(&remedy.flags));
        let Tried { proven, failures } =
            suggestions::try_ideas(candidates.into_iter().map(Into::into).collect(), |round| {
                side_by_side(round, engines_at_once(ranks), start, drop).into_iter().map(as_run).collect()
            })?;
        for (Remedy { flags, trade_off }, proof) in proven {
            run.suggestions.push(suggestions::proven_by(&proof, self.flags.to_append(&flags), trade_off));
        }
        run.caveats.extend(failures);
        Ok(())
    }

    fn note_defaults(&self, report: &mut Report) {
        let Some(serving) = report.runs.iter().find_map(Run::server) else { return };
        if !self.flags.has(flags::LENGTH) && !self.flags.has("--config") {
            let length = serving.settings.length;
            report.assumed.push(Assumption::new("--length", length, "the model's longest, as in vLLM"));
        }
        let speed = report.runs.iter().find_map(|run| run.server()?.speed.as_ref());
        if let Some(speed) = speed.filter(|_| self.new_tokens.is_none()) {
            let reason = "the answer's share of the length; it changes only the speed";
            report.assumed.push(Assumption::new("--new-tokens", speed.new_tokens, reason));
        }
    }
}

fn engines_at_once(ranks: u32) -> usize {
    (parallel::slots(RAM_OF_A_RANK) / ranks as usize).max(1)
}

/// Turns vLLM's refusal of a model or a setting into a run that failed, and an interruption into `None`.
fn as_run(result: Result<Run>) -> Result<Option<Run>> {
    match result {
        Err(Error::Input(message)) => Ok(Some(Run { error: Some(message), ..Run::default() })),
        Err(Error::Interrupted) => Ok(None),
        other => other.map(Some),
    }
}

/// Gives a run for each card. vLLM may refuse a model on some only, as it does FP8 on old ones. If it
/// refuses all, that is the error.
fn one_row_each(mut results: Vec<Result<Run>>) -> Result<Vec<Run>> {
    if results.iter().all(Result::is_err) {
        results.truncate(1);
        return results.into_iter().collect();
    }
    results.into_iter().map(|result| Ok(as_run(result)?.unwrap_or_else(Run::interrupted))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remedy_that_vllm_refuses_is_reported_and_the_next_is_tried() {
        let remedy = |flag: &str| Remedy { flags: vec![flag.into()], trade_off: "2 cards".into() };
        let tried = suggestions::try_ideas(vec![["-tp=2", "-pp=2"].map(remedy).into()], |round| {
            let result = match &*round[0].0.flags[0] {
                "-tp=2" => Err(Error::Input("9 heads do not divide".into())),
                _ => Ok(Run { verdict: Verdict::Fits, ..Run::default() }),
            };
            Ok(vec![as_run(result)?])
        });
        let Tried { proven, failures } = tried.unwrap();
        assert_eq!(proven[0].0, remedy("-pp=2"));
        assert!(failures[0].message.contains("-tp=2") && failures[0].message.contains("9 heads"));
    }
}
