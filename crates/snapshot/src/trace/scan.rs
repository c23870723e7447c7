//! Picks the few objects that matter out of a Chrome trace, as it streams past.
//!
//! The file is not parsed as a whole. That would be slow, and PyTorch often writes traces that are not valid JSON:
//! a Python frame's name can have raw quotes, backslashes and control characters (pytorch#98432, #113001, #136180).
//! So the text is searched for markers, and only the object around each one is parsed.

use std::{borrow::Cow, io::Read, sync::LazyLock};

use regex::bytes::Regex;
use serde::{Deserialize, de::IgnoredAny};
use vramscope_report::{Bytes, Oom};

use super::{Change, Range, Trace};
use crate::{
    MAX_DEVICES, MAX_SIZE,
    error::{Error, Result},
};

const CHUNK: usize = 256 << 10;
/// How far an object may reach on either side of its marker.
const REACH: usize = 16 << 10;
/// Ranges with further names are left out.
const MAX_NAMES: usize = 100;
/// `c10::DeviceType::CPU`.
const CPU: i64 = 0;

/// Strings, less their opening quote. With it, the search would stop at every quote in the file.
static MARKER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\[memory\]"|\[OutOfMemory\]"|user_annotation"|totalGlobalMem"|distributedInfo""#)
        .expect("the pattern is valid")
});

#[derive(Deserialize)]
struct MemoryEvent {
    ts: f64,
    args: Arguments,
}

/// The oldest traces have no totals.
#[derive(Deserialize)]
struct Arguments {
    #[serde(rename = "Device Type")]
    device_type: i64,
    #[serde(rename = "Device Id")]
    device: i64,
    #[serde(rename = "Bytes")]
    bytes: i64,
    #[serde(rename = "Total Allocated")]
    allocated: Option<u64>,
    #[serde(rename = "Total Reserved")]
    reserved: Option<u64>,
}

#[derive(Deserialize)]
struct RangeEvent<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    ts: f64,
    dur: f64,
}

#[derive(Deserialize)]
struct Properties {
    id: u32,
    #[serde(rename = "totalGlobalMem")]
    capacity: u64,
}

#[derive(Deserialize)]
struct Distributed {
    rank: u32,
}

pub fn scan(mut source: impl Read) -> Result<Trace> {
    let (mut trace, mut window) = (Trace::default(), Vec::with_capacity(CHUNK + 2 * REACH));
    // The bytes of the file that came before the window, and those of the window that have been searched.
    let (mut dropped, mut searched) = (0, 0);
    let mut opening = None;
    loop {
        let is_last = source.by_ref().take(CHUNK as u64).read_to_end(&mut window)? < CHUNK;
        opening = opening.or(window.trim_ascii_start().first().copied());
        let end = if is_last { window.len() } else { window.len() - REACH };
        while let Some(marker) = MARKER.find_at(&window, searched).filter(|marker| marker.start() < end) {
            trace.take(&window, marker).map_err(|problem| Error::DamagedTrace {
                problem,
                offset: dropped + marker.start() as u64,
            })?;
            searched = marker.end();
        }
        if is_last {
            break;
        }
        window.drain(..end - REACH);
        dropped += (end - REACH) as u64;
        searched = REACH;
    }
    if is_closed(opening, &window, dropped == 0) {
        Ok(trace)
    } else {
        Err(Error::TruncatedTrace(dropped + window.len() as u64))
    }
}

impl Trace {
    fn take(&mut self, window: &[u8], marker: regex::bytes::Match) -> std::result::Result<(), &'static str> {
        // It may be the end of another string, such as "gpu_user_annotation".
        if !window[..marker.start()].ends_with(b"\"") {
            return Ok(());
        }
        let near = &window[..window.len().min(marker.start() + REACH)];
        let object = || object_start(near, marker.start()).map_or(&[][..], |start| &near[start..]);
        match marker.as_bytes() {
            b"user_annotation\"" => match parse(object()) {
                Ok(range) => self.add_range(&range),
                Err(_) => self.unread_ranges += 1,
            },
            b"totalGlobalMem\"" => {
                if let Ok(Properties { id, capacity }) = parse(object())
                    && (id as usize) < MAX_DEVICES
                {
                    self.capacities.insert(id, capacity);
                }
            }
            b"distributedInfo\"" => {
                let value = window[marker.end()..].trim_ascii_start().strip_prefix(b":").unwrap_or_default();
                self.rank = self.rank.or_else(|| parse(value).ok().map(|job: Distributed| job.rank));
            }
            name => match parse(object()) {
                Ok(event) => self.add_memory(&event, name == b"[OutOfMemory]\"")?,
                // The end of the file is judged afterwards.
                Err(error) if error.is_eof() && near.len() == window.len() && !object().is_empty() => {}
                Err(_) => return Err("a memory event that cannot be read"),
            },
        }
        Ok(())
    }

    fn add_memory(&mut self, event: &MemoryEvent, has_failed: bool) -> std::result::Result<(), &'static str> {
        let Arguments { device_type, device, bytes, allocated, reserved } = event.args;
        if device_type == CPU {
            self.has_host_events = true;
            return Ok(());
        }
        if device >= MAX_DEVICES as i64 {
            return Err("too many devices");
        }
        let device = device.max(0) as u32;
        if has_failed {
            let [requested, allocated, reserved] =
                [Some(bytes.unsigned_abs()), allocated, reserved].map(|it| it.map(Bytes));
            self.failures.push(Oom {
                device: Some(device),
                requested,
                allocated,
                reserved,
                ..Oom::default()
            });
            return Ok(());
        }
        if bytes.unsigned_abs().max(allocated.max(reserved).unwrap_or(0)) >= MAX_SIZE {
            return Err("an absurd size");
        }
        let record = self.devices.entry(device).or_default();
        // A total that is less than the block just allocated is no total.
        record.lacks_allocated |= allocated.is_none_or(|total| (total as i64) < bytes);
        record.lacks_reserved |= reserved.is_none() || reserved < allocated;
        let (allocated, reserved) = (allocated.unwrap_or(0), reserved.unwrap_or(0));
        record.changes.push(Change { time: event.ts, bytes, allocated, reserved });
        Ok(())
    }

    fn add_range(&mut self, event: &RangeEvent) {
        // Each step of the profiler's schedule has its number in its name.
        let name = if event.name.starts_with("ProfilerStep#") { super::STEP } else { &event.name };
        if !self.ranges.contains_key(name) && self.ranges.len() < MAX_NAMES {
            self.ranges.insert(name.into(), Vec::new());
        }
        if let Some(ranges) = self.ranges.get_mut(name) {
            ranges.push(Range { start: event.ts, end: event.ts + event.dur });
        }
    }
}

/// The value that some text begins with.
fn parse<'a, T: Deserialize<'a>>(text: &'a [u8]) -> serde_json::Result<T> {
    T::deserialize(&mut serde_json::Deserializer::from_slice(text))
}

/// The offset of the brace that opens the innermost object around `inside`.
fn object_start(text: &[u8], inside: usize) -> Option<usize> {
    let mut depth = 0u32;
    for offset in (inside.saturating_sub(REACH)..inside).rev() {
        match text[offset] {
            b'}' => depth += 1,
            b'{' if depth == 0 => return Some(offset),
            b'{' => depth -= 1,
            _ => {}
        }
    }
    None
}

/// Whether the end of a file closes the file itself, and not just one of its events.
fn is_closed(opening: Option<u8>, tail: &[u8], is_whole_file: bool) -> bool {
    let tail = tail.trim_ascii();
    match (opening, tail) {
        (Some(b'['), [before @ .., b']']) => before.trim_ascii_end().ends_with(b"}"),
        (Some(b'{'), [before @ .., b'}']) => object_start(tail, before.len()).is_none_or(|start| {
            (is_whole_file && start == 0) || parse::<IgnoredAny>(&tail[start..]).is_err()
        }),
        _ => false,
    }
}
