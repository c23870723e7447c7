//! What an inference server makes of its cards.

use vramscope_diagnose::advice;
use vramscope_report::{Bytes, Cause, Report, Run, Serving, Verdict};

use super::{Block, planning, serving_speed};
use crate::{
    headline::{Answer, Tone, cards, error, no_verdict, on_smallest_card},
    table::{Table, row},
    text::{known, thousands},
};

/// Whether a server is all that the report is about.
pub fn is_subject(report: &Report) -> bool {
    report.diff.is_none() && report.maxima.is_empty() && report.runs.iter().any(|run| run.server().is_some())
}

pub fn answers(report: &Report) -> Vec<Answer> {
    let holds = match (&report.runs[..], &report.gpu) {
        ([run @ Run { serving: Some(serving), .. }], Some(gpu)) => {
            for_one_card(run, serving, &cards(gpu), !report.program.is_empty())
        }
        (runs, _) => vec![for_several_cards(runs)],
    };
    match serving_speed::within_limits(report) {
        Some(answers) if report.runs.len() > 1 => answers,
        answers => answers.into_iter().flatten().chain(holds).collect(),
    }
}

pub fn users(count: u64) -> String {
    format!("{} user{}", thousands(count), if count == 1 { "" } else { "s" })
}

fn for_one_card(run: &Run, serving: &Serving, card: &str, is_program: bool) -> Vec<Answer> {
    let (length, most_running) = (thousands(serving.settings.length), serving.settings.most_running());
    let tone = if run.verdict == Verdict::Fits { Tone::Good } else { Tone::Doubtful };
    match (run.verdict, serving.users.zip(serving.kv_cache_tokens)) {
        (Verdict::Oom, _) => {
            let answer = (Tone::Bad, format!("vLLM does not start on {card}: {}.", why_not(run, serving)));
            let Some(longest) = serving.longest_length.map(thousands) else { return vec![answer] };
            let more = match is_program {
                true => {
                    format!("vLLM forecasts that {longest} would, which may be too high. `serve` checks it.")
                }
                false => format!("The longest length that would is about {longest}."),
            };
            vec![answer, (Tone::Plain, more)]
        }
        (Verdict::Unknown, _) => vec![no_verdict(run)],
        (_, None) => vec![(tone, format!("vLLM starts on {card}. This model keeps no KV cache."))],
        (verdict, Some((count, tokens))) => {
            let tight =
                if verdict == Verdict::Tight && !run.is_in_doubt() { ", but it is tight" } else { "" };
            let answer = (tone, format!("Holds {} of {length} tokens on {card}{tight}.", users(count)));
            let cache = format!("The KV cache has {} tokens.", thousands(tokens));
            let limit = format!("vLLM runs at most {most_running} at once, unless you raise --max-num-seqs.");
            vec![answer, (Tone::Plain, if count > most_running { format!("{cache} {limit}") } else { cache })]
        }
    }
}

fn for_several_cards(runs: &[Run]) -> Answer {
    let started = runs.iter().filter(|run| run.verdict.finished());
    match on_smallest_card("vLLM starts", started, runs.len()) {
        Some(answer) => answer,
        None if runs.iter().all(|run| run.verdict != Verdict::Oom) => no_verdict(&runs[0]),
        None => (Tone::Bad, format!("vLLM starts on none of {} cards.", runs.len())),
    }
}

fn why_not(run: &Run, serving: &Serving) -> String {
    let oom = run.ooms.last().cloned().unwrap_or_default();
    let capacity = run.fullest().and_then(|device| device.capacity);
    let each = if serving.settings.ranks() > 1 { " of each card" } else { "" };
    match (oom.cause, oom.requested.zip(oom.free), serving.weights) {
        (Cause::KvCache, Some((needed, left)), _) => format!(
            "one request of {} tokens needs {needed} of KV cache, and {left} is left",
            thousands(serving.settings.length)
        ),
        (Cause::KvCache, ..) => "nothing is left for the KV cache".into(),
        (Cause::OtherProcesses, _, None) => format!(
            "--gpu-memory-utilization {} asks for more than the CUDA context leaves",
            serving.settings.memory_utilization
        ),
        (.., Some(weights)) if Some(weights) > capacity => format!("the weights alone take {weights}{each}"),
        _ if serving.activations.is_none() && run.needed_at_least.or(serving.weights).is_none() => {
            "it runs out of memory while it loads the weights".into()
        }
        _ => format!("it runs out of memory ({})", advice::cause_in_words(&oom)),
    }
}

/// A line on the model, and one on the engine's settings.
pub fn subject(report: &Report) -> Vec<String> {
    let Some(Serving { settings, .. }) = report.runs.iter().find_map(Run::server) else { return Vec::new() };
    let format = settings.quantization.as_ref().map_or(String::new(), |format| format!(" in {format}"));
    let mut parts = vec![format!("length {}", settings.length)];
    // The rest of vLLM's defaults depend on the card.
    let is_one_card = report.runs.len() == 1;
    parts.extend(is_one_card.then(|| settings.dtype.clone()));
    parts.extend((settings.kv_cache_dtype != "auto").then(|| format!("{} cache", settings.kv_cache_dtype)));
    let sizes = [
        ("tensor", settings.tensor_parallel),
        ("pipeline", settings.pipeline_parallel),
        ("data", settings.data_parallel),
    ];
    let is_one_count =
        report.runs.iter().filter_map(Run::server).all(|it| it.settings.ranks() == settings.ranks());
    parts.extend(
        sizes
            .iter()
            .filter(|(_, size)| *size > 1 && is_one_count)
            .map(|(kind, size)| format!("{kind} parallel {size}")),
    );
    parts.extend(settings.eager.then(|| "eager".into()));
    parts.push(format!("memory utilization {}", settings.memory_utilization));
    parts.extend(is_one_card.then(|| format!("{} tokens a step", settings.max_batched_tokens)));
    vec![format!("{}: {}{format}", settings.model, settings.architecture), parts.join(", ")]
}

pub fn blocks(report: &Report) -> Vec<Block> {
    let tables = match &report.runs[..] {
        [run @ Run { serving: Some(serving), .. }] => {
            vec![planning::suggestions_for_server(run), card(run, serving)]
        }
        runs => vec![every_card(runs)],
    };
    tables
        .into_iter()
        .map(Block::Table)
        .chain(serving_speed::blocks(&report.runs).into_iter().flatten())
        .collect()
}

/// For an engine that was one part of a program.
pub fn within_program(run: &Run) -> Option<Block> {
    let serving = run.serving.as_ref()?;
    Some(Block::Paragraph(format!(
        "vLLM's KV cache has {} tokens, in {}. That is {} of {} tokens.",
        thousands(serving.kv_cache_tokens?),
        serving.kv_cache?,
        users(serving.users?),
        thousands(serving.settings.length)
    )))
}

/// Once it has started, the rows add up to the capacity.
fn card(run: &Run, serving: &Serving) -> Table {
    let Some((device, capacity)) = run.fullest().and_then(|device| Some((device, device.capacity?))) else {
        return Table::default();
    };
    let mut parts = vec![
        ("weights", serving.weights, ""),
        ("KV cache", serving.kv_cache, ""),
        ("activations", serving.activations, "in the largest step"),
        ("CUDA graphs", serving.cuda_graphs, "partly estimated"),
        ("CUDA context", device.context, "estimated"),
        ("NCCL", device.nccl, "estimated"),
    ];
    if run.verdict.finished() {
        let rest = capacity.saturating_sub(parts.iter().filter_map(|(_, size, _)| *size).sum());
        let spare = device.spare().unwrap_or_default().min(rest);
        parts.extend([
            ("other", Some(rest.saturating_sub(spare)), "buffers and workspaces"),
            ("unused", Some(spare), ""),
        ]);
    }
    parts.retain(|(_, size, _)| *size > Some(Bytes::ZERO) && serving.weights.is_some());
    let bars = parts.iter().filter_map(|(_, size, _)| Some((*size)?.share_of(capacity))).collect();
    let is_one_card = serving.settings.ranks() * serving.settings.data_parallel == 1;
    Table {
        bars,
        ..Table::of_figures(if is_one_card { "On the card" } else { "On the fullest card" }, parts)
    }
}

fn every_card(runs: &[Run]) -> Table {
    let row = |run: &Run| {
        let (gpu, serving) = (run.gpu.clone().unwrap_or_default(), run.serving.clone().unwrap_or_default());
        let remark = match (run.verdict, serving.longest_length) {
            (Verdict::Fits, _) => String::new(),
            (Verdict::Tight, _) if run.is_in_doubt() => "in doubt".into(),
            (Verdict::Tight, _) => "tight".into(),
            (Verdict::Oom, Some(longest)) => {
                format!("does not start; the longest length is {}", thousands(longest))
            }
            (Verdict::Oom, None) => format!("does not start: {}", why_not(run, &serving)),
            (Verdict::Unknown, _) => error(run).into(),
        };
        let finished = |figure: Option<u64>| known(figure.filter(|_| run.verdict.finished()).map(thousands));
        row![
            known(serving_speed::name(run)),
            gpu.capacity,
            finished(serving.kv_cache_tokens),
            finished(serving.users),
            remark
        ]
    };
    Table::new("", "lrrrl", &["card", "capacity", "cache tokens", "users", ""], runs.iter().map(row))
}
