//! Reports as text, JSON, CSV and Markdown. A renderer reads the report and nothing else.

mod csv;
mod grid;
mod markdown;
mod terminal;
pub mod text;

use vramscope_report::Report;

pub use self::{csv::csv, markdown::markdown, terminal::terminal};

pub fn json(report: &Report) -> String {
    serde_json::to_string_pretty(report).expect("a report has only string keys") + "\n"
}
