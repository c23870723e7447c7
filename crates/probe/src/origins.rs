//! Reduces a Python stack to the lines that a user can act on, and numbers each such origin.

use std::hash::{BuildHasher, Hash, Hasher};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};
use vramscope_diagnose::Owner;
use vramscope_protocol::journal::{Entry, Origin};

use crate::{
    files::{Files, LineId},
    frames::Interpreter,
};

/// Where a thread is, in the terms of [`vramscope_diagnose::growth::Allocation`].
#[derive(Clone, Copy)]
pub struct Position {
    pub origin: u32,
    /// A hash of the line that called the outermost module, or else of the origin.
    pub call: u64,
    /// A hash of the origin, of the modules that are running, and of the line in compiled code. It differs
    /// between two layers that run the same source.
    pub place: u64,
    /// The same, without the lines outside the model, so that it is the same wherever that is called from.
    pub in_model: Option<u64>,
}

/// An [`Origin`] whose files are given by number.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Lines {
    user: Option<LineId>,
    library: Option<LineId>,
}

impl Lines {
    /// Offers the next line of a stack, going outwards. Finding a frame's line is slow, so it is done on demand.
    fn offer(&mut self, owner: Owner, line: impl FnOnce() -> LineId) {
        match (owner, self.user, self.library) {
            (Owner::User, None, _) => self.user = Some(line()),
            (Owner::Library, None, None) => self.library = Some(line()),
            _ => {}
        }
    }
}

/// What one walk of the stack finds.
#[derive(Default)]
struct Stack {
    lines: Lines,
    /// The line that called the outermost module.
    caller: Option<LineId>,
    place: FxHasher,
    /// The lines within the innermost module.
    in_module: Option<Lines>,
}

pub struct Origins {
    interpreter: Interpreter,
    pub files: Files,
    ids: FxHashMap<Lines, u32>,
}

impl Origins {
    pub fn new(interpreter: Interpreter, files: Files) -> Self {
        Self { interpreter, files, ids: FxHashMap::default() }
    }

    /// Whether this thread is running no Python, which is true of autograd's while they free activations.
    pub fn is_native(&self) -> bool {
        self.interpreter.frames().next().is_none()
    }

    /// Where this thread is, if it has a line to show. For a new origin, also the entry that defines it.
    pub fn current(&mut self) -> Option<(Position, Option<Entry>)> {
        let Stack { lines, caller, mut place, in_module } = self.walk();
        lines.user.or(lines.library)?;

        let next_id = self.ids.len() as u32 + 1;
        let id = *self.ids.entry(lines).or_insert(next_id);
        let definition = (id == next_id).then(|| {
            let user = lines.user.map(|line| self.files.line(line));
            let library = lines.library.map(|line| self.files.line(line));
            Entry::Origin { id, origin: Origin { user, library } }
        });

        let in_model = in_module.map(|lines| FxBuildHasher.hash_one((place.finish(), lines)));
        place.write_u32(id);
        let call = caller.map_or(id.into(), |line| FxBuildHasher.hash_one(line));
        Some((Position { origin: id, call, place: place.finish(), in_model }, definition))
    }

    fn walk(&mut self) -> Stack {
        let mut stack = Stack::default();
        let mut module = None;
        let mut caller = None;
        let mut needs_caller = false;
        for frame in self.interpreter.frames() {
            let file = self.files.of_frame(&frame);
            let owner = self.files.get(file).owner;
            let line = || self.files.line_of(file, &frame);
            if owner == Owner::Compiler {
                let generated = line();
                generated.hash(&mut stack.place);
                for &source in self.files.source_of(generated) {
                    stack.lines.offer(self.files.get(source.file).owner, || source);
                }
            } else {
                stack.lines.offer(owner, line);
            }

            // Calling a module takes several frames. Only the outermost has the module itself as its first
            // local; the others hold it in a cell, which is new for each call.
            if self.files.get(file).calls_modules {
                stack.in_module.get_or_insert(stack.lines);
                module = Some(frame.first_local());
                needs_caller = true;
                continue;
            }
            if let Some(module) = module.take() {
                stack.place.write_usize(module);
            }
            if needs_caller && matches!(owner, Owner::User | Owner::Library) {
                caller = Some((file, frame));
                needs_caller = false;
            }
        }
        stack.caller = caller.map(|(file, frame)| self.files.line_of(file, &frame));
        stack
    }
}
