//! One row for each batch and length.

use vramscope_report::Report;

use crate::{
    grid::{self, Column},
    text::{columns, paragraph, plain},
};

/// Figures that would make a table wider than this go into several tables.
const WIDTH: usize = 120;

pub fn sections(report: &Report) -> Vec<String> {
    let (keys, groups) = (grid::keys(report), grid::groups(report));
    let remarks: Vec<_> = report.runs.iter().map(|run| grid::remark(run).as_deref().map(plain)).collect();
    let all = || keys.iter().chain(groups.iter().flat_map(|group| &group.columns));

    let is_narrow = table(all(), &[]).lines().all(|line| line.chars().count() <= WIDTH);
    let mut sections = if is_narrow {
        vec![table(all(), &remarks)]
    } else {
        let titled = |(index, group): (usize, &grid::Group)| {
            let remarks = if index + 1 == groups.len() { &remarks[..] } else { &[] };
            format!("{}\n{}", group.title, table(keys.iter().chain(&group.columns), remarks))
        };
        groups.iter().enumerate().map(titled).collect()
    };
    sections.push(paragraph("  ", &grid::footnote(report)).trim_end().into());
    sections
}

fn table<'a>(chosen: impl Iterator<Item = &'a Column>, remarks: &[Option<String>]) -> String {
    let chosen: Vec<_> = chosen.collect();
    let head = chosen.iter().map(|column| column.head.clone()).collect();
    let row = |index: usize| {
        let cells = chosen.iter().map(|column| column.cells[index].clone().unwrap_or("-".into()));
        cells.chain(remarks.get(index).cloned().flatten()).collect()
    };
    let count = chosen.first().map_or(0, |column| column.cells.len());
    columns(
        &chosen.iter().map(|column| column.side()).chain(['l']).collect::<String>(),
        [head].into_iter().chain((0..count).map(row)),
    )
}
