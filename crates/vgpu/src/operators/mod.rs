//! Runs an operator with no Python, if the agent has seen such a call before and found it routine.
//!
//! The agent's hook is a kernel in Python. [`front`] takes its place in the dispatcher, and passes on to it
//! each call that is new. The hook then gives a [`Lesson`], which holds for every later call with the same shapes.
//! So the agent decides everything, and without this module a run is only slower.

mod torch;

use std::{
    cell::{Cell, RefCell},
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;

pub use self::torch::Operator;
use self::torch::{Argument, Boxed, TORCH, Tags, Torch, Value, Values};
use crate::{
    ledger::Level,
    machine,
    timing::{self, Timed},
};

/// Past this many sets of shapes, they are learnt afresh.
const MAX_ROUTINES: usize = 1 << 16;

/// What the hook says of a call. Its `_Lesson` has the same fields.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Lesson {
    /// The dispatch keys below the hook, and the highest of them.
    below: u64,
    backend: u16,
    /// How many arguments the operator takes.
    arguments: u16,
    /// Whether the tensors are dense, on a card. If not, the rest holds whatever their shapes.
    is_on_card: bool,
    is_routine: bool,
    /// A bit for each argument. If any are set, a call is routine only while one of those has no values.
    floats: u64,
    /// A bit for each argument that it writes.
    written: u64,
}

#[derive(Default)]
struct Memory {
    epoch: u32,
    /// The first lesson for each operator and set of dispatch keys.
    routes: FxHashMap<(usize, u64), Lesson>,
    /// The lesson for each set of shapes on a card, and what the clock was told of that call.
    routines: FxHashMap<Vec<i64>, (Lesson, Option<Timed>)>,
    shapes: Vec<i64>,
}

enum Plan {
    Learn(Option<Vec<i64>>),
    InPython,
    Run(Lesson, Option<Timed>),
}

/// The function behind every kernel that is written in Python.
static PYTHON: OnceLock<Boxed> = OnceLock::new();
static TAGS: OnceLock<Option<Tags>> = OnceLock::new();
/// Queues a described kernel in a backward pass, where only Python can read autograd's number for it.
pub static IN_BACKWARD: OnceLock<extern "C" fn(u32)> = OnceLock::new();
static EPOCH: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Each thread learns for itself, which takes no lock and survives a fork.
    static MEMORY: RefCell<Memory> = RefCell::default();
    pub static WANTS_LESSON: Cell<bool> = const { Cell::new(false) };
    pub static LESSON: Cell<Option<Lesson>> = const { Cell::new(None) };
}

/// Puts [`front`] before the hook that an operator has at this dispatch key, if PyTorch is laid out as expected.
/// The first call through it must be the sample of [`Tags::of_sample`].
pub fn attach(operator: &Operator, key: u16) {
    let (Some(torch), None | Some(Some(_))) = (&*TORCH, TAGS.get()) else { return };
    let hook = torch.kernel(operator, key);
    if let Some(boxed) = hook.boxed.filter(|_| PYTHON.get().is_some() || hook.is_pythons())
        && ptr::fn_addr_eq(*PYTHON.get_or_init(|| boxed), boxed)
    {
        torch.redirect(operator, key, front);
    }
}

/// Makes every thread learn again.
pub fn forget() {
    EPOCH.fetch_add(1, Relaxed);
}

/// # Safety
/// Only the dispatcher may call it, in place of a kernel in Python.
unsafe extern "C-unwind" fn front(functor: usize, operator: &Operator, keys: u64, stack: *mut Values) {
    let (Some(torch), Some(python)) = (&*TORCH, PYTHON.get()) else { unreachable!("`attach` has set both") };
    // SAFETY: the stack is the dispatcher's. Each use of this ends before a kernel changes it.
    let values = || unsafe { &*stack };
    // SAFETY: these are the arguments that the dispatcher would have given it.
    let in_python = || unsafe { python(functor, operator, keys, stack) };
    let Some(tags) = TAGS.get_or_init(|| Tags::of_sample(torch, values())) else { return in_python() };

    let route = (operator.0, keys);
    match MEMORY.try_with(|it| it.borrow_mut().plan(route, tags, values())).unwrap_or(Plan::InPython) {
        Plan::InPython => in_python(),
        Plan::Learn(shapes) => {
            WANTS_LESSON.set(true);
            in_python();
            WANTS_LESSON.set(false);
            if let Some(lesson) = LESSON.take() {
                MEMORY.with_borrow_mut(|memory| memory.learn(route, shapes, lesson));
            }
        }
        Plan::Run(lesson, timed) => {
            let kernel = torch.kernel(operator, lesson.backend);
            // PyTorch has the words for a kernel that is missing.
            let Some(boxed) = kernel.boxed else { return in_python() };
            // SAFETY: this is the call that the dispatcher would have made with no hook.
            let run = || unsafe { boxed(kernel.functor, operator, lesson.below, stack) };
            if !lesson.is_on_card {
                return run();
            }
            let first = values().all().len() - usize::from(lesson.arguments);
            let on_card = |value| tags.tensors(value).filter(|it| it.device() >= 0).map(|it| it.bytes());
            let mut outputs =
                Vec::from_iter(picked(&values().all()[first..], lesson.written).flat_map(on_card));
            let has_marked = machine::watching(|| with_clock(torch, timed, run));
            // A fresh output is unknown already, unless an operator within this one filled it.
            if has_marked || lesson.written != 0 {
                outputs.extend(values().all()[first..].iter().flat_map(on_card));
            }
            outputs.iter().for_each(|bytes| machine::mark_tensor(bytes, Level::Unknown));
        }
    }
}

/// Runs a kernel, and tells the clock what the agent told it the last time.
fn with_clock(torch: &Torch, timed: Option<Timed>, run: impl FnOnce()) {
    let Some(timed) = timed else { return run() };
    let described = match timing::within_operator(run) {
        timing::Launched::Nothing => return,
        launched if launched == timed.launched => timed.described,
        // A setting has changed its path, and its arguments are gone.
        _ => {
            forget();
            timing::describe(timing::undescribed)
        }
    };
    match (torch.next_node(), IN_BACKWARD.get()) {
        (None, Some(queue)) => queue(described as u32),
        (node, _) => timing::time_operator(described, node.unwrap_or(0), false),
    }
}

impl Memory {
    fn plan(&mut self, route: (usize, u64), tags: &Tags, stack: &Values) -> Plan {
        let epoch = EPOCH.load(Relaxed);
        if self.epoch != epoch || self.routines.len() >= MAX_ROUTINES {
            *self = Self { epoch, ..Self::default() };
        }
        let Some(&lesson) = self.routes.get(&route) else { return Plan::Learn(None) };
        if !lesson.is_on_card {
            return if lesson.is_routine { Plan::Run(lesson, None) } else { Plan::InPython };
        }
        let arguments = &stack.all()[stack.all().len() - usize::from(lesson.arguments)..];
        self.shapes.clear();
        self.shapes.extend([route.0 as i64, route.1 as i64]);
        add_shapes(&mut self.shapes, tags, arguments);
        let Some(&(lesson, timed)) = self.routines.get(&self.shapes) else {
            return Plan::Learn(Some(self.shapes.clone()));
        };
        let mut floats = picked(arguments, lesson.floats).filter_map(|value| tags.tensors(value).next());
        let is_routine =
            lesson.is_routine && (lesson.floats == 0 || floats.any(|it| machine::is_unknown(it.address())));
        if is_routine { Plan::Run(lesson, timed) } else { Plan::InPython }
    }

    fn learn(&mut self, route: (usize, u64), shapes: Option<Vec<i64>>, lesson: Lesson) {
        match shapes {
            Some(shapes) => drop(self.routines.insert(shapes, (lesson, timing::LAST_TIMED.get()))),
            None => drop(self.routes.insert(route, lesson)),
        }
    }
}

/// All about these arguments that can change a lesson or a time. Of a float, that is only whether it is
/// zero, as dropout may be.
fn add_shapes(shapes: &mut Vec<i64>, tags: &Tags, values: &[Value]) {
    for value in values {
        match tags.read(value) {
            Argument::Tensor(tensor) => {
                let [sizes, strides] = tensor.layout();
                shapes.extend([-1, tensor.dtype().into(), tensor.device().into(), sizes.len() as i64]);
                shapes.extend(sizes.iter().chain(strides));
            }
            Argument::Integer(number) => shapes.extend([-2, number]),
            Argument::List(items) => {
                shapes.extend([-3, items.len() as i64]);
                add_shapes(shapes, tags, items);
            }
            Argument::Other { kind, is_zero } => shapes.push(2 * i64::from(kind) + i64::from(is_zero)),
        }
    }
}

fn picked(arguments: &[Value], bits: u64) -> impl Iterator<Item = &Value> {
    arguments.iter().zip(0..u64::BITS).filter(move |(_, bit)| bits >> bit & 1 == 1).map(|(value, _)| value)
}
