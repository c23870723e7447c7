//! Where a report goes.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::Args;
use tempfile::NamedTempFile;
use vramscope_report::Report;

use crate::status::bad_input;

type Renderer = fn(&Report) -> String;

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Outputs {
    /// Save the report as JSON; `-` is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Save the figures as CSV; `-` is standard output
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,

    /// Save the report as Markdown; `-` is standard output
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,

    /// Save the report as a page that works offline; `-` is standard output
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Do not show the report, and only save it
    #[arg(long)]
    quiet: bool,
}

impl Outputs {
    fn files(&self) -> Vec<(&Path, Renderer)> {
        let formats = [
            (&self.json, vramscope_render::json as Renderer),
            (&self.csv, vramscope_render::csv),
            (&self.markdown, vramscope_render::markdown),
            (&self.html, vramscope_render::html),
        ];
        formats.into_iter().filter_map(|(path, renderer)| Some((path.as_deref()?, renderer))).collect()
    }

    pub fn use_stdout(&self) -> bool {
        self.files().iter().any(|(path, _)| is_stdout(path))
    }

    /// Fails now if a file could not be written later, or would replace one of `inputs`.
    pub fn check(&self, inputs: &[PathBuf]) -> Result<()> {
        let mut taken = Vec::new();
        for (path, _) in self.files() {
            check_free(path, inputs)?;
            if taken.contains(&resolve(path)) {
                return Err(bad_input(format!(
                    "two outputs go to {}. Give each a file of its own",
                    path.display()
                )));
            }
            taken.push(resolve(path));
        }
        Ok(())
    }

    /// The same for a program whose own output is shown.
    pub fn check_beside_program(&self, inputs: &[PathBuf]) -> Result<()> {
        self.files().into_iter().try_for_each(|(path, _)| leave_stdout(path))?;
        self.check(inputs)
    }

    /// Writes the outputs that can be written again later, for work that is not finished.
    pub fn save_files(&self, report: &Report) -> Result<()> {
        let mut files = self.files().into_iter().filter(|(path, _)| !is_stream(path));
        files.try_for_each(|(path, renderer)| save(path, &renderer(report)))
    }

    /// Shows the report and writes the files. It is shown on standard error if standard output is taken.
    pub fn deliver(&self, report: &Report, stdout_is_taken: bool) -> Result<()> {
        let shown = if self.quiet {
            Ok(())
        } else if stdout_is_taken || self.use_stdout() {
            let text = vramscope_render::terminal(report, console::colors_enabled_stderr());
            // There is nowhere to say that standard error is closed, and the files still matter.
            let _ = write!(io::stderr(), "\n{text}");
            Ok(())
        } else {
            print(&vramscope_render::terminal(report, console::colors_enabled()))
        };
        let saved: Vec<_> =
            self.files().into_iter().map(|(path, renderer)| save(path, &renderer(report))).collect();
        saved.into_iter().chain([shown]).collect()
    }
}

/// Shows a list of cards or checks, and saves its JSON form if that is asked for.
pub fn show_listing(text: &str, listing: &serde_json::Value, json: Option<&Path>) -> Result<()> {
    json.map_or(Ok(()), check_writable)?;
    if !json.is_some_and(is_stdout) {
        print(text)?;
    }
    json.map_or(Ok(()), |path| save(path, &format!("{listing:#}\n")))
}

pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn leave_stdout(path: &Path) -> Result<()> {
    if is_stdout(path) {
        return Err(bad_input("standard output belongs to the program. Give a file name in place of `-`"));
    }
    Ok(())
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the output")
        }
        _ => Ok(()),
    }
}

fn resolve(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.into())
}

/// Whether it is standard output, a device or a pipe, which cannot be replaced.
pub fn is_stream(path: &Path) -> bool {
    let is_standard = is_stdout(path) || path.starts_with("/dev/stdout") || path.starts_with("/dev/stderr");
    is_standard || (path.exists() && !path.is_file())
}

fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let permissions =
        fs::metadata(path).map_or(Permissions::from_mode(0o666), |existing| existing.permissions());
    tempfile::Builder::new()
        .prefix(".vramscope-")
        .permissions(permissions)
        .tempfile_in(path.parent().unwrap_or(path))
}

/// Fails if a file could not be written, or is one of `inputs`.
pub fn check_free(path: &Path, inputs: &[PathBuf]) -> Result<()> {
    if !is_stdout(path) && inputs.iter().any(|input| resolve(input) == resolve(path)) {
        return Err(bad_input(format!(
            "{} is an input, and would be replaced. Pick another name",
            path.display()
        )));
    }
    check_writable(path)
}

fn check_writable(path: &Path) -> Result<()> {
    let name = path.display();
    if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(bad_input(format!("{name} is a folder. Name a file in it")));
    }
    if is_stream(path) {
        return Ok(());
    }
    draft_beside(&resolve(path)).map(drop).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            bad_input(format!("cannot write {name}: its folder does not exist. Make it first"))
        }
        kind => bad_input(format!("cannot write {name}: {kind}. Pick another folder")),
    })
}

/// Writes a file whole or not at all, so that a failure never costs an earlier one.
pub fn save(path: &Path, text: &str) -> Result<()> {
    if is_stdout(path) {
        return print(text);
    }
    let write = || {
        if is_stream(path) {
            return fs::OpenOptions::new().append(true).open(path)?.write_all(text.as_bytes());
        }
        let path = resolve(path);
        let mut draft = draft_beside(&path)?;
        draft.write_all(text.as_bytes())?;
        draft.persist(path).map(drop).map_err(io::Error::from)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
