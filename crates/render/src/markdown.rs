//! The report as Markdown, to paste into a pull request.

use vramscope_report::Report;

use crate::{
    blocks::{self, Block},
    grid, headline, notes, subject,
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

fn table(head: &[String], alignment: &str, rows: &[Vec<String>]) -> String {
    let line = |cells: &[String]| {
        format!("| {} |", cells.iter().map(|cell| escape(cell)).collect::<Vec<_>>().join(" | "))
    };
    let rule: Vec<String> =
        alignment.chars().map(|side| if side == 'r' { "--:" } else { "---" }.into()).collect();
    let blank = vec![String::new(); rule.len()];
    let head = if head.is_empty() { &blank } else { head };
    [head, &rule].into_iter().chain(rows.iter().map(Vec::as_slice)).map(line).collect::<Vec<_>>().join("\n")
}

pub fn markdown(report: &Report) -> String {
    let mut sections: Vec<_> =
        headline::answers(report).iter().map(|(_, text)| format!("**{}**", escape(text))).collect();
    sections.push(escape(&subject::lines(report).join("; ")));
    if blocks::is_sweep(report) {
        let (head, alignment, rows) = grid::whole(report);
        sections.extend([table(&head, &alignment, &rows), grid::footnote(report)]);
    }
    for block in blocks::body(report) {
        match block {
            Block::Heading(text) => sections.push(format!("### {}", escape(&text))),
            Block::Paragraph(text) => sections.push(escape(&text)),
            Block::Table(content) => {
                sections.extend([
                    escape(&content.title),
                    table(&content.head, &content.alignment, &content.rows),
                ]);
            }
        }
    }
    let caveats: Vec<_> = notes::caveats(report).iter().map(|text| format!("- {}", escape(text))).collect();
    sections.extend([caveats.join("\n"), escape(&notes::setup(report))]);
    sections.retain(|section| !section.is_empty());
    sections.join("\n\n") + "\n"
}
