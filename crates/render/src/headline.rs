//! The first sentences of a report, which answer the question that was asked.

use itertools::Itertools;
use serde::Serialize;
use vramscope_diagnose::{advice, fragmentation::is_fragmented};
use vramscope_judge::decisive_caveats;
use vramscope_report::{
    Bound, Bytes, Caveat, CaveatKind, Comparison, Device, Gpu, Maximum, Report, Run, Source, Spending,
    Verdict,
};

use crate::{blocks, grid::need, text::growth};

/// The most caveats in a headline. The rest are listed with the other caveats.
const MAX_CAVEATS: usize = 4;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Tone {
    Good,
    Doubtful,
    Bad,
    Plain,
}

/// A sentence, and how to colour it.
pub type Answer = (Tone, String);

pub fn answers(report: &Report) -> Vec<Answer> {
    let mut answers = to_question(report);
    let interrupted = |what: &str| (Tone::Doubtful, format!("Interrupted. {what}."));
    match (report.runs.iter().filter(|run| run.was_interrupted()).count(), report.runs.len()) {
        _ if !report.interrupted => {}
        // Its own answer says so.
        (1, 1) => {}
        (0, _) => answers.insert(answers.len().min(1), interrupted("This is what was known by then")),
        (left, total) => answers.insert(0, interrupted(&format!("{left} of {total} runs were not finished"))),
    }
    answers
}

fn to_question(report: &Report) -> Vec<Answer> {
    let card = report.gpu.as_ref().map_or("the GPU".into(), cards);
    let finished = report.runs.iter().filter(|run| run.verdict.finished()).count();
    let total = report.runs.iter().filter(|run| !run.was_interrupted()).count();
    let answer = if let Some(comparison) = &report.diff {
        (Tone::Plain, for_comparison(comparison))
    } else if let Some(search) = &report.search {
        let best = Report { runs: report.runs.iter().take(1).cloned().collect(), ..Report::default() };
        return with_decisive_caveats(&best, blocks::plans::answers(report, search));
    } else if let Some(run) = main_file(report) {
        (tone_of_file(run), for_file(run))
    } else if report.method.is_some() {
        (Tone::Plain, format!("{finished} of {total} ran on {}.", benchmark_device(report)))
    } else if blocks::serving::is_subject(report) {
        let answers = blocks::serving::answers(report).into_iter().chain(for_budget(report));
        return with_decisive_caveats(report, answers.collect());
    } else if !report.maxima.is_empty() {
        return with_decisive_caveats(report, for_search(report, &card));
    } else {
        match (&report.runs[..], &report.title) {
            (runs @ [Run { gpu: Some(_), .. }, ..], _) => for_several_cards(runs),
            ([run], Some(title)) => for_tracked_block(title, run),
            ([run], None) => for_run(run, &card),
            _ => (Tone::Plain, format!("{finished} of {total} fit on {card}.")),
        }
    };
    with_decisive_caveats(report, [answer].into_iter().chain(for_budget(report)).collect())
}

/// Adds the caveats that could change a verdict. An answer that has any is not shown as a good one.
fn with_decisive_caveats(report: &Report, mut answers: Vec<Answer>) -> Vec<Answer> {
    if report.diff.is_some() {
        return answers;
    }
    let caveats = report.runs.iter().flat_map(decisive_caveats).unique_by(|it| &it.message).collect_vec();
    if !caveats.is_empty()
        && let Some((tone @ Tone::Good, _)) = answers.first_mut()
    {
        *tone = Tone::Doubtful;
    }
    for caveat in caveats.iter().take(MAX_CAVEATS) {
        let place = caveat.file.as_ref().zip(caveat.line).map(|(file, line)| format!(" ({file}:{line})"));
        answers.push((Tone::Doubtful, caveat.message.clone() + &place.unwrap_or_default()));
    }
    answers
}

fn for_budget(report: &Report) -> Option<Answer> {
    if let Some((diff, budget)) = report.diff.as_ref().and_then(|diff| Some((diff, diff.budget?))) {
        return Some(match diff.against_budget()? {
            Spending::Within => (Tone::Good, format!("The peak's growth is within the budget of {budget}.")),
            Spending::Over => (Tone::Bad, format!("The peak's growth is over the budget of {budget}.")),
            Spending::RanOut => {
                (Tone::Bad, format!("The budget is not met, since {} runs out of memory.", diff.after))
            }
            Spending::Unknown => (
                Tone::Bad,
                format!("The budget of {budget} could not be checked: a run failed, or has no peak."),
            ),
        });
    }
    let budget = report.budget?;
    if let Some(excess) = report.over_budget() {
        Some((Tone::Bad, format!("The reserved peak is {excess} over the budget of {budget}.")))
    } else if report.runs.iter().any(|run| run.verdict.finished()) {
        Some((Tone::Plain, format!("The reserved peak is within the budget of {budget}.")))
    } else if report.runs.iter().all(|run| run.verdict == Verdict::Unknown) {
        Some((Tone::Bad, format!("The budget of {budget} could not be checked.")))
    } else {
        None
    }
}

/// Of the files that were read, the one to answer for: a snapshot that ran out, or a log, or the fullest snapshot.
fn main_file(report: &Report) -> Option<&Run> {
    let log = report.runs.iter().find(|run| run.source == Source::Log);
    let snapshot = blocks::worst(report);
    snapshot.filter(|run| !run.ooms.is_empty()).or(log).or(snapshot)
}

fn tone_of_file(run: &Run) -> Tone {
    let leaks = |device: &Device| device.snapshot.as_ref().is_some_and(|found| !found.leaks.is_empty());
    let has_fault = grows(run) || run.devices.iter().any(|device| leaks(device) || is_fragmented(device));
    match run.verdict {
        Verdict::Oom => Tone::Bad,
        _ if has_fault => Tone::Doubtful,
        _ => Tone::Plain,
    }
}

/// Whether a profiler's trace grew in every step.
fn grows(run: &Run) -> bool {
    run.source == Source::Trace && run.caveats.iter().any(|caveat| caveat.kind == CaveatKind::Climbing)
}

pub fn error(run: &Run) -> &str {
    run.error.as_deref().unwrap_or("it failed").trim_end_matches('.')
}

pub fn no_verdict(run: &Run) -> Answer {
    (Tone::Doubtful, format!("No verdict: {}.", error(run)))
}

/// Says on how many of `total` cards the work ran, given a run on each of those; `None` if there is none.
pub fn on_smallest_card<'a>(
    verb: &str,
    runs: impl Iterator<Item = &'a Run> + Clone,
    total: usize,
) -> Option<Answer> {
    let smallest =
        cards(runs.clone().filter_map(|run| run.gpu.as_ref()).min_by_key(|gpu| (gpu.capacity, gpu.count))?);
    Some((Tone::Good, format!("{verb} on {} of {total} cards. The smallest is {smallest}.", runs.count())))
}

pub fn cards(gpu: &Gpu) -> String {
    match gpu.count {
        1 => format!("one {} ({})", gpu.name, gpu.capacity),
        many => format!("{many} × {} ({} each)", gpu.name, gpu.capacity),
    }
}

fn for_several_cards(runs: &[Run]) -> Answer {
    let mut by_card: Vec<_> = runs.chunk_by(|one, other| one.gpu == other.gpu).collect();
    let verb = if by_card.len() < runs.len() { "Every cell fits" } else { "Fits" };
    by_card.retain(|runs| !runs.iter().any(Run::was_interrupted));
    let enough = by_card.iter().filter(|runs| runs.iter().all(|run| run.verdict.finished()));
    let total = by_card.len();
    match on_smallest_card(verb, enough.map(|runs| &runs[0]), total) {
        Some(answer) => answer,
        None if total == 0 => (Tone::Doubtful, "No card has a verdict.".into()),
        None if runs.iter().all(|run| run.verdict == Verdict::Unknown) => no_verdict(&runs[0]),
        None => (Tone::Bad, format!("{verb} on none of {total} cards.")),
    }
}

/// What was searched for, as it reads in a sentence.
fn noun(maximum: &Maximum) -> &str {
    match maximum.of.as_str() {
        "size" => "image size",
        "frames" => "frame count",
        "audio-seconds" => "clip length in seconds",
        other => other,
    }
}

fn for_search(report: &Report, card: &str) -> Vec<Answer> {
    let [maximum @ Maximum { largest, bound, careful, margin, .. }] = &report.maxima[..] else {
        let of = noun(&report.maxima[0]);
        let careful = "A careful figure also leaves room for what is only estimated.";
        return vec![(Tone::Plain, format!("The largest {of} that fits. {careful}"))];
    };
    let (of, next, last) = (noun(maximum), maximum.next_value(), report.runs.last());
    let error = last.map_or("it failed", error);
    let answer = match (bound, largest) {
        (Bound::Memory, 0) => (Tone::Bad, format!("Not even {of} {next} fits on {card}.")),
        (Bound::Failure, 0) => (Tone::Doubtful, format!("No verdict: {error}.")),
        (Bound::Memory, _) => (Tone::Good, format!("The largest {of} that fits on {card} is {largest}.")),
        (Bound::Model, _) => {
            let limit = if of == "length" { "longest input".into() } else { format!("largest {of}") };
            (Tone::Good, format!("The model's {limit}, {largest}, fits on {card}."))
        }
        (Bound::Failure, _) => (
            Tone::Doubtful,
            format!("{of} {largest} fits on {card}. {next} fails, but not for memory: {error}."),
        ),
        (Bound::Search, _) => {
            (Tone::Doubtful, format!("Even {of} {largest} fits on {card}, and no more was tried."))
        }
        (Bound::Interruption, _) => (
            Tone::Doubtful,
            format!("The largest {of} on {card} was not found: {}.", blocks::planning::bounds(maximum)),
        ),
    };
    let room = format!("{margin} for what is only estimated");
    let care = careful.map(|careful| match careful {
        0 => format!("No {of} also leaves {room}."),
        _ if careful == *largest => format!("That also leaves {room}."),
        _ => format!("To be careful, take {careful}, which leaves {room}."),
    });
    [answer].into_iter().chain(care.map(|text| (Tone::Plain, text))).collect()
}

fn for_run(run: &Run, card: &str) -> Answer {
    let is_cut_short = |caveat: &Caveat| caveat.kind == CaveatKind::Incomplete;
    let is_partial = decisive_caveats(run).any(is_cut_short);
    let card = if is_partial && run.verdict.finished() { &format!("{card} as far as it ran") } else { card };
    match (run.verdict, run.spare(), need(run)) {
        (Verdict::Fits, Some(spare), _) => (Tone::Good, format!("Fits on {card}, with {spare} to spare.")),
        (Verdict::Fits, None, _) => (Tone::Good, format!("Fits on {card}.")),
        (Verdict::Tight, Some(spare), _) if run.is_in_doubt() && decisive_caveats(run).all(is_cut_short) => {
            (Tone::Doubtful, format!("Fits on {card}, with {spare} to spare."))
        }
        (Verdict::Tight, Some(spare), _) if run.is_in_doubt() => {
            (Tone::Doubtful, format!("May or may not fit on {card}: this run left {spare} to spare."))
        }
        (Verdict::Tight, ..) => (Tone::Doubtful, format!("Fits on {card}, but it is tight.")),
        (Verdict::Oom, _, Some(need)) => (Tone::Bad, format!("Does not fit on {card}: it {need}.")),
        (Verdict::Oom, _, None) => (Tone::Bad, format!("Does not fit on {card}.")),
        (Verdict::Unknown, ..) => no_verdict(run),
    }
}

fn for_tracked_block(title: &str, run: &Run) -> Answer {
    match (run.verdict, run.fullest()) {
        (Verdict::Oom, _) => (Tone::Bad, format!("{title} ran out of memory.")),
        (Verdict::Unknown, _) => {
            (Tone::Doubtful, format!("{title} failed: {}", run.error.as_deref().unwrap_or_default()))
        }
        (_, Some(device)) => (Tone::Plain, format!("{title} peaked at {} allocated.", device.peak())),
        (_, None) if run.source == Source::Virtual => (Tone::Plain, format!("{title} used no GPU.")),
        (_, None) => (
            Tone::Doubtful,
            format!(
                "{title} used no GPU, so nothing was measured. For a virtual one: vramscope run --gpu NAME -- pytest"
            ),
        ),
    }
}

fn benchmark_device(report: &Report) -> String {
    let threads = report.method.as_ref().and_then(|method| method.threads).unwrap_or(1);
    match (&report.gpu, &report.machine) {
        (Some(gpu), _) if gpu.id.is_some() => format!("a virtual {}, which has no timing", gpu.name),
        (Some(gpu), _) => format!("one {} ({})", gpu.name, gpu.capacity),
        (None, Some(machine)) if threads == 1 => format!("the CPU ({}), with 1 thread", machine.cpu),
        (None, Some(machine)) => format!("the CPU ({}), with {threads} threads", machine.cpu),
        (None, None) => "the CPU".into(),
    }
}

fn for_comparison(comparison: &Comparison) -> String {
    let [pair] = &comparison.pairs[..] else {
        return format!("{} runs were compared.", comparison.pairs.len());
    };
    let known: Vec<_> =
        pair.totals.iter().filter_map(|change| Some((&change.name, change.growth()?))).collect();
    if known.is_empty() {
        return "They have no figure in common.".into();
    }
    let Some((name, difference)) = known.into_iter().find(|(_, difference)| *difference != 0) else {
        return "Memory did not change.".into();
    };
    // The line that changed the most in the same direction.
    let sites =
        pair.sites.iter().chain(&pair.end_sites).filter_map(|site| Some((&site.name, site.growth()?)));
    let blame = sites
        .filter(|(_, change)| change.signum() == difference.signum())
        .max_by_key(|(_, change)| change.abs())
        .map(|(line, change)| format!(" The most is at {line}: {}.", growth(change)));
    let way = if difference > 0 { "grew" } else { "shrank" };
    let amount = Bytes(difference.unsigned_abs() as u64);
    let (initial, rest) = name.split_at_checked(1).unwrap_or(("", name));
    format!("{}{rest} {way} by {amount}.{}", initial.to_uppercase(), blame.unwrap_or_default())
}

/// The answer for a file that was read.
fn for_file(run: &Run) -> String {
    let leaks = run.devices.iter().filter_map(|device| device.snapshot.as_ref()?.leaks.first());
    let leak = run.ooms.last().and_then(|oom| oom.growth.as_ref()).or(leaks.max_by_key(|leak| leak.bytes));
    // A run ends on its last error. In a log, the later ones follow from the first.
    let oom = if run.source == Source::Log { run.ooms.first() } else { run.ooms.last() };
    match (oom, leak, run.fullest()) {
        (Some(oom), None, _) => advice::in_a_sentence(oom),
        (Some(_), Some(leak), _) => format!("It ran out of memory, and {} leaks.", leak.place()),
        (None, Some(leak), _) => format!("{} leaks: it has grown to {}.", leak.place(), leak.bytes),
        (None, None, Some(device)) => for_peak(run, device),
        (None, None, None) => "The snapshot is empty: the program had put nothing on a GPU.".into(),
    }
}

/// The answer for a recording that has no failed allocation and no leak.
fn for_peak(run: &Run, device: &Device) -> String {
    let (verb, reserved) = match &device.snapshot {
        Some(found) if found.peak_requested.is_none() => ("It held", Some(found.reserved)),
        _ if run.verdict == Verdict::Oom => {
            ("It ran out of memory. Its tensors peaked at", device.peak_reserved)
        }
        _ => ("It peaked at", device.peak_reserved),
    };
    let reserved = reserved.map(|bytes| format!(", with {bytes} reserved")).unwrap_or_default();
    let fault = match (grows(run), is_fragmented(device)) {
        (true, _) => " Memory grew in every step.",
        (false, true) => " Much is lost to fragmentation.",
        (false, false) => "",
    };
    format!("{verb} {}{reserved}.{fault}", device.peak())
}

/// The answer for a replay.
pub fn what_if(report: &Report, run: &Run) -> Option<String> {
    let is_original = |other: &&Run| other.source == Source::Snapshot && other.file == run.file;
    let before =
        report.runs.iter().find(is_original).and_then(Run::fullest).and_then(|device| device.peak_reserved);
    let device = run.fullest();
    let outcome = match run.verdict {
        Verdict::Oom => format!("it would not have fitted: it {}", need(run).unwrap_or_default()),
        Verdict::Unknown => format!("the replay failed: {}", run.error.as_deref().unwrap_or_default()),
        Verdict::Fits | Verdict::Tight => {
            let has_limit = device.is_some_and(|device| device.capacity.is_some());
            let fitted = if has_limit { "it would have fitted, and " } else { "" };
            let size = |size: Option<Bytes>| size.map_or("an unknown amount".into(), |size| size.to_string());
            let reserved = size(device.and_then(|device| device.peak_reserved));
            format!("{fitted}the reserved peak is {reserved}, where it was {}", size(before))
        }
    };
    Some(format!("With {}, {outcome}.", run.what_if.as_ref()?))
}
