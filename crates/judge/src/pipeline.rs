//! Puts the clocks of a pipeline's stages together, to find how long each waits for the others.
//!
//! Each ran on a clock of its own, as if every message were there at once. A message that is late delays all
//! that its receiver does afterwards.

use std::{array, collections::HashMap};

use itertools::Itertools;
use vramscope_protocol::clock::{Meeting, Moment};

pub struct Waits {
    /// For each stage, in a step after the first.
    pub idle: Vec<Moment>,
    /// Whether every message that was waited for had its sender.
    pub is_whole: bool,
}

#[derive(Default)]
struct Message {
    /// How many parts have yet to be given, and when the latest was.
    missing: usize,
    ready: Option<Moment>,
}

struct Stage<'a> {
    left: &'a [Meeting],
    delay: Moment,
    /// The delay at the end of each step.
    steps: Vec<Moment>,
}

fn join(first: Moment, second: Moment, with: fn(f64, f64) -> f64) -> Moment {
    array::from_fn(|index| with(first[index], second[index]))
}

impl Stage<'_> {
    /// Goes on until it has to wait for another stage. Returns whether it got anywhere.
    fn advance(&mut self, messages: &mut HashMap<u64, Message>) -> bool {
        let before = self.left.len();
        while let [meeting, rest @ ..] = self.left {
            match *meeting {
                Meeting::Gives { message, at } => {
                    let (message, at) =
                        (messages.entry(message).or_default(), join(at, self.delay, |a, b| a + b));
                    message.missing -= 1;
                    message.ready = Some(join(at, message.ready.unwrap_or(at), f64::max));
                }
                Meeting::Needs { message, at, takes } => match messages.get(&message) {
                    Some(&Message { missing: 0, ready: Some(ready) }) => {
                        let late = join(join(ready, takes, |a, b| a + b), at, |a, b| a - b);
                        self.delay = join(self.delay, late, f64::max);
                    }
                    _ => break,
                },
                Meeting::Step => self.steps.push(self.delay),
            }
            self.left = rest;
        }
        self.left.len() < before
    }

    /// The first step also waits for the other stages to load.
    fn idle(&self) -> Moment {
        let [first, .., last] = self.steps[..] else { return Moment::default() };
        join(last, first, |a, b| a - b).map(|delay| delay / (self.steps.len() - 1) as f64)
    }
}

pub fn waits(logs: &[&[Meeting]]) -> Waits {
    let ends = |log: &[Meeting]| Vec::from_iter(log.iter().positions(|meeting| *meeting == Meeting::Step));
    // A log has a limit, which some stages reach sooner.
    let steps = logs.iter().map(|log| ends(log).len()).min().unwrap_or(0);
    if steps < 2 {
        return Waits { idle: vec![Moment::default(); logs.len()], is_whole: false };
    }
    let logs = Vec::from_iter(logs.iter().map(|log| &log[..=ends(log)[steps - 1]]));
    let mut messages: HashMap<u64, Message> = HashMap::new();
    for meeting in logs.iter().copied().flatten() {
        if let Meeting::Gives { message, .. } = meeting {
            messages.entry(*message).or_default().missing += 1;
        }
    }
    let stage = |log| Stage { left: log, delay: Moment::default(), steps: Vec::new() };
    let (mut stages, mut is_whole) = (Vec::from_iter(logs.iter().copied().map(stage)), true);
    loop {
        while stages.iter_mut().fold(false, |has_moved, stage| stage.advance(&mut messages) | has_moved) {}
        let has_sender = |stage: &Stage| matches!(stage.left, [Meeting::Needs { message, .. }, ..] if messages.contains_key(message));
        let Some(stuck) = stages.iter_mut().filter(|it| !it.left.is_empty()).min_by_key(|it| has_sender(it))
        else {
            break;
        };
        // What was missed before the first step ended changes no figure.
        is_whole &= stuck.steps.is_empty();
        stuck.left = &stuck.left[1..];
    }
    Waits { idle: stages.iter().map(Stage::idle).collect(), is_whole }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// GPipe, with a second for each forward pass and two for each backward pass.
    fn gpipe(stage: u64, stages: u64, batches: u64) -> Vec<Meeting> {
        let (mut log, mut now) = (Vec::new(), 0.0);
        for step in 0..3 {
            for (seconds, from, to) in
                [(1.0, stage.wrapping_sub(1), stage + 1), (2.0, stage + 1, stage.wrapping_sub(1))]
            {
                for batch in 0..batches {
                    let message =
                        |from: u64, to: u64| ((step * batches + batch) * stages + from) * stages + to;
                    log.extend((from < stages).then(|| Meeting::Needs {
                        message: message(from, stage),
                        at: [now; 4],
                        takes: [0.0; 4],
                    }));
                    now += seconds;
                    log.extend(
                        (to < stages).then(|| Meeting::Gives { message: message(stage, to), at: [now; 4] }),
                    );
                }
            }
            log.push(Meeting::Step);
        }
        log
    }

    #[test]
    fn every_stage_idles_for_one_pass_of_each_other_stage() {
        for (stages, batches) in [(2, 1), (4, 8), (16, 3)] {
            let logs = Vec::from_iter((0..stages).map(|stage| gpipe(stage, stages, batches)));
            let waits = waits(&Vec::from_iter(logs.iter().map(Vec::as_slice)));
            assert!(waits.is_whole);
            assert_eq!(waits.idle, vec![[3.0 * (stages - 1) as f64; 4]; stages as usize]);
        }
    }

    #[test]
    fn a_stage_that_did_not_run_is_missed() {
        assert!(!waits(&[&gpipe(0, 3, 2), &gpipe(1, 3, 2)]).is_whole);
    }
}
