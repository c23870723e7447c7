//! The small print: caveats, defaults and versions.

use vramscope_report::{Guard, Report, Source};

use crate::text::{columns, paragraph, plain};

/// The most places that are named for one caveat. The JSON has them all.
const PLACES: usize = 4;

pub fn caveats(report: &Report) -> String {
    let items: String = caveat_lines(report).iter().map(|text| format!("\n{}", paragraph("  - ", text))).collect();
    if items.is_empty() { items } else { format!("Caveats{items}") }
}

/// Each message once, with the lines or the cells that it is about.
pub fn caveat_lines(report: &Report) -> Vec<String> {
    let mut all: Vec<_> = report.runs.iter().flat_map(|run| run.caveats.iter().map(move |c| (run, c))).collect();
    all.sort_by_key(|(_, caveat)| caveat.kind);
    let mut groups = Vec::<(&str, Vec<String>)>::new();
    for &(run, caveat) in &all {
        let index = groups.iter().position(|(message, _)| *message == caveat.message).unwrap_or_else(|| {
            groups.push((&caveat.message, Vec::new()));
            groups.len() - 1
        });
        let is_general = report.runs.iter().all(|run| run.caveats.contains(caveat));
        let cell = run.batch.zip(run.length).filter(|_| !is_general).map(|(batch, length)| format!("{batch}×{length}"));
        let place = caveat.file.as_ref().zip(caveat.line).map(|(file, line)| format!("{file}:{line}")).or(cell);
        let places = &mut groups[index].1;
        places.extend(place.filter(|place| !places.contains(place)));
    }
    let line = |(message, places): &(&str, Vec<String>)| match places.len() {
        0 => message.to_string(),
        1..=PLACES => format!("{message} ({})", places.join(", ")),
        many => format!("{message} ({} and {} more)", places[..PLACES].join(", "), many - PLACES),
    };
    groups.iter().map(|group| plain(&line(group))).collect()
}

pub fn assumptions(report: &Report) -> String {
    let rows = report.assumed.iter().map(|assumed| {
        let joint = if assumed.name.starts_with("--") { " " } else { ": " };
        vec![plain(&format!("{}{joint}{}", assumed.name, assumed.value)), plain(&assumed.reason)]
    });
    if report.assumed.is_empty() { String::new() } else { format!("Assumed\n{}", columns("ll", rows)) }
}

pub fn setup(report: &Report) -> String {
    let Some(run) = report.runs.iter().find(|run| !run.devices.is_empty() || run.host.is_some()) else { return String::new() };
    let source = match run.source {
        Source::Virtual => "Counted on the virtual GPU",
        Source::Measured => "Measured on the real device",
    };
    let version = |name| Some(format!("{name} {}", report.versions.get(name)?));
    let mut parts: Vec<_> = ["torch", "transformers", "driver"].into_iter().filter_map(version).collect();
    parts.extend(report.allocator_settings.iter().map(|settings| format!("allocator settings {settings}")));
    let with = if parts.is_empty() { String::new() } else { format!(", with {}", parts.join(", ")) };
    let files = match report.guard {
        Some(Guard::Overlay | Guard::Landlock) if !report.program.is_empty() => {
            " Its writes were thrown away."
        }
        _ => "",
    };
    paragraph("", &plain(&format!("{source}{with}.{files}")))
}
