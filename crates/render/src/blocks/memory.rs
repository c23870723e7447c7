//! Where one run's memory went.

use vramscope_diagnose::advice;
use vramscope_report::{Bytes, Cause, Device, Oom, Run, Site, Source, Verdict};

use super::{Block, capacity, recordings, serving};
use crate::{
    table::{Table, row},
    text::known,
};

const MAX_SITES: usize = 5;
/// A line that holds less of the peak than this is not worth a row.
const LEAST_SHARE: f64 = 0.005;
/// The most rows for the errors in one log.
const MAX_OOMS: usize = 20;

/// `settings` are the allocator's.
pub fn blocks(run: &Run, settings: Option<&str>) -> Vec<Block> {
    let mut blocks = Vec::new();
    // A log may hold the errors of several jobs. A run ended on its last one.
    let first = if run.source == Source::Log { 0 } else { run.ooms.len().saturating_sub(1) };
    let mut causes = Vec::new();
    for oom in run.ooms[first..].iter().filter(|_| run.verdict == Verdict::Oom).take(MAX_OOMS) {
        if !causes.contains(&oom.cause) {
            causes.push(oom.cause);
            blocks.push(Block::Paragraph(advice::failure(oom, run, settings)));
        }
    }
    // Fragmentation is beside the point once something else is known to have filled the card.
    let has_other_cause = !causes.is_empty() && !causes.contains(&Cause::Fragmentation);
    for device in &run.devices {
        blocks.extend(advice::leaks(device).into_iter().map(Block::Paragraph));
        if !has_other_cause {
            blocks.extend(advice::fragmentation(device, settings).map(Block::Paragraph));
        }
    }
    blocks.extend(advice::waste(run, settings).map(Block::Paragraph));
    blocks.extend(recordings::advice(run));
    blocks.extend(serving::within_program(run));

    let mut tables = vec![errors(run), every_device(run)];
    if let Some(device) = run.main_device() {
        let title = match run.devices.len() {
            _ if run.boundless.is_some() => "On a card with no limit".into(),
            ..=1 => String::new(),
            _ => format!("The fullest: rank {}, card {}", device.rank, device.card()),
        };
        tables.extend([totals(&title, device), capacity::card(device, run), split(device), sites(device)]);
        tables.extend(device.snapshot.iter().flat_map(recordings::snapshot));
        tables.extend(device.statistics.map(recordings::counters));
    }
    tables.push(phases(run));
    tables.extend(run.host.as_ref().and_then(capacity::host));
    blocks.extend(tables.into_iter().map(Block::Table));
    let host = run.peak_resident().map(|peak| format!("On the host, the process held up to {peak}."));
    blocks.extend(host.map(Block::Paragraph));
    blocks
}

fn errors(run: &Run) -> Table {
    let row = |oom: &Oom| {
        let sizes = [oom.requested, oom.allocated, oom.cached(), oom.free, oom.capacity].map(known);
        [&[oom.rank, oom.device].map(known)[..], &sizes, &[advice::cause_in_words(oom).into()]].concat()
    };
    let has_figures = run.ooms.len() > 1 || run.ooms.iter().any(|oom| oom.allocated.is_some());
    let shown = run.ooms.iter().filter(|_| run.source == Source::Log && has_figures).take(MAX_OOMS);
    let head = ["rank", "card", "requested", "allocated", "cached", "free", "capacity", "cause"];
    let title = match run.ooms.len() {
        ..=MAX_OOMS => String::new(),
        count => format!("The first {MAX_OOMS} of {count} errors"),
    };
    Table::new(&title, "rrrrrrrl", &head, shown.map(row))
}

fn every_device(run: &Run) -> Table {
    let row = |device: &Device| row![device.rank, device.card(), device.peak(), known(device.peak_reserved)];
    let rows = run.devices.iter().filter(|_| run.devices.len() > 1).map(row);
    Table::new("", "rrrr", &["rank", "card", "peak allocated", "peak reserved"], rows)
}

fn totals(title: &str, device: &Device) -> Table {
    let found = device.snapshot.as_ref();
    let earlier = found.and_then(|found| found.from_before_recording).filter(|size| *size > Bytes::ZERO);
    let rows = [
        ("after loading", device.load_allocated, ""),
        ("peak allocated", device.peak_allocated, ""),
        ("  in the first step", device.first_step_peak, ""),
        ("  in the last step", device.last_step_peak, ""),
        ("peak requested", found.and_then(|found| found.peak_requested), "a little under the allocated peak"),
        ("peak reserved", device.peak_reserved, ""),
        ("before the trace", earlier, "already live, and counted in the peak while it stayed so"),
        ("whole process", device.peak_process, "sampled from the driver"),
    ];
    Table::of_figures(title, rows)
}

fn split(device: &Device) -> Table {
    let mut parts = device.parts();
    parts.retain(|(_, size)| *size > Bytes::ZERO);
    let rows = parts.iter().map(|(category, size)| row![category.name(), size]);
    let bars = parts.iter().map(|(_, size)| size.share_of(device.peak())).collect();
    Table { bars, ..Table::new("At the peak", "lr", &[], rows) }
}

fn sites(device: &Device) -> Table {
    let matters = |site: &&Site| site.bytes.share_of(device.peak()) >= LEAST_SHARE;
    let mut rows = Vec::new();
    for site in device.top_sites.iter().filter(matters).take(MAX_SITES) {
        rows.push(row![site.bytes, site.place()]);
        let within = site.within.iter().filter(matters);
        rows.extend(within.map(|inner| row!["", format!("  {} in {}", inner.bytes, inner.place())]));
    }
    Table::new("The lines that hold the most", "rl", &[], rows)
}

fn phases(run: &Run) -> Table {
    let rows =
        run.phases.iter().map(|each| row![each.name, each.calls, each.peak_allocated, each.peak_reserved]);
    Table::new("", "lrrr", &["phase", "calls", "peak allocated", "peak reserved"], rows)
}
