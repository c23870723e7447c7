//! Finds out-of-memory messages and the allocator's counters in a log.
//!
//! The ranks of a job print into one log. Each rank's lines are stripped of their prefixes and colours and
//! joined, and [`message`] finds the errors in the result.

use std::{
    collections::BTreeMap,
    io::{BufRead, Read},
    mem,
    ops::RangeInclusive,
    sync::LazyLock,
};

use regex::Regex;
use vramscope_diagnose::{
    Owner, import_path,
    logs::{activity, message, regex, without_repeats},
    traceback_line,
};
use vramscope_report::{Line, Oom, Run, Source, Verdict};

use crate::{MAX_OOMS, error::Result, notebook::NotebookTraceback, statistics::Readings};

/// A longer line is read in pieces.
const MAX_LINE: u64 = 1 << 20;
/// No message is longer than this.
const MESSAGE: usize = 2000;
const MAX_RANKS: usize = 4096;

/// Colour codes, raw or escaped.
static COLOUR: LazyLock<Regex> = LazyLock::new(|| regex(r"(?:\x1b|\\u001b|\\x1b)\[[0-9;]*[A-Za-z]"));
/// What launchers and loggers put in front of a line.
static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"(?x)^(?:\s*(?:
            \[[^\]]*\]:?                           # torchrun, and most loggers
          | \([^)]*pid=[^)]*\)                     # Ray
          | [0-9]{4}-[0-9-]{5}[T\x20][0-9:.,]+Z?   # a time
          | [0-9]+:\s                              # srun --label
          | [\w.-]+\s+\|\s                         # Docker Compose
        ))+",
    )
});
static RANK: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?i)\[(?:rank|default)\s?([0-9]+)\]|^\s*([0-9]+):\s"));

/// One rank's text that has not been searched yet, and the frames of the tracebacks in it.
#[derive(Default)]
struct Pending {
    text: String,
    /// How much of it has been searched. That part is kept as the traceback of what follows.
    searched: usize,
    frames: Vec<Frame>,
    notebook: NotebookTraceback,
    /// Where each line begins in the text, and its number in the log.
    lines: Vec<(usize, u64)>,
}

struct Frame {
    /// Where it comes in the pending text.
    offset: usize,
    owner: Owner,
    line: Line,
}

/// `None` if the text has neither.
pub fn read(mut reader: impl BufRead) -> Result<Option<Run>> {
    let (mut readings, mut previous) = (Readings::default(), Vec::new());
    let (mut ranks, mut found) = (BTreeMap::<Option<u32>, Pending>::new(), Vec::new());
    let (mut bytes, mut rank, mut number) = (Vec::new(), None, 0);
    while reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut bytes)? > 0 {
        readings.add_line(&bytes, &previous);
        let line = String::from_utf8_lossy(&bytes);
        let line = COLOUR.replace_all(&line, "");
        let prefix = PREFIX.find(&line).map_or("", |prefix| prefix.as_str());
        // A line with no rank goes on from the one before.
        if let Some(named) = rank_in(prefix) {
            rank = Some(named).filter(|_| ranks.len() < MAX_RANKS);
        }
        let pending = ranks.entry(rank).or_default();
        number += 1;
        pending.add(&line[prefix.len()..], number);
        if pending.text.len() > 32 * MESSAGE {
            pending.search(pending.text.len() - MESSAGE, rank, &mut found);
        }
        mem::swap(&mut bytes, &mut previous);
        bytes.clear();
    }
    for (rank, mut pending) in ranks {
        pending.search(pending.text.len(), rank, &mut found);
    }
    found.sort_by_key(|(number, _)| *number);
    let ooms = without_repeats(found.into_iter().map(|(_, oom)| oom).collect());
    if ooms.is_empty() {
        return Ok(readings.into_run());
    }
    let devices = readings.into_devices();
    Ok(Some(Run { source: Source::Log, verdict: Verdict::Oom, ooms, devices, ..Run::default() }))
}

fn rank_in(prefix: &str) -> Option<u32> {
    let (_, [rank]) = RANK.captures(prefix)?.extract();
    rank.parse().ok()
}

impl Pending {
    fn add(&mut self, text: &str, number: u64) {
        if let Some(line) = traceback_line(text).or_else(|| self.notebook.frame(text)) {
            let owner = Owner::of_frame(&line.file, line.line);
            self.frames.push(Frame { offset: self.text.len(), owner, line });
        }
        let compact = message::compact(text);
        if !compact.is_empty() {
            self.lines.push((self.text.len(), number));
            self.text.push_str(&compact);
        }
        // A shell says no more than this, perhaps after a progress bar. Only the end of the line tells it apart.
        if compact.strip_suffix("Killed").is_some_and(|before| before.is_empty() || before.ends_with(']')) {
            self.text.push('\n');
        }
    }

    /// Takes the messages that begin before `end`, each with the number of its line, and forgets what it can.
    fn search(&mut self, end: usize, rank: Option<u32>, found: &mut Vec<(u64, Oom)>) {
        let messages = message::find(&self.text);
        let limits = messages.iter().skip(1).map(|next| next.start).chain([self.text.len()]);
        let mut previous = 0;
        for (message, limit) in messages.iter().zip(limits) {
            let start = message.start;
            if (self.searched..end).contains(&start) && found.len() < MAX_OOMS {
                let text = &self.text[start..limit.min(start + MESSAGE)];
                let mut oom = message.read(text, activity::of(&self.text[previous..start], text));
                oom.rank = oom.rank.or(rank);
                // A launcher prints the error again, often with another traceback.
                let figures = |oom: &Oom| {
                    (oom.rank, oom.device, oom.requested, oom.allocated, oom.free, oom.reported_by.clone())
                };
                if !found.iter().any(|(_, seen)| figures(seen) == figures(&oom)) {
                    let line = self.line_to_name(previous..=start);
                    (oom.file, oom.line) =
                        line.map(|line| (import_path(&line.file).into(), line.line)).unzip();
                    let line = self.lines.iter().rfind(|(offset, _)| *offset <= start);
                    found.push((line.map_or(0, |(_, number)| *number), oom));
                }
            }
            previous = start;
        }
        self.forget(end.saturating_sub(activity::TRACEBACK));
        self.searched = end.min(activity::TRACEBACK);
    }

    fn forget(&mut self, length: usize) {
        self.text.drain(..length);
        self.frames.retain(|frame| frame.offset >= length);
        self.frames.iter_mut().for_each(|frame| frame.offset -= length);
        self.lines.drain(..self.lines.partition_point(|(offset, _)| *offset <= length).saturating_sub(1));
        self.lines.iter_mut().for_each(|(offset, _)| *offset = offset.saturating_sub(length));
    }

    /// The last line of the user's in a part of the text, or else the last of a library.
    fn line_to_name(&self, part: RangeInclusive<usize>) -> Option<&Line> {
        let last =
            |owner| self.frames.iter().rfind(|frame| frame.owner == owner && part.contains(&frame.offset));
        last(Owner::User).or(last(Owner::Library)).map(|frame| &frame.line)
    }
}
