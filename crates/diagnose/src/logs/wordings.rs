//! The table of the ways in which a job says that memory has run out. The agent reads the same file.

use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;
use vramscope_report::{Cause, Oom};

use super::regex;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wording {
    /// It is stored in reports, as `reported_by`.
    pub id: String,
    /// For [compact](super::message::compact) text, in the syntax that Rust and Python share.
    patterns: Vec<String>,
    /// If this matches too, the program has dealt with the error.
    unless: Option<String>,
    /// With none, the figures decide.
    pub cause: Option<Cause>,
    /// Whether something other than memory can give the same error.
    #[serde(default)]
    pub probable: bool,
    /// What to say where the figures say nothing.
    pub advice: Option<String>,
}

static TABLE: LazyLock<Vec<Wording>> = LazyLock::new(|| {
    let text = include_str!("../../../../python/vramscope/_protocol/out_of_memory.json");
    serde_json::from_str(text).expect("the table is valid")
});

/// One error in compact text.
pub struct Message {
    pub start: usize,
    pub(super) wording: &'static Wording,
}

/// The errors in compact text, in order.
pub fn find(compact: &str) -> Vec<Message> {
    static PATTERNS: LazyLock<Vec<(Regex, Option<Regex>)>> = LazyLock::new(|| {
        TABLE.iter().map(|row| (regex(&row.patterns.join("|")), row.unless.as_deref().map(regex))).collect()
    });
    let mut found = Vec::new();
    for (wording, (pattern, unless)) in TABLE.iter().zip(&*PATTERNS) {
        let is_handled = |start: &usize| unless.as_ref().is_some_and(|it| it.is_match(&compact[*start..]));
        let starts = pattern.find_iter(compact).map(|found| found.start());
        found.extend(starts.filter(|start| !is_handled(start)).map(|start| Message { start, wording }));
    }
    found.sort_by_key(|message| message.start);
    found
}

pub fn of(oom: &Oom) -> Option<&'static Wording> {
    TABLE.iter().find(|wording| Some(&wording.id) == oom.reported_by.as_ref())
}
