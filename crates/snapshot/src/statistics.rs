//! The allocator's own counters: the table of `memory_summary()`, and the dict of `memory_stats()`.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::bytes::{Captures, Regex};
use serde_json::Value;
use vramscope_diagnose::fragmentation;
use vramscope_report::{Bytes, Device, Run, Source, Verdict};

use crate::{MAX_DEVICES, MAX_SIZE};

/// The most pairs of a rank and a device that are kept.
const MAX_READINGS: usize = 4096;

/// The keys of `memory_stats()` that are read.
const KEYS: [&str; 7] = [
    "allocated_bytes.all.current",
    "allocated_bytes.all.peak",
    "reserved_bytes.all.current",
    "reserved_bytes.all.peak",
    "inactive_split_bytes.all.current",
    "num_ooms",
    "num_alloc_retries",
];

/// A summary's title, a counter or a row of it, or an item of a printed `memory_stats()`.
static FIGURE: LazyLock<Regex> = LazyLock::new(|| {
    // A pasted table may have lost its rules or its padding.
    let pattern = r#"(?x-u)
        memory\ summary,\ device\ ID <gap> (?<device>[0-9]{1,3})
      | (?<counter>CUDA\ OOMs|cudaMalloc\ retries): <gap> (?<count>[0-9]+)
      | (?<row>Allocated|GPU\ reserved|Non-releasable)\ memory
        <gap> (?<current>[0-9]+) <gap> (?<current_unit>[KMGT]?)i?B <gap> (?<peak>[0-9]+) <gap> (?<peak_unit>[KMGT]?)i?B
      | (?<key><keys>) \\?["'][:,]\ ?"? (?<value>[0-9]+) (?:\.0)? [,)}"\s]"#;
    regex(&pattern.replace("<gap>", "[^0-9A-Za-z.,-]*").replace("<keys>", &KEYS.map(regex::escape).join("|")))
});
static RANK: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?i-u)\b(?:rank|default)[ _=:]?([0-9]+)|^\s*([0-9]+):\s"));

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// Each rank's figures for each device. If there are several sets, it has the highest peaks and the last totals.
#[derive(Default)]
pub struct Readings {
    devices: BTreeMap<(u32, u32), Device>,
    /// The device of each rank's latest summary.
    current_devices: BTreeMap<u32, u32>,
    /// The rank of the latest summary.
    current_rank: u32,
}

impl Readings {
    /// Reads `memory_stats()`, flat or nested, or a dict of them by device.
    pub fn of_json(json: &Value) -> Self {
        let mut readings = Self::default();
        let by_device = json.as_object().into_iter().flatten().filter_map(|(name, stats)| {
            let device: u32 = name.trim_start_matches("cuda:").parse().ok()?;
            ((device as usize) < MAX_DEVICES).then_some((device, stats))
        });
        for (device, stats) in by_device.chain([(0, json)]) {
            for key in KEYS {
                let nested = || key.split('.').try_fold(stats, |inner, part| inner.get(part));
                // A tracker of experiments saves every number as a float.
                let value = stats.get(key).or_else(nested).and_then(Value::as_f64);
                if let Some(value) = value.filter(|value| *value >= 0.0) {
                    readings.set(0, device, key, value as u64);
                }
            }
        }
        readings
    }

    /// The devices that have an allocated peak.
    pub fn into_devices(self) -> Vec<Device> {
        let judge = |mut device: Device| {
            let (allocated, reserved) = (device.peak_allocated?, device.peak_reserved.unwrap_or_default());
            device.statistics.as_mut()?.is_fragmented = fragmentation::is_serious(allocated, reserved);
            Some(device)
        };
        self.devices.into_values().filter_map(judge).collect()
    }

    /// `None` if nothing was found.
    pub fn into_run(self) -> Option<Run> {
        let devices = self.into_devices();
        let ran_out =
            devices.iter().any(|device| device.statistics.is_some_and(|found| found.ooms > Some(0)));
        let verdict = if ran_out { Verdict::Oom } else { Verdict::Unknown };
        (!devices.is_empty()).then(|| Run { source: Source::Statistics, verdict, devices, ..Run::default() })
    }

    /// `key` is a figure's name in `memory_stats()`, or in a summary.
    fn set(&mut self, rank: u32, index: u32, key: &str, value: u64) {
        let is_full = self.devices.len() >= MAX_READINGS && !self.devices.contains_key(&(rank, index));
        if is_full || value >= MAX_SIZE {
            return;
        }
        let Device { peak_allocated: allocated, peak_reserved: reserved, statistics, .. } =
            self.devices.entry((rank, index)).or_insert_with(|| Device { rank, index, ..Device::default() });
        let (found, bytes) = (statistics.get_or_insert_default(), Some(Bytes(value)));
        match key {
            "allocated_bytes.all.current" | "Allocated current" => found.allocated = bytes,
            "allocated_bytes.all.peak" | "Allocated peak" => *allocated = bytes.max(*allocated),
            "reserved_bytes.all.current" | "GPU reserved current" => found.reserved = bytes,
            "reserved_bytes.all.peak" | "GPU reserved peak" => *reserved = bytes.max(*reserved),
            "inactive_split_bytes.all.current" | "Non-releasable current" => found.non_releasable = bytes,
            "num_ooms" | "CUDA OOMs" => found.ooms = found.ooms.max(Some(value)),
            "num_alloc_retries" | "cudaMalloc retries" => found.retries = found.retries.max(Some(value)),
            _ => {}
        }
    }

    /// Takes the figures in a line of text. `previous` is the line before it.
    pub fn add_line(&mut self, line: &[u8], previous: &[u8]) {
        if !FIGURE.is_match(line) {
            return;
        }
        let named = rank_in(line);
        for figure in FIGURE.captures_iter(line) {
            if let Some(device) = number(&figure, "device") {
                // A logger puts its prefix on the table's top rule alone.
                let above = || rank_in(previous).filter(|_| previous.trim_ascii_end().ends_with(b"=|"));
                self.current_rank = named.or_else(above).unwrap_or(0);
                if self.current_devices.len() < MAX_READINGS {
                    self.current_devices.insert(self.current_rank, device as u32);
                }
            }
            let rank = named.unwrap_or(self.current_rank);
            let device = self.current_devices.get(&rank).copied().unwrap_or(0);
            for (key, value) in items(&figure) {
                self.set(rank, device, &key, value);
            }
        }
    }
}

/// The figures in a match of [`FIGURE`], each with its name.
fn items(figure: &Captures) -> Vec<(String, u64)> {
    let Some(row) = text(figure, "row") else {
        let name = text(figure, "counter").or(text(figure, "key")).map(String::from);
        return Vec::from_iter(name.zip(number(figure, "count").or(number(figure, "value"))));
    };
    // Older versions of torch write KB and MB, and mean KiB and MiB. So does `Bytes`, without the B.
    let size = |column| {
        let size = [text(figure, column)?, text(figure, &format!("{column}_unit"))?].concat();
        Some((format!("{row} {column}"), size.parse::<Bytes>().ok()?.0))
    };
    ["current", "peak"].into_iter().filter_map(size).collect()
}

fn text<'a>(figure: &Captures<'a>, group: &str) -> Option<&'a str> {
    str::from_utf8(figure.name(group)?.as_bytes()).ok()
}

fn number(figure: &Captures, group: &str) -> Option<u64> {
    text(figure, group)?.parse().ok()
}

fn rank_in(line: &[u8]) -> Option<u32> {
    let (_, [rank]) = RANK.captures(line)?.extract();
    str::from_utf8(rank).ok()?.parse().ok()
}
