//! Where one run's memory went.

use vramscope_report::{Bytes, Cause, Device, Oom, Phase, Run, Site, Verdict};

use crate::text::{bar, columns, paragraph, plain};

const SITES: usize = 5;
/// A line that holds less of the peak than this is not worth a row.
const LEAST_SHARE: f64 = 0.005;

pub fn sections(run: &Run) -> Vec<String> {
    let mut sections = Vec::new();
    if let Some(oom) = run.ooms.last().filter(|_| run.verdict == Verdict::Oom) {
        sections.push(paragraph("", &failure(oom)));
    }
    if run.devices.len() > 1 {
        sections.push(every_device(run));
    }
    if let Some(device) = run.boundless.as_ref().or(run.fullest()) {
        let title = match run.devices.len() {
            _ if run.boundless.is_some() => "On a card with no limit\n".into(),
            ..=1 => String::new(),
            _ => format!("The fullest: rank {}, card {}\n", device.rank, device.index),
        };
        sections.extend([title + &totals(device), split(device), sites(device)]);
    }
    sections.push(phases(run));
    sections.extend(run.host.map(|host| format!("  On the host, the process held up to {}.", host.peak_resident)));
    sections
}

fn failure(oom: &Oom) -> String {
    let size = |size: Option<Bytes>| size.map_or("an unknown amount".into(), |size| size.to_string());
    let place = oom.file.as_ref().zip(oom.line).map(|(file, line)| format!(" at {}:{line}", plain(file)));
    let cause = match oom.cause {
        Cause::Full => "The card was full.".into(),
        Cause::Fragmentation => format!(
            "{} was reserved and unused, in pieces too small for it. Try \
             PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            size(
                oom.reserved
                    .zip(oom.allocated)
                    .map(|(reserved, allocated)| reserved.saturating_sub(allocated))
            )
        ),
        Cause::OtherProcesses => "Much of the card was held outside this process's allocator.".into(),
        Cause::Limit => format!("The process was limited to {} by its memory fraction.", size(oom.limit)),
        Cause::RequestTooLarge => "That one tensor is larger than the card.".into(),
        Cause::Unknown => String::new(),
    };
    let (requested, allocated) = (size(oom.requested), size(oom.allocated));
    format!(
        "It ran out{}, asking for {requested} with {allocated} allocated. {cause}",
        place.unwrap_or_default()
    )
}

fn every_device(run: &Run) -> String {
    let head = ["rank", "card", "peak allocated", "peak reserved"].map(String::from).to_vec();
    let row = |device: &Device| {
        let Device { rank, index, peak_allocated, peak_reserved, .. } = device;
        vec![rank.to_string(), index.to_string(), peak_allocated.to_string(), peak_reserved.to_string()]
    };
    columns("rrrr", [head].into_iter().chain(run.devices.iter().map(row)))
}

fn phases(run: &Run) -> String {
    let head = ["phase", "calls", "peak allocated", "peak reserved"].map(String::from).to_vec();
    let row = |Phase { name, calls, peak_allocated, peak_reserved }: &Phase| {
        vec![plain(name), calls.to_string(), peak_allocated.to_string(), peak_reserved.to_string()]
    };
    match run.phases.is_empty() {
        true => String::new(),
        false => columns("lrrr", [head].into_iter().chain(run.phases.iter().map(row))),
    }
}

fn totals(device: &Device) -> String {
    let rows = [
        ("after loading", device.load_allocated, ""),
        ("peak allocated", Some(device.peak_allocated), ""),
        ("peak reserved", Some(device.peak_reserved), ""),
        ("whole process", device.peak_process, "sampled from the driver"),
        ("CUDA context", device.context, "estimated, and on top of these"),
    ];
    let row = |(name, size, note): (&str, Option<Bytes>, &str)| {
        Some(vec![name.into(), size?.to_string(), note.into()])
    };
    columns("lrl", rows.into_iter().filter_map(row))
}

fn split(device: &Device) -> String {
    let Some(split) = device.at_peak.filter(|_| device.peak_allocated > Bytes::ZERO) else {
        return String::new();
    };
    let named = device.other_includes.unwrap_or_default();
    let parts = [
        ("parameters", split.parameters),
        ("gradients", split.gradients),
        ("optimizer state", split.optimizer),
        ("optimizer temporaries", named.optimizer_temporaries),
        ("activations", split.activations),
        ("KV cache", split.kv_cache.unwrap_or_default()),
        ("cuBLAS workspaces", named.workspaces),
        ("other", split.other.saturating_sub(named.optimizer_temporaries + named.workspaces)),
    ];
    let row = |(name, size): (&str, Bytes)| {
        vec![name.into(), size.to_string(), bar(size.share_of(device.peak_allocated))]
    };
    format!(
        "At the peak\n{}",
        columns("lrl", parts.into_iter().filter(|(_, size)| *size > Bytes::ZERO).map(row))
    )
}

fn sites(device: &Device) -> String {
    let matters = |site: &&Site| site.bytes.share_of(device.peak_allocated) >= LEAST_SHARE;
    let place = |site: &Site| format!("{}:{}", plain(&site.file), site.line);
    let mut rows = Vec::new();
    for site in device.top_sites.iter().filter(matters).take(SITES) {
        rows.push(vec![site.bytes.to_string(), place(site)]);
        let within = site.within.iter().filter(matters);
        rows.extend(
            within.map(|inner| vec![String::new(), format!("  {} in {}", inner.bytes, place(inner))]),
        );
    }
    if rows.is_empty() {
        String::new()
    } else {
        format!("The lines that hold the most\n{}", columns("rl", rows))
    }
}
