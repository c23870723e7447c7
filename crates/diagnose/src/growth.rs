//! Finds the lines whose memory piles up, from one device's allocations as they come.
//!
//! A forward pass grows layer by layer too. What tells a loop from that is that the call begins again: its
//! first allocation comes round. That is a *turn*. A healthy line carries as much into one turn as into the
//! last, and one that leaks carries more.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// The rises that it takes to show a pile of blocks, and one block that is replaced by larger ones.
const FEWEST_RISES: u32 = 4;
const FEWEST_SWELLS: u32 = 8;
/// No operator makes this many equal blocks in a row, so a loop does.
const BARE_LOOP: u32 = 4;
/// The ends of steps that are compared: at least, and at most.
const FEWEST_STEPS: usize = 3;
const STEPS: usize = 4;
/// A line that asks for less in a turn says nothing about the size of the inputs.
const SMALL: u64 = 64 << 10;

pub struct Allocation {
    /// The source line, by the caller's own numbers.
    pub line: u32,
    /// Stands for the place from which the outermost module was called, or else for the line.
    pub call: u64,
    /// Stands for the place within that call.
    pub place: u64,
    pub size: u64,
}

/// Says whose a block is, when it is freed.
#[derive(Clone, Copy)]
pub struct Ticket(usize);

/// What a line has piled up over the turns of a loop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pile {
    pub line: u32,
    pub bytes: u64,
    pub turns: u32,
    /// Whether the loop freed next to nothing, as one that only loads data does.
    pub is_bare: bool,
    /// Whether no other call had turns meanwhile, as in a loop over layers.
    pub is_alone: bool,
}

impl Pile {
    /// Piles that make up less of what is allocated decide nothing.
    pub const LEAST_SHARE: f64 = 0.02;
}

/// What a line has gained over the last optimizer steps, in each of which it grew.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Climb {
    pub line: u32,
    pub bytes: u64,
    pub steps: u32,
}

#[derive(Default)]
pub struct Growth {
    calls: FxHashMap<u64, Call>,
    tickets: FxHashMap<(u32, u64), Ticket>,
    courses: Vec<Course>,
    clock: Clock,
    /// The call, place and size of the last allocation, and how often in a row it has come.
    last: ([u64; 3], u32),
    steps: usize,
}

#[derive(Clone, Copy, Default)]
struct Clock {
    allocations: u64,
    frees: u64,
    turns: u64,
}

struct Call {
    opening: u64,
    /// The place at which it last came back after other calls.
    entry: u64,
    turn: u64,
}

#[derive(Clone, Copy, Default)]
struct Held {
    bytes: u64,
    blocks: u64,
}

/// One line within one call.
#[derive(Default)]
struct Course {
    line: u32,
    turn: Option<u64>,
    live: Held,
    carried: Held,
    /// Turns into which it carried more blocks, and turns into which it carried the same number of larger ones.
    piling: Streak,
    swelling: Streak,
    /// The largest pile of blocks that it has had.
    largest: Pile,
    /// The bytes that it has asked for in this turn and in the last, and how often that has risen with no fall.
    asked: [u64; 2],
    asking_more: u32,
    /// What it held at the ends of the latest steps, oldest first.
    step_ends: [Held; STEPS],
    /// Whether autograd has taken a pile of it back, which shows that to be activations.
    is_activations: bool,
}

#[derive(Clone, Copy, Default)]
struct Streak {
    base: Held,
    began: Clock,
    first_turn: u64,
    /// The clock's allocations at the last rise, and the pile then.
    rose: u64,
    pile: Pile,
}

impl Growth {
    pub fn allocate(&mut self, Allocation { line, call, place, size }: Allocation) -> Ticket {
        let (before, repeats) = self.last;
        let repeats = if before == [call, place, size] { repeats + 1 } else { 1 };
        self.last = ([call, place, size], repeats);
        let state = self.calls.entry(call).or_insert(Call { opening: place, entry: place, turn: 0 });
        // The first time may have begun with something that is done only once.
        if before[0] != call && std::mem::replace(&mut state.entry, place) == place {
            state.opening = place;
        }
        if place == state.opening && (before[..2] != [call, place] || repeats >= BARE_LOOP) {
            state.turn += 1;
            self.clock.turns += 1;
        }
        self.clock.allocations += 1;

        let ticket = *self.tickets.entry((line, call)).or_insert_with(|| {
            self.courses.push(Course { line, ..Course::default() });
            Ticket(self.courses.len() - 1)
        });
        let course = &mut self.courses[ticket.0];
        if course.turn != Some(state.turn) {
            course.begin_turn(state.turn, self.clock);
        }
        course.live = Held { bytes: course.live.bytes + size, blocks: course.live.blocks + 1 };
        course.asked[0] += size;
        ticket
    }

    /// `is_autograd` says whether a backward pass is freeing it. It is seldom asked.
    pub fn free(&mut self, ticket: Ticket, size: u64, is_autograd: impl FnOnce() -> bool) {
        let course = &mut self.courses[ticket.0];
        let Streak { base, pile, .. } = course.piling;
        let half = base.bytes + pile.bytes / 2;
        let crosses = pile.turns > 1 && (half..half + size).contains(&course.live.bytes);
        course.is_activations |= crosses && is_autograd();
        course.release(size);
        self.clock.frees += 1;
    }

    /// Stops counting a block that is meant to stay, such as a parameter.
    pub fn exempt(&mut self, ticket: Ticket, size: u64) {
        let course = &mut self.courses[ticket.0];
        course.release(size);
        for pile in [&mut course.largest, &mut course.piling.pile, &mut course.swelling.pile] {
            pile.bytes = pile.bytes.saturating_sub(size);
        }
    }

    pub fn end_step(&mut self) {
        self.steps += 1;
        for course in &mut self.courses {
            course.step_ends.rotate_left(1);
            course.step_ends[STEPS - 1] = course.live;
        }
    }

    /// The piles that are there now, and still growing.
    pub fn piling(&self) -> Vec<Pile> {
        let growing = |course: &Course| {
            let streak = self.streaks(course).find(|streak| streak.goes_on(self.clock))?;
            Some(Pile { bytes: course.live.bytes.saturating_sub(streak.base.bytes), ..streak.pile })
        };
        self.suspects().filter_map(growing).filter(|pile| pile.bytes > 0).collect()
    }

    /// The largest pile that each line has had at any time.
    pub fn piled(&self) -> Vec<Pile> {
        let largest = |course: &Course| {
            self.streaks(course)
                .map(|streak| streak.pile)
                .chain([course.largest])
                .max_by_key(|pile| pile.bytes)
        };
        self.suspects().filter_map(largest).filter(|pile| pile.bytes > 0).collect()
    }

    /// The lines that grew in each of the last steps. So few steps are enough because their ends are alike.
    pub fn climbing(&self) -> Vec<Climb> {
        let window = self.steps.min(STEPS);
        let inputs_grow = self.inputs_grow(1);
        let climb = |course: &Course| {
            let ends = &course.step_ends[STEPS - window..];
            let rises = |of: fn(&Held) -> u64| ends.windows(2).all(|pair| of(&pair[0]) < of(&pair[1]));
            let bytes = ends.last()?.bytes.saturating_sub(ends[0].bytes);
            (rises(|held| held.blocks) || (rises(|held| held.bytes) && !inputs_grow)).then_some(Climb {
                line: course.line,
                bytes,
                steps: window as u32 - 1,
            })
        };
        self.courses.iter().filter(|_| window >= FEWEST_STEPS).filter_map(climb).collect()
    }

    fn suspects(&self) -> impl Iterator<Item = &Course> {
        self.courses.iter().filter(|course| !course.is_activations)
    }

    fn streaks<'a>(&self, course: &'a Course) -> impl Iterator<Item = &'a Streak> {
        let is_swelling = course.swelling.pile.turns >= FEWEST_SWELLS && !self.inputs_grow(FEWEST_RISES);
        let is_piling = course.piling.pile.turns >= FEWEST_RISES;
        is_piling.then_some(&course.piling).into_iter().chain(is_swelling.then_some(&course.swelling))
    }

    /// Whether most lines that loop have asked for more this often, as they do when lengths are sorted.
    fn inputs_grow(&self, rises: u32) -> bool {
        let looping = || self.courses.iter().filter(|course| course.asked[1] >= SMALL);
        looping().filter(|course| course.asking_more >= rises).count() * 2 > looping().count()
    }
}

impl Course {
    fn begin_turn(&mut self, turn: u64, clock: Clock) {
        let (now, before) = (self.live, std::mem::replace(&mut self.carried, self.live));
        let fresh = Streak { base: now, began: clock, first_turn: turn, ..Streak::default() };
        let is_first = self.turn.replace(turn).is_none();
        // A list that is emptied now and then does not hide one that never is.
        if is_first
            || (now.blocks < before.blocks && now.blocks <= (self.piling.base.blocks + before.blocks) / 2)
        {
            self.piling = fresh;
        } else if now.blocks > before.blocks {
            self.piling.rise(self.line, now, turn, clock);
            if self.piling.pile.turns >= FEWEST_RISES && self.piling.pile.bytes > self.largest.bytes {
                self.largest = self.piling.pile;
            }
        }
        if is_first || now.blocks != before.blocks || now.bytes < before.bytes {
            self.swelling = fresh;
        } else if now.bytes > before.bytes {
            self.swelling.rise(self.line, now, turn, clock);
        }

        let [last, second_last] = self.asked;
        self.asking_more = if last < second_last {
            0
        } else {
            self.asking_more + u32::from(0 < second_last && second_last < last)
        };
        self.asked = [0, last];
    }

    fn release(&mut self, size: u64) {
        self.live = Held { bytes: self.live.bytes - size, blocks: self.live.blocks - 1 };
    }
}

impl Streak {
    fn rise(&mut self, line: u32, held: Held, turn: u64, clock: Clock) {
        let turns = self.pile.turns + 1;
        self.rose = clock.allocations;
        self.pile = Pile {
            line,
            bytes: held.bytes.saturating_sub(self.base.bytes),
            turns,
            is_bare: (clock.frees - self.began.frees) * 2 < u64::from(turns),
            is_alone: clock.turns - self.began.turns <= turn - self.first_turn,
        };
    }

    /// Whether its next rise is not yet overdue.
    fn goes_on(&self, clock: Clock) -> bool {
        let period = (self.rose - self.began.allocations).div_ceil(self.pile.turns.into());
        clock.allocations - self.rose <= 3 * period
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const INPUT: u32 = 1;
    const LAYER: u32 = 2;
    const GATHER: u32 = 3;

    type Block = (Ticket, u64);

    #[derive(Default)]
    struct Program(Growth);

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
            blocks.into_iter().for_each(|(ticket, size)| self.0.free(ticket, size, || by_autograd));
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

        fn piling(&self) -> Vec<(u32, u64)> {
            self.0.piling().iter().map(|pile| (pile.line, pile.bytes / MIB)).collect()
        }
    }

    #[test]
    fn layers_and_lengths_that_vary_are_no_growth() {
        for sizes in [vec![1], vec![3, 4, 5], vec![5, 1, 9, 2, 3, 4], (1..40).collect()] {
            let mut program = Program::default();
            program.train(sizes.iter().map(|size| size * MIB));
            program.forward(50 * MIB);
            assert_eq!(
                (program.piling(), program.0.piled(), program.0.climbing()),
                Default::default(),
                "{sizes:?}"
            );
        }
    }

    #[test]
    fn graphs_that_are_kept_pile_up_however_long_the_line_was_healthy() {
        let mut program = Program::default();
        program.train([MIB; 500]);
        (0..10).for_each(|_| drop(program.forward(MIB)));
        assert_eq!(program.piling(), [(INPUT, 10), (LAYER, 81)]);
    }

    #[test]
    fn a_call_that_first_fills_a_cache_still_has_turns() {
        let mut program = Program::default();
        program.0.allocate(Allocation { line: GATHER, call: 99, place: 77, size: MIB });
        (0..10).for_each(|_| drop(program.forward(MIB)));
        assert_eq!(program.piling(), [(INPUT, 10), (LAYER, 80)]);
    }

    #[test]
    fn a_tensor_that_is_replaced_by_larger_ones_grows() {
        let (mut program, mut gathered) = (Program::default(), None);
        for turn in 1..=20 {
            let blocks = program.forward(MIB);
            let old = gathered.replace(program.line(GATHER, turn * MIB));
            program.free(blocks.into_iter().chain(old), false);
        }
        assert_eq!(program.piling(), [(GATHER, 19)]);
    }

    #[test]
    fn a_pile_that_the_collector_takes_was_one_and_a_pile_that_autograd_takes_was_not() {
        for by_autograd in [false, true] {
            let mut program = Program::default();
            let blocks: Vec<_> = (0..10).flat_map(|_| program.forward(MIB)).collect();
            program.free(blocks, by_autograd);
            assert_eq!(program.0.piled().is_empty(), by_autograd);
        }
    }

    #[test]
    fn data_that_was_loaded_long_ago_is_not_growing() {
        let mut program = Program::default();
        (0..50).for_each(|_| _ = program.line(GATHER, MIB));
        assert_eq!(program.piling(), [(GATHER, 50)]);
        program.train([MIB; 3]);
        assert_eq!((program.piling(), program.0.climbing()), Default::default());
        assert!(program.0.piled().iter().all(|pile| pile.is_bare));
    }

    #[test]
    fn three_steps_show_a_climb() {
        let mut program = Program::default();
        for _ in 0..3 {
            let blocks = program.forward(MIB);
            program.free(blocks.into_iter().take(8), true);
            program.0.end_step();
        }
        assert_eq!(program.0.climbing(), [Climb { line: LAYER, bytes: 2 * MIB, steps: 2 }]);
    }
}
