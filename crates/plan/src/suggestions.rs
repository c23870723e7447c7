//! Finds the changes that make work fit, and proves each by running it. `fit` and `serve` each bring their own ideas.

use std::collections::VecDeque;

use vramscope_launch::Result;
use vramscope_report::{Caveat, CaveatKind, Device, Run, Suggestion, Verdict};

/// An idea is given up after this many runs.
const MAX_TRIES: usize = 6;

/// The work with some changes made to it.
pub trait Candidate {
    const MAX_SUGGESTIONS: usize;
    /// Whether the last idea that is left runs two candidates at a time, to use a second core.
    const RUNS_AHEAD: bool;

    fn flags(&self) -> &[String];
    /// Whether it has all the changes of another, and so is no better a suggestion.
    fn includes(&self, other: &Self) -> bool;
    /// Whether it is sure to end as a milder candidate of its idea did, which was with `verdict`.
    fn would_end_like(&self, milder: &Self, verdict: Verdict) -> bool;
}

pub struct Tried<C> {
    /// The mildest candidate of each idea that fitted, with its run.
    pub proven: Vec<(C, Run)>,
    /// A caveat for each error, other than running out of memory, that a candidate ended with.
    pub failures: Vec<Caveat>,
}

/// Runs the mildest candidates of the first few ideas side by side, until enough have fitted.
///
/// `run` gets some candidates, each with the next stronger one. It gives `None` for one that was interrupted.
pub fn try_ideas<C: Candidate>(
    mut ideas: Vec<VecDeque<C>>,
    mut run: impl FnMut(&[(&C, Option<&C>)]) -> Result<Vec<Option<Run>>>,
) -> Result<Tried<C>> {
    let mut proven: Vec<Option<(C, Run)>> = ideas.iter().map(|_| None).collect();
    let (mut tries, mut errors, mut failures) = (vec![0; ideas.len()], Vec::new(), Vec::new());
    let mut is_interrupted = false;
    while !is_interrupted {
        let mut round: Vec<(usize, C)> = Vec::new();
        let open = ideas.iter_mut().enumerate().filter(|(_, idea)| !idea.is_empty());
        for (index, idea) in open.take(C::MAX_SUGGESTIONS - proven.iter().flatten().count()) {
            // One that includes another is needed only if that fails.
            if !round.iter().any(|(_, milder)| idea[0].includes(milder)) {
                round.extend(idea.pop_front().map(|candidate| (index, candidate)));
            }
        }
        match round[..] {
            [] => break,
            [(index, _)] if C::RUNS_AHEAD => round.extend(ideas[index].pop_front().map(|next| (index, next))),
            _ => {}
        }
        let runs = run(&Vec::from_iter(round.iter().map(|(index, each)| (each, ideas[*index].front()))))?;
        is_interrupted = runs.iter().any(Option::is_none);
        for ((index, candidate), run) in round.into_iter().zip(runs) {
            let Some(run) = run.filter(|_| proven[index].is_none()) else { continue };
            let flags = candidate.flags().join(" ");
            log::info!("with {flags}: {}", run.verdict.name());
            tries[index] += 1;
            let may_go_on = !run.verdict.finished() && tries[index] < MAX_TRIES;
            ideas[index].retain(|stronger| may_go_on && !stronger.would_end_like(&candidate, run.verdict));
            if run.verdict.finished() {
                proven[index] = Some((candidate, run));
            } else if let Some(error) =
                run.error.filter(|error| run.verdict != Verdict::Oom && !errors.contains(error))
            {
                let message = format!(
                    "With {flags} the run failed, so that may yet fit: {}.",
                    error.trim_end_matches('.')
                );
                failures.push(Caveat::new(CaveatKind::Environment, message));
                errors.push(error);
            }
        }
        for idea in &mut ideas {
            idea.retain(|candidate| !proven.iter().flatten().any(|(other, _)| candidate.includes(other)));
        }
    }
    Ok(Tried { proven: proven.into_iter().flatten().collect(), failures })
}

/// The suggestion that a run has proved.
pub fn proven_by(run: &Run, flags: Vec<String>, trade_off: String) -> Suggestion {
    Suggestion {
        flags,
        price: trade_off,
        verdict: run.verdict,
        peak_allocated: run.fullest().map(Device::peak).unwrap_or_default(),
        peak_reserved: run.fullest().and_then(|device| device.peak_reserved),
        users: run.serving.as_ref().and_then(|serving| serving.users),
        ..Suggestion::timed_as(run)
    }
}
