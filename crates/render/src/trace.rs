//! The estimated timeline in Chrome's trace format, which Perfetto opens. Times are microseconds.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use vramscope_report::{Report, TimelineEvent};

const HOST_TRACK: u32 = 0;

pub fn trace(report: &Report) -> String {
    let mut lines = Vec::new();
    let timelines = report.runs.iter().flat_map(|run| run.timelines.iter().map(move |each| (run, each)));
    for ((run, (rank, kernels)), process) in timelines.zip(1..) {
        let cell = run.cell().map(|cell| format!(", {cell}")).unwrap_or_default();
        let events = [name("process_name", process, HOST_TRACK, format!("rank {rank}{cell} (estimated)"))];
        lines.extend(events.into_iter().chain(of_process(process, kernels)).map(|event| event.to_string()));
    }
    format!("{{\"traceEvents\": [\n{}\n]}}\n", lines.join(",\n"))
}

fn of_process(process: u32, kernels: &[TimelineEvent]) -> impl Iterator<Item = Value> {
    let streams: BTreeSet<_> = kernels.iter().map(|kernel| (kernel.card, kernel.stream)).collect();
    let streams =
        streams.into_iter().map(|(card, stream)| (stream + 1, format!("card {card}, stream {stream}")));
    let tracks = streams.chain([(HOST_TRACK, "host".into())]);
    let slices = kernels.iter().flat_map(move |kernel| {
        let TimelineEvent { name, kind, stream, launched, start, end, .. } = kernel;
        // Rounding each end, and not the length, keeps one kernel from overlapping the next.
        let [launched, start, end] = [launched, start, end].map(|seconds| (seconds * 1e9).round());
        [
            json!({"ph": "i", "name": name, "pid": process, "tid": HOST_TRACK, "ts": launched / 1e3}),
            json!({
                "ph": "X", "name": name, "cat": kind, "pid": process, "tid": stream + 1,
                "ts": start / 1e3, "dur": (end - start) / 1e3,
            }),
        ]
    });
    tracks.map(move |(track, text)| name("thread_name", process, track, text)).chain(slices)
}

fn name(what: &str, process: u32, track: u32, text: String) -> Value {
    json!({"ph": "M", "name": what, "pid": process, "tid": track, "args": {"name": text}})
}
