//! What changed between two sets of runs.

use vramscope_report::{Bytes, Change, Comparison, Pair};

use super::Block;
use crate::{
    table::{Table, row},
    text::{duration, growth, known},
};

const HEAD: [&str; 4] = ["", "before", "after", "change"];

pub fn blocks(comparison: &Comparison) -> Vec<Block> {
    let mut blocks = Vec::new();
    for pair in &comparison.pairs {
        blocks.extend(Some(pair.name.clone()).filter(|name| !name.is_empty()).map(Block::Heading));
        let sizes =
            |title, changes: &[Change<Bytes>]| Table::new(title, "lrrr", &HEAD, changes.iter().map(size));
        let tables = [
            totals(pair),
            sizes("At the peak", &pair.categories),
            sizes("The lines that changed at the peak", &pair.sites),
            sizes("The lines that changed at the end", &pair.end_sites),
        ];
        blocks.extend(tables.map(Block::Table));
    }
    blocks.extend(comparison.unmatched.iter().map(|run| Block::Paragraph(format!("Not compared: {run}."))));
    blocks
}

fn totals(Pair { verdicts: [before, after], totals, times, .. }: &Pair) -> Table {
    let verdict = (before != after).then(|| row!["verdict", before.name(), after.name()]);
    let time = |Change { name, before, after }: &Change<f64>| {
        let change =
            before.zip(*after).map(|(before, after)| format!("{:+.1}%", 100.0 * (after / before - 1.0)));
        vec![name.clone(), known(before.map(duration)), known(after.map(duration)), known(change)]
    };
    let rows = verdict.into_iter().chain(times.iter().map(time)).chain(totals.iter().map(size));
    Table::new("", "lrrr", &HEAD, rows)
}

fn size(change: &Change<Bytes>) -> Vec<String> {
    vec![change.name.clone(), known(change.before), known(change.after), known(change.growth().map(growth))]
}
