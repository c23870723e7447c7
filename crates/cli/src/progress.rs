//! Shows how a command is getting on, if standard error is a terminal.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use console::Term;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use vramscope_launch::Progress;

use crate::logging;

const REFRESH: Duration = Duration::from_millis(100);

fn describe(progress: Progress) -> String {
    match progress {
        Progress::Starting => "starting".into(),
        Progress::Running { steps, allocated, peak_allocated, peak_reserved } => {
            format!(
                "step {steps}: {allocated} allocated, peak {peak_allocated}, peak reserved {peak_reserved}"
            )
        }
        Progress::StartingEngine => "starting vLLM".into(),
        Progress::Predicting => "running the same cells on the virtual GPU".into(),
        Progress::Replaying => "replaying the trace".into(),
        Progress::Cells { .. } => "running".into(),
        Progress::Generating { done, total } => format!("{done} of {total} tokens"),
        Progress::Trying(value) => format!("trying {value}"),
        Progress::Planning { ran, fit } => {
            format!("{ran} layouts run, and {fit} fit; Ctrl-C gives the best so far")
        }
        Progress::Suggesting => "it does not fit; running changes that may".into(),
        Progress::Bounding => "a value that no kernel computed decides something; running with others".into(),
        Progress::Unshortening => "a generation was not as predicted; running again with every token".into(),
        Progress::FindingNeed => {
            "out of memory; running again on a card with no limit, to see how much it needs".into()
        }
    }
}

/// A spinner that becomes a bar, for work that prints nothing itself. It goes when it is dropped.
pub fn bar() -> impl FnMut(Progress) {
    let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    if logging::is_on() {
        bar.set_draw_target(ProgressDrawTarget::hidden());
    }
    bar.enable_steady_tick(REFRESH);
    move |progress| {
        let count = |done: u64, total: u64| {
            if done < bar.position() {
                bar.reset_eta();
            }
            bar.set_length(total);
            bar.set_position(done);
        };
        let template = match progress {
            Progress::Cells { done, total } if total > 1 => {
                count(done as u64, total as u64);
                "{spinner} {bar:30} {pos} of {len}, {eta} left"
            }
            Progress::Generating { done, total } => {
                count(done, total);
                "{spinner} {bar:30} {msg}, {eta} left"
            }
            _ => "{spinner} {msg} ({elapsed})",
        };
        bar.set_style(ProgressStyle::with_template(template).expect("the templates are valid"));
        bar.set_message(describe(progress));
    }
}

/// The terminal's last row, kept from scrolling, so that the user's program can print freely above it.
#[derive(Default)]
pub struct StatusLine {
    /// The terminal's height when the row was set aside.
    rows: Option<u16>,
    drawn: Option<Instant>,
}

impl StatusLine {
    pub fn show(&mut self, progress: Progress) {
        let is_new_stage = matches!(
            progress,
            Progress::FindingNeed | Progress::Bounding | Progress::Suggesting | Progress::Unshortening
        );
        let terminal = Term::stderr();
        let is_capable = terminal.is_term() && std::env::var_os("TERM").is_some_and(|kind| kind != "dumb");
        let Some((rows, columns)) = terminal.size_checked().filter(|(rows, _)| is_capable && *rows > 2)
        else {
            if is_new_stage {
                emit(&format!("vramscope: {}\n", describe(progress)));
            }
            return;
        };
        if !is_new_stage && self.drawn.is_some_and(|drawn| drawn.elapsed() < REFRESH) {
            return;
        }
        if self.rows.replace(rows) != Some(rows) {
            // Make room below the cursor, and then limit scrolling to the rows above the last.
            emit(&format!("\x1bD\x1b7\x1b[1;{}r\x1b8\x1b[1A", rows - 1));
        }
        let text = format!(" vramscope: {} ", describe(progress));
        let text = console::truncate_str(&text, usize::from(columns), "…");
        emit(&format!("\x1b7\x1b[{rows};1H\x1b[2K\x1b[7m{text}\x1b[0m\x1b8"));
        self.drawn = Some(Instant::now());
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        if let Some(rows) = self.rows {
            emit(&format!("\x1b7\x1b[r\x1b[{rows};1H\x1b[2K\x1b8"));
        }
    }
}

fn emit(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
