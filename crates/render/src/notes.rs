//! The notes at the end of a report: caveats, defaults and versions.

use std::collections::BTreeSet;

use itertools::Itertools;
use vramscope_report::{Assumption, Caveat, Guard, Report, Run, Source};

use crate::headline;

/// The most places that are named for one caveat. The JSON has them all.
const MAX_PLACES: usize = 4;

/// Each message once, with the lines or the cells that it is about, unless the headline has said just that.
pub fn caveats(report: &Report) -> Vec<String> {
    // Those of the other plans are in the JSON.
    let runs =
        &report.runs[..if report.search.is_some() { report.runs.len().min(1) } else { report.runs.len() }];
    let all = runs.iter().flat_map(|run| run.caveats.iter().map(move |caveat| (run, caveat)));
    let all = all.sorted_by_key(|(_, caveat)| caveat.kind).collect_vec();
    let place = |(run, caveat): &(&Run, &Caveat)| {
        let line = caveat.file.as_ref().zip(caveat.line).map(|(file, line)| format!("{file}:{line}"));
        let is_in_every_run = runs.iter().all(|run| run.caveats.contains(caveat));
        line.or(short_name(run).filter(|_| !is_in_every_run))
    };
    let with_places = |message: &String| {
        let places = all
            .iter()
            .filter(|(_, caveat)| caveat.message == *message)
            .filter_map(place)
            .unique()
            .collect_vec();
        match places.len() {
            0 => message.clone(),
            1..=MAX_PLACES => format!("{message} ({})", places.join(", ")),
            many => format!("{message} ({} and {} more)", places[..MAX_PLACES].join(", "), many - MAX_PLACES),
        }
    };
    let headline = headline::answers(report);
    let texts = all.iter().map(|(_, caveat)| &caveat.message).unique().map(with_places);
    texts.filter(|text| !headline.iter().any(|(_, said)| said == text)).collect()
}

/// A cell as `8×512`, with its card in front if there are several.
fn short_name(run: &Run) -> Option<String> {
    let card = run.gpu.as_ref().and_then(|gpu| gpu.id.as_ref()).map(|id| format!("{id} "));
    if run.server().is_some() {
        return run.gpu.as_ref()?.id.clone();
    }
    let size = match (run.batch, run.length) {
        (Some(batch), Some(length)) => format!("{batch}×{length}"),
        (Some(batch), None) => format!("batch {batch}"),
        (None, length) => format!("length {}", length?),
    };
    Some(
        run.media.phrases().fold(card.unwrap_or_default() + &size, |name, phrase| format!("{name} {phrase}")),
    )
}

/// Each default, and the reason for it.
pub fn assumptions(report: &Report) -> Vec<Vec<String>> {
    let row = |Assumption { name, value, reason }: &Assumption| {
        vec![format!("{name}{}{value}", if name.starts_with("--") { " " } else { ": " }), reason.clone()]
    };
    report.assumed.iter().map(row).collect()
}

/// Where the figures come from, and which hosts the run contacted.
pub fn setup(report: &Report) -> String {
    if report.diff.is_some() {
        return String::new();
    }
    let hosts =
        |of: fn(&Run) -> &[String]| BTreeSet::from_iter(report.runs.iter().flat_map(of).map(String::as_str));
    let (contacted, sent_to) = (hosts(|run| &run.contacted), hosts(|run| &run.sent_to));
    let others = contacted.difference(&sent_to).join(", ");
    let (source, sent_to) = (source(report), sent_to.iter().join(", "));
    let is_guarded =
        matches!(report.guard, Some(Guard::Overlay | Guard::Landlock)) && !report.program.is_empty();
    let writes = match (is_guarded, sent_to.is_empty()) {
        (true, true) if !source.is_empty() => "Its writes were thrown away.".into(),
        (_, true) => String::new(),
        (true, false) => format!("Your files are unchanged, but what it sent to {sent_to} is real."),
        (false, false) => format!("What it sent to {sent_to} is real."),
    };
    let contacts =
        (!others.is_empty()).then(|| format!("It contacted {others}; --offline cuts the network."));
    [source, writes].into_iter().chain(contacts).filter(|sentence| !sentence.is_empty()).join(" ")
}

fn source(report: &Report) -> String {
    let has_figures = |run: &&Run| !run.devices.is_empty() || run.peak_resident().is_some();
    let source = match report.runs.iter().rfind(has_figures) {
        Some(Run { what_if: Some(_), .. }) => "Replayed on the virtual GPU",
        Some(Run { source: Source::Virtual, .. }) => "Counted on the virtual GPU",
        Some(Run { source: Source::Measured, .. }) => "Measured on the real device",
        Some(Run { source: Source::Snapshot, .. }) if report.allocator_settings.is_some() => {
            "Recorded by PyTorch"
        }
        _ => return String::new(),
    };
    let version = |name| Some(format!("{name} {}", report.versions.get(name)?));
    let mut parts: Vec<_> =
        ["vllm", "torch", "transformers", "diffusers", "driver"].into_iter().filter_map(version).collect();
    parts.extend(report.allocator_settings.iter().map(|settings| format!("allocator settings {settings}")));
    let with = if parts.is_empty() { String::new() } else { format!(", with {}", parts.join(", ")) };
    format!("{source}{with}.")
}
