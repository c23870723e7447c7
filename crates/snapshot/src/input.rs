//! Tells what a file is by its content, and unwraps it.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use base64::{engine::general_purpose::STANDARD, read::DecoderReader};
use encoding_rs_io::DecodeReaderBytesBuilder;
use vramscope_report::{Report, Run, SCHEMA};

use crate::{
    MAX_BYTES, Snapshot, decode,
    error::{Error, Result},
    log,
    statistics::Readings,
    trace,
};

/// How much of a file is looked at to tell its kind.
const HEAD: u64 = 64 << 10;
const MAX_WRAPPERS: usize = 4;
const MAX_REPORT_BYTES: u64 = 256 << 20;
/// In a page from `trace_plot`, the pickle follows this.
const EMBEDDED: &str = r#""base64": ""#;

/// Kinds of file that are often given by mistake, by how they begin.
const MISTAKES: [(&[u8], &str); 5] = [
    (b"PK\x03\x04", "a zip archive, such as torch.save writes"),
    (b"version https://git-lfs", "a Git LFS pointer, which `git lfs pull` would replace"),
    (b"\xfd7zXZ", "compressed with xz, which must be undone first"),
    (b"BZh", "compressed with bzip2, which must be undone first"),
    (b"\x89PNG", "an image"),
];

pub enum Content {
    Snapshot(Snapshot),
    /// A log, the allocator's statistics, or a profiler's trace.
    Run(Box<Run>),
    Report(Box<Report>),
}

type Source<'a> = Box<dyn Read + 'a>;

pub fn read<'a>(source: impl Read + 'a) -> Result<Content> {
    let mut source: Source<'a> = Box::new(source);
    for _ in 0..=MAX_WRAPPERS {
        let (head, whole) = peek(Box::new(Limited { source, left: MAX_BYTES }))?;
        source = match head[..] {
            [] => return Err(Error::Empty),
            [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(whole)),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(zstd::Decoder::new(whole)?)
            }
            [0x80, ..] => return decode::snapshot(whole).map(Content::Snapshot),
            _ => {
                if let Some((_, kind)) = MISTAKES.iter().find(|(start, _)| head.starts_with(start)) {
                    return Err(Error::Foreign(kind));
                }
                let decoded =
                    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(whole);
                let (head, whole) = peek(Box::new(decoded))?;
                match head.windows(EMBEDDED.len()).position(|window| window == EMBEDDED.as_bytes()) {
                    Some(offset) => embedded_pickle(whole, offset + EMBEDDED.len())?,
                    None => return text(&head, whole),
                }
            }
        };
    }
    Err(Error::Foreign("compressed too many times over"))
}

/// The start of a source, and then the whole of it.
fn peek(mut source: Source) -> Result<(Vec<u8>, Source)> {
    let mut head = Vec::new();
    source.by_ref().take(HEAD).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(source))))
}

/// Decodes the base64 that begins at `offset` in a page.
fn embedded_pickle(mut page: Source, offset: usize) -> Result<Source> {
    io::copy(&mut page.by_ref().take(offset as u64), &mut io::sink())?;
    Ok(Box::new(DecoderReader::new(UntilQuote(BufReader::new(page)), &STANDARD)))
}

fn text(head: &[u8], mut whole: Source) -> Result<Content> {
    if trace::is_trace(head) {
        return Ok(Content::Run(Box::new(trace::read(whole)?)));
    }
    if head.trim_ascii_start().starts_with(b"{") {
        let mut json = Vec::new();
        whole.by_ref().take(MAX_REPORT_BYTES).read_to_end(&mut json)?;
        if let Some(content) = document(&json)? {
            return Ok(content);
        }
        whole = Box::new(Cursor::new(json).chain(whole));
    }
    match log::read(BufReader::new(whole))? {
        Some(run) => Ok(Content::Run(Box::new(run))),
        None if head.contains(&0) => Err(Error::Foreign("a binary file of an unknown kind")),
        None => Err(Error::Foreign("text with no out-of-memory message in it")),
    }
}

/// A report or `memory_stats()`. `None` if the JSON is something else, such as a notebook or a structured log.
fn document(json: &[u8]) -> Result<Option<Content>> {
    let value: serde_json::Value = match serde_json::from_slice(json) {
        Ok(value) => value,
        Err(error) if json.starts_with(b"{\n  \"schema\"") => return Err(Error::Report(error)),
        Err(_) => return Ok(None),
    };
    match value["schema"].as_u64().filter(|_| value["runs"].is_array()) {
        None if value == serde_json::json!({}) => {
            Err(Error::Foreign("an empty dict, which is what memory_stats() gives before CUDA is first used"))
        }
        None => Ok(Readings::of_json(&value).into_run().map(|run| Content::Run(Box::new(run)))),
        Some(schema) if schema > SCHEMA.into() => Err(Error::LaterReport(schema)),
        Some(_) => {
            serde_json::from_value(value).map(|report| Some(Content::Report(report))).map_err(Error::Report)
        }
    }
}

/// Like `Take`, but going over the limit is an error.
struct Limited<'a> {
    source: Source<'a>,
    left: u64,
}

impl Read for Limited<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.left = self.left.checked_sub(count as u64).ok_or(io::ErrorKind::FileTooLarge)?;
        Ok(count)
    }
}

/// Reads the rest of a JavaScript string, up to its closing quote.
struct UntilQuote<R>(R);

impl<R: BufRead> Read for UntilQuote<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let available = self.0.fill_buf()?;
        let count = available.iter().take(buffer.len()).take_while(|byte| **byte != b'"').count();
        buffer[..count].copy_from_slice(&available[..count]);
        self.0.consume(count);
        Ok(count)
    }
}
