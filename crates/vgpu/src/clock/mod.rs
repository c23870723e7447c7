//! The virtual clock: when each kernel would run on a real card. It never reads the true time, so a program gets
//! the same figures on any machine. Like the ledger, it is safe Rust with no global state.

#![forbid(unsafe_code)]

mod meetings;
mod queues;
mod steps;
mod tally;

use std::collections::VecDeque;

use vramscope_cost::{Caller, Engine, Kernel, Times};
use vramscope_protocol::clock::{Mark, Reading};
use vramscope_report::{EstimatedTiming, KernelKind, TimelineEvent, Timer};

use meetings::Meetings;
pub use meetings::Messages;
pub use queues::{Queues, Slot, Stream};
use steps::Steps;
pub use tally::Tally;

const MAX_TIMERS: usize = 8;
/// A timeline keeps the last so many kernels.
const MAX_TIMELINE: usize = 200_000;

/// Where a kernel is launched from.
#[derive(Clone, Copy, Default)]
pub struct Source {
    pub origin: u32,
    /// Its place in a model, if it is in one.
    pub place: Option<u64>,
    pub caller: Caller,
}

#[derive(Default)]
pub struct Clock {
    pub queues: Queues,
    steps: Steps,
    meetings: Meetings,
    timers: VecDeque<Timer>,
    /// It is `None` unless a timeline was asked for.
    timeline: Option<VecDeque<TimelineEvent>>,
}

impl Clock {
    pub fn new(keeps_timeline: bool) -> Self {
        Self { timeline: keeps_timeline.then(VecDeque::new), ..Self::default() }
    }

    /// An operator's `launches` run as one kernel.
    pub fn launch(
        &mut self,
        kernel: &Kernel,
        launches: u32,
        stream: Stream,
        source: Source,
        messages: &Messages,
    ) {
        if let Some(place) = source.place {
            self.steps.pass(place, self.queues.horizon());
        }
        self.spend_on_host(Times::of_operator(source.caller, launches, kernel.host_seconds));
        self.steps.piece.count(kernel, launches, source.origin);
        let time = Times::on_card(&kernel.time);
        let start = self.queue(kernel.name, kernel.kind, stream, kernel.engine, time);
        if kernel.kind == KernelKind::Collective {
            self.queues.occupy(stream.card, time * kernel.share_of_card);
            self.meetings.launch(messages, stream, start, time);
        } else {
            self.meetings.follow(stream, start);
        }
    }

    /// Runs the kernels that a graph has captured.
    pub fn replay(&mut self, graph: &Tally, stream: Stream) {
        self.spend_on_host(Times::of_operator(Caller::Forward, 1, 0.0));
        self.steps.piece.add(graph, 1.0);
        self.queue("CUDA graph", KernelKind::Other, stream, Some(Engine::Multiprocessors), graph.elapsed);
    }

    pub fn record(&mut self, event: usize, stream: Stream) {
        self.spend_on_host(Times::of_event());
        self.queues.record(event, stream);
        self.meetings.record(event, stream);
    }

    pub fn hold_stream(&mut self, stream: Stream, event: usize) {
        self.queues.hold_stream(stream, self.queues.time_of(event));
        self.meetings.wait(event, self.queues.next_on(stream));
    }

    /// The seconds between two events.
    pub fn between(&mut self, start: usize, end: usize) -> f64 {
        let time = self.queues.time_of(end) - self.queues.time_of(start);
        let timer = Timer { time: time.estimate(), roofline_seconds: time.roofline };
        push_within(&mut self.timers, timer, MAX_TIMERS);
        time.likely
    }

    pub fn mark(&mut self, mark: Mark) {
        let skipped = self.steps.mark(mark, self.queues.horizon());
        self.queues.skip(skipped);
        if mark == Mark::Step {
            self.meetings.end_step(self.queues.horizon());
        }
    }

    /// The estimate, if any kernel has run.
    pub fn read(&mut self) -> Option<Reading> {
        let (of, tally) = self.steps.to_report();
        let timing = EstimatedTiming {
            of,
            first_token: self.steps.first_token.map(Times::estimate),
            timers: self.timers.iter().copied().collect(),
            left_out: Vec::from_iter(
                self.steps.has_long_first().then(|| "what only the first step did".into()),
            ),
            ..tally.describe()
        };
        let origins = tally.origins.iter().map(|(origin, seconds)| (*origin, *seconds)).collect();
        let timeline = self.timeline.take().unwrap_or_default().into();
        (tally.launches > 0.0).then_some(Reading {
            timing,
            origins,
            timeline,
            meetings: self.meetings.take(),
        })
    }

    fn spend_on_host(&mut self, time: Times) {
        self.queues.spend_on_host(time);
        self.steps.piece.host += time;
    }

    fn queue(
        &mut self,
        name: &str,
        kind: KernelKind,
        stream: Stream,
        engine: Option<Engine>,
        time: Times,
    ) -> Times {
        let Slot { stream_number, launched, start, end } = self.queues.launch(stream, engine, time);
        if let Some(timeline) = &mut self.timeline {
            let (name, card) = (name.into(), stream.card);
            let event =
                TimelineEvent { name, kind, card, stream: stream_number, launched, start: start.likely, end };
            push_within(timeline, event, MAX_TIMELINE);
        }
        start
    }
}

fn push_within<T>(latest: &mut VecDeque<T>, item: T, limit: usize) {
    if latest.len() == limit {
        latest.pop_front();
    }
    latest.push_back(item);
}
