//! A sweep as columns of text, for every renderer that people read.

use vramscope_report::{Bytes, CaveatKind, Device, Latency, Report, Run, Verdict};

use crate::{
    table::{Column, Columns, Table},
    text::{duration, estimate, rate},
};

type Figure = (&'static str, fn(Latency) -> Option<String>);

/// The fullest device of a run that got to its end.
pub fn finished(run: &Run) -> Option<&Device> {
    run.fullest().filter(|_| run.verdict.finished())
}

/// The columns that say which cell a row is.
pub fn keys<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Vec<Column> {
    Columns::of(runs)
        .add("card", |run| run.gpu.as_ref()?.id.as_ref())
        .add("capacity", |run| Some(run.gpu.as_ref()?.capacity))
        .add("batch", |run| run.batch)
        .add("length", |run| run.length)
        .add("size", |run| run.media.pixels())
        .add("frames", |run| run.media.frames)
        .add("seconds", |run| run.media.audio_seconds)
        .built
}

/// The other columns, in groups that each have a title.
pub fn groups(report: &Report) -> Vec<(&'static str, Vec<Column>)> {
    let new = || Columns::of(&report.runs);
    // Some figures for eager execution, and then the same for the graph.
    let both_ways = |figures: &[Figure]| {
        let (mut eager, mut graph) = (new(), new());
        for (head, figure) in figures {
            eager = eager.add(head, |run| figure(run.timing.as_ref()?.eager?));
            graph = graph.add(&format!("graph {head}"), |run| figure(run.timing.as_ref()?.cuda_graph?));
        }
        [eager.built, graph.built].concat()
    };
    let latency = both_ways(&[
        ("median", |times| Some(duration(times.median))),
        ("mean", |times| Some(duration(times.mean))),
        ("p95", |times| Some(duration(times.p95))),
        ("spread", |times| Some(format!("{:.1}%", 100.0 * times.spread? / times.median))),
    ]);
    let throughput = both_ways(&[
        ("sequences/s", |times| Some(rate(times.sequences_per_s))),
        ("tokens/s", |times| times.tokens_per_s.map(rate)),
        ("first token", |times| times.time_to_first_token.map(duration)),
        ("decoding tokens/s", |times| times.decode_tokens_per_s.map(rate)),
    ]);
    let memory = new()
        .add("peak allocated", |run| finished(run)?.peak_allocated)
        .add("peak reserved", |run| finished(run)?.peak_reserved)
        .add("graph allocated", |run| run.cuda_graph.as_ref()?.peak_allocated)
        .add("graph reserved", |run| run.cuda_graph.as_ref()?.peak_reserved)
        .add("peak resident", Run::peak_resident);
    let predicted = |field: fn(&Device) -> Option<Bytes>| {
        move |run: &Run| Some(compare(run, run.predicted.as_ref()?, field))
    };
    let check = new()
        .add("predicted allocated", predicted(|device| device.peak_allocated))
        .add("predicted reserved", predicted(|device| device.peak_reserved))
        .add("estimated time", |run| {
            let time = run.predicted.as_ref()?.estimated_timing.as_ref()?.time;
            Some(estimate(time) + &error(time.seconds, run.timing.as_ref().and_then(|timing| timing.eager)))
        })
        .add("estimated as a graph", |run| {
            run.cuda_graph.as_ref()?.peak_allocated?;
            let seconds = run.predicted.as_ref()?.estimated_timing.as_ref()?.cuda_graph_seconds;
            Some(duration(seconds) + &error(seconds, run.timing.as_ref().and_then(|it| it.cuda_graph)))
        });
    let titles = ["Latency", "Throughput", "Memory", "The virtual GPU's prediction"];
    let groups = titles.into_iter().zip([latency, throughput, memory.built, check.built]);
    groups.filter(|(_, columns)| !columns.is_empty()).collect()
}

/// The column of remarks, if any run has one.
pub fn remarks(report: &Report) -> Vec<Column> {
    let has_any = report.runs.iter().any(|run| remark(run).is_some());
    Columns::of(&report.runs).add("", |run| has_any.then(|| remark(run).unwrap_or_default())).built
}

/// Every column in one table.
pub fn whole(report: &Report) -> Table {
    let figures = groups(report).into_iter().flat_map(|(_, columns)| columns).collect();
    Table::of_columns("", &[keys(&report.runs), figures, remarks(report)].concat(), "")
}

fn compare(measured: &Run, predicted: &Run, field: fn(&Device) -> Option<Bytes>) -> String {
    match (finished(predicted).and_then(field), finished(measured).and_then(field)) {
        (None, _) => predicted.verdict.name().into(),
        (Some(size), None) => size.to_string(),
        (Some(size), Some(real)) if size == real => format!("{size} (exact)"),
        (Some(size), Some(real)) => format!("{size} ({:+.2}%)", 100.0 * (size.share_of(real) - 1.0)),
    }
}

/// How far an estimate is from the median, if that was measured.
fn error(seconds: f64, measured: Option<Latency>) -> String {
    measured.map(|times| format!(", {:+.0}%", 100.0 * (seconds / times.median - 1.0))).unwrap_or_default()
}

/// The remark at the end of a row: how much is left, or why it has no figures.
pub fn remark(run: &Run) -> Option<String> {
    let graph_error = run.cuda_graph.as_ref().and_then(|graph| graph.error.as_ref());
    let spare = finished(run).and_then(|device| device.context).and(run.spare());
    let on_host = run.devices.iter().map(Device::managed_on_host).max().unwrap_or_default();
    let verdict = match run.verdict {
        Verdict::Fits => spare.map(|spare| format!("fits, with {spare} to spare")),
        Verdict::Tight if run.is_in_doubt() => spare.map(|spare| format!("in doubt, with {spare} to spare")),
        Verdict::Tight if on_host > Bytes::ZERO => {
            Some(format!("fits, but it is tight: {on_host} is paged to the host"))
        }
        Verdict::Tight => Some(match spare {
            Some(spare) => format!("fits, but it is tight: {spare} to spare"),
            None => "fits, but it is tight".into(),
        }),
        Verdict::Oom => Some(match (need(run), run.ooms.last().and_then(|oom| oom.requested)) {
            (Some(need), _) => format!("out of memory: {need}"),
            (None, Some(requested)) => format!("out of memory, asking for {requested}"),
            (None, None) => "out of memory".into(),
        }),
        Verdict::Unknown => run.error.clone(),
    };
    let graph_error = graph_error.map(|reason| format!("no graph: {reason}"));
    verdict.into_iter().chain(graph_error).reduce(|verdict, error| format!("{verdict}; {error}"))
}

/// What a run that ran out needs. If that is less than the card has, it says why that was not enough.
pub fn need(run: &Run) -> Option<String> {
    let needed = run.needed_at_least?;
    let why = match (run.fullest().and_then(|device| device.capacity), run.ooms.last()) {
        (Some(capacity), _) if needed > capacity => "",
        (_, Some(oom)) if oom.limit.is_some() => ", which its memory fraction does not allow",
        _ if run.caveats.iter().any(|caveat| caveat.kind == CaveatKind::Incomplete) => "",
        _ if run.boundless.is_some() => ", and fragmentation takes the rest",
        _ => "",
    };
    Some(format!("needs at least {needed}{why}"))
}

/// What is the same in every row.
pub fn footnote(report: &Report) -> String {
    let devices = || report.runs.iter().flat_map(|run| &run.devices);
    let weights = report.runs.iter().find_map(|run| run.host.as_ref()?.weights);
    let range = |read: fn(&Device) -> Option<Bytes>| {
        let sizes = || devices().filter_map(read).filter(|size| *size > Bytes::ZERO);
        let (least, most) = sizes().min().zip(sizes().max())?;
        Some(if least == most { least.to_string() } else { format!("{least} to {most}") })
    };
    let on_top = range(|device| device.context).map(|context| match range(|device| device.nccl) {
        Some(nccl) => {
            format!("The CUDA context and NCCL, estimated at {context} and {nccl}, are on top of the peaks.")
        }
        None => format!("The CUDA context, estimated at {context}, is on top of the peaks."),
    });
    let sentences = [
        devices().find_map(|device| device.load_allocated).map(|size| format!("After loading: {size}.")),
        weights
            .map(|size| format!("The weights take {size}. Peak resident is the RAM of the whole process.")),
        on_top,
    ];
    sentences.into_iter().flatten().collect::<Vec<_>>().join(" ")
}
