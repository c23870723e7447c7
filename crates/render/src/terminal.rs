//! The report for a person: the answer first, and then the reasons.

use console::Style;
use itertools::Itertools;
use vramscope_report::Report;

use crate::{
    blocks::{self, Block},
    grid,
    headline::{self, Tone},
    notes, subject,
    table::Table,
    text::{bar, columns, paragraph, plain},
};

/// A sweep whose figures would make a table wider than this goes into several tables.
const WIDTH: usize = 120;

/// Text is bold and coloured only if `colour` is set.
pub fn terminal(report: &Report, colour: bool) -> String {
    let bold = Style::new().force_styling(colour).bold();
    let answer = |(tone, text): &(Tone, String)| {
        let style = match tone {
            Tone::Good => bold.clone().green(),
            Tone::Doubtful => bold.clone().yellow(),
            Tone::Bad => bold.clone().red(),
            Tone::Plain => bold.clone(),
        };
        style.apply_to(paragraph("", &plain(text))).to_string()
    };
    let mut sections = vec![
        headline::answers(report).iter().map(answer).join("\n"),
        subject::lines(report).iter().map(|line| format!("  {}", plain(line))).join("\n"),
    ];
    if blocks::is_sweep(report) {
        sections.extend(sweep(report));
    }
    sections.extend(blocks::body(report).iter().map(|block| match block {
        Block::Heading(text) => bold.apply_to(plain(text)).to_string(),
        Block::Paragraph(text) => paragraph("", &plain(text)),
        Block::Code { title, text } => {
            titled(&plain(title), text.lines().map(|line| format!("  {}", plain(line))).join("\n"))
        }
        Block::Table(content) => table(content),
    }));
    let caveats = notes::caveats(report).iter().map(|text| paragraph("  - ", &plain(text))).join("\n");
    let assumed = Table::new("Assumed", "ll", &[], notes::assumptions(report));
    sections.extend([titled("Caveats", caveats), table(&assumed)]);
    sections.push(paragraph("", &plain(&notes::setup(report))));
    sections.retain(|section| !section.is_empty());
    sections.join("\n\n") + "\n"
}

fn sweep(report: &Report) -> Vec<String> {
    let (keys, mut groups) = (grid::keys(&report.runs), grid::groups(report));
    let with_keys = |title, columns: &[_]| table(&Table::of_columns(title, &[&keys, columns].concat(), "-"));
    let figures: Vec<_> = groups.iter().flat_map(|(_, columns)| columns.clone()).collect();
    if with_keys("", &figures).lines().all(|line| line.chars().count() <= WIDTH) {
        groups = vec![("", figures)];
    }
    if let Some((_, last)) = groups.last_mut() {
        last.extend(grid::remarks(report));
    }
    let footnote = paragraph("  ", &grid::footnote(report)).trim_end().into();
    groups.iter().map(|(title, columns)| with_keys(title, columns)).chain([footnote]).collect()
}

fn titled(title: &str, body: String) -> String {
    if title.is_empty() || body.is_empty() { body } else { format!("{title}\n{body}") }
}

fn table(Table { title, alignment, head, rows, bars }: &Table) -> String {
    let row = |(index, row): (usize, &Vec<String>)| {
        row.iter().map(|cell| plain(cell)).chain(bars.get(index).map(|share| bar(*share))).collect()
    };
    let head = Some(head.clone()).filter(|head| !head.is_empty());
    titled(title, columns(&format!("{alignment}l"), head.into_iter().chain(rows.iter().enumerate().map(row))))
}
