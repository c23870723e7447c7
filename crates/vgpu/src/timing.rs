//! This process's [`Clock`], and what each thread is in the middle of.
//!
//! Only the agent knows what an operator does, and only the virtual GPU knows whether it launched anything, and
//! on which stream. So a launch inside an operator is only noted, and the agent describes it when the operator ends.

use std::{
    cell::{Cell, RefCell},
    env,
    sync::{LazyLock, MutexGuard},
};

use scopeguard::ScopeGuard;
use vramscope_cost::{Caller, Kernel, Model, Times};
use vramscope_protocol::fact::Fact;
use vramscope_protocol::{
    clock::Mark,
    journal::Entry,
    variables,
    work::{Traffic, Work},
};

use crate::{
    abi::Handle,
    caller,
    clock::{Clock, Messages, Source, Stream},
    config,
    error::{Error, Result},
    global::{self, Global},
    machine, nccl_times, probe,
};

/// Null, `cudaStreamLegacy` and `cudaStreamPerThread` are all taken as the default stream.
const LAST_DEFAULT_STREAM: Handle = 2;
/// What events say while the clock is paused.
const PAUSED_SECONDS: f64 = 1e-3;
/// The resolution of CUDA's events. Programs divide by what they read.
const LEAST_SECONDS: f64 = 0.5e-6;
const MAX_AUTOGRAD_NODES: usize = 1 << 20;

struct State {
    clock: Clock,
    model: Model<'static>,
    /// What the agent has described, by the number that it was given.
    described: Vec<Kernel>,
    /// The origin of each forward operator, in the order of autograd's numbers.
    forward: Vec<(u64, u32)>,
}

/// The launches of a running operator.
#[derive(Clone, Copy, Default)]
struct Launches {
    count: u32,
    stream: Handle,
    /// Whether an operator within it was a product, attention or a convolution.
    has_arithmetic_within: bool,
}

/// What an operator launched itself. The operators within it have times of their own.
#[derive(Clone, Copy, PartialEq)]
#[repr(i32)]
pub enum Launched {
    Nothing = 0,
    Kernels = 1,
    /// Kernels that are not its arithmetic, since an operator within it did that.
    BesideArithmetic = 2,
}

/// What an operator launched, and the number of its description if that was anything.
#[derive(Clone, Copy)]
pub struct Timed {
    pub launched: Launched,
    pub described: usize,
}

thread_local! {
    /// Of the operator that ended last. With no clock it stays `None`.
    pub static LAST_TIMED: Cell<Option<Timed>> = const { Cell::new(None) };
    /// The running operators, the innermost last.
    static RUNNING: RefCell<Vec<Launches>> = const { RefCell::new(Vec::new()) };
    /// Those of the operator that has just ended.
    static ENDED: Cell<Launches> = const { Cell::new(Launches { count: 0, stream: 0, has_arithmetic_within: false }) };
    static HAS_LAUNCHED: Cell<bool> = const { Cell::new(false) };
    pub static IS_PAUSED: Cell<bool> = const { Cell::new(false) };
    /// PyTorch sets a library's stream before each call, so the last one set is the one in use.
    pub static LIBRARY_STREAM: Cell<Handle> = const { Cell::new(0) };
}

/// There is none without a card, in a forked child, or if the clock is switched off.
fn state() -> Option<MutexGuard<'static, State>> {
    static STATE: Global<State> = Global::new();
    static SETTING: LazyLock<String> = LazyLock::new(|| env::var(variables::CLOCK).unwrap_or_default());
    let gpu = config::freeze().ok().filter(|_| *SETTING != "off")?;
    let state = STATE.lock_or_make(|| {
        global::bar_children();
        let clock = Clock::new(*SETTING == "timeline");
        State {
            clock,
            model: Model::in_cluster(gpu.card, config::cluster(gpu)),
            described: Vec::new(),
            forward: Vec::new(),
        }
    });
    state.ok()
}

pub fn with_clock(action: impl FnOnce(&mut Clock)) {
    if let Some(mut state) = state().filter(|_| !IS_PAUSED.get()) {
        action(&mut state.clock);
    }
}

pub fn stream(handle: Handle) -> Stream {
    let handle = if handle <= LAST_DEFAULT_STREAM { 0 } else { handle };
    Stream { card: machine::current_card().unwrap_or(0), handle }
}

/// Keeps a kernel, and returns the number by which the agent will name it.
pub fn describe(kernel: impl FnOnce(&Model) -> Kernel) -> usize {
    let Some(mut state) = state() else { return 0 };
    let kernel = kernel(&state.model);
    state.described.push(kernel);
    state.described.len() - 1
}

pub fn enter_operator() {
    probe::enter_operator();
    RUNNING.with_borrow_mut(|running| running.push(Launches::default()));
}

pub fn leave_operator() -> Launched {
    let ended = RUNNING.with_borrow_mut(Vec::pop).unwrap_or_default();
    ENDED.set(ended);
    if ended.has_arithmetic_within {
        note_arithmetic();
    }
    let launched = match ended {
        Launches { count: 0, .. } => Launched::Nothing,
        Launches { has_arithmetic_within: true, .. } => Launched::BesideArithmetic,
        _ => Launched::Kernels,
    };
    LAST_TIMED.set(Some(Timed { launched, described: 0 }));
    launched
}

/// Runs an operator, which may throw.
pub fn within_operator(operator: impl FnOnce()) -> Launched {
    enter_operator();
    let if_thrown = scopeguard::guard((), |()| _ = leave_operator());
    operator();
    ScopeGuard::into_inner(if_thrown);
    leave_operator()
}

fn note_arithmetic() {
    RUNNING.with_borrow_mut(|running| {
        if let Some(outer) = running.last_mut() {
            outer.has_arithmetic_within = true;
        }
    });
}

/// Queues the kernel of the operator that has just ended. `node` is autograd's number for it, or in a backward
/// pass for the operator that it differentiates.
pub fn time_operator(described: usize, node: u64, is_backward: bool) {
    LAST_TIMED.set(LAST_TIMED.get().map(|timed| Timed { described, ..timed }));
    let (Launches { count, stream, .. }, mut source) = (ENDED.take(), probe::source(true));
    let Some(mut state) = state() else { return };
    let (kernel, forward) = (state.described.get(described).copied(), &mut state.forward);
    if is_backward {
        // A view has a node and no kernel, so it is counted with the operator that comes after it.
        let made_by =
            forward.get(forward.partition_point(|(made, _)| *made < node)).map(|(_, origin)| *origin);
        source.origin = made_by.filter(|_| source.place.is_none()).unwrap_or(source.origin);
    } else if forward.last().is_none_or(|(made, _)| *made < node) {
        if forward.len() == MAX_AUTOGRAD_NODES {
            forward.drain(..MAX_AUTOGRAD_NODES / 2);
        }
        forward.push((node, source.origin));
    }
    drop(state);
    source.caller = match source.place {
        _ if is_backward => Caller::Backward,
        Some(_) => Caller::Forward,
        None => Caller::Loop,
    };
    // Checkpointing runs the model again in the backward pass, which is no new call of it.
    source.place = source.place.filter(|_| !is_backward);
    let Some(kernel) = kernel else { return };
    if kernel.is_arithmetic() {
        note_arithmetic();
    }
    run(&kernel, count, stream, source, &Messages::default());
}

pub fn launch(stream: Handle) {
    let count = |launches: &mut Launches| (launches.count, launches.stream) = (launches.count + 1, stream);
    if RUNNING.with_borrow_mut(|running| running.last_mut().map(count)).is_none() {
        run_with(stream, undescribed);
    }
}

pub fn undescribed(model: &Model) -> Kernel {
    model.kernel("kernels of extensions", &contiguous(0), 1).at_least()
}

/// The work of reading and writing so many bytes in all.
pub fn contiguous(bytes: usize) -> Work {
    Work::Traffic(Traffic { bytes: bytes as u64, ..Traffic::default() })
}

/// Queues a kernel that belongs to no operator.
pub fn run_with(stream: Handle, kernel: impl FnOnce(&Model) -> Kernel) {
    if let Some(kernel) = with_model(kernel) {
        exchange(stream, &kernel, &Messages::default());
    }
}

/// The same, for one that other ranks have a part in.
pub fn exchange(stream: Handle, kernel: &Kernel, messages: &Messages) {
    run(kernel, 1, stream, Source { place: None, ..probe::source(false) }, messages);
}

pub fn with_model<T>(action: impl FnOnce(&Model) -> T) -> Option<T> {
    state().map(|state| action(&state.model))
}

fn run(kernel: &Kernel, launches: u32, on: Handle, source: Source, messages: &Messages) {
    HAS_LAUNCHED.set(true);
    let mut machine = machine::lock_if_capturing().filter(|_| !IS_PAUSED.get());
    match machine.as_mut().and_then(|machine| machine.streams.graph_in_capture(on)) {
        // No replay logs its messages, so the waits for them are missed.
        Some(graph) if !messages.needed.is_empty() => {
            graph.time.capture(&kernel.at_least(), launches, source.origin)
        }
        Some(graph) => graph.time.capture(kernel, launches, source.origin),
        None => with_clock(|clock| clock.launch(kernel, launches, stream(on), source, messages)),
    }
}

pub fn wait_for_stream(handle: Handle) {
    with_clock(|clock| clock.queues.hold_host(clock.queues.end_of_stream(stream(handle))));
}

pub fn wait_for_card() {
    with_clock(|clock| clock.queues.hold_host(clock.queues.end_of_card(stream(0).card)));
}

/// A thread that launches nothing, such as NCCL's watchdog, asks at times that the real clock decides. It is
/// told that all is done, so that it neither waits for ever nor changes a figure.
pub fn poll(handle: Handle, end: impl FnOnce(&Clock) -> Times) -> Result {
    let mut is_done = true;
    if HAS_LAUNCHED.get() {
        with_clock(|clock| is_done = clock.queues.poll(handle, end(clock)));
    }
    if !is_done && caller::holder().is_none() {
        probe::report_once(Fact::BlocksHeldForStreams);
    }
    if is_done { Ok(()) } else { Err(Error::NotReady) }
}

pub fn between(start: Handle, end: Handle) -> f64 {
    let mut seconds = PAUSED_SECONDS;
    with_clock(|clock| seconds = clock.between(start, end));
    probe::report_once(Fact::TimerRead);
    if seconds.abs() < LEAST_SECONDS { LEAST_SECONDS } else { seconds }
}

pub fn mark(mark: Mark) {
    let Some(mut state) = state() else { return };
    state.clock.mark(mark);
    if mark == Mark::End
        && let Some(mut reading) = state.clock.read()
    {
        reading.timing.scaled = state.model.is_scaled();
        reading.timing.wiring = nccl_times::largest_group().map(|ranks| state.model.wiring(ranks));
        drop(state);
        probe::record(&Entry::Clock(Box::new(reading)));
    }
}
