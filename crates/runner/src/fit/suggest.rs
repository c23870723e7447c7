//! Finds changes that make work fit, and proves each by running it.

use std::collections::{BTreeSet, VecDeque};

use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Mode, Run, Strategy, Suggestion, Verdict};

use super::{
    remedies::{self, Change},
    server::{Cell, Server},
};
use crate::{Progress, assemble::lone_rank, error::Result, job::Resolved};

const MOST: usize = 4;
/// An idea is given up after this many runs.
const PATIENCE: usize = 6;

struct Candidate {
    changes: Vec<Change>,
    flags: Vec<String>,
    cell: Cell,
}

impl Candidate {
    fn new(base: &Cell, changes: Vec<Change>) -> Self {
        let mut cell = base.clone();
        let flags = changes.iter().flat_map(|change| change.apply(&mut cell)).collect();
        Self { changes, flags, cell }
    }

    fn includes(&self, other: &Self) -> bool {
        other.changes.iter().all(|change| self.changes.contains(change))
    }

    /// The doubts about the figures of its run that are not among those `known` already.
    fn doubts(&self, run: Run, known: &[Caveat]) -> Vec<Caveat> {
        let job = &self.cell.job;
        let all = run.caveats.into_iter().chain(job.has_ranks().then(|| lone_rank(job.cards)));
        let is_news = |caveat: &Caveat| {
            matches!(caveat.kind, CaveatKind::UnknownValue | CaveatKind::Estimated) && !known.contains(caveat)
        };
        let flags = self.flags.join(" ");
        all.filter(is_news)
            .map(|caveat| Caveat { message: format!("With {flags}: {}", caveat.message), ..caveat })
            .collect()
    }

    fn proven_by(&self, run: &Run) -> Suggestion {
        let mut prices: Vec<_> = self.changes.iter().map(|change| change.price()).collect();
        if prices.len() > 1 {
            prices.retain(|price| *price != Change::Sdpa.price());
        }
        Suggestion {
            flags: self.flags.clone(),
            price: prices.join(", "),
            verdict: run.verdict,
            peak_allocated: run.fullest().map(Device::peak).unwrap_or_default(),
            peak_reserved: run.fullest().and_then(|device| device.peak_reserved),
        }
    }
}

/// Gives suggestions to a `run` of `cell` that ran out of memory.
pub fn add(cell: &Cell, run: &mut Run, resolved: &Resolved, server: &mut Server) -> Result<()> {
    let room = cell.gpu.capacity.saturating_sub(cell.gpu.card.context());
    let mut missing = BTreeSet::new();
    let mut is_worth_running = |candidate: &Candidate| {
        if candidate.cell.job.conflict().is_some() || floor(candidate, cell, run, resolved) > room {
            return false;
        }
        let needed = candidate.changes.iter().filter_map(|change| change.package());
        let absent: Vec<_> =
            needed.filter(|package| resolved.missing.iter().any(|name| name == package)).collect();
        missing.extend(absent.iter().copied());
        absent.is_empty()
    };
    let mut ladders: Vec<VecDeque<_>> = Vec::new();
    for ladder in remedies::ladders(cell, resolved) {
        let candidates = ladder.into_iter().map(|changes| Candidate::new(cell, changes));
        ladders.push(candidates.filter(&mut is_worth_running).collect());
    }

    for (candidate, proof) in climb(ladders, server)? {
        run.suggestions.push(candidate.proven_by(&proof));
        run.caveats.extend(candidate.doubts(proof, &run.caveats));
    }
    if !missing.is_empty() && run.suggestions.len() < MOST {
        let packages = Vec::from_iter(missing).join(" ");
        let message =
            format!("Some changes could not be tried, for want of a package: `pip install {packages}`.");
        run.caveats.push(Caveat::new(CaveatKind::Environment, message));
    } else if run.suggestions.is_empty() && !server.is_interrupted() {
        let message = "None of the usual changes made it fit. Try a shorter input, or a larger card.";
        run.caveats.push(Caveat::new(CaveatKind::Environment, message));
    }
    Ok(())
}

/// Runs the lowest rungs of the first few ladders side by side, until enough have fitted.
fn climb(mut ladders: Vec<VecDeque<Candidate>>, server: &mut Server) -> Result<Vec<(Candidate, Run)>> {
    let mut found: Vec<(usize, Candidate, Run)> = Vec::new();
    let mut tries = vec![0; ladders.len()];
    while !server.is_interrupted() {
        let lowest =
            ladders.iter_mut().enumerate().filter_map(|(index, ladder)| Some((index, ladder.pop_front()?)));
        let mut round: Vec<_> = lowest.take(MOST - found.len()).collect();
        match round[..] {
            [] => break,
            // A second core is free for the rung above.
            [(index, _)] => round.extend(ladders[index].pop_front().map(|above| (index, above))),
            _ => {}
        }
        let cells: Vec<_> = round.iter().map(|(_, candidate)| candidate.cell.clone()).collect();
        for ((index, candidate), run) in round.into_iter().zip(server.run(&cells, |_| Progress::Suggesting)?)
        {
            tries[index] += 1;
            match run {
                _ if found.iter().any(|(ladder, ..)| *ladder == index) => {}
                Some(run) if run.verdict.finished() => {
                    ladders[index].clear();
                    found.push((index, candidate, run));
                }
                Some(run) if run.verdict == Verdict::Oom && tries[index] < PATIENCE => {}
                // The model or the card does not take this change.
                _ => ladders[index]
                    .retain(|other| tries[index] < PATIENCE && other.changes[0] != candidate.changes[0]),
            }
        }
        // What holds all of a suggestion, and more, is no better than it.
        found.sort_by_key(|(index, ..)| *index);
        for ladder in &mut ladders {
            ladder.retain(|candidate| !found.iter().any(|(_, proven, _)| candidate.includes(proven)));
        }
    }
    Ok(found.into_iter().map(|(_, candidate, run)| (candidate, run)).collect())
}

/// A size that a candidate is sure to need. It only spares runs that cannot fit, and is never shown.
fn floor(Candidate { changes, cell, .. }: &Candidate, base: &Cell, run: &Run, resolved: &Resolved) -> Bytes {
    let (job, techniques) = (&cell.job, &cell.job.techniques);
    let (all, quantizable) = (resolved.parameters as f64, resolved.quantizable as f64);
    // Adapters may change the default dtype from float32 to the config's.
    let is_wide =
        job.dtype.as_ref().unwrap_or(&resolved.dtype) == "float32" && !changes.contains(&Change::Lora);
    let width = if is_wide { 4.0 } else { 2.0 };
    let weights = match techniques.quantize.as_deref() {
        Some("nf4") => (all - quantizable) * width + quantizable / 2.0,
        Some(_) => (all - quantizable) * width + quantizable,
        None => all * width,
    };
    let gradients_and_state = match techniques.optimizer.as_deref().unwrap_or("adamw") {
        _ if job.mode != Mode::Train || techniques.lora.is_some() => 0.0,
        "adamw" => 4.0 * weights,
        "adamw-fused" => 3.0 * weights,
        "adamw-8bit" => weights + 2.0 * all,
        _ => weights,
    };
    let shares = if techniques.strategy == Some(Strategy::Ddp) { 1 } else { job.cards };
    let model = (weights + gradients_and_state) / f64::from(shares);

    // The moment of the peak comes again in a run that changes only the batch or the allocator.
    let peak = run.boundless.as_ref().and_then(|device| Some((device.peak().0 as f64, device.at_peak?)));
    let again = match (&changes[..], peak) {
        ([Change::ExpandableSegments], Some((peak, _))) => peak * 0.95,
        ([Change::Batch(batch)], Some((peak, split))) => {
            let fixed = (split.parameters + split.gradients + split.optimizer).0 as f64;
            0.95 * (fixed + (peak - fixed) * *batch as f64 / base.shape.batch as f64)
        }
        _ => 0.0,
    };
    Bytes(model.max(again) as u64)
}
