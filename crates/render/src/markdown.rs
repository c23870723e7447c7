//! The report as Markdown, to paste into a pull request.

use itertools::Itertools;
use vramscope_report::Report;

use crate::{
    blocks::{self, Block},
    grid, headline, notes, subject,
    table::Table,
    text::plain,
};

/// Keeps text from being read as markup.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in plain(text.trim()).chars() {
        if "\\`*_[]<>|&~#$".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

/// Its title, and then its rows.
fn table(Table { title, alignment, head, rows, .. }: &Table) -> [String; 2] {
    let line = |cells: &Vec<String>| format!("| {} |", cells.iter().map(|cell| escape(cell)).join(" | "));
    let rule: Vec<String> =
        alignment.chars().map(|side| if side == 'r' { "--:" } else { "---" }.into()).collect();
    let blank = vec![String::new(); rule.len()];
    let head = if head.is_empty() { &blank } else { head };
    [escape(title), [head, &rule].into_iter().chain(rows).map(line).join("\n")]
}

pub fn markdown(report: &Report) -> String {
    let mut sections: Vec<_> =
        headline::answers(report).iter().map(|(_, text)| format!("**{}**", escape(text))).collect();
    sections.push(escape(&subject::lines(report).join("; ")));
    if blocks::is_sweep(report) {
        sections.extend(table(&grid::whole(report)));
        sections.push(grid::footnote(report));
    }
    for block in blocks::body(report) {
        match block {
            Block::Heading(text) => sections.push(format!("### {}", escape(&text))),
            Block::Paragraph(text) => sections.push(escape(&text)),
            Block::Code { title, text } => {
                sections.extend([
                    escape(&title),
                    text.lines().map(|line| format!("    {}", plain(line))).join("\n"),
                ]);
            }
            Block::Table(content) => sections.extend(table(&content)),
        }
    }
    let caveats = notes::caveats(report).iter().map(|text| format!("- {}", escape(text))).join("\n");
    sections.extend([caveats, escape(&notes::setup(report))]);
    sections.retain(|section| !section.is_empty());
    sections.join("\n\n") + "\n"
}
