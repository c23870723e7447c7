//! What an inference server makes of its cards.

use vramscope_diagnose::advice;
use vramscope_report::{Bytes, Cause, Report, Run, Serving, Suggestion, Verdict};

use super::{Block, Table, serving_speed};
use crate::{
    headline::{Answer, Tone, cards},
    text::{command, known, thousands},
};

/// Whether a server is all that the report is about.
pub fn is_subject(report: &Report) -> bool {
    report.diff.is_none() && report.maxima.is_empty() && report.runs.iter().any(|run| run.server().is_some())
}

pub fn answers(report: &Report) -> Vec<Answer> {
    match (&report.runs[..], &report.gpu) {
        ([run @ Run { serving: Some(serving), .. }], Some(gpu)) => {
            for_one_card(run, serving, &cards(gpu), !report.program.is_empty())
        }
        (runs, _) => vec![for_several_cards(runs)],
    }
}

fn users(count: u64) -> String {
    format!("{} user{}", thousands(count), if count == 1 { "" } else { "s" })
}

fn for_one_card(run: &Run, serving: &Serving, card: &str, is_program: bool) -> Vec<Answer> {
    let (length, most_running) = (thousands(serving.settings.length), serving.settings.most_running());
    let tone = if run.verdict == Verdict::Fits { Tone::Good } else { Tone::Doubtful };
    let (answer, more) = match (run.verdict, serving.users.zip(serving.kv_cache_tokens)) {
        (Verdict::Oom, _) => (
            (Tone::Bad, format!("vLLM does not start on {card}: {}.", why_not(run, serving))),
            serving.longest_length.map(thousands).map(|longest| match is_program {
                true => {
                    format!("vLLM forecasts that {longest} would, which may be too high. `serve` checks it.")
                }
                false => format!("The longest length that would is about {longest}."),
            }),
        ),
        (Verdict::Unknown, _) => ((tone, format!("No verdict: {}.", error(run))), None),
        (_, None) => ((tone, format!("vLLM starts on {card}. This model keeps no KV cache.")), None),
        (verdict, Some((count, tokens))) => {
            let tight = if verdict == Verdict::Tight { ", but it is tight" } else { "" };
            let cache = format!("The KV cache has {} tokens.", thousands(tokens));
            let limit = format!("vLLM runs at most {most_running} at once, unless you raise --max-num-seqs.");
            (
                (tone, format!("Holds {} of {length} tokens on {card}{tight}.", users(count))),
                Some(if count > most_running { format!("{cache} {limit}") } else { cache }),
            )
        }
    };
    [answer].into_iter().chain(more.map(|text| (Tone::Plain, text))).collect()
}

fn for_several_cards(runs: &[Run]) -> Answer {
    let started = || runs.iter().filter(|run| run.verdict.finished());
    let (count, total) = (started().count(), runs.len());
    match started().filter_map(|run| run.gpu.as_ref()).min_by_key(|gpu| gpu.capacity) {
        Some(gpu) => {
            (Tone::Good, format!("vLLM starts on {count} of {total} cards. The smallest is {}.", cards(gpu)))
        }
        None if runs.iter().any(|run| run.verdict == Verdict::Oom) => {
            (Tone::Bad, format!("vLLM starts on none of {total} cards."))
        }
        None => (Tone::Doubtful, format!("No verdict: {}.", error(&runs[0]))),
    }
}

fn error(run: &Run) -> &str {
    run.error.as_deref().unwrap_or("it failed").trim_end_matches('.')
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
    parts.extend(
        sizes.iter().filter(|(_, size)| *size > 1).map(|(kind, size)| format!("{kind} parallel {size}")),
    );
    parts.extend(settings.eager.then(|| "eager".into()));
    parts.push(format!("memory utilization {}", settings.memory_utilization));
    parts.extend(is_one_card.then(|| format!("{} tokens a step", settings.max_batched_tokens)));
    vec![format!("{}: {}{format}", settings.model, settings.architecture), parts.join(", ")]
}

pub fn blocks(report: &Report) -> Vec<Block> {
    let [run @ Run { serving: Some(serving), .. }] = &report.runs[..] else {
        return [Block::Table(every_card(&report.runs))]
            .into_iter()
            .chain(serving_speed::of_cards(&report.runs))
            .collect();
    };
    let title = match serving.settings.ranks() * serving.settings.data_parallel {
        1 => "On the card",
        _ => "On the fullest card",
    };
    let mut blocks =
        vec![Block::Table(suggestions(&run.suggestions)), Block::Table(card(title, run, serving))];
    blocks.extend(serving_speed::of_loads(serving));
    blocks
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
fn card(title: &str, run: &Run, serving: &Serving) -> Table {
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
    let parts = parts
        .into_iter()
        .filter_map(|(name, size, note)| Some((name, size.filter(|it| *it > Bytes::ZERO)?, note)));
    let (rows, bars): (Vec<_>, Vec<_>) = parts
        .map(|(name, size, note)| (vec![name.into(), size.to_string(), note.into()], size.share_of(capacity)))
        .unzip();
    Table { bars, ..Table::new(title, "lrl", &[], rows.into_iter().filter(|_| serving.weights.is_some())) }
}

fn suggestions(suggestions: &[Suggestion]) -> Table {
    let row = |Suggestion { flags, price, verdict, users, .. }: &Suggestion| {
        let tight = if *verdict == Verdict::Tight { "; tight" } else { "" };
        vec![command(flags), known(users.map(thousands)), format!("{price}{tight}")]
    };
    Table::new(
        "Each of these was run, and starts",
        "lrl",
        &["append", "users", "trade-off"],
        suggestions.iter().map(row),
    )
}

fn every_card(runs: &[Run]) -> Table {
    let row = |run: &Run| {
        let (gpu, serving) = (run.gpu.clone().unwrap_or_default(), run.serving.clone().unwrap_or_default());
        let remark = match (run.verdict, serving.longest_length) {
            (Verdict::Fits, _) => String::new(),
            (Verdict::Tight, _) => "tight".into(),
            (Verdict::Oom, Some(longest)) => {
                format!("does not start; the longest length is {}", thousands(longest))
            }
            (Verdict::Oom, None) => format!("does not start: {}", why_not(run, &serving)),
            (Verdict::Unknown, _) => error(run).into(),
        };
        let finished = |figure: Option<u64>| known(figure.filter(|_| run.verdict.finished()).map(thousands));
        vec![
            known(gpu.id),
            gpu.capacity.to_string(),
            finished(serving.kv_cache_tokens),
            finished(serving.users),
            remark,
        ]
    };
    Table::new("", "lrrrl", &["card", "capacity", "cache tokens", "users", ""], runs.iter().map(row))
}
