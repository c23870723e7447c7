//! The report for a person: the answer first, and then the reasons.

mod sweep;

use console::Style;
use vramscope_report::Report;

use crate::{
    blocks::{self, Block, Table},
    headline::{self, Tone},
    notes, subject,
    text::{bar, columns, paragraph, plain},
};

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
        lines(headline::answers(report).iter().map(answer)),
        lines(subject::lines(report).iter().map(|line| format!("  {}", plain(line)))),
    ];
    if blocks::is_sweep(report) {
        sections.extend(sweep::sections(report));
    }
    sections.extend(blocks::body(report).iter().map(|block| match block {
        Block::Heading(text) => bold.apply_to(plain(text)).to_string(),
        Block::Paragraph(text) => paragraph("", &plain(text)),
        Block::Table(content) => table(content),
    }));
    let caveats = lines(notes::caveats(report).iter().map(|text| paragraph("  - ", &plain(text))));
    let assumed =
        notes::assumptions(report).into_iter().map(|row| row.iter().map(|cell| plain(cell)).collect());
    sections.extend([titled("Caveats", caveats), titled("Assumed", columns("ll", assumed))]);
    sections.push(paragraph("", &plain(&notes::setup(report))));
    sections.retain(|section| !section.is_empty());
    sections.join("\n\n") + "\n"
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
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
