//! The files that `explain` and `diff` read.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use anyhow::Result;
use vramscope_report::{Caveat, CaveatKind, Report, Run};
use vramscope_snapshot::{Content, Error, Snapshot};

use crate::status::bad_input;

/// Reads files and folders into one report. `each_snapshot` may add runs after a snapshot's own.
pub fn read(
    paths: &[PathBuf],
    mut each_snapshot: impl FnMut(&Snapshot, &str, &mut Report) -> Result<()>,
) -> Result<Report> {
    let (mut report, mut skipped, mut saved) = (Report::new(), Vec::new(), Vec::new());
    for given in paths {
        let runs_before = report.runs.len();
        for path in files(given)? {
            let name =
                if path == Path::new("-") { "standard input".into() } else { path.display().to_string() };
            let file = Some(name.clone());
            match open(&path) {
                Ok(Content::Snapshot(snapshot)) => {
                    report.allocator_settings =
                        report.allocator_settings.or(snapshot.allocator_settings.clone());
                    report.runs.push(with_rank(Run { file, ..snapshot.analyse() }, &path));
                    each_snapshot(&snapshot, &name, &mut report)?;
                }
                Ok(Content::Run(run)) => report.runs.push(with_rank(Run { file, ..*run }, &path)),
                Ok(Content::Report(earlier)) => {
                    let named = |run: &Run| Run { file: run.file.clone().or(file.clone()), ..run.clone() };
                    report.runs.extend(earlier.runs.iter().map(named));
                    saved.push(*earlier);
                }
                // A folder of ranks often has other things in it. A damaged snapshot is still an error.
                Err(error) if error.is_of_another_kind() && path != *given => skipped.push(name),
                Err(Error::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                    return Err(bad_input(format!("there is no file {name}. Check the spelling")));
                }
                Err(error) => return Err(bad_input(format!("{name} {error}"))),
            }
        }
        if given.is_dir() && report.runs.len() == runs_before {
            return Err(bad_input(format!(
                "{} holds no snapshot, out-of-memory log or saved report",
                given.display()
            )));
        }
    }
    // One saved report opens whole, with its model, its card and its versions.
    if saved.len() == 1 && saved[0].runs.len() == report.runs.len() {
        report = saved.remove(0);
    }
    if let Some(run) = report.runs.first_mut().filter(|_| !skipped.is_empty()) {
        let more = if skipped.len() > 1 { format!(" and {} more", skipped.len() - 1) } else { String::new() };
        let message = format!("Skipped, as no snapshot, out-of-memory log or report: {}{more}.", skipped[0]);
        run.caveats.push(Caveat::new(CaveatKind::Unmeasured, message));
    }
    Ok(report)
}

/// Takes a run's rank from its path, unless the file itself has the figures of several ranks.
fn with_rank(mut run: Run, path: &Path) -> Run {
    if run.devices.iter().all(|device| device.rank == 0) {
        run.devices.iter_mut().for_each(|device| device.rank = rank(path).unwrap_or(0));
    }
    run
}

fn open(path: &Path) -> Result<Content, Error> {
    match path == Path::new("-") {
        true => vramscope_snapshot::read(io::stdin()),
        false => vramscope_snapshot::read(File::open(path)?),
    }
}

/// The path itself; or the files in a folder, and in its subfolders that are named for a rank.
fn files(path: &Path) -> Result<Vec<PathBuf>> {
    let list = |folder: &Path| -> io::Result<Vec<PathBuf>> {
        let mut paths =
            fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
        Ok(paths)
    };
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut found =
        list(path).map_err(|error| bad_input(format!("cannot list {}: {}", path.display(), error.kind())))?;
    for folder in found.clone().iter().filter(|inner| inner.is_dir() && rank(inner).is_some()) {
        found.extend(list(folder)?);
    }
    found.retain(|path| path.is_file());
    found.sort_by_key(|path| (rank(path), path.clone()));
    Ok(found)
}

/// The number after the last `rank` in a path, as in `rank3.pickle` or `rank_3/memory.pickle`.
fn rank(path: &Path) -> Option<u32> {
    let path = path.to_string_lossy().to_lowercase();
    let digits = path.rsplit_once("rank")?.1.trim_start_matches(['_', '-', '=']);
    digits[..digits.find(|c: char| !c.is_ascii_digit()).unwrap_or(digits.len())].parse().ok()
}
