//! Cuts a program's time into steps and calls, and picks the one to report.

use std::mem;

use vramscope_cost::Times;
use vramscope_protocol::clock::Mark;
use vramscope_report::Timed;

use super::Tally;

/// The typical one is picked from the first so many.
const MAX_KEPT: usize = 512;

/// Stretches of one kind, one after another.
#[derive(Default)]
struct Series {
    open: Tally,
    ended: Vec<Tally>,
    count: usize,
}

impl Series {
    fn end_one(&mut self) {
        let ended = mem::take(&mut self.open);
        self.add(|| ended);
    }

    fn add(&mut self, ended: impl FnOnce() -> Tally) {
        self.count += 1;
        if self.ended.len() < MAX_KEPT {
            self.ended.push(ended());
        }
    }

    /// The median of those after the first, which also fills caches and makes state.
    fn typical(&self) -> Option<&Tally> {
        let mut steady: Vec<_> = self.ended.iter().skip(1).collect();
        steady.sort_by(|a, b| a.steady().likely.total_cmp(&b.steady().likely));
        steady.get(steady.len().saturating_sub(1) / 2).copied()
    }
}

#[derive(Default)]
pub struct Steps {
    /// What has run since the last cut.
    pub piece: Tally,
    cut_at: Times,
    steps: Series,
    calls: Series,
    whole: Tally,
    /// The lap that is running, and the one before it.
    lap: Tally,
    last_lap: Tally,
    /// Whether a call ended in each of those two.
    laps_are_calls: [bool; 2],
    pub first_token: Option<Times>,
    is_one_call: bool,
    /// The places in the model of the first kernel, and of the latest.
    first_place: Option<u64>,
    last_place: Option<u64>,
}

impl Steps {
    /// Returns the time of the work that the mark stands for.
    pub fn mark(&mut self, mark: Mark, now: Times) -> Times {
        self.cut(now);
        match mark {
            Mark::Begin { is_one_call } if is_one_call || !self.is_one_call => {
                *self = Self { cut_at: now, is_one_call, ..Self::default() };
            }
            Mark::Begin { .. } => {}
            Mark::Step => self.steps.end_one(),
            Mark::Lap => {
                self.last_lap = mem::take(&mut self.lap);
                self.laps_are_calls = [false, self.laps_are_calls[0]];
            }
            Mark::Repeat { times } => {
                self.steps.open.add(&self.last_lap, times);
                self.whole.add(&self.last_lap, times);
                if self.laps_are_calls[1] {
                    (0..times.round() as usize).for_each(|_| self.calls.add(|| self.last_lap.clone()));
                } else {
                    self.calls.open.add(&self.last_lap, times);
                }
                self.cut_at += self.last_lap.elapsed * times;
            }
            Mark::FirstToken => self.first_token = Some(self.whole.steady()),
            Mark::End => self.calls.end_one(),
        }
        self.cut_at - now
    }

    /// A kernel is about to be launched from this place in a model. Coming back to the first begins a new call.
    pub fn pass(&mut self, place: u64, now: Times) {
        let has_moved = self.last_place.replace(place).is_some_and(|last| last != place);
        if *self.first_place.get_or_insert(place) == place && has_moved {
            self.cut(now);
            self.calls.end_one();
            self.laps_are_calls[0] = true;
        }
    }

    fn cut(&mut self, now: Times) {
        let mut piece = mem::take(&mut self.piece);
        piece.elapsed = now - mem::replace(&mut self.cut_at, now);
        for tally in [&mut self.steps.open, &mut self.calls.open, &mut self.whole, &mut self.lap] {
            tally.add(&piece, 1.0);
        }
    }

    pub fn to_report(&self) -> (Timed, &Tally) {
        // A pipeline may call its first model twice, and then spend its time in others.
        let time = |tally: &Tally| tally.steady().likely;
        let repeats = |call| self.calls.count > 2 || time(call) <= 2.0 * time(&self.calls.ended[0]);
        let explains_most = |call| 2.0 * time(call) * self.calls.count as f64 > time(&self.whole);
        let call = self.calls.typical().filter(|call| repeats(*call) && explains_most(*call));
        match (self.steps.typical(), self.steps.ended.first(), call) {
            _ if self.is_one_call => (Timed::Call, &self.whole),
            (Some(step), ..) => (Timed::Step, step),
            (_, Some(step), _) => (Timed::FirstStep, step),
            (_, _, Some(call)) => (Timed::Call, call),
            _ => (Timed::Program, &self.whole),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(likely: f64) -> Times {
        Times { likely, ..Times::default() }
    }

    fn reported(steps: &Steps) -> (Timed, f64) {
        let (of, tally) = steps.to_report();
        (of, tally.steady().likely)
    }

    fn marked(marks: &[(Mark, f64)]) -> (Timed, f64) {
        let mut steps = Steps::default();
        marks.iter().for_each(|(mark, time)| _ = steps.mark(*mark, at(*time)));
        reported(&steps)
    }

    #[test]
    fn the_first_step_and_one_with_an_evaluation_do_not_count() {
        let ends = [9.0, 11.0, 13.0, 50.0, 52.0].map(|time| (Mark::Step, time));
        assert_eq!(marked(&ends), (Timed::Step, 2.0));
        assert_eq!(marked(&[(Mark::Begin { is_one_call: false }, 5.0), ends[0]]), (Timed::FirstStep, 4.0));
    }

    #[test]
    fn a_lap_stands_for_those_that_were_not_run() {
        let begin = |is_one_call| Mark::Begin { is_one_call };
        let laps = [(begin(true), 1.0), (begin(false), 2.0), (Mark::Lap, 3.0), (Mark::Lap, 4.0)];
        let rest = [(Mark::Repeat { times: 10.0 }, 4.5), (Mark::End, 15.0)];
        assert_eq!(marked(&[&laps[..], &rest].concat()), (Timed::Call, 14.0));
    }

    #[test]
    fn laps_that_were_not_run_lengthen_the_call_that_they_are_in() {
        let (mut steps, mut now) = (Steps::default(), 0.0);
        for _ in 0..3 {
            for place in [1, 2, 2] {
                steps.pass(place, at(now));
                now += 1.0;
                steps.mark(Mark::Lap, at(now));
            }
            now += steps.mark(Mark::Repeat { times: 10.0 }, at(now)).likely;
        }
        steps.mark(Mark::End, at(now));
        assert_eq!(reported(&steps), (Timed::Call, 13.0));
    }

    #[test]
    fn calls_are_reported_only_if_they_are_most_of_the_program() {
        let run = |places: &[u64]| {
            let mut steps = Steps::default();
            places.iter().zip(0..).for_each(|(place, time)| steps.pass(*place, at(time.into())));
            steps.mark(Mark::End, at(places.len() as f64));
            reported(&steps)
        };
        assert_eq!(run(&[1, 1, 2, 1, 1, 2]), (Timed::Call, 3.0));
        assert_eq!(run(&[&[1, 2, 1, 2, 1][..], &[3; 15]].concat()), (Timed::Program, 20.0));
        assert_eq!(run(&[&[1, 2, 1][..], &[3; 15]].concat()), (Timed::Program, 18.0));
    }
}
