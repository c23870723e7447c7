//! Brings the snapshots that a program's processes saved out of the scratch folder.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use vramscope_report::Oom;

/// Copies the largest snapshot of each rank. Rank 0's goes to `target`, and the others' beside it, with the
/// rank in their names. Returns where they are.
pub fn collect(folder: &Path, target: &Path) -> io::Result<Vec<PathBuf>> {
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
    let mut targets = Vec::new();
    for (place, (rank, (_, saved))) in by_rank.iter().enumerate() {
        let target =
            if place == 0 { target.into() } else { target.with_extension(format!("rank{rank}.{extension}")) };
        fs::copy(saved, &target)?;
        targets.push(target);
    }
    Ok(targets)
}

/// Adds a key to a snapshot with what the run found out about its failures, so that `explain` says the same.
/// A trace alone knows neither the size of the card nor what the rest of the work would have needed.
pub fn add_causes(snapshot: &Path, ooms: &[Oom]) -> io::Result<()> {
    // The pickle's last byte, STOP, becomes MARK. Then come two BINUNICODEs, SETITEMS and STOP.
    let text = |text: &[u8]| [b"X", &(text.len() as u32).to_le_bytes()[..], text].concat();
    let ending =
        [b"(".into(), text(b"vramscope_ooms"), text(&serde_json::to_vec(ooms)?), b"u.".into()].concat();
    match fs::metadata(snapshot)?.len().checked_sub(1).filter(|_| !ooms.is_empty()) {
        Some(last) => fs::File::options().write(true).open(snapshot)?.write_all_at(&ending, last),
        None => Ok(()),
    }
}
