//! The answer, and what it is about.

use vramscope_report::{Bytes, Comparison, Device, Report, Run, Source, Verdict, Workload};

use crate::{
    advice, blocks,
    grid::need,
    text::{count, growth},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Good,
    Doubtful,
    Bad,
    Plain,
}

/// The first sentences of the report.
pub fn answers(report: &Report) -> Vec<(Tone, String)> {
    let card = report.gpu.as_ref().map_or("the GPU".into(), |gpu| match gpu.count {
        1 => format!("one {} ({})", gpu.name, gpu.capacity),
        many => format!("{many} × {} ({} each)", gpu.name, gpu.capacity),
    });
    let log = report.runs.iter().find(|run| run.source == Source::Log);
    let read = blocks::worst(report).filter(|worst| log.is_none() || !worst.ooms.is_empty()).or(log);
    let finished = report.runs.iter().filter(|run| run.verdict.finished()).count();
    let answer = match (&report.diff, read, &report.runs[..]) {
        (Some(comparison), ..) => (Tone::Plain, compared(comparison)),
        (_, Some(run), _) if !run.ooms.is_empty() => (Tone::Bad, advice::explained(run)),
        (_, Some(run), _) => {
            let is_sound = run.devices.iter().all(|device| advice::faults(device).is_empty());
            (if is_sound { Tone::Plain } else { Tone::Doubtful }, advice::explained(run))
        }
        (.., runs) if report.method.is_some() => {
            (Tone::Plain, format!("{finished} of {} ran on {}.", runs.len(), benchmarked(report)))
        }
        (.., [run]) => report.title.as_ref().map_or_else(|| judged(run, &card), |title| tracked(title, run)),
        (.., runs) => (Tone::Plain, format!("{finished} of {} fit on {card}.", runs.len())),
    };
    let budget = report.budget.and_then(|budget| match report.over_budget() {
        Some(excess) => {
            Some((Tone::Bad, format!("The reserved peak is {excess} over the budget of {budget}.")))
        }
        None => (finished > 0)
            .then(|| (Tone::Plain, format!("The reserved peak is within the budget of {budget}."))),
    });
    [answer].into_iter().chain(budget).collect()
}

fn judged(run: &Run, card: &str) -> (Tone, String) {
    match (run.verdict, run.devices.iter().filter_map(Device::spare).min(), need(run)) {
        (Verdict::Fits, Some(spare), _) => (Tone::Good, format!("Fits on {card}, with {spare} to spare.")),
        (Verdict::Fits, None, _) => (Tone::Good, format!("Fits on {card}.")),
        (Verdict::Tight, ..) => (Tone::Doubtful, format!("Fits on {card}, but it is tight.")),
        (Verdict::Oom, _, Some(need)) => (Tone::Bad, format!("Does not fit on {card}: it {need}.")),
        (Verdict::Oom, _, None) => (Tone::Bad, format!("Does not fit on {card}.")),
        (Verdict::Unknown, ..) => {
            let reason = run.error.as_deref().unwrap_or("it failed").trim_end_matches('.');
            (Tone::Doubtful, format!("No verdict: {reason}."))
        }
    }
}

fn tracked(title: &str, run: &Run) -> (Tone, String) {
    match (run.verdict, run.fullest()) {
        (Verdict::Oom, _) => (Tone::Bad, format!("{title} ran out of memory.")),
        (Verdict::Unknown, _) => {
            (Tone::Doubtful, format!("{title} failed: {}", run.error.as_deref().unwrap_or_default()))
        }
        (_, Some(device)) => (Tone::Plain, format!("{title} peaked at {} allocated.", device.peak())),
        (_, None) => (Tone::Plain, format!("{title} used no GPU.")),
    }
}

fn benchmarked(report: &Report) -> String {
    let threads = report.method.as_ref().and_then(|method| method.threads).unwrap_or(1);
    match (&report.gpu, &report.machine) {
        (Some(gpu), _) if gpu.id.is_some() => format!("a virtual {}, which has no timing", gpu.name),
        (Some(gpu), _) => format!("one {} ({})", gpu.name, gpu.capacity),
        (None, Some(machine)) if threads == 1 => format!("the CPU ({}), with 1 thread", machine.cpu),
        (None, Some(machine)) => format!("the CPU ({}), with {threads} threads", machine.cpu),
        (None, None) => "the CPU".into(),
    }
}

fn compared(comparison: &Comparison) -> String {
    let [pair] = &comparison.pairs[..] else {
        return format!("{} runs were compared.", comparison.pairs.len());
    };
    let mut known = pair.totals.iter().filter_map(|change| Some((&change.name, change.growth()?)));
    let Some((name, moved)) = known.clone().find(|(_, moved)| *moved != 0) else {
        return if known.next().is_some() {
            "Memory did not change."
        } else {
            "They have no figure in common."
        }
        .into();
    };
    let most = pair
        .sites
        .iter()
        .chain(&pair.end_sites)
        .filter_map(|site| Some((site.growth()? * moved.signum(), site)));
    let blame = most.max_by_key(|(amount, _)| *amount).filter(|(amount, _)| *amount > 0);
    let blame = blame
        .map(|(amount, site)| format!(" The most is at {}: {}.", site.name, growth(amount * moved.signum())));
    let (way, amount) = (if moved > 0 { "grew" } else { "shrank" }, Bytes(moved.unsigned_abs() as u64));
    let (initial, rest) = name.split_at_checked(1).unwrap_or(("", name));
    format!("{}{rest} {way} by {amount}.{}", initial.to_uppercase(), blame.unwrap_or_default())
}

/// A line or two on what was run or read.
pub fn subject(report: &Report) -> Vec<String> {
    if let Some(Comparison { before, after, .. }) = &report.diff {
        return vec![format!("before: {before}"), format!("after:  {after}")];
    }
    if let (Some(model), Some(workload)) = (&report.model, &report.workload) {
        let size = count(model.parameters);
        return vec![format!("{}: {}, {size} parameters", model.name, model.class), work(report, workload)];
    }
    let words = report.program.iter().map(|word| shlex::try_quote(word).map_or(word.clone(), Into::into));
    let command = words.collect::<Vec<_>>().join(" ");
    let mut files = report.runs.iter().filter(|run| run.what_if.is_none());
    let only = files.next().filter(|_| files.next().is_none());
    let line = match only.and_then(|run| run.steps) {
        _ if command.is_empty() => only.and_then(|run| run.file.clone()),
        Some(1) => Some(format!("{command}  (1 optimizer step)")),
        Some(steps) => Some(format!("{command}  ({steps} optimizer steps)")),
        None => Some(command),
    };
    line.into_iter().collect()
}

fn work(report: &Report, workload: &Workload) -> String {
    let mut work = vec![workload.mode.name().to_owned()];
    if let [Run { batch: Some(batch), length: Some(length), .. }] = report.runs[..] {
        work.extend([format!("batch {batch}"), format!("length {length}")]);
    }
    work.extend(workload.new_tokens.map(|tokens| format!("{tokens} new tokens")));
    work.extend([workload.dtype.clone(), format!("{} attention", workload.attention)]);
    work.extend(workload.memory_fraction.map(|fraction| format!("memory fraction {fraction}")));
    let method = report.method.clone().unwrap_or_default();
    let switches = [
        (workload.compile, "compiled"),
        (method.tf32, "TF32"),
        (method.random_weights, "random weights"),
        (method.text.is_some(), "real text"),
    ];
    work.extend(switches.into_iter().filter(|(is_on, _)| *is_on).map(|(_, name)| name.into()));
    work.join(", ")
}
