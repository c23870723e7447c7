//! Finds out-of-memory messages in a log.
//!
//! A line can be wrapped anywhere, even inside a number. So each rank's text is stripped of its prefixes, its
//! colours and all its white space, and the messages are matched in that form.

use std::{
    collections::BTreeMap,
    io::{BufRead, Read},
    sync::LazyLock,
};

use regex::Regex;
use vramscope_report::{Bytes, Cause, Line, Oom, Owner};

use crate::error::Result;

/// A longer line is read in pieces.
const MAX_LINE: u64 = 1 << 20;
/// No message is longer than this.
const MESSAGE: usize = 2000;
const MAX_OOMS: usize = 1000;
const MAX_RANKS: usize = 4096;

/// In a pattern, `<size>` stands for a captured size.
macro_rules! patterns {
    ($($name:ident = $pattern:expr;)*) => {$(
        static $name: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(&$pattern.replace("<size>", r"([0-9]+(?:\.[0-9]+)?(?:bytes|[KMGT]i?B))")).expect("it is valid")
        });
    )*};
}

patterns! {
    COLOUR = r"(?:\x1b|\\u001b|\\x1b)\[[0-9;]*[A-Za-z]";
    PREFIX = r"(?x)^(?:\s*(?: \[[^\]]*\]:? | \([^)]*pid=[^)]*\) | [0-9]{4}-[0-9-]{5}[T\x20][0-9:.,]+Z? | [0-9]+:\s | [\w.-]+\s+\|\s ))+";
    RANK = r"(?i)\[(?:rank|default)\s?([0-9]+)\]|^\s*([0-9]+):\s";
    FRAME = r#"File "([^"]+)", line ([0-9]+)"#;
    START = "(?:CUDA|HIP|XPU|NPU|MPSbackend)outofmemory|(?:CUDA|HIP)error:outofmemory|CUBLAS_STATUS_ALLOC_FAILED\
             |OutOfMemoryError:Allocationondevice|Allocationondevice[0-9]+wouldexceed";
    DEVICE = "GPU([0-9]{1,3})(?:;|hasatotal)|ondevice([0-9]{1,3})would";
    REQUESTED = "Triedtoallocate<size>|Requested:<size>";
    CAPACITY = "<size>totalcapacity|totalcapaci?tyof<size>|Devicelimit:<size>";
    ALLOCATED = "<size>alreadyallocated|memory<size>isallocated|(?:Currently|MPS)allocated:<size>";
    FREE = r";<size>free|ofwhich<size>isfree|Free\(accordingto\w+\):<size>";
    RESERVED = "<size>reservedintotal";
    CACHED = "<size>cached|and<size>isreservedby";
    LIMIT = "<size>allowed|maxallowed:<size>";
    OWN = "thisprocesshas<size>";
    PROCESS = "Process[0-9]+has<size>";
}

/// One rank's text that has not been searched yet, and the user's lines in its tracebacks, by their place in it.
#[derive(Default)]
struct Pending {
    text: String,
    frames: Vec<(usize, Line)>,
}

pub fn scan(mut reader: impl BufRead) -> Result<Vec<Oom>> {
    let (mut ranks, mut found) = (BTreeMap::<Option<u32>, Pending>::new(), Vec::new());
    let (mut bytes, mut rank) = (Vec::new(), None);
    while reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut bytes)? > 0 {
        let line = String::from_utf8_lossy(&bytes);
        let line = COLOUR.replace_all(&line, "");
        let prefix = PREFIX.find(&line).map_or("", |prefix| prefix.as_str());
        // A line with no rank goes on from the one before.
        if let Some(named) = first_group(&RANK, prefix).and_then(|rank| rank.parse().ok()) {
            rank = Some(named).filter(|_| ranks.len() < MAX_RANKS);
        }
        let pending = ranks.entry(rank).or_default();
        pending.add(&line[prefix.len()..]);
        if pending.text.len() > 32 * MESSAGE {
            pending.search(pending.text.len() - MESSAGE, rank, &mut found);
        }
        bytes.clear();
    }
    for (rank, mut pending) in ranks {
        pending.search(pending.text.len(), rank, &mut found);
    }
    Ok(found)
}

impl Pending {
    fn add(&mut self, line: &str) {
        if let Some((_, [file, number])) = FRAME.captures(line).map(|found| found.extract())
            && let (Owner::User, Ok(line)) = (Owner::of(file), number.parse())
        {
            self.frames.push((self.text.len(), Line { file: file.into(), line }));
        }
        // Only ASCII is kept, which also drops the frames that are drawn around tracebacks.
        for piece in line.split(r"\n") {
            self.text.extend(piece.chars().filter(char::is_ascii_graphic));
        }
    }

    /// Takes the messages that begin before `end`, and forgets the text up to there.
    fn search(&mut self, end: usize, rank: Option<u32>, found: &mut Vec<Oom>) {
        let starts: Vec<_> = START.find_iter(&self.text).map(|start| start.start()).collect();
        let limits = starts.iter().skip(1).copied().chain([self.text.len()]);
        let mut previous = 0;
        for (&start, limit) in starts.iter().zip(limits).filter(|(start, _)| **start < end) {
            let mut oom = Oom { rank, ..parse(&self.text[start..limit.min(start + MESSAGE)]) };
            // A launcher prints the error again, often with another traceback.
            let is_same = |seen: &Oom| Oom { file: None, line: None, ..seen.clone() } == oom;
            if found.len() < MAX_OOMS && !found.iter().any(is_same) {
                let frame = self.frames.iter().rfind(|(place, _)| (previous..=start).contains(place));
                (oom.file, oom.line) = frame.map(|(_, frame)| (frame.file.clone(), frame.line)).unzip();
                found.push(oom);
            }
            previous = start;
        }
        self.text.drain(..end);
        self.frames.retain(|(place, _)| *place >= end);
        self.frames.iter_mut().for_each(|(place, _)| *place -= end);
    }
}

fn first_group<'a>(pattern: &Regex, text: &'a str) -> Option<&'a str> {
    pattern.captures(text)?.iter().skip(1).flatten().next().map(|group| group.as_str())
}

/// PyTorch's units are binary, even where it writes GB.
fn bytes(size: &str) -> Option<Bytes> {
    size.trim_end_matches("bytes").trim_end_matches(['i', 'B']).parse().ok()
}

fn parse(message: &str) -> Oom {
    let size = |pattern: &Regex| first_group(pattern, message).and_then(bytes);
    let allocated = size(&ALLOCATED);
    let reserved =
        size(&RESERVED).or(allocated.zip(size(&CACHED)).map(|(allocated, cached)| allocated + cached));
    // In a container the message cannot tell which process is this one. It is the smallest that is large enough.
    let listed = PROCESS.captures_iter(message).filter_map(|found| bytes(&found[1]));
    let oom = Oom {
        device: first_group(&DEVICE, message).and_then(|index| index.parse().ok()),
        requested: size(&REQUESTED),
        capacity: size(&CAPACITY),
        allocated,
        reserved,
        free: size(&FREE),
        limit: size(&LIMIT),
        process: size(&OWN)
            .or(listed.filter(|held| reserved.is_some_and(|reserved| *held >= reserved)).min()),
        ..Oom::default()
    };
    let cause = if message.contains("allocatemorethan1EB") { Cause::RequestTooLarge } else { oom.diagnose() };
    Oom { cause, ..oom }
}
