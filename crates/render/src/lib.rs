//! Reports as text, JSON, CSV, Markdown and HTML. A renderer reads the report and nothing else.

mod blocks;
mod csv;
mod grid;
mod headline;
mod html;
mod markdown;
mod notes;
mod subject;
mod table;
mod terminal;
pub mod text;
mod trace;

use vramscope_report::Report;

pub use self::{csv::csv, html::html, markdown::markdown, terminal::terminal, trace::trace};

pub fn json(report: &Report) -> String {
    serde_json::to_string_pretty(report).expect("a report has only string keys") + "\n"
}
