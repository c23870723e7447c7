//! Finds the lines whose memory grows, from one device's allocations: in a live run, or in a snapshot's trace.
//!
//! A forward pass also grows, layer by layer. A loop differs in that its call starts again, so a new iteration
//! is counted whenever a call's first allocation is repeated. A healthy line holds as much at the start of one
//! iteration as at the start of the last. A line that leaks holds more.

use std::mem;

use rustc_hash::FxHashMap;
use vramscope_protocol::growth::{Accumulation, Growth};

/// A line is growing once it has held more blocks at the start of this many iterations.
const MIN_MORE_BLOCKS: u32 = 4;
/// The same, for a line that holds the same number of blocks but larger ones, as with `torch.cat` in a loop.
const MIN_LARGER_BLOCKS: u32 = 8;
/// No operator makes this many equal blocks in a row, so they come from a loop that allocates nothing else.
const MIN_REPEATS: u32 = 4;
/// How many ends of optimizer steps are compared.
const MIN_STEPS: usize = 3;
const MAX_STEPS: usize = 4;
/// A call whose first place has allocated this many times is in a loop.
const MIN_CALLS: u32 = 4;
/// A line that asks for less in an iteration says nothing about the size of the inputs.
const SMALL: u64 = 64 << 10;
/// One batch is seldom this many times as large as the next.
const UNEVEN: u64 = 64;

#[derive(Clone, Copy, Default)]
pub struct Allocation {
    /// The source line, numbered by whoever uses the tracker.
    pub line: u32,
    /// Identifies the line from which the outermost module was called, or else the line itself.
    pub call: u64,
    /// Identifies the place within that call.
    pub place: u64,
    pub size: u64,
}

/// To be kept with a block, and given back when it is freed.
#[derive(Clone, Copy)]
pub struct BlockTag(usize);

#[derive(Default)]
pub struct GrowthTracker {
    calls: FxHashMap<u64, Call>,
    /// By line and call. A tag is an index into `lines`.
    tags: FxHashMap<(u32, u64), BlockTag>,
    lines: Vec<LineState>,
    clock: Clock,
    previous: Allocation,
    /// How many times in a row an allocation like `previous` has come.
    repeats: u32,
    steps: usize,
}

/// The events so far, over all lines.
#[derive(Clone, Copy, Default)]
struct Clock {
    allocations: u64,
    frees: u64,
    iterations: u64,
}

struct Call {
    /// The place whose allocation starts an iteration.
    first_place: u64,
    /// The place at which it last resumed after other calls.
    resumed_at: u64,
    iteration: u64,
    /// How many allocations `first_place` has made.
    starts: u32,
}

/// What a line holds.
#[derive(Clone, Copy, Default)]
struct Held {
    bytes: u64,
    blocks: u64,
}

/// One line within one call.
#[derive(Default)]
struct LineState {
    line: u32,
    call: u64,
    iteration: Option<u64>,
    live: Held,
    /// The least that it has held in this quarter of a trace.
    lowest: Held,
    at_iteration_start: Held,
    more_blocks: Streak,
    larger_blocks: Streak,
    /// The largest accumulation that `more_blocks` has reached.
    largest: Accumulation,
    /// The bytes that it has asked for in this iteration, and in the one before.
    requested: u64,
    requested_before: u64,
    /// How many times that has risen since it last fell.
    request_rises: u32,
    /// What it held at the ends of the latest steps, or at least in the quarters of a trace, oldest first.
    step_ends: [Held; MAX_STEPS],
    /// Whether a backward pass has freed its accumulation, which shows that the accumulation was activations.
    is_activations: bool,
}

/// A series of iterations over which a line has grown.
#[derive(Clone, Copy, Default)]
struct Streak {
    held_at_start: Held,
    started: Clock,
    first_iteration: u64,
    /// The number of allocations on the clock when it last grew, and the accumulation then.
    last_rise: u64,
    is_uneven: bool,
    gained: Accumulation,
}

impl GrowthTracker {
    pub fn allocate(&mut self, allocation: Allocation) -> BlockTag {
        let Allocation { line, call, size, .. } = allocation;
        let iteration = self.iteration_of(allocation);
        self.clock.allocations += 1;

        let tag = *self.tags.entry((line, call)).or_insert_with(|| {
            let lowest = Held { bytes: size, blocks: 1 };
            self.lines.push(LineState { line, call, lowest, ..LineState::default() });
            BlockTag(self.lines.len() - 1)
        });
        let state = &mut self.lines[tag.0];
        if state.iteration != Some(iteration) {
            state.start_iteration(iteration, self.clock);
        }
        state.live = Held { bytes: state.live.bytes + size, blocks: state.live.blocks + 1 };
        state.requested += size;
        tag
    }

    /// The iteration of its call that an allocation belongs to. The allocation may start a new one.
    fn iteration_of(&mut self, allocation: Allocation) -> u64 {
        let Allocation { call, place, size, .. } = allocation;
        let previous = mem::replace(&mut self.previous, allocation);
        let is_same_place = previous.call == call && previous.place == place;
        self.repeats = if is_same_place && previous.size == size { self.repeats + 1 } else { 1 };

        let new_call = Call { first_place: place, resumed_at: place, iteration: 0, starts: 0 };
        let state = self.calls.entry(call).or_insert(new_call);
        if previous.call != call {
            // The first iteration may have begun with work that is done only once, such as filling a cache. So
            // a place at which the call resumes twice in a row becomes its start.
            if state.resumed_at == place {
                state.first_place = place;
            }
            state.resumed_at = place;
        }
        state.starts = state.starts.saturating_add((place == state.first_place).into());
        if place == state.first_place && (!is_same_place || self.repeats >= MIN_REPEATS) {
            state.iteration += 1;
            self.clock.iterations += 1;
        }
        state.iteration
    }

    /// `is_autograd` says whether a backward pass is freeing the block. It is called only for the block that takes
    /// an accumulation below half of its size.
    pub fn free(&mut self, tag: BlockTag, size: u64, is_autograd: impl FnOnce() -> bool) {
        let state = &mut self.lines[tag.0];
        let Streak { held_at_start, gained, .. } = state.more_blocks;
        let half = held_at_start.bytes + gained.bytes / 2;
        let halves_it = gained.iterations > 1 && (half..half + size).contains(&state.live.bytes);
        state.is_activations |= halves_it && is_autograd();
        state.remove_block(size);
        self.clock.frees += 1;
    }

    /// Stops counting a block that is meant to stay, such as a parameter.
    pub fn exempt(&mut self, tag: BlockTag, size: u64) {
        let state = &mut self.lines[tag.0];
        state.remove_block(size);
        for gained in [&mut state.largest, &mut state.more_blocks.gained, &mut state.larger_blocks.gained] {
            gained.bytes = gained.bytes.saturating_sub(size);
        }
    }

    pub fn end_step(&mut self) {
        self.steps += 1;
        self.lines.iter_mut().for_each(|state| state.end_step(state.live));
    }

    /// Ends a quarter of the interval in which a line allocates, and returns what it holds. A trace does not show
    /// its steps, so the least that the line held in each quarter stands for the end of one.
    pub fn end_quarter(&mut self, tag: BlockTag) -> u64 {
        let state = &mut self.lines[tag.0];
        let lowest = mem::replace(&mut state.lowest, state.live);
        state.end_step(lowest);
        state.live.bytes
    }

    /// The accumulations that are there now, and still growing.
    pub fn current_accumulations(&self) -> Vec<Accumulation> {
        let current = |state: &LineState| {
            let streak = self.long_streaks(state).find(|streak| streak.is_ongoing(self.clock))?;
            Some(Accumulation {
                bytes: state.live.bytes.saturating_sub(streak.held_at_start.bytes),
                ..streak.gained
            })
        };
        self.suspects().filter_map(current).filter(|each| each.bytes > 0).collect()
    }

    /// The largest accumulation that each line has had at any time.
    pub fn largest_accumulations(&self) -> Vec<Accumulation> {
        let largest = |state: &LineState| {
            let all = self.long_streaks(state).map(|streak| streak.gained);
            all.chain([state.largest]).max_by_key(|each| each.bytes)
        };
        self.suspects().filter_map(largest).filter(|each| each.bytes > 0).collect()
    }

    /// The lines that grew in each of the last steps. A few steps are enough, because healthy steps all end alike.
    pub fn growth(&self) -> Vec<Growth> {
        let compared = self.steps.min(MAX_STEPS);
        if compared < MIN_STEPS {
            return Vec::new();
        }
        let inputs_grow = self.inputs_grow(1);
        let growth = |state: &LineState| {
            Some(Growth {
                line: state.line,
                bytes: state.gain(compared, inputs_grow)?,
                steps: compared as u32 - 1,
            })
        };
        self.lines.iter().filter_map(growth).collect()
    }

    /// Whether a line is in a call that is made again and again.
    pub fn is_in_loop(&self, tag: BlockTag) -> bool {
        self.calls[&self.lines[tag.0].call].starts >= MIN_CALLS
    }

    /// Whether a line of a trace grew in each of its quarters.
    pub fn has_grown(&self, tag: BlockTag, inputs_grow: bool) -> bool {
        self.lines[tag.0].gain(MAX_STEPS, inputs_grow) > Some(0)
    }

    fn suspects(&self) -> impl Iterator<Item = &LineState> {
        self.lines.iter().filter(|state| !state.is_activations)
    }

    /// The streaks of a line that are long enough to show growth.
    fn long_streaks<'a>(&self, state: &'a LineState) -> impl Iterator<Item = &'a Streak> {
        let has_more = state.more_blocks.gained.iterations >= MIN_MORE_BLOCKS;
        let has_larger =
            state.larger_blocks.gained.iterations >= MIN_LARGER_BLOCKS && !self.inputs_grow(MIN_MORE_BLOCKS);
        [has_more.then_some(&state.more_blocks), has_larger.then_some(&state.larger_blocks)]
            .into_iter()
            .flatten()
    }

    /// Whether the requests of most lines in loops have risen this many times, as when inputs are sorted by length.
    fn inputs_grow(&self, rises: u32) -> bool {
        let looping = || self.lines.iter().filter(|state| state.requested_before >= SMALL);
        looping().filter(|state| state.request_rises >= rises).count() * 2 > looping().count()
    }
}

impl LineState {
    fn remove_block(&mut self, size: u64) {
        let (bytes, blocks) = (self.live.bytes.saturating_sub(size), self.live.blocks.saturating_sub(1));
        self.live = Held { bytes, blocks };
        self.lowest = Held { bytes: bytes.min(self.lowest.bytes), blocks: blocks.min(self.lowest.blocks) };
    }

    fn end_step(&mut self, held: Held) {
        self.step_ends.rotate_left(1);
        self.step_ends[MAX_STEPS - 1] = held;
    }

    /// The bytes gained over the last `steps` ends, if each had more blocks than the one before. Larger blocks count
    /// too, unless the inputs grow.
    fn gain(&self, steps: usize, inputs_grow: bool) -> Option<u64> {
        let ends = &self.step_ends[MAX_STEPS - steps..];
        let blocks_rise = ends.is_sorted_by(|earlier, later| earlier.blocks < later.blocks);
        let bytes_rise = ends.is_sorted_by(|earlier, later| earlier.bytes < later.bytes);
        (blocks_rise || (bytes_rise && !inputs_grow))
            .then(|| ends[steps - 1].bytes.saturating_sub(ends[0].bytes))
    }

    fn start_iteration(&mut self, iteration: u64, clock: Clock) {
        let now = self.live;
        let before = mem::replace(&mut self.at_iteration_start, now);
        let is_first = self.iteration.replace(iteration).is_none();
        let new_streak =
            Streak { held_at_start: now, started: clock, first_iteration: iteration, ..Streak::default() };

        let (less, more) =
            (self.requested.min(self.requested_before), self.requested.max(self.requested_before));
        self.more_blocks.is_uneven |= less > 0 && more / UNEVEN >= less;

        // Only a fall by half ends the streak, so a list that is emptied now and then does not hide one that never is.
        let halfway = (self.more_blocks.held_at_start.blocks + before.blocks) / 2;
        if is_first || (now.blocks < before.blocks && now.blocks <= halfway) {
            self.more_blocks = new_streak;
        } else if now.blocks > before.blocks {
            self.more_blocks.rise(self.line, now, iteration, clock);
            let gained = self.more_blocks.gained;
            if gained.iterations >= MIN_MORE_BLOCKS && gained.bytes > self.largest.bytes {
                self.largest = gained;
            }
        }

        if is_first || now.blocks != before.blocks || now.bytes < before.bytes {
            self.larger_blocks = new_streak;
        } else if now.bytes > before.bytes {
            self.larger_blocks.rise(self.line, now, iteration, clock);
        }

        if self.requested < self.requested_before {
            self.request_rises = 0;
        } else if 0 < self.requested_before && self.requested_before < self.requested {
            self.request_rises += 1;
        }
        self.requested_before = mem::take(&mut self.requested);
    }
}

impl Streak {
    fn rise(&mut self, line: u32, held: Held, iteration: u64, clock: Clock) {
        let iterations = self.gained.iterations + 1;
        self.last_rise = clock.allocations;
        self.gained = Accumulation {
            line,
            bytes: held.bytes.saturating_sub(self.held_at_start.bytes),
            iterations,
            is_loading: (clock.frees - self.started.frees) * 2 < u64::from(iterations),
            is_uneven: self.is_uneven,
            is_only_loop: clock.iterations - self.started.iterations <= iteration - self.first_iteration,
        };
    }

    /// Whether it last grew within three times its usual interval.
    fn is_ongoing(&self, clock: Clock) -> bool {
        let interval = (self.last_rise - self.started.allocations).div_ceil(self.gained.iterations.into());
        clock.allocations - self.last_rise <= 3 * interval
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const INPUT: u32 = 1;
    const LAYER: u32 = 2;
    const GATHER: u32 = 3;

    type Block = (BlockTag, u64);

    #[derive(Default)]
    struct Program(GrowthTracker);

    impl Program {
        fn line(&mut self, line: u32, size: u64) -> Block {
            (self.0.allocate(Allocation { line, call: line.into(), place: 0, size }), size)
        }

        /// An input, and the outputs of the layers of a model, which all come from one line.
        fn forward(&mut self, size: u64) -> Vec<Block> {
            let input = self.line(INPUT, size);
            let layer = |place| (self.0.allocate(Allocation { line: LAYER, call: 99, place, size }), size);
            [input].into_iter().chain((0..8).map(layer)).collect()
        }

        fn free(&mut self, blocks: impl IntoIterator<Item = Block>, by_autograd: bool) {
            blocks.into_iter().for_each(|(tag, size)| self.0.free(tag, size, || by_autograd));
        }

        /// Steps whose output lives on until the next has made its own.
        fn train(&mut self, sizes: impl IntoIterator<Item = u64>) {
            let mut output = None;
            for size in sizes {
                let mut blocks = self.forward(size);
                self.free(std::mem::replace(&mut output, blocks.pop()), false);
                self.free(blocks, true);
                self.0.end_step();
            }
        }

        fn current_accumulations(&self) -> Vec<(u32, u64)> {
            self.0.current_accumulations().iter().map(|each| (each.line, each.bytes / MIB)).collect()
        }
    }

    #[test]
    fn layers_and_lengths_that_vary_are_no_growth() {
        for sizes in [vec![1], vec![3, 4, 5], vec![5, 1, 9, 2, 3, 4], (1..40).collect()] {
            let mut program = Program::default();
            program.train(sizes.iter().map(|size| size * MIB));
            program.forward(50 * MIB);
            assert_eq!(
                (program.current_accumulations(), program.0.largest_accumulations(), program.0.growth()),
                Default::default(),
                "{sizes:?}"
            );
        }
    }

    #[test]
    fn graphs_that_are_kept_accumulate_however_long_the_line_was_healthy() {
        let mut program = Program::default();
        program.train([MIB; 500]);
        (0..10).for_each(|_| drop(program.forward(MIB)));
        assert_eq!(program.current_accumulations(), [(INPUT, 10), (LAYER, 81)]);
    }

    #[test]
    fn a_call_that_first_fills_a_cache_still_has_iterations() {
        let mut program = Program::default();
        program.0.allocate(Allocation { line: GATHER, call: 99, place: 77, size: MIB });
        (0..10).for_each(|_| drop(program.forward(MIB)));
        assert_eq!(program.current_accumulations(), [(INPUT, 10), (LAYER, 80)]);
    }

    #[test]
    fn a_tensor_that_is_replaced_by_larger_ones_grows() {
        let (mut program, mut gathered) = (Program::default(), None);
        for iteration in 1..=20 {
            let blocks = program.forward(MIB);
            let old = gathered.replace(program.line(GATHER, iteration * MIB));
            program.free(blocks.into_iter().chain(old), false);
        }
        assert_eq!(program.current_accumulations(), [(GATHER, 19)]);
    }

    #[test]
    fn what_the_collector_frees_was_an_accumulation_and_what_autograd_frees_was_not() {
        for by_autograd in [false, true] {
            let mut program = Program::default();
            let blocks: Vec<_> = (0..10).flat_map(|_| program.forward(MIB)).collect();
            program.free(blocks, by_autograd);
            assert_eq!(program.0.largest_accumulations().is_empty(), by_autograd);
        }
    }

    #[test]
    fn data_that_was_loaded_long_ago_is_not_growing() {
        let mut program = Program::default();
        (0..50).for_each(|_| _ = program.line(GATHER, MIB));
        assert_eq!(program.current_accumulations(), [(GATHER, 50)]);
        program.train([MIB; 3]);
        assert_eq!((program.current_accumulations(), program.0.growth()), Default::default());
        assert!(program.0.largest_accumulations().iter().all(|each| each.is_loading));
    }

    #[test]
    fn three_steps_show_growth() {
        let mut program = Program::default();
        for _ in 0..3 {
            let blocks = program.forward(MIB);
            program.free(blocks.into_iter().take(8), true);
            program.0.end_step();
        }
        assert_eq!(program.0.growth(), [Growth { line: LAYER, bytes: 2 * MIB, steps: 2 }]);
    }
}
