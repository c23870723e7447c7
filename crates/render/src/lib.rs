//! Reports as text, JSON and CSV. A renderer reads the report and nothing else.

mod csv;
mod terminal;
pub mod text;

use vramscope_report::Report;

pub use self::{csv::csv, terminal::terminal};

pub fn json(report: &Report) -> String {
    serde_json::to_string_pretty(report).expect("a report has only string keys") + "\n"
}
