//! What a second run, on a card with no limit, says about one that ran out of memory.

use vramscope_diagnose::{cause, weigh_outside};
use vramscope_report::{Bytes, Cause, Caveat, CaveatKind, Device, Oom, Run, Verdict};

use crate::{avoidable, caveats::tidy_caveats};

/// Each result is some work and its run. `rerun` gets the work that ran out, if any did, and gives a run on
/// a card with no limit for each in turn, or `None` where it could not.
pub fn find_needs<Work, Error>(
    results: &mut [(Work, Run)],
    rerun: impl FnOnce(&[&Work]) -> Result<Vec<Option<Run>>, Error>,
) -> Result<(), Error> {
    let ran_out = results.iter_mut().filter(|(_, run)| run.verdict == Verdict::Oom);
    let (work, runs): (Vec<_>, Vec<_>) = ran_out.map(|(work, run)| (&*work, run)).unzip();
    if !work.is_empty() {
        log::info!("running what ran out of memory again, on a card with no limit");
        runs.into_iter().zip(rerun(&work)?).for_each(|(run, unlimited)| add_need(run, unlimited));
    }
    Ok(())
}

/// Says how much the work needs, and corrects the causes that this disproves.
fn add_need(run: &mut Run, unlimited: Option<Run>) {
    let overhead = run.fullest().map(Device::overhead).unwrap_or_default();
    let finished = unlimited.as_ref().filter(|unlimited| unlimited.verdict.finished());

    let devices = unlimited.iter().flat_map(|unlimited| &unlimited.devices);
    let largest = devices.rev().max_by_key(|device| (device.least_needed(), device.peak()));
    run.boundless = largest.cloned().filter(|device| device.peak() > Bytes::ZERO);
    let reached = run.boundless.as_ref().map(Device::least_needed);
    let asked = run.ooms.last().and_then(|oom| Some(oom.allocated? + oom.requested? + overhead));
    run.needed_at_least = if finished.is_some() { reached } else { reached.max(asked) };

    if let Some(finished) = finished {
        run.seconds_with_no_limit = finished.estimated_timing.as_ref().map(|timing| timing.time.seconds);
        drop_disproved_growth(run, finished);
        // Which rank was refused its memory is a matter of chance. With no limit, they all got it.
        run.caveats.retain(|caveat| caveat.kind != CaveatKind::OtherProcesses);
    } else {
        run.caveats.push(unfinished(unlimited.as_ref()));
    }
    correct_causes(run);
    if let Some(unlimited) = unlimited {
        run.could_recompute |= unlimited.could_recompute;
        // It got further, and so shows more of what each fallback holds.
        run.caveats.retain(|caveat| caveat.kind != CaveatKind::Avoidable);
        add_new_caveats(run, unlimited.caveats);
        avoidable::mark_causes(run);
    }
    tidy_caveats(&mut run.caveats);
}

/// What looked like growth was activations, if a backward pass freed it in the run that finished.
fn drop_disproved_growth(run: &mut Run, finished: &Run) {
    let accumulated = || finished.devices.iter().flat_map(|device| &device.detail.accumulated);
    for oom in &mut run.ooms {
        if oom
            .growth
            .as_ref()
            .is_some_and(|site| accumulated().all(|accumulation| accumulation.place() != site.place()))
        {
            *oom = Oom { cause: cause(oom), growth: None, ..oom.clone() };
            run.caveats.retain(|caveat| caveat.kind != CaveatKind::Climbing);
        }
    }
}

/// Fragmentation is not the cause if the work is too large anyway, alone or with the other processes on its card.
fn correct_causes(run: &mut Run) {
    let with_others = run.boundless.as_ref().map(Device::least_needed);
    let alone = run.boundless.as_ref().map(|device| device.peak() + device.overhead());
    for oom in &mut run.ooms {
        let exceeds =
            |need: Option<Bytes>| oom.capacity.zip(need).is_some_and(|(capacity, need)| need > capacity);
        oom.cause = match run.boundless.as_ref().map_or(oom.cause, |whole| weigh_outside(oom, whole)) {
            Cause::Full | Cause::Fragmentation if exceeds(with_others) && !exceeds(alone) => {
                Cause::OtherProcesses
            }
            Cause::Fragmentation if exceeds(run.needed_at_least) => Cause::Full,
            cause => cause,
        };
    }
}

fn unfinished(unlimited: Option<&Run>) -> Caveat {
    let message = match unlimited {
        Some(Run { error: Some(error), .. }) => {
            format!(
                "On a card with no limit the work did not finish either: {}.",
                error.trim_end_matches('.')
            )
        }
        Some(_) => "The work ran out of memory on a card with no limit too.".into(),
        None => "The work was not run again on a card with no limit.".into(),
    };
    Caveat::new(CaveatKind::Incomplete, message + " It may need much more than this.")
}

/// Takes the second run's caveats, except those about how it ended and those about a cause that is known already.
fn add_new_caveats(run: &mut Run, mut caveats: Vec<Caveat>) {
    caveats.retain(|caveat| match caveat.kind {
        CaveatKind::Tight | CaveatKind::Incomplete => false,
        CaveatKind::Climbing | CaveatKind::OtherProcesses => {
            run.caveats.iter().all(|known| known.kind != caveat.kind)
        }
        _ => true,
    });
    // What was guessed after the failure had no part in it.
    run.caveats.extend(caveats.into_iter().map(|caveat| Caveat { guess: None, ..caveat }));
}
