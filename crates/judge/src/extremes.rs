//! Bounds what placeholders decided, by runs with others that pull the other way.

use itertools::Itertools;
use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Extreme, Guess, Leaning, NoVerdict, Run, Verdict};

use crate::caveats::tidy_caveats;

const DECIDES: &str = "A value that no kernel computed decides a branch or a size.";
/// The most lines that are named beside the one that is most likely to have decided.
const MAX_OTHER_LINES: usize = 3;

/// Gives the run that needs the most, with the figures of the others.
///
/// `rerun` runs the same program with another leaning, or gives `None` if it cannot. A run that is out of memory
/// has its need already.
pub fn bound_guesses<Error>(
    first: Run,
    mut rerun: impl FnMut(Leaning) -> Result<Option<Run>, Error>,
) -> Result<Run, Error> {
    let (mut others, mut caveats) = (Vec::<Run>::new(), Vec::new());
    for leaning in [Leaning::High, Leaning::Low, Leaning::Sparse] {
        let causes = causes(&first, leaning);
        if !causes.is_empty() && others.iter().all(|run| run.verdict != Verdict::Oom) {
            let other = rerun(leaning)?;
            caveats.extend(unfinished(&causes, other.as_ref()));
            others.extend(other);
        }
    }

    let all = || [&first].into_iter().chain(&others);
    let judged = || all().filter(|run| run.verdict != Verdict::Unknown);
    let gravity = |run: &&Run| (run.verdict == Verdict::Oom, peak(run));
    let worst = judged().rev().max_by_key(gravity).unwrap_or(&first);
    let best = judged().rev().min_by_key(gravity).unwrap_or(&first);
    let other = if worst.placeholders.is_usual() { best } else { worst };
    caveats.extend(compare(&causes(&first, other.placeholders), worst, best));
    if worst.verdict.finished() {
        caveats
            .extend(judged().flat_map(|run| &run.caveats).filter(|it| it.kind == CaveatKind::Tight).cloned());
    }
    if !worst.placeholders.is_usual() {
        caveats.extend(first.caveats.iter().filter(|it| it.kind == CaveatKind::Unmeasured).cloned());
    }

    let extremes = if others.is_empty() { Vec::new() } else { all().map(extreme).collect() };
    // The user saw the first run's output, and its status goes with that.
    let mut run = Run { extremes, exit_code: first.exit_code, ..worst.clone() };
    if run.verdict == Verdict::Fits && caveats.iter().any(|it| it.decisive || it.kind == CaveatKind::Tight) {
        run.verdict = Verdict::Tight;
    }
    run.caveats.splice(0..0, caveats);
    tidy_caveats(&mut run.caveats);
    Ok(run)
}

/// The guesses of a run that a leaning changes. The likeliest to matter is last: a float, or else the latest.
fn causes(run: &Run, leaning: Leaning) -> Vec<&Caveat> {
    use {Guess::*, Leaning::*};
    let is_changed = |guess| match run.verdict {
        Verdict::Unknown => false,
        // It has shown that it can run out. Only a size that was taken at its largest can excuse that.
        Verdict::Oom => leaning == Sparse && matches!(guess, Comparison | MaskTest | Selection),
        Verdict::Fits | Verdict::Tight => matches!(
            (guess, leaning),
            (Float, High | Low)
                | (Comparison, High | Low | Sparse)
                | (MaskTest | Selection, Sparse)
                | (EmptySelection, High)
        ),
    };
    let guesses = run.caveats.iter().filter(|caveat| caveat.guess.is_some_and(is_changed));
    guesses.sorted_by_key(|caveat| matches!(caveat.guess, Some(Float | Selection))).collect()
}

fn peak(run: &Run) -> Option<Bytes> {
    run.main_device().map(Device::peak)
}

fn extreme(run: &Run) -> Extreme {
    Extreme { placeholders: run.placeholders, verdict: run.verdict, peak_allocated: peak(run) }
}

/// The placeholders of a run, in the terms of a guess.
fn with(cause: &Caveat, run: &Run) -> &'static str {
    match (cause.guess, run.placeholders) {
        (Some(Guess::EmptySelection), Leaning::High) => "if it selects everything",
        (Some(Guess::EmptySelection), _) => "if it selects nothing",
        (_, Leaning::High) => "if it falls, as a loss does",
        (_, Leaning::Low) => "if it rises from near 0, as a score does",
        (_, Leaning::Sparse) => "if masks select almost nothing",
        (Some(Guess::Float | Guess::Comparison), Leaning::Usual) => "if it never changes",
        (_, Leaning::Usual) => "if masks select everything",
    }
}

/// A caveat at the likeliest of these lines, which names the others that could be the cause.
fn blame(causes: &[&Caveat], message: String) -> Caveat {
    let likeliest = causes.last().and_then(|cause| cause.guess);
    let mut lines =
        causes.iter().rev().filter(|it| it.guess == likeliest).filter_map(|it| it.place()).unique();
    let (line, others) = (lines.next(), lines.take(MAX_OTHER_LINES).join(", "));
    let others = if others.is_empty() { others } else { format!(" Such values are used at {others} too.") };
    Caveat::new(CaveatKind::UnknownValue, message + &others).at(line)
}

fn compare(causes: &[&Caveat], worst: &Run, best: &Run) -> Option<Caveat> {
    let [high, low] = [with(causes.last()?, worst), with(causes.last()?, best)];
    let [most, least] = [worst, best].map(|run| peak(run).unwrap_or_default());
    Some(if most.to_string() == least.to_string() {
        Caveat::new(
            CaveatKind::UnknownValue,
            "With placeholders that pull the other way, the peak is the same.",
        )
    } else if worst.verdict == Verdict::Oom {
        let [most, least] =
            [worst, best].map(|run| run.main_device().map(Device::least_needed).unwrap_or_default());
        let outcome = if best.verdict.finished() { "which fits" } else { "which does not fit either" };
        let message = format!("{DECIDES} The work needs {least}, {outcome}, {low}. It needs {most} {high}.");
        Caveat { decisive: true, ..blame(causes, message) }
    } else {
        blame(causes, format!("{DECIDES} The allocated peak is {least} {low}, and {most} {high}."))
    })
}

/// The doubt that is left if a run with other placeholders failed, or could not be made.
fn unfinished(causes: &[&Caveat], run: Option<&Run>) -> Option<Caveat> {
    let (why, advice) = match run {
        None => ("could not be run with others".into(), ""),
        Some(run) => {
            let error = run.error.as_ref().filter(|_| run.verdict == Verdict::Unknown)?.trim_end_matches('.');
            let reached = peak(run).map(|peak| format!(", having reached {peak}")).unwrap_or_default();
            let is_long = run.no_verdict == Some(NoVerdict::OutOfTime);
            let advice = if is_long { " Give it fewer epochs, or add --steps." } else { "" };
            (format!("does not finish {}{reached}: {error}", with(causes.last()?, run)), advice)
        }
    };
    // A selection was taken at its largest.
    let decisive = causes.iter().any(|cause| cause.guess != Some(Guess::Selection));
    let more = if decisive { "more" } else { "less" };
    let message = format!(
        "A value that no kernel computed may decide what runs. A real run may need {more}, since the program {why}.{advice}"
    );
    Some(Caveat { decisive, ..blame(causes, message) })
}
