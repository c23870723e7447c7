//! The folder in which a benchmark keeps its table and its JSON.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use vramscope_report::Report;

use crate::{outputs, status::bad_input};

const EXTENSIONS: [&str; 2] = ["txt", "json"];

pub struct Results {
    folder: PathBuf,
    /// Whether earlier results of the same name have been moved aside.
    has_room: bool,
}

impl Results {
    /// Fails now if the results could not be saved later.
    pub fn new(folder: &Path) -> Result<Self> {
        let existing = std::path::absolute(folder)?.ancestors().find(|path| path.exists()).map(PathBuf::from);
        tempfile::tempfile_in(existing.unwrap_or_default()).map_err(|error| {
            let (name, kind) = (folder.display(), error.kind());
            bad_input(format!("cannot save results in {name}: {kind}. Give --results FOLDER, or --no-save"))
        })?;
        Ok(Self { folder: folder.into(), has_room: false })
    }

    /// Saves the report as it stands, and returns the path of its table.
    pub fn save(&mut self, report: &Report) -> Result<PathBuf> {
        let stem = stem(report);
        if !self.has_room {
            self.make_room(&stem).with_context(|| format!("cannot use {}", self.folder.display()))?;
            self.has_room = true;
        }
        let [table, json] = self.paths(&stem);
        outputs::save(&json, &vramscope_render::json(report))?;
        outputs::save(&table, &vramscope_render::terminal(report, false))?;
        Ok(table)
    }

    fn paths(&self, stem: &str) -> [PathBuf; 2] {
        EXTENSIONS.map(|extension| self.folder.join(format!("{stem}.{extension}")))
    }

    /// Gives earlier results of this name the first number that is free.
    fn make_room(&self, stem: &str) -> std::io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut numbered = (1..).map(|number| self.paths(&format!("{stem}.{number}")));
        let free = numbered.find(|paths| paths.iter().all(|path| !path.exists())).unwrap_or_default();
        for (earlier, aside) in self.paths(stem).iter().zip(free).filter(|(earlier, _)| earlier.exists()) {
            fs::rename(earlier, aside)?;
        }
        Ok(())
    }
}

/// `<device name>_<device count>`.
fn stem(report: &Report) -> String {
    let stem = match (&report.gpu, &report.machine) {
        (Some(gpu), _) if gpu.id.is_some() => format!("virtual {}_{}", gpu.name, gpu.count),
        (Some(gpu), _) => format!("{}_{}", gpu.name, gpu.count),
        (None, machine) => format!("{}_1", machine.as_ref().map_or("CPU", |machine| &machine.cpu)),
    };
    stem.replace(|c: char| c == '/' || c.is_control(), "-")
}
