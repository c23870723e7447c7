//! The report as one table, to paste into a pull request.

use console::Style;
use vramscope_report::Report;

use crate::{
    grid::{self, Column},
    terminal::{headline, notes},
    text::plain,
};

/// Keeps text from being read as markup.
fn escape(text: &str) -> String {
    let joined = text.lines().map(str::trim).collect::<Vec<_>>().join(" ");
    let escaped = |c: char| ["\\".repeat(usize::from("\\`*_[]<>|&~#$".contains(c))), c.into()].concat();
    plain(&joined).chars().map(escaped).collect()
}

pub fn markdown(report: &Report) -> String {
    let mut columns = grid::keys(report);
    columns.extend(grid::groups(report).into_iter().flat_map(|group| group.columns));
    let mut rule = vec!["--:".to_owned(); columns.len()];
    let remarks: Vec<_> = report.runs.iter().map(grid::remark).collect();
    if remarks.iter().any(Option::is_some) {
        columns.push(Column { head: String::new(), cells: remarks });
        rule.push("---".into());
    }
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let row = |index: usize| columns.iter().map(|column| escape(column.cells[index].as_deref().unwrap_or(""))).collect();
    let head = columns.iter().map(|column| column.head.clone()).collect();
    let table: Vec<_> = [head, rule].into_iter().chain((0..report.runs.len()).map(row)).map(line).collect();

    let caveats: Vec<_> = notes::caveat_lines(report).iter().map(|text| format!("- {}", escape(text))).collect();
    let mut sections = vec![
        format!("**{}**", escape(&headline::headline(report, &Style::new().force_styling(false)))),
        headline::subject(report).lines().map(escape).collect::<Vec<_>>().join("; "),
        table.join("\n"),
        grid::footnote(report),
        caveats.join("\n"),
        escape(&notes::setup(report)),
    ];
    sections.retain(|section| !section.is_empty());
    sections.join("\n\n") + "\n"
}
