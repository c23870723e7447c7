//! Bounds what placeholders decided, by runs with others that pull the other way.

use std::collections::HashSet;

use vramscope_report::{Bytes, Caveat, CaveatKind, Device, Extreme, Guess, Leaning, Run, Verdict};

use crate::caveats::tidy_caveats;

/// Gives the run that needs the most, with the figures of the others.
///
/// `rerun` runs the same program with another leaning, or gives `None` if it cannot. A run that is out of memory
/// has its need already.
pub fn bound_guesses<Error>(
    first: Run,
    mut rerun: impl FnMut(Leaning) -> Result<Option<Run>, Error>,
) -> Result<Run, Error> {
    let (mut others, mut caveats) = (Vec::<Run>::new(), Vec::new());
    for leaning in [Leaning::High, Leaning::Low] {
        let is_settled = others.iter().any(|run| run.verdict == Verdict::Oom);
        let Some(cause) = cause_for(&first, leaning, Way::More).filter(|_| !is_settled) else { continue };
        let other = rerun(leaning)?;
        caveats.extend(unfinished(cause, other.as_ref()));
        others.extend(other);
    }

    let all = || [&first].into_iter().chain(&others);
    let extremes = if others.is_empty() { Vec::new() } else { all().map(extreme).collect() };
    let judged = || all().filter(|run| run.verdict != Verdict::Unknown);
    let worst = judged().rev().max_by_key(|run| gravity(run)).unwrap_or(&first);
    let best = judged().rev().min_by_key(|run| gravity(run)).unwrap_or(&first);
    let cause = match (worst.placeholders, best.placeholders) {
        (Leaning::Usual, Leaning::Usual) => None,
        (Leaning::Usual, leaning) => cause_for(&first, leaning, Way::Less),
        (leaning, _) => cause_for(&first, leaning, Way::More),
    };
    caveats.extend(cause.map(|cause| compare(cause, worst, best)));

    // The program's output and status are the first run's, and so is what was saved from it.
    let mut run = Run { extremes, exit_code: first.exit_code, ..worst.clone() };
    if run.verdict == Verdict::Fits && caveats.iter().any(|caveat| caveat.decisive) {
        run.verdict = Verdict::Tight;
    }
    run.caveats.splice(0..0, caveats);
    tidy_caveats(&mut run.caveats);
    Ok(run)
}

const DECIDES: &str = "A value that no kernel computed decides a branch or a size.";

/// How another run's need differs from the first's.
#[derive(PartialEq)]
enum Way {
    More,
    Less,
}

/// Of the guesses that a leaning changes, the last one that could move the need that way.
fn cause_for(run: &Run, leaning: Leaning, way: Way) -> Option<&Caveat> {
    let is_changed = |guess| match (run.verdict, guess, leaning) {
        (Verdict::Unknown, ..) => false,
        // It has shown that it can run out. Only a size that was taken at its largest can excuse that.
        (Verdict::Oom, Guess::Selection | Guess::Comparison, Leaning::Low) => true,
        (Verdict::Oom, ..) => false,
        (_, Guess::Float, _) => true,
        (_, Guess::EmptySelection, _) => leaning == Leaning::High,
        (_, Guess::Comparison | Guess::Selection, _) => leaning == Leaning::Low,
    };
    let guesses = run.caveats.iter().filter(|caveat| caveat.guess.is_some_and(is_changed));
    guesses.max_by_key(|caveat| (is_open(caveat) == (way == Way::More), caveat.guess == Some(Guess::Float)))
}

/// Whether other placeholders could need more. A selection was taken at its largest.
fn is_open(cause: &Caveat) -> bool {
    cause.guess != Some(Guess::Selection)
}

fn gravity(run: &Run) -> (bool, bool, Option<Bytes>) {
    (run.verdict == Verdict::Oom, run.verdict == Verdict::Tight, peak(run))
}

fn peak(run: &Run) -> Option<Bytes> {
    run.main_device().map(Device::peak)
}

fn extreme(run: &Run) -> Extreme {
    Extreme { placeholders: run.placeholders, verdict: run.verdict, peak_allocated: peak(run) }
}

fn note(cause: &Caveat, message: String) -> Caveat {
    Caveat::new(CaveatKind::UnknownValue, message).at(cause.place())
}

/// The placeholders of a run, in the terms of a guess.
fn with(cause: &Caveat, run: &Run) -> &'static str {
    match (cause.guess, run.placeholders) {
        (Some(Guess::Float), Leaning::Usual) => "with a value that stays at 1.0",
        (Some(Guess::Float), Leaning::High) => "with one that falls, as a loss does",
        (Some(Guess::Float), Leaning::Low) => "with one that rises from near 0, as a score does",
        (Some(Guess::EmptySelection), Leaning::High) => "if it selects everything",
        (Some(Guess::EmptySelection), _) => "if it selects nothing",
        (_, Leaning::Low) => "if almost no value passes its test",
        _ => "if every value passes its test",
    }
}

fn compare(cause: &Caveat, worst: &Run, best: &Run) -> Caveat {
    let [most, least] = [worst, best].map(|run| peak(run).unwrap_or_default());
    let [high, low] = [worst, best].map(|run| with(cause, run));
    if worst.verdict == Verdict::Oom && most != least {
        let [most, least] =
            [worst, best].map(|run| run.main_device().map(Device::least_needed).unwrap_or_default());
        let outcome = if best.verdict.finished() { "which fits" } else { "which does not fit either" };
        let message = format!("{DECIDES} It needs {least} {low}, {outcome}, and {most} {high}.");
        return Caveat { decisive: true, ..note(cause, message) };
    }
    let message = match most.to_string() == least.to_string() {
        true => "With placeholders that pull the other way, the peak is the same.".into(),
        false => format!("{DECIDES} The allocated peak is {least} {low}, and {most} {high}."),
    };
    // Of several lines, it is not known which one moved the peak. Each has a note of its own.
    let lines = worst.caveats.iter().filter(|caveat| caveat.guess == cause.guess).map(Caveat::place);
    let is_only_one = lines.collect::<HashSet<_>>().len() == 1;
    note(cause, message).at(cause.place().filter(|_| is_only_one))
}

fn unfinished(cause: &Caveat, run: Option<&Run>) -> Option<Caveat> {
    let why = match run {
        None => "could not be run with others".into(),
        Some(run) => {
            let error = run.error.as_ref().filter(|_| run.verdict == Verdict::Unknown)?.trim_end_matches('.');
            let reached = peak(run).map(|peak| format!(", having reached {peak}")).unwrap_or_default();
            format!("did not finish {}{reached}: {error}", with(cause, run))
        }
    };
    let more = if is_open(cause) { "more" } else { "less" };
    let message = format!(
        "A value that no kernel computed may decide what runs. A real run may need {more}, since the program {why}."
    );
    Some(Caveat { decisive: is_open(cause), ..note(cause, message) })
}
