//! Shortens the paths of source files.

use std::{
    collections::HashMap,
    env,
    path::{Path, PathBuf},
};

use vramscope_protocol::journal::{Entry, Origin};
use vramscope_record::Record;
use vramscope_report::Line;

pub struct Paths<'a> {
    here: PathBuf,
    mirror: Option<&'a Path>,
}

impl<'a> Paths<'a> {
    pub fn new(mirror: Option<&'a Path>) -> Self {
        Self { here: env::current_dir().unwrap_or_default(), mirror }
    }

    pub fn origins(&self, record: &Record) -> HashMap<u32, Origin> {
        let shortened = |entry: &Entry| {
            let Entry::Origin { id, origin } = entry else { return None };
            let [user, library] = [&origin.user, &origin.library].map(|line| self.shorten(line.as_ref()?));
            Some((*id, Origin { user, library }))
        };
        record.entries.iter().filter_map(shortened).collect()
    }

    /// A library's file by its import path, and the user's relative to the working directory.
    pub fn shorten(&self, line: &Line) -> Option<Line> {
        let path = Path::new(vramscope_diagnose::import_path(&line.file));
        let unmirrored =
            self.mirror.and_then(|root| path.strip_prefix(root).ok()).map(|path| Path::new("/").join(path));
        let path = unmirrored.as_deref().unwrap_or(path);
        Some(Line {
            file: path.strip_prefix(&self.here).unwrap_or(path).to_str()?.to_owned(),
            line: line.line,
        })
    }
}
