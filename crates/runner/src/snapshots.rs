//! Brings the snapshots that a program's processes saved out of the stage.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

/// Copies the largest snapshot of each rank. Rank 0's goes to `target`, and the others' beside it, with the
/// rank in their names. Returns how many there were.
pub fn collect(folder: &Path, target: &Path) -> io::Result<usize> {
    let mut by_rank = BTreeMap::<u32, (u64, PathBuf)>::new();
    for entry in fs::read_dir(folder)? {
        let (entry, rank_of) =
            (entry?, |name: &str| name.strip_suffix(".pickle")?.split('.').next()?.parse().ok());
        if let Some(rank) = entry.file_name().to_str().and_then(rank_of) {
            let found = (entry.metadata()?.len(), entry.path());
            by_rank.entry(rank).and_modify(|best| *best = found.clone().max(best.clone())).or_insert(found);
        }
    }
    let extension = target.extension().unwrap_or("pickle".as_ref()).display();
    for (place, (rank, (_, saved))) in by_rank.iter().enumerate() {
        let target =
            if place == 0 { target.into() } else { target.with_extension(format!("rank{rank}.{extension}")) };
        fs::copy(saved, target)?;
    }
    Ok(by_rank.len())
}
