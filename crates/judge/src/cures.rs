//! Proves the changes that may make a program fit, and that can be tried without editing it.

use vramscope_report::{Cause, Caveat, CaveatKind, Cure, Device, Run, Suggestion, Verdict};

use crate::avoidable::NOTABLE_SHARE;

/// For a run that has its need. `rerun` runs the same program with a change and finds its need, or gives
/// `None` if it cannot.
pub fn try_cures<Error>(
    run: &mut Run,
    mut rerun: impl FnMut(Cure) -> Result<Option<Run>, Error>,
) -> Result<(), Error> {
    for cure in candidates(run) {
        let Some(cured) = rerun(cure)? else { continue };
        // A run that did less, as for want of its standard input, proves nothing.
        let asked = run.ooms.last().and_then(|oom| Some(oom.allocated? + oom.requested?));
        let got_as_far = |device: &&Device| cure != Cure::ExpandableSegments || Some(device.peak()) >= asked;
        let fits = cured.verdict.finished() && cured.ooms.is_empty();
        if let Some(device) = cured.fullest().filter(got_as_far).filter(|_| fits) {
            let timed = Suggestion::timed_as(&cured);
            run.suggestions.push(Suggestion {
                change: Some(cure),
                price: trade_off(cure).into(),
                verdict: cured.verdict,
                peak_allocated: device.peak(),
                peak_reserved: device.peak_reserved,
                slowdown: timed
                    .estimated_time
                    .zip(run.seconds_with_no_limit)
                    .map(|(time, before)| time.seconds / before),
                ..timed
            });
        } else if cured.verdict == Verdict::Oom {
            note_failure(run, cure, &cured);
        }
    }
    Ok(())
}

/// The program ran out of memory with the change too, which may disprove the cause that was given.
fn note_failure(run: &mut Run, cure: Cure, cured: &Run) {
    if cure == Cure::ExpandableSegments {
        let disproved = run.ooms.iter_mut().filter(|oom| oom.cause == Cause::Fragmentation);
        disproved.for_each(|oom| oom.cause = Cause::Full);
        run.caveats
            .push(Caveat::new(CaveatKind::Tight, "It ran out of memory with expandable segments too."));
    } else if let Some((before, after)) = run.needed_at_least.zip(cured.needed_at_least) {
        let helps = before.saturating_sub(after).share_of(before) >= NOTABLE_SHARE;
        run.caveats.retain(|caveat| helps || caveat.cure != Some(cure));
        for caveat in run.caveats.iter_mut().filter(|caveat| caveat.cure == Some(cure)) {
            caveat.message += &format!(" It then needs at least {after}, which does not fit either.");
        }
    }
}

fn candidates(run: &Run) -> Vec<Cure> {
    let Some(whole) = run.boundless.as_ref().filter(|_| run.verdict == Verdict::Oom) else {
        return Vec::new();
    };
    let would_fit = run.fullest().and_then(|device| device.capacity) >= Some(whole.least_needed());
    let is_named = |cure| run.caveats.iter().any(|caveat| caveat.decisive && caveat.cure == Some(cure));
    let is_worth_a_run =
        |cure: &Cure| if *cure == Cure::ExpandableSegments { would_fit } else { is_named(*cure) };
    [Cure::ExpandableSegments, Cure::NoGrad, Cure::FusedAttention]
        .into_iter()
        .filter(is_worth_a_run)
        .collect()
}

fn trade_off(cure: Cure) -> &'static str {
    match cure {
        Cure::ExpandableSegments => "the same results",
        Cure::FusedAttention => "results differ by rounding",
        Cure::NoGrad => "none, if nothing needs gradients",
    }
}
