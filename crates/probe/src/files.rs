//! The Python files that have been seen on a stack, each with a number and an owner.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_diagnose::{Owner, is_console_script, traceback_line};
use vramscope_report::Line;

use crate::frames::{FileKey, Frame};

/// The file through which every `nn.Module` is called.
const MODULE_FILE: &str = "/torch/nn/modules/module.py";
/// Every operator on a tensor subclass passes through these, so the line that matters is their caller's.
const INTERCEPTORS: [&str; 2] = ["__torch_function__", "__torch_dispatch__"];
/// A larger file is not read to see whether it is a console script.
const MAX_SCRIPT_BYTES: u64 = 4096;
/// Limits on the search for the distribution of a file: the folders above it, and the entries of each.
const MAX_PACKAGE_DEPTH: usize = 10;
const MAX_ENTRIES: usize = 5000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId(usize);

/// A line of a file that has a number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LineId {
    pub file: FileId,
    pub line: u32,
}

pub struct File {
    name: String,
    pub owner: Owner,
    pub calls_modules: bool,
    /// For a file that `torch.compile` wrote: from each of these lines on, its code was compiled from this
    /// stack, innermost first.
    sources: BTreeMap<u32, Vec<LineId>>,
}

#[derive(Default)]
pub struct Files {
    /// The folders of torch, the standard library and the agent, which need not be in the usual places.
    internal_folders: Vec<String>,
    files: Vec<File>,
    by_key: FxHashMap<FileKey, FileId>,
    by_name: FxHashMap<String, FileId>,
    lines: RefCell<FxHashMap<(FileKey, i32), u32>>,
}

impl Files {
    pub fn new(internal_folders: Vec<String>) -> Self {
        Self { internal_folders, ..Self::default() }
    }

    /// The name of the file is read only the first time that a function is seen.
    pub fn of_frame(&mut self, frame: &Frame) -> FileId {
        let key = frame.file_key();
        if let Some(&id) = self.by_key.get(&key) {
            return id;
        }
        let intercepts = INTERCEPTORS.contains(&frame.function().as_str());
        // A name in brackets is nobody's file.
        let id = self.named(if intercepts { "<interceptor>".into() } else { frame.file() });
        self.by_key.insert(key, id);
        id
    }

    /// The line that a frame of this file is at.
    pub fn line_of(&self, file: FileId, frame: &Frame) -> LineId {
        // Code from a string comes and goes under one name, and other code takes its address.
        if self.get(file).name.starts_with('<') {
            return LineId { file, line: frame.line() };
        }
        let key = (frame.file_key(), frame.instruction());
        LineId { file, line: *self.lines.borrow_mut().entry(key).or_insert_with(|| frame.line()) }
    }

    pub fn get(&self, id: FileId) -> &File {
        &self.files[id.0]
    }

    pub fn line(&self, id: LineId) -> Line {
        Line { file: self.get(id.file).name.clone(), line: id.line }
    }

    /// Records that a generated file, from `first_line` on, was compiled from the code in `traceback`.
    pub fn add_source(&mut self, generated: String, first_line: u32, traceback: &str) {
        let mut stack = Vec::new();
        for Line { file, line } in traceback.lines().rev().filter_map(traceback_line) {
            stack.push(LineId { file: self.named(file), line });
        }
        let id = self.named(generated);
        self.files[id.0].sources.insert(first_line, stack);
    }

    /// The stack that a generated line was compiled from, innermost first. It is empty if that is not known.
    pub fn source_of(&self, generated: LineId) -> &[LineId] {
        let latest = self.get(generated.file).sources.range(..=generated.line).next_back();
        latest.map_or(&[], |(_, stack)| stack)
    }

    fn named(&mut self, name: String) -> FileId {
        if let Some(&id) = self.by_name.get(&name) {
            return id;
        }
        let id = FileId(self.files.len());
        self.by_name.insert(name.clone(), id);
        let (owner, calls_modules) = (self.owner(&name), name.ends_with(MODULE_FILE));
        self.files.push(File { name, owner, calls_modules, sources: BTreeMap::new() });
        id
    }

    fn owner(&self, name: &str) -> Owner {
        match owner_of(name) {
            Owner::User if self.internal_folders.iter().any(|folder| name.starts_with(folder)) => {
                Owner::Internal
            }
            owner => owner,
        }
    }
}

/// Whose code a file of this machine holds.
pub fn owner_of(name: &str) -> Owner {
    match Owner::of(name) {
        // Libraries patch each other with `exec`, and nobody can look such a line up.
        Owner::User if name == "<string>" && !may_have_command() => Owner::Internal,
        Owner::User if holds_console_script(Path::new(name)) || is_installed(Path::new(name)) => {
            Owner::Library
        }
        owner => owner,
    }
}

/// Whether the program itself could be a string, as with `python -c` or `python -uc`.
fn may_have_command() -> bool {
    let is_flag = |word: &[u8]| matches!(word, [b'-', .., b'c'] if word[1] != b'-');
    fs::read("/proc/self/cmdline").map_or(true, |words| words.split(|&byte| byte == 0).any(is_flag))
}

/// Whether an installer put it where it is, as `pip install --target` does in a folder of any name.
fn is_installed(path: &Path) -> bool {
    thread_local! {
        static INSTALLED: RefCell<FxHashMap<PathBuf, FxHashSet<PathBuf>>> = RefCell::default();
    }
    let is_listed_in = |folder: &Path| {
        INSTALLED.with_borrow_mut(|all| {
            all.entry(folder.into()).or_insert_with(|| installed_in(folder)).contains(path)
        })
    };
    path.is_absolute() && path.ancestors().skip(1).take(MAX_PACKAGE_DEPTH).any(is_listed_in)
}

/// The Python files that the distributions in a folder list in their `RECORD`.
fn installed_in(folder: &Path) -> FxHashSet<PathBuf> {
    let entries =
        fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_ENTRIES).map(|entry| entry.path());
    let mut files = FxHashSet::default();
    for distribution in entries.filter(|path| path.extension().is_some_and(|ending| ending == "dist-info")) {
        let record = fs::read_to_string(distribution.join("RECORD")).unwrap_or_default();
        files.extend(record.lines().filter_map(|row| Some(folder.join(&row[..row.find(".py,")? + 3]))));
    }
    files
}

fn holds_console_script(path: &Path) -> bool {
    path.extension().is_none_or(|extension| extension != "py")
        && path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_SCRIPT_BYTES)
        && fs::read_to_string(path).is_ok_and(|source| is_console_script(&source))
}
