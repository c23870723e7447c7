//! Logs where this process's clock depends on those of other ranks. `judge` puts the logs together.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use vramscope_cost::Times;
use vramscope_protocol::clock::Meeting;

use super::Stream;

/// The steps that fit in so many are enough for a mean.
const MAX_MEETINGS: usize = 100_000;

/// The messages of one of NCCL's kernels, by their numbers.
#[derive(Default)]
pub struct Messages {
    pub given: Vec<u64>,
    pub needed: Vec<u64>,
}

struct Awaited {
    message: u64,
    stream: Stream,
    takes: Times,
}

#[derive(Default)]
pub struct Meetings {
    log: Vec<Meeting>,
    /// What has been asked for, and not yet waited for.
    awaited: Vec<Awaited>,
    /// The messages that each event comes after.
    events: BTreeMap<usize, Vec<u64>>,
}

impl Meetings {
    pub fn launch(&mut self, messages: &Messages, stream: Stream, start: Times, takes: Times) {
        for &message in &messages.given {
            self.push(Meeting::Gives { message, at: start.moment() });
        }
        self.awaited.extend(messages.needed.iter().map(|&message| Awaited { message, stream, takes }));
    }

    pub fn record(&mut self, event: usize, stream: Stream) {
        let before =
            Vec::from_iter(self.awaited.iter().filter(|it| it.stream == stream).map(|it| it.message));
        if before.is_empty() {
            self.events.remove(&event)
        } else {
            self.events.insert(event, before)
        };
    }

    /// A stream or the host has waited for an event, and would go on `at` this time.
    pub fn wait(&mut self, event: usize, at: Times) {
        if let Some(messages) = self.events.remove(&event) {
            self.need(at, |awaited| messages.contains(&awaited.message));
        }
    }

    /// A kernel starts on a stream, and so after all that was asked for there.
    pub fn follow(&mut self, stream: Stream, at: Times) {
        self.need(at, |awaited| awaited.stream == stream);
    }

    pub fn end_step(&mut self, at: Times) {
        self.need(at, |_| true);
        self.push(Meeting::Step);
    }

    /// The log, if the steps have messages. Those of loading alone make no pipeline.
    pub fn take(&mut self) -> Vec<Meeting> {
        let steps = Vec::from_iter(self.log.split(|meeting| *meeting == Meeting::Step));
        let timed = if steps.len() > 2 { &steps[1..steps.len() - 1] } else { &steps[..1] };
        let is_pair = |step: &[Meeting]| {
            // A collective is both given and needed, and so drops out.
            let mut unmatched = BTreeSet::new();
            for meeting in step {
                if let Meeting::Gives { message, .. } | Meeting::Needs { message, .. } = meeting
                    && !unmatched.insert(message)
                {
                    unmatched.remove(message);
                }
            }
            !unmatched.is_empty()
        };
        if timed.iter().copied().all(is_pair) { mem::take(&mut self.log) } else { Vec::new() }
    }

    fn need(&mut self, at: Times, is_due: impl Fn(&Awaited) -> bool) {
        for Awaited { message, takes, .. } in Vec::from_iter(self.awaited.extract_if(.., |it| is_due(it))) {
            self.push(Meeting::Needs { message, at: at.moment(), takes: takes.moment() });
        }
    }

    fn push(&mut self, meeting: Meeting) {
        if self.log.len() < MAX_MEETINGS {
            self.log.push(meeting);
        }
    }
}
