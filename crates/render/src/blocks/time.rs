//! How long it takes and what it costs, as the virtual clock estimates them.

use itertools::Itertools;
use vramscope_report::{
    Bottleneck, Cost, Device, Doubt, EstimatedTiming, KernelKind, Report, Run, Stage, Timed, Wiring,
};

use super::Block;
use crate::{
    grid,
    table::{Columns, Table, row},
    text::{dollars, duration, estimate, list, rate},
};

const MAX_LINES: usize = 5;
/// A smaller share of the time is not worth a row or a remark.
const NOTABLE_SHARE: f64 = 0.005;
/// The wait for data is measured on another machine, so it has to be a larger one.
const NOTABLE_WAIT: f64 = 0.1;
/// The mark of a time that has [`Doubt`]s.
pub const UNSURE: &str = "unsure";

pub fn bottleneck(timing: &EstimatedTiming) -> &'static str {
    match timing.bound {
        Bottleneck::Compute => "compute",
        Bottleneck::Memory => "memory",
        Bottleneck::Host => "the host",
        Bottleneck::HostOptimizer => "the optimizer on the CPU",
        Bottleneck::Communication => "communication",
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from(share < 0.0995), 100.0 * share)
}

/// An amount, and its range, which is in proportion to the time's.
pub fn money(amount: f64, timing: &EstimatedTiming) -> String {
    let at = |seconds: f64| dollars(amount * seconds / timing.time.seconds);
    if timing.at_least {
        return format!("at least {}", at(timing.time.low));
    }
    format!("{} ({} to {})", at(timing.time.seconds), at(timing.time.low), at(timing.time.high))
}

pub fn time(timing: &EstimatedTiming) -> String {
    if timing.at_least { format!("at least {}", duration(timing.time.low)) } else { estimate(timing.time) }
}

/// What is paid for, and how much.
fn unit_cost(timing: &EstimatedTiming) -> Option<(&'static str, f64)> {
    let Cost { per_thousand_steps, per_million_tokens, .. } = timing.cost?;
    Some(match (per_million_tokens, timing.of) {
        (Some(amount), _) => ("a million tokens", amount),
        (None, Timed::Step | Timed::FirstStep) => ("a thousand steps", per_thousand_steps),
        (None, Timed::Call) => ("a thousand calls", per_thousand_steps),
        (None, Timed::Program) => ("a thousand runs", per_thousand_steps),
    })
}

/// The answer, in a few sentences.
pub fn summary(run: &Run) -> Option<Block> {
    let timing = run.estimated_timing.as_ref()?;
    let subject = match timing.of {
        Timed::Step => "A step",
        Timed::FirstStep => "The first step",
        Timed::Call => "A call",
        Timed::Program => "Its work on the card",
    };
    let most = if timing.at_least { "at most " } else { "" };
    let tokens = timing.tokens_per_s.map(|tokens| format!("{} tokens a second and ", rate(tokens)));
    let mut sentences = vec![format!(
        "{subject} takes {}{}, bound by {}: {most}{}{} of the card's peak FLOP/s.",
        if timing.at_least { "" } else { "an estimated " },
        time(timing),
        bottleneck(timing),
        tokens.unwrap_or_default(),
        percent(timing.peak_flops_share),
    )];
    if let Some(wait) = timing.data_seconds.filter(|wait| *wait >= NOTABLE_WAIT * timing.time.seconds) {
        let effect = if wait > timing.time.seconds { ", which would bound it" } else { "" };
        sentences.push(format!("On this machine it also waited {} for data{effect}.", duration(wait)));
    }
    if let Some(first) = timing.first_token {
        let each = timing.per_token.map(|each| format!(", and each further one {}", estimate(each)));
        sentences.push(format!("The first token takes {}{}.", estimate(first), each.unwrap_or_default()));
    }
    if timing.bound == Bottleneck::Host {
        sentences.push(format!("As a CUDA graph it would take {}.", duration(timing.cuda_graph_seconds)));
    }
    if let Some((unit, amount)) = unit_cost(timing) {
        sentences.push(format!("That is {} for {unit}.", money(amount, timing)));
    }
    sentences.push(limits(&[timing]));
    Some(Block::Paragraph(sentences.join(" ")))
}

/// What these estimates leave out, and what they have only a lower bound for.
pub fn limits(timings: &[&EstimatedTiming]) -> String {
    let fullest = timings.iter().map(|timing| &timing.left_out).max_by_key(|left_out| left_out.len());
    let mut sentences = vec![format!("The time leaves out {}.", list(fullest.map_or(&[], Vec::as_slice)))];
    sentences.extend(timings.iter().filter_map(|timing| timing.wiring.map(wiring)).unique());
    sentences.extend(doubts(timings));
    if timings.iter().any(|timing| timing.emulated_bfloat16) {
        let advice = "A card older than Ampere has no tensor cores for bfloat16, and is several times faster in float16.";
        sentences.push(advice.into());
    }
    if timings.iter().any(|timing| timing.scaled) {
        let which =
            if timings.iter().all(|timing| timing.scaled) { "The" } else { "Where the range is wide, the" };
        sentences.push(format!("{which} card's rates are scaled from a similar card's."));
    }
    let share = |timing: &EstimatedTiming| {
        let seconds: f64 = timing.unpriced.iter().map(|work| work.seconds).sum();
        let launches: u64 = timing.unpriced.iter().map(|work| work.launches).sum();
        (seconds / timing.time.seconds, launches as f64 / timing.launches as f64)
    };
    let worst = timings.iter().max_by(|a, b| share(a).0.total_cmp(&share(b).0));
    if let Some((timing, (time, launches))) = worst.map(|timing| (timing, share(timing)))
        && time.max(launches) >= NOTABLE_SHARE
    {
        let names: Vec<_> = timing.unpriced.iter().map(|work| work.name.clone()).collect();
        let (names, time, launches) = (list(&names), percent(time), percent(launches));
        sentences.push(format!(
            "It has only a lower bound for {names}: {time} of the time, and {launches} of the launches."
        ));
    }
    sentences.join(" ")
}

fn doubts(timings: &[&EstimatedTiming]) -> Vec<String> {
    let all = [
        (Doubt::Host, "launching kernels keeps the host busy, and its speed differs by machine and by model"),
        (Doubt::Convolutions, "much of it is in convolutions for which cuDNN's speed is hard to predict"),
    ];
    let sentence = |(doubt, reason)| {
        let which = match timings.iter().filter(|timing| timing.doubts.contains(&doubt)).count() {
            0 => return None,
            count if count == timings.len() => "The time is",
            _ => "Some of the times are",
        };
        Some(format!("{which} {UNSURE}, and may miss the range by far: {reason}."))
    };
    all.into_iter().filter_map(sentence).collect()
}

fn wiring(wiring: Wiring) -> String {
    let Wiring { machines, cards_per_machine, network_gbits, .. } = wiring;
    let link = if wiring.nvlink { "NVLink" } else { "PCIe" };
    let source = if wiring.network_is_assumed { ", which is assumed; --network sets it" } else { "" };
    match machines {
        1 => format!("The cards are in one machine, on {link}."),
        _ => format!(
            "The cards are in {machines} machines of {cards_per_machine} on {link}, joined by {network_gbits} Gbit/s \
             for each card{source}."
        ),
    }
}

fn stages(run: &Run, timing: &EstimatedTiming) -> Option<Block> {
    let rows = timing.stages.iter().sorted_by_key(|stage| stage.rank).map(|Stage { rank, idle_seconds }| {
        let peak = run.devices.iter().filter(|device| device.rank == *rank).map(Device::peak).max();
        row![
            rank,
            peak.unwrap_or_default(),
            duration(*idle_seconds),
            percent(idle_seconds / timing.time.seconds)
        ]
    });
    let table =
        Table::new("The pipeline's stages", "rrrr", &["rank", "peak allocated", "idle", "of a step"], rows);
    (!timing.stages.is_empty()).then_some(Block::Table(table))
}

/// Where the time goes.
pub fn breakdown(run: &Run) -> Vec<Block> {
    let Some(timing) = &run.estimated_timing else { return Vec::new() };
    let table = |title, parts: Vec<(String, f64)>| {
        let parts = parts.into_iter().map(|(name, seconds)| (name, seconds, seconds / timing.time.seconds));
        let parts: Vec<_> = parts.filter(|(.., share)| *share >= NOTABLE_SHARE).collect();
        let rows = parts.iter().map(|(name, seconds, share)| row![name, duration(*seconds), percent(*share)]);
        let bars = parts.iter().map(|(.., share)| share.min(1.0)).collect();
        Block::Table(Table { bars, ..Table::new(title, "lrr", &[], rows) })
    };
    let waiting = ("waiting for the host".into(), timing.time.seconds - timing.cuda_graph_seconds);
    let idle = timing.stages.first().map(|stage| ("waiting for other stages".into(), stage.idle_seconds));
    let has_links = timing.kinds.iter().any(|part| part.kind == KernelKind::Collective);
    let exposed =
        has_links.then(|| ("communication that is not hidden".into(), timing.exposed_communication_seconds));
    let kinds = timing.kinds.iter().map(|part| (part.kind.name().into(), part.seconds));
    let kinds = kinds.chain(exposed).chain(idle).chain([waiting]);
    let lines =
        timing.lines.iter().take(MAX_LINES).map(|at| (format!("{}:{}", at.file, at.line), at.seconds));
    let tables = [
        table("Where the estimated time goes", kinds.collect()),
        table("The slowest lines", lines.collect()),
    ];
    tables.into_iter().chain(stages(run, timing)).collect()
}

/// A row for each cell that has a time. With prices, the cheapest comes first.
pub fn sweep(report: &Report) -> Vec<Block> {
    let amount = |run: &Run| unit_cost(run.estimated_timing.as_ref()?);
    let mut runs: Vec<_> = report.runs.iter().filter(|run| run.estimated_timing.is_some()).collect();
    runs.sort_by(|a, b| {
        let [a, b] = [a, b].map(|run| amount(run).map_or(f64::INFINITY, |(_, amount)| amount));
        a.total_cmp(&b)
    });
    let timings: Vec<_> = runs.iter().flat_map(|run| &run.estimated_timing).collect();
    if timings.is_empty() {
        return Vec::new();
    }
    let unit = runs.iter().find_map(|run| amount(run)).map(|(unit, _)| unit);
    let mut columns = grid::keys(runs);
    columns.retain(|column| column.head != "capacity");
    let figures = Columns::of(timings.iter().copied())
        .add("time", |timing| Some(time(timing)))
        .add("as a graph", |timing| Some(duration(timing.cuda_graph_seconds)))
        .add("first token", |timing| Some(duration(timing.first_token?.seconds)))
        .add("each token", |timing| Some(duration(timing.per_token?.seconds)))
        .add("tokens/s", |timing| timing.tokens_per_s.map(rate))
        .add("sequences/s", |timing| {
            timing.sequences_per_s.filter(|_| timing.tokens_per_s.is_none()).map(rate)
        })
        .add("bound by", |timing| Some(bottleneck(timing)))
        .add(unit.unwrap_or_default(), |timing| Some(money(unit_cost(timing)?.1, timing)))
        .add("", |timing| Some(if timing.doubts.is_empty() { "" } else { UNSURE }));
    columns.extend(figures.built);
    let title = if unit.is_some() { "Estimated time and cost, the cheapest first" } else { "Estimated time" };
    vec![Block::Table(Table::of_columns(title, &columns, "-")), Block::Paragraph(limits(&timings))]
}
