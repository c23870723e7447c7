//! Suggests changes for a cell that ran out of memory.

use std::collections::{BTreeSet, VecDeque};

use vramscope_judge::absent_ranks_caveat;
use vramscope_launch::{Progress, Result};
use vramscope_protocol::job::Resolved;
use vramscope_report::{Caveat, CaveatKind, Run, Suggestion, Verdict};

use super::{
    bounds,
    pool::{Cell, Order, WorkerPool},
    rates,
    remedies::{self, Change},
};
use crate::{
    job::conflict,
    suggestions::{self, Candidate, Tried},
};

struct Variant {
    changes: Vec<Change>,
    flags: Vec<String>,
    cell: Cell,
}

impl Candidate for Variant {
    const MAX_SUGGESTIONS: usize = 4;
    const RUNS_AHEAD: bool = true;

    fn flags(&self) -> &[String] {
        &self.flags
    }

    fn includes(&self, other: &Self) -> bool {
        other.changes.iter().all(|change| self.changes.contains(change))
    }

    /// A failure shows that the model or the card does not take the main change.
    fn would_end_like(&self, milder: &Self, verdict: Verdict) -> bool {
        verdict == Verdict::Unknown && self.changes[0] == milder.changes[0]
    }
}

impl Variant {
    fn new(base: &Cell, changes: Vec<Change>) -> Self {
        let mut cell = base.clone();
        let flags = changes.iter().flat_map(|change| change.apply(&mut cell)).collect();
        Self { changes, flags, cell }
    }

    /// The caveats about the figures of its run that are not among those `known` already.
    fn new_caveats(&self, run: Run, known: &[Caveat]) -> Vec<Caveat> {
        let job = &self.cell.job;
        let absent_ranks = job.has_ranks().then(|| absent_ranks_caveat(&run.devices, job.cards));
        let all = run.caveats.into_iter().chain(absent_ranks);
        let is_new = |caveat: &Caveat| {
            matches!(caveat.kind, CaveatKind::UnknownValue | CaveatKind::Estimated) && !known.contains(caveat)
        };
        let flags = self.flags.join(" ");
        all.filter(is_new)
            .map(|caveat| Caveat { message: format!("With {flags}: {}", caveat.message), ..caveat })
            .collect()
    }

    fn proven_by(&self, run: &Run, base: (&Cell, &Run)) -> Suggestion {
        let mut trade_offs: Vec<_> = self.changes.iter().filter_map(|change| change.trade_off()).collect();
        if trade_offs.is_empty() {
            trade_offs.push("the same results");
        }
        if self.cell.job.has_master_weights() && !base.0.job.has_master_weights() {
            trade_offs.push("float32 master weights");
        }
        Suggestion {
            slowdown: rates::slowdown(base, (&self.cell, run)),
            ..suggestions::proven_by(run, self.flags.clone(), trade_offs.join(", "))
        }
    }
}

/// Gives suggestions to a `run` of `cell` that ran out of memory.
pub fn add(cell: &Cell, run: &mut Run, resolved: &Resolved, pool: &mut WorkerPool) -> Result<()> {
    let mut missing = BTreeSet::new();
    let mut is_worth_running = |candidate: &Variant| {
        let job = &candidate.cell.job;
        let least = bounds::model(job, resolved).max(bounds::from_peak(&candidate.changes, cell, run));
        if conflict(job).is_some() || least > bounds::room(cell) {
            return false;
        }
        let mut absent = job.packages();
        absent.retain(|package| resolved.missing.contains(package));
        missing.extend(absent.iter().cloned());
        absent.is_empty()
    };
    let mut ideas: Vec<VecDeque<_>> = Vec::new();
    for idea in remedies::ideas(cell, resolved) {
        let candidates = idea.into_iter().map(|changes| Variant::new(cell, changes));
        ideas.push(candidates.filter(&mut is_worth_running).collect());
    }

    let order = |(candidate, stronger): &(&Variant, Option<&Variant>)| Order {
        cell: candidate.cell.clone(),
        if_out_of_memory: stronger.map(|stronger| stronger.cell.clone()),
    };
    let Tried { proven, failures } = suggestions::try_ideas(ideas, |round| {
        pool.run(&Vec::from_iter(round.iter().map(order)), |_| Progress::Suggesting)
    })?;
    for (candidate, proof) in proven {
        run.suggestions.push(candidate.proven_by(&proof, (cell, run)));
        run.caveats.extend(candidate.new_caveats(proof, &run.caveats));
    }
    let have_all_run = failures.is_empty() && !pool.is_interrupted();
    run.caveats.extend(failures);
    if !missing.is_empty() && run.suggestions.len() < Variant::MAX_SUGGESTIONS {
        let packages = Vec::from_iter(missing).join(" ").replace('_', "-");
        let message =
            format!("Some changes could not be tried, for want of a package: `pip install {packages}`.");
        run.caveats.push(Caveat::new(CaveatKind::Environment, message));
    } else if run.suggestions.is_empty() && have_all_run {
        let message = "None of the usual changes made it fit. Try a shorter input, or a larger card.";
        run.caveats.push(Caveat::new(CaveatKind::Environment, message));
    }
    Ok(())
}
