//! One row for each device of each run. Sizes are bytes, times are seconds, and what is not known is empty.

use itertools::Itertools;
use serde_json::{Value, json};
use vramscope_report::{Device, EstimatedTiming, Latency, Media, Report, Run, Serving};

use crate::text::command;

/// Cells with the names of their columns. A `?` in a value leaves that cell empty.
macro_rules! cells {
    ($($name:ident: $value:expr,)*) => {
        [$((stringify!($name).to_owned(), cell(&|| Some(json!($value)))),)*]
    };
}

fn cell(value: &dyn Fn() -> Option<Value>) -> String {
    match value() {
        // The quote keeps a spreadsheet from running text as a formula.
        Some(Value::String(text)) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => format!("'{text}"),
        Some(Value::String(text)) => text,
        Some(Value::Number(number)) => {
            number.as_f64().filter(|_| number.is_f64()).map_or(number.to_string(), |it| it.to_string())
        }
        _ => String::new(),
    }
}

pub fn csv(report: &Report) -> String {
    let mut records =
        vec![row(report, &Run::default(), None).into_iter().map(|(name, _)| name).collect_vec()];
    for run in &report.runs {
        for device in run.devices.iter().map(Some).chain(run.devices.is_empty().then_some(None)) {
            records.push(row(report, run, device).into_iter().map(|(_, cell)| cell).collect());
        }
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    records.iter().try_for_each(|record| writer.write_record(record)).expect("the rows are of one length");
    String::from_utf8_lossy(&writer.into_inner().expect("writing to memory cannot fail")).into()
}

/// A benchmark's estimate is that of its prediction.
fn estimate_of(run: &Run) -> Option<&EstimatedTiming> {
    run.predicted.as_deref().unwrap_or(run).estimated_timing.as_ref()
}

/// A group of columns is there only if some run has its figures. New columns go last, so that the rest keep their places.
fn row(report: &Report, run: &Run, device: Option<&Device>) -> Vec<(String, String)> {
    let mut row = always(report, run, device);
    if report.method.is_some() {
        let timing = run.timing.clone().unwrap_or_default();
        row.extend(times(timing.eager));
        row.extend(times(timing.cuda_graph).map(|(name, cell)| (format!("graph_{name}"), cell)));
    }
    let on_host = || run.host.as_ref()?.ranks.iter().find(|one| Some(one.rank) == device.map(|it| it.rank));
    row.extend(cells! {
        nccl: device?.nccl,
        cuda_graphs: device?.cuda_graphs,
        outside_allocator: device?.outside_allocator,
        spare: device?.context.and(device?.spare()),
        host_peak_tensors: on_host()?.peaks.peak_tensors,
        host_peak_pinned: on_host()?.peaks.peak_pinned,
    });
    // A size is the run's own if it varies, and otherwise the workload's.
    let (own, shared) = (run.media, report.workload.as_ref().map(|it| it.media).unwrap_or_default());
    if report.runs.iter().map(|run| run.media).chain([shared]).any(|media| media != Media::default()) {
        row.extend(cells! {
            image_size: own.image_size.or(shared.image_size),
            image_height: own.image_height.or(own.image_size).or(shared.image_height).or(shared.image_size),
            frames: own.frames.or(shared.frames),
            audio_seconds: own.audio_seconds.or(shared.audio_seconds),
        });
    }
    if report.runs.iter().any(|run| estimate_of(run).is_some()) {
        row.extend(estimate(estimate_of(run)));
    }
    if report.runs.iter().any(|run| run.serving.is_some()) {
        row.extend(serving(run.serving.as_ref()));
    }
    if report.runs.iter().flat_map(|run| &run.devices).any(|device| device.managed.is_some()) {
        row.extend(cells! {
            managed_on_card: device?.managed?.on_card,
            managed_on_host: device?.managed?.on_host,
        });
    }
    if let Some(search) = &report.search {
        let plan = report.plans.iter().flatten().zip(&report.runs).find(|(_, own)| std::ptr::eq(*own, run));
        let plan = plan.map(|(plan, _)| plan);
        row.extend(cells! {
            count: plan?.count,
            flags: command(&plan?.flags),
            total_seconds: plan?.total?.seconds,
            total_low: plan?.total?.low,
            total_high: plan?.total?.high,
            dollars: plan?.dollars?.likely,
            dollars_low: plan?.dollars?.low,
            dollars_high: plan?.dollars?.high,
        });
        let value = |name: &String| (format!("value_{name}"), cell(&|| Some(json!(plan?.values.get(name)?))));
        row.extend(search.varied.iter().map(value));
    }
    if report.runs.iter().filter_map(estimate_of).any(|timing| !timing.doubts.is_empty()) {
        row.extend(cells! {
            estimated_doubts: estimate_of(run)?.doubts.iter().map(|doubt| cell(&|| Some(json!(doubt)))).join(" "),
        });
    }
    row
}

fn always(report: &Report, run: &Run, device: Option<&Device>) -> Vec<(String, String)> {
    let served = run.server().map(|serving| &serving.settings.model);
    let predicted = run.predicted.as_deref().filter(|run| run.verdict.finished()).and_then(Run::fullest);
    Vec::from(cells! {
        model: report.model.as_ref().map(|model| &model.name).or(served),
        gpu: run.gpu.as_ref().or(report.gpu.as_ref())?.name,
        source: run.source,
        batch: run.batch,
        length: run.length,
        verdict: run.verdict,
        rank: device?.rank,
        index: device?.index,
        capacity: device?.capacity,
        context: device?.context,
        load_allocated: device?.load_allocated,
        peak_allocated: device?.peak_allocated,
        peak_reserved: device?.peak_reserved,
        needed_at_least: run.needed_at_least,
        parameters: device?.at_peak?.parameters,
        gradients: device?.at_peak?.gradients,
        optimizer: device?.at_peak?.optimizer,
        activations: device?.at_peak?.activations,
        kv_cache: device?.at_peak?.kv_cache,
        other: device?.at_peak?.other,
        file: run.file,
        what_if: run.what_if,
        peak_requested: device?.snapshot.as_ref()?.peak_requested,
        allocated: device?.allocated_at_end(),
        reserved: device?.reserved_at_end(),
        largest_free_block: device?.snapshot.as_ref()?.largest_free_block,
        oom_requested: run.ooms.last()?.requested,
        oom_cause: run.ooms.last()?.cause,
        peak_resident: run.peak_resident(),
        graph_peak_allocated: run.cuda_graph.as_ref()?.peak_allocated,
        graph_peak_reserved: run.cuda_graph.as_ref()?.peak_reserved,
        graph_error: run.cuda_graph.as_ref()?.error,
        predicted_peak_allocated: predicted?.peak_allocated,
        predicted_peak_reserved: predicted?.peak_reserved,
        error: run.error,
        caveats: run.caveats.iter().map(|caveat| &caveat.message).join(" "),
    })
}

fn times(times: Option<Latency>) -> [(String, String); 9] {
    cells! {
        iterations: times?.iterations,
        median: times?.median,
        mean: times?.mean,
        p95: times?.p95,
        spread: times?.spread,
        sequences_per_s: times?.sequences_per_s,
        tokens_per_s: times?.tokens_per_s,
        time_to_first_token: times?.time_to_first_token,
        decode_tokens_per_s: times?.decode_tokens_per_s,
    }
}

fn estimate(timing: Option<&EstimatedTiming>) -> [(String, String); 11] {
    cells! {
        estimated_seconds: timing?.time.seconds,
        estimated_low: timing?.time.low,
        estimated_high: timing?.time.high,
        estimated_bound: timing?.bound,
        estimated_cuda_graph_seconds: timing?.cuda_graph_seconds,
        estimated_tokens_per_s: timing?.tokens_per_s,
        estimated_first_token: timing?.first_token?.seconds,
        estimated_per_token: timing?.per_token?.seconds,
        cost_per_thousand_steps: timing?.cost?.per_thousand_steps,
        cost_per_million_tokens: timing?.cost?.per_million_tokens,
        estimated_at_least: timing?.at_least,
    }
}

fn serving(serving: Option<&Serving>) -> [(String, String); 17] {
    let busiest = serving.and_then(Serving::busiest);
    cells! {
        serving_weights: serving?.weights,
        serving_activations: serving?.activations,
        serving_cuda_graphs: serving?.cuda_graphs,
        serving_kv_cache: serving?.kv_cache,
        kv_cache_tokens: serving?.kv_cache_tokens,
        users: serving?.users,
        longest_length: serving?.longest_length,
        busiest_users: busiest?.users,
        busiest_first_token: busiest?.first_token.seconds,
        busiest_first_token_low: busiest?.first_token.low,
        busiest_first_token_high: busiest?.first_token.high,
        busiest_per_token: busiest?.per_token.seconds,
        busiest_per_token_low: busiest?.per_token.low,
        busiest_per_token_high: busiest?.per_token.high,
        busiest_tokens_per_s: busiest?.tokens_per_s,
        busiest_cost_per_million_tokens: busiest?.cost_per_million_tokens,
        users_within_limits: serving?.users_within_limits,
    }
}
