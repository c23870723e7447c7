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

pub use self::{flags::EngineFlags, speed::Demand};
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
    /// The servers to compare: a kind of card, and the flags that say how many there are.
    pub servers: Vec<(VirtualGpu, EngineFlags)>,
    pub demand: Demand,
    /// Whether to look for changes that start, if it does not. That is done for one server only.
    pub suggest: bool,
    /// With none, the best that the system offers.
    pub guard: Option<Guard>,
    pub network: Policy,
}

impl Serve {
    pub fn run(self, report: &mut Report, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let guard = guard::choose(self.guard)?;
        guard::check_network(&self.network)?;
        let launcher = Launcher { serve: &self, guard, seen: Mutex::default() };
        let describe = |(gpu, flags): &(VirtualGpu, EngineFlags)| -> Result<_> {
            Ok(Some(VirtualGpu { count: flags.cards()?, ..*gpu }.describe()))
        };

        progress(Progress::StartingEngine);
        if let [server @ (gpu, flags)] = &self.servers[..] {
            let mut run = launcher.start_and_find_longest(*gpu, flags)?;
            if run.verdict == Verdict::Oom {
                match self.explain(&launcher, server, &mut run, progress) {
                    // The report says that it was interrupted.
                    Err(Error::Interrupted) => {}
                    other => other?,
                }
            }
            (report.gpu, report.runs) = (describe(server)?, vec![run]);
        } else {
            let total = self.servers.len();
            let on_done = |done| progress(Progress::Cells { done, total });
            let start =
                |(gpu, flags): &(VirtualGpu, EngineFlags)| launcher.start_and_find_longest(*gpu, flags);
            let at_once = engines_at_once(self.servers.iter().map(|(_, flags)| flags));
            let results = side_by_side(&self.servers, at_once, start, on_done);
            for (run, server) in one_row_each(results)?.into_iter().zip(&self.servers) {
                report.runs.push(Run { gpu: describe(server)?, ..run });
            }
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
        &(gpu, ref flags): &(VirtualGpu, EngineFlags),
        run: &mut Run,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let has_tried_to_load = run.ooms.iter().all(|oom| oom.cause != Cause::OtherProcesses);
        let overhead = run.fullest().map(Device::overhead).unwrap_or_default();
        if let Some(serving) = run.serving.as_mut().filter(|it| it.weights.is_none() && has_tried_to_load) {
            progress(Progress::FindingNeed);
            let unlimited =
                launcher.start(gpu.without_limit(), &flags.with(&["--enforce-eager".into()]), None)?;
            serving.weights = unlimited.serving.and_then(|serving| serving.weights);
            run.needed_at_least = serving.weights.map(|weights| weights + overhead);
        }
        let Some(serving) = run.serving.as_ref().filter(|_| self.suggest) else { return Ok(()) };

        progress(Progress::Suggesting);
        let mut candidates = remedies::candidates(run, serving, gpu);
        let most_ranks = (cgroup::available_ram().0 / RAM_OF_A_RANK.0).max(flags.processes()?.into());
        for list in &mut candidates {
            let can_run = |remedy: &Remedy| {
                flags.with(&remedy.flags).processes().is_ok_and(|ranks| u64::from(ranks) <= most_ranks)
            };
            if let Some(remedy) = list.first().filter(|remedy| !can_run(remedy)) {
                let message = format!("This machine has too little RAM to try {}.", remedy.trade_off);
                run.caveats.push(Caveat::new(CaveatKind::Environment, message));
            }
            list.retain(can_run);
        }
        let start =
            |(remedy, _): &(&Remedy, Option<&Remedy>)| launcher.start(gpu, &flags.with(&remedy.flags), None);
        let Tried { proven, failures } =
            suggestions::try_ideas(candidates.into_iter().map(Into::into).collect(), |round| {
                side_by_side(round, engines_at_once([flags]), start, drop).into_iter().map(as_run).collect()
            })?;
        for (Remedy { flags: more, trade_off }, proof) in proven {
            run.suggestions.push(suggestions::proven_by(&proof, flags.to_append(&more), trade_off));
        }
        run.caveats.extend(failures);
        Ok(())
    }

    fn note_defaults(&self, report: &mut Report) {
        let Some(serving) = report.runs.iter().find_map(Run::server) else { return };
        if self.servers.iter().all(|(_, flags)| !flags.has(flags::LENGTH) && !flags.has("--config")) {
            let length = serving.settings.length;
            report.assumed.push(Assumption::new("--length", length, "the model's longest, as in vLLM"));
        }
        let speed = report.runs.iter().find_map(|run| run.server()?.speed.as_ref());
        if let Some(speed) = speed.filter(|_| self.demand.new_tokens.is_none()) {
            let reason = "the answer's share of the length; it changes only the speed";
            report.assumed.push(Assumption::new("--new-tokens", speed.new_tokens, reason));
        }
        if speed.is_some() && self.demand.requests.is_none() && self.demand.rates.is_empty() {
            let each = format!("up to {} for each user", speed::REQUESTS_EACH);
            report.assumed.push(Assumption::new(
                "--requests",
                each,
                "they start together, and send again when answered",
            ));
        }
    }
}

fn engines_at_once<'a>(all: impl IntoIterator<Item = &'a EngineFlags>) -> usize {
    let most = all.into_iter().filter_map(|flags| flags.processes().ok()).max().unwrap_or(1);
    (parallel::slots(RAM_OF_A_RANK) / most as usize).max(1)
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
