//! Boils a Python stack down to the lines that a user would want to see, and numbers them.

use rustc_hash::FxHashMap;
use vramscope_record::{Entry, Origin};
use vramscope_report::{Line, Owner};

use crate::frames::{FileKey, Interpreter};

/// A file's index in [`Origins::files`], and a line of it.
type Place = Option<(usize, u32)>;

pub struct Origins {
    interpreter: Interpreter,
    plumbing: Vec<String>,
    files: Vec<(String, Owner)>,
    file_by_key: FxHashMap<FileKey, usize>,
    file_by_name: FxHashMap<String, usize>,
    ids: FxHashMap<(Place, Place), u32>,
}

impl Origins {
    /// `plumbing` lists the folders whose files are never shown.
    pub fn new(interpreter: Interpreter, plumbing: Vec<String>) -> Self {
        let (files, file_by_key, file_by_name, ids) = Default::default();
        Self { interpreter, plumbing, files, file_by_key, file_by_name, ids }
    }

    /// The number of this thread's origin, or 0 if it has none; and, the first time, its definition.
    pub fn current(&mut self) -> (u32, Option<Entry>) {
        let (mut user, mut library) = (None, None);
        for frame in self.interpreter.frames() {
            let file = *self.file_by_key.entry(frame.file_key()).or_insert_with(|| {
                *self.file_by_name.entry(frame.file()).or_insert_with_key(|name| {
                    self.files.push((name.clone(), owner(name, &self.plumbing)));
                    self.files.len() - 1
                })
            });
            match self.files[file].1 {
                Owner::User => {
                    user = Some((file, frame.line()));
                    break;
                }
                Owner::Library if library.is_none() => library = Some((file, frame.line())),
                Owner::Library | Owner::Plumbing => {}
            }
        }
        if user.is_none() && library.is_none() {
            return (0, None);
        }
        let next = self.ids.len() as u32 + 1;
        let id = *self.ids.entry((user, library)).or_insert(next);
        let line = |place: Place| place.map(|(file, line)| Line { file: self.files[file].0.clone(), line });
        let definition = || Entry::Origin { id, origin: Origin { user: line(user), library: line(library) } };
        (id, (id == next).then(definition))
    }
}

fn owner(file: &str, plumbing: &[String]) -> Owner {
    match Owner::of(file) {
        Owner::User if plumbing.iter().any(|folder| file.starts_with(folder)) => Owner::Plumbing,
        owner => owner,
    }
}
