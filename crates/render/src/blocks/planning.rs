//! The largest sizes that fit, and the changes that make work fit.

use itertools::Itertools;
use vramscope_report::{Bound, Maximum, Media, Report, Run, Suggestion, Verdict};

use crate::{
    grid,
    table::{Table, row},
    text::{command, estimate, known, thousands},
};

/// The runs at the largest value that fits, and at the next.
pub fn boundary(maximum: &Maximum, runs: &[Run]) -> Table {
    let row = |run: &Run| {
        let device = grid::finished(run);
        let failed = maximum.failed_at.unwrap_or(maximum.next_value());
        let value = if run.verdict.finished() { maximum.largest } else { failed };
        let (allocated, reserved) =
            device.map(|it| (it.peak_allocated, it.peak_reserved)).unwrap_or_default();
        row![value, known(allocated), known(reserved), grid::remark(run).unwrap_or_default()]
    };
    Table::new("", "rrrl", &[&maximum.of, "peak allocated", "peak reserved", ""], runs.iter().map(row))
}

/// What an interrupted search had learnt.
pub fn bounds(maximum: &Maximum) -> String {
    match (maximum.largest, maximum.failed_at) {
        (0, None) => "no run had ended".into(),
        (0, Some(failed)) => format!("{failed} fails"),
        (largest, None) => format!("{largest} fits"),
        (largest, Some(failed)) => format!("{largest} fits, and {failed} fails"),
    }
}

/// The sizes that a search held fixed. One alone needs no name.
fn fixed_sizes(maximum: &Maximum) -> String {
    if maximum.media == Media::default() {
        return known(maximum.batch.or(maximum.length));
    }
    let named = [("batch", maximum.batch), ("length", maximum.length)];
    let named = named.into_iter().filter_map(|(name, size)| Some(format!("{name} {}", size?)));
    named.chain(maximum.media.phrases()).join(", ")
}

/// A row for each search.
pub fn maxima(report: &Report) -> Table {
    let Some(first) = report.maxima.first() else { return Table::default() };
    let row = |maximum: &Maximum| {
        let gpu = maximum.gpu.as_ref().or(report.gpu.as_ref());
        let remark = match (maximum.bound, maximum.largest) {
            (Bound::Memory, 0) => "nothing fits",
            (Bound::Memory, _) => "",
            (Bound::Failure, _) => "the next fails, but not for memory",
            (Bound::Model, _) => "the model takes no more",
            (Bound::Search, _) => "no more was tried",
            (Bound::Interruption, _) => &format!("interrupted: {}", bounds(maximum)),
        };
        let (id, capacity) = (gpu.and_then(|gpu| gpu.id.as_ref()), gpu.map(|gpu| gpu.capacity));
        let [largest, careful] = [maximum.answer(), maximum.careful].map(known);
        row![known(id), known(capacity), fixed_sizes(maximum), largest, careful, remark]
    };
    let fixed = if first.batch.is_some() { "batch" } else { "length" };
    let fixed = if first.media == Media::default() { fixed } else { "input" };
    let head = ["card", "capacity", fixed, &format!("largest {}", first.of), "careful", ""];
    Table::new("", "lrrrrl", &head, report.maxima.iter().map(row))
}

pub fn suggestions(report: &Report) -> Table {
    let Some(run) = report.runs.iter().find(|run| !run.suggestions.is_empty()) else {
        return Table::default();
    };
    let row = |each: &Suggestion| {
        let time = known(each.estimated_time.map(estimate));
        let change = known(each.slowdown.map(|factor| format!("{:+.0}%", 100.0 * (factor - 1.0))));
        let what = each.change.map_or_else(|| command(&each.flags), |cure| cure.in_words().into());
        row![what, each.peak_allocated, time, change, trade_off(each)]
    };
    let title = match run.cell().filter(|_| report.runs.len() > 1) {
        Some(cell) => format!("Each of these was run, and makes {cell} fit"),
        None => "Each of these was run, and fits".into(),
    };
    let how = if report.program.is_empty() { "append" } else { "change" };
    let head = [how, "peak allocated", "estimated time", "for the same data", "trade-off"];
    Table::new(&title, "lrrrl", &head, run.suggestions.iter().map(row))
}

pub fn suggestions_for_server(run: &Run) -> Table {
    let row =
        |each: &Suggestion| row![command(&each.flags), known(each.users.map(thousands)), trade_off(each)];
    let head = ["append", "users", "trade-off"];
    Table::new("Each of these was run, and starts", "lrl", &head, run.suggestions.iter().map(row))
}

fn trade_off(suggestion: &Suggestion) -> String {
    let tight = if suggestion.verdict == Verdict::Tight { "; tight" } else { "" };
    let unsure = if suggestion.doubts.is_empty() { "" } else { "; its time is unsure" };
    format!("{}{tight}{unsure}", suggestion.price)
}
