//! Cuts a program's time into steps and calls, and picks the one to report.

use std::mem;

use vramscope_cost::Times;
use vramscope_protocol::clock::Mark;
use vramscope_report::Timed;

use super::Tally;

/// A first step that takes so many times as long as any other does more than make the optimizer's state.
const LONG_FIRST: f64 = 4.0;

fn time(tally: &Tally) -> f64 {
    tally.steady().likely
}

/// Stretches of one kind, one after another.
#[derive(Default)]
struct Series {
    open: Tally,
    first: Option<Tally>,
    /// The sum of the others, and how many they are.
    rest: Tally,
    others: f64,
    /// The first also fills caches and makes state, so this one counts in its place.
    most_like_first: Option<Tally>,
}

impl Series {
    fn end_one(&mut self) {
        let ended = mem::take(&mut self.open);
        self.add(&ended, 1.0);
    }

    fn add(&mut self, ended: &Tally, times: f64) {
        let Some(first) = &self.first else { return self.first = Some(ended.clone()) };
        self.rest.add(ended, times);
        self.others += times;
        let distance = |tally| (time(tally) - time(first)).abs();
        if self.most_like_first.as_ref().is_none_or(|other| distance(ended) < distance(other)) {
            self.most_like_first = Some(ended.clone());
        }
    }

    fn mean(&self) -> Option<Tally> {
        let (mut mean, share) = (Tally::default(), (self.others + 1.0).recip());
        mean.add(self.most_like_first.as_ref()?, share);
        mean.add(&self.rest, share);
        Some(mean)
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
                    self.calls.add(&self.last_lap, times);
                } else {
                    self.calls.open.add(&self.last_lap, times);
                }
                self.cut_at += self.last_lap.elapsed * times;
            }
            Mark::FirstToken => self.first_token = Some(self.whole.steady()),
            Mark::DataWait { seconds } => self.piece.data_wait += seconds,
            // A pipeline may call its first model twice, and then spend its time in others.
            Mark::End
                if self.calls.first.as_ref().is_some_and(|it| time(&self.calls.open) > 2.0 * time(it)) => {}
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

    pub fn to_report(&self) -> (Timed, Tally) {
        let explains_most = |call: &Tally| 2.0 * time(call) * (self.calls.others + 1.0) > time(&self.whole);
        match (self.steps.mean(), &self.steps.first, self.calls.mean().filter(explains_most)) {
            _ if self.is_one_call => (Timed::Call, self.whole.clone()),
            (Some(step), ..) => (Timed::Step, step),
            (_, Some(step), _) => (Timed::FirstStep, step.clone()),
            (_, _, Some(call)) => (Timed::Call, call),
            _ => (Timed::Program, self.whole.clone()),
        }
    }

    pub fn has_long_first(&self) -> bool {
        let pair = self.steps.first.as_ref().zip(self.steps.most_like_first.as_ref());
        pair.is_some_and(|(first, other)| first.elapsed.graph > LONG_FIRST * time(other))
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
    fn the_mean_has_all_that_the_loop_does_and_not_what_only_the_first_step_did() {
        let ends = [9.0, 11.0, 13.0, 53.0, 55.0].map(|time| (Mark::Step, time));
        assert_eq!(marked(&ends[..3]), (Timed::Step, 2.0));
        assert_eq!(marked(&[21.0, 22.0, 42.0, 43.0].map(|time| (Mark::Step, time))), (Timed::Step, 10.5));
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
