//! One row for each batch and length.

use vramscope_report::{Bytes, Device, Report, Run, Verdict};

use crate::text::{columns, plain};

pub fn table(report: &Report) -> String {
    let head =
        ["batch", "length", "verdict", "peak allocated", "peak reserved", ""].map(String::from).to_vec();
    let table = columns("rrlrrl", [head].into_iter().chain(report.runs.iter().map(row)));
    let devices = || report.runs.iter().flat_map(|run| &run.devices);
    let loaded =
        devices().find_map(|device| device.load_allocated).map(|size| format!("After loading: {size}. "));
    match devices().find_map(|device| device.context) {
        Some(context) => format!(
            "{table}\n\n  {}The CUDA context, estimated at {context}, is on top of the peaks.",
            loaded.unwrap_or_default()
        ),
        None => table,
    }
}

fn row(run: &Run) -> Vec<String> {
    let device = run.fullest().filter(|_| run.verdict.finished());
    let size = |field: fn(&Device) -> Bytes| device.map_or("-".into(), |device| field(device).to_string());
    let remark = match run.verdict {
        Verdict::Fits | Verdict::Tight => {
            device.and_then(Device::spare).map(|spare| format!("{spare} to spare"))
        }
        Verdict::Oom => super::headline::need(run),
        Verdict::Unknown => run.error.as_deref().map(plain),
    };
    let number = |number: Option<u64>| number.map(|number| number.to_string()).unwrap_or_default();
    vec![
        number(run.batch),
        number(run.length),
        run.verdict.name().into(),
        size(|device| device.peak_allocated),
        size(|device| device.peak_reserved),
        remark.unwrap_or_default(),
    ]
}
