//! The standard error of a process that the user does not see.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use crate::error::{Context, Result};

/// A file in the scratch folder, which goes with it unless it is kept.
pub struct StderrFile {
    path: PathBuf,
    /// Beside the scratch folder, under the same random name.
    kept_path: PathBuf,
}

impl StderrFile {
    pub fn in_scratch(root: &Path) -> Self {
        Self { path: root.join("stderr"), kept_path: root.with_extension("log") }
    }

    /// Under `--verbose` it is kept from the start.
    pub fn create(&self) -> Result<File> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(&self.path);
        let file = file.to("make a log in TMPDIR")?;
        if log::log_enabled!(log::Level::Info) {
            log::info!("what it prints is {}", self.keep());
        }
        Ok(file)
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// The last line that is not blank.
    pub fn last_line(&self) -> Option<String> {
        let content = fs::read(&self.path).ok()?;
        let text = String::from_utf8_lossy(&content);
        text.split(['\n', '\r']).map(str::trim).rfind(|line| !line.is_empty()).map(Into::into)
    }

    /// Lets the file outlast the scratch folder, with all that is still written to it. Says where it is, as in "in
    /// /tmp/vramscope-x.log".
    pub fn keep(&self) -> String {
        match fs::hard_link(&self.path, &self.kept_path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => format!("lost ({error})"),
            _ => format!("in {}", self.kept_path.display()),
        }
    }
}
