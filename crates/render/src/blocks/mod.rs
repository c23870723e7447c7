//! The body of a report as headings, sentences and tables, which the terminal and the page both lay out.

mod capacity;
mod changes;
mod memory;
pub mod planning;
pub mod plans;
mod recordings;
pub mod serving;
pub mod serving_speed;
pub mod time;

use serde::Serialize;
use vramscope_report::{Report, Run, Verdict};

use crate::{headline, table::Table};

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Block {
    /// The file that the blocks after it are about.
    Heading(String),
    Paragraph(String),
    /// Text to paste.
    Code {
        title: String,
        text: String,
    },
    #[serde(untagged)]
    Table(Table),
}

/// Whether the runs are the cells of a sweep, which go in one grid.
pub fn is_sweep(report: &Report) -> bool {
    let are_cells = report.diff.is_none()
        && report.maxima.is_empty()
        && report.search.is_none()
        && report.runs.iter().all(|run| run.batch.is_some());
    are_cells && (report.runs.len() > 1 || report.method.is_some())
}

/// The recording that matters most among several: one that ran out, or else the fullest.
pub fn worst(report: &Report) -> Option<&Run> {
    let recordings = report.runs.iter().rev().filter(|run| run.source.is_recording());
    recordings.max_by_key(|run| (run.verdict == Verdict::Oom, run.fullest().map(|device| device.peak())))
}

fn is_worst(report: &Report, run: &Run) -> bool {
    worst(report).is_some_and(|worst| std::ptr::eq(worst, run))
}

/// All that comes after the headline and before the notes, except the grid of a sweep.
pub fn body(report: &Report) -> Vec<Block> {
    let (mut blocks, settings) = (Vec::new(), report.allocator_settings.as_deref());
    let suggestions = Block::Table(planning::suggestions(report));
    if let Some(comparison) = &report.diff {
        blocks.extend(changes::blocks(comparison));
    } else if let Some(search) = &report.search {
        blocks.extend(plans::blocks(report, search));
    } else if serving::is_subject(report) {
        blocks.extend(serving::blocks(report));
    } else if let [maximum] = &report.maxima[..] {
        blocks.extend([Block::Table(planning::boundary(maximum, &report.runs)), suggestions]);
        blocks.extend(report.runs.iter().take(1).flat_map(|run| of_one_run(run, settings)));
    } else if is_sweep(report) || !report.maxima.is_empty() {
        blocks.extend([Block::Table(planning::maxima(report)), suggestions]);
        blocks.extend(time::sweep(report));
    } else {
        blocks.push(suggestions);
        let files = report.runs.iter().filter(|run| run.what_if.is_none());
        let has_many = files.clone().count() > 1;
        blocks.extend(
            report.runs.iter().filter_map(|run| headline::what_if(report, run)).map(Block::Paragraph),
        );
        blocks.push(Block::Table(recordings::overview(report)));
        for run in files.filter(|run| !run.source.is_recording() || is_worst(report, run)) {
            blocks.extend(run.file.clone().filter(|_| has_many).map(Block::Heading));
            blocks.extend(of_one_run(run, settings));
        }
    }
    blocks.retain(|block| !matches!(block, Block::Table(table) if table.rows.is_empty()));
    blocks
}

fn of_one_run(run: &Run, allocator_settings: Option<&str>) -> impl Iterator<Item = Block> {
    memory::blocks(run, allocator_settings).into_iter().chain(time::summary(run)).chain(time::breakdown(run))
}
