//! The answer, and what it is about.

use console::Style;
use vramscope_report::{Device, Report, Run, Verdict};

use crate::{
    grid::need,
    text::{count, paragraph, plain},
};

pub fn headline(report: &Report, bold: &Style) -> String {
    let card = report.gpu.as_ref().map_or("the GPU".into(), |gpu| match gpu.count {
        1 => format!("one {} ({})", plain(&gpu.name), gpu.capacity),
        many => format!("{many} × {} ({} each)", plain(&gpu.name), gpu.capacity),
    });
    let (style, answer) = match &report.runs[..] {
        _ if report.method.is_some() => (bold.clone(), benchmarked(report)),
        [run] if report.title.is_some() => (bold.clone(), tracked(report, run)),
        [run] => (colour(run.verdict, bold), answer(run, &card)),
        runs => {
            let fitted = runs.iter().filter(|run| run.verdict.finished()).count();
            (bold.clone(), format!("{fitted} of {} fit on {card}.", runs.len()))
        }
    };
    let budget = report.budget.map(|budget| match report.over_budget() {
        Some(excess) => bold
            .clone()
            .red()
            .apply_to(format!("\nThe reserved peak is {excess} over the budget of {budget}.")),
        None if report.runs.iter().all(|run| run.verdict.finished()) => {
            bold.apply_to(format!("\nThe reserved peak is within the budget of {budget}."))
        }
        None => bold.apply_to(String::new()),
    });
    format!(
        "{}{}",
        style.apply_to(paragraph("", &answer)),
        budget.map(|line| line.to_string()).unwrap_or_default()
    )
}

fn benchmarked(report: &Report) -> String {
    let threads = report.method.as_ref().and_then(|method| method.threads).unwrap_or(1);
    let device = match (&report.gpu, &report.machine) {
        (Some(gpu), _) if gpu.id.is_some() => format!("a virtual {}, which has no timing", gpu.name),
        (Some(gpu), _) => format!("one {} ({})", gpu.name, gpu.capacity),
        (None, Some(machine)) if threads == 1 => format!("the CPU ({}), with 1 thread", machine.cpu),
        (None, Some(machine)) => format!("the CPU ({}), with {threads} threads", machine.cpu),
        (None, None) => "the CPU".into(),
    };
    let finished = report.runs.iter().filter(|run| run.verdict.finished()).count();
    format!("{finished} of {} ran on {}.", report.runs.len(), plain(&device))
}

fn tracked(report: &Report, run: &Run) -> String {
    let title = plain(report.title.as_deref().unwrap_or_default());
    match (run.verdict, run.fullest()) {
        (Verdict::Oom, _) => format!("{title} ran out of memory."),
        (Verdict::Unknown, _) => format!("{title} failed: {}", plain(run.error.as_deref().unwrap_or_default())),
        (_, Some(device)) => format!("{title} peaked at {} allocated.", device.peak_allocated),
        (_, None) => format!("{title} used no GPU."),
    }
}

fn colour(verdict: Verdict, bold: &Style) -> Style {
    match verdict {
        Verdict::Fits => bold.clone().green(),
        Verdict::Tight | Verdict::Unknown => bold.clone().yellow(),
        Verdict::Oom => bold.clone().red(),
    }
}

fn answer(run: &Run, card: &str) -> String {
    let spare = run.devices.iter().filter_map(Device::spare).min();
    match (run.verdict, spare, run.needed_at_least) {
        (Verdict::Fits, Some(spare), _) => format!("Fits on {card}, with {spare} to spare."),
        (Verdict::Fits, None, _) => format!("Fits on {card}."),
        (Verdict::Tight, ..) => format!("Fits on {card}, but it is tight."),
        (Verdict::Oom, _, Some(_)) => {
            format!("Does not fit on {card}: it {}.", need(run).unwrap_or_default())
        }
        (Verdict::Oom, _, None) => format!("Does not fit on {card}."),
        (Verdict::Unknown, ..) => {
            format!(
                "No verdict: {}.",
                plain(run.error.as_deref().unwrap_or("it failed")).trim_end_matches('.')
            )
        }
    }
}

pub fn subject(report: &Report) -> String {
    if report.model.is_none() && report.program.is_empty() {
        return String::new();
    }
    let (Some(model), Some(workload)) = (&report.model, &report.workload) else {
        let words = report.program.iter().map(|word| shlex::try_quote(word).map_or(word.clone(), Into::into));
        let command = plain(&words.collect::<Vec<_>>().join(" "));
        return match report.runs.first().and_then(|run| run.steps) {
            Some(1) => format!("  {command}  (1 optimizer step)"),
            Some(steps) => format!("  {command}  ({steps} optimizer steps)"),
            None => format!("  {command}"),
        };
    };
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
    let (name, class, parameters) = (plain(&model.name), plain(&model.class), count(model.parameters));
    format!("  {name}: {class}, {parameters} parameters\n  {}", plain(&work.join(", ")))
}
