//! The report for a person: the answer first, and then the reasons.

pub mod headline;
mod memory;
pub mod notes;
mod sweep;

use console::Style;
use vramscope_report::Report;

/// Text is bold and coloured only if `colour` is set.
pub fn terminal(report: &Report, colour: bool) -> String {
    let style = Style::new().force_styling(colour).bold();
    let mut sections = vec![headline::headline(report, &style), headline::subject(report)];
    match &report.runs[..] {
        [run] if report.method.is_none() => sections.extend(memory::sections(run)),
        _ => sections.extend(sweep::sections(report)),
    }
    sections.extend([notes::caveats(report), notes::assumptions(report), notes::setup(report)]);
    sections.retain(|section| !section.is_empty());
    sections.join("\n\n") + "\n"
}
