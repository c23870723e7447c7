//! Sends requests to a scheduler as `vllm bench serve` would, and notes when their tokens come.

use std::collections::VecDeque;

use vramscope_protocol::serving::{Lengths, Started, Step, Turn};
use vramscope_report::{Estimate, Load};

use super::Scheduler;
use crate::{Model, Spread};

/// Each holds four in five of the published figures, with their source left out of the fit.
const OF_EACH_TOKEN: Spread = Spread::both_ways(1.22);
const OF_THE_FIRST: Spread = Spread::both_ways(1.35);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Benchmark {
    pub lengths: Lengths,
    /// The most requests that have been sent and not answered.
    pub users: Option<u64>,
    pub requests: u64,
    /// Requests a second, at random times. With none, each is sent as soon as a user is free.
    pub rate: Option<f64>,
}

pub struct Server<'a> {
    pub model: &'a Model<'a>,
    pub engine: &'a Started,
}

/// The moments in the life of a request.
#[derive(Clone, Copy, Default)]
struct Life {
    sent: f64,
    /// When the API server has read it, and handed it to the scheduler.
    arrived: f64,
    began: f64,
    ended: f64,
}

/// The users, and the API server that takes their requests one at a time.
struct Clients {
    /// When each request that is not yet sent is due.
    due: VecDeque<f64>,
    free_users: u64,
    seconds_to_read: f64,
    lives: Vec<Life>,
}

impl Clients {
    fn new(benchmark: &Benchmark, seconds_to_read: f64) -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        let gaps = Vec::from_iter((0..benchmark.requests).map(|_| -(1.0 - random.f64()).ln()));
        // The gaps are scaled so that the rate is just the one that was asked for.
        let scale = benchmark.rate.map_or(0.0, |rate| gaps.len() as f64 / rate / gaps.iter().sum::<f64>());
        let due = gaps.iter().scan(0.0, |time, gap| Some(std::mem::replace(time, *time + gap * scale)));
        Self {
            due: due.collect(),
            free_users: benchmark.users.unwrap_or(u64::MAX),
            seconds_to_read,
            lives: Vec::new(),
        }
    }

    fn send(&mut self, now: f64) {
        while self.free_users > 0
            && let Some(due) = self.due.pop_front()
        {
            let sent = due.max(now);
            let arrived =
                self.lives.last().map_or(sent, |last| last.arrived.max(sent)) + self.seconds_to_read;
            self.lives.push(Life { sent, arrived, ..Life::default() });
            self.free_users -= 1;
        }
    }
}

/// The stages of the engine, which each work on one step at a time.
#[derive(Default)]
struct Pipeline {
    free_at: Vec<f64>,
    /// When each step in flight will end.
    in_flight: VecDeque<f64>,
    latest_step: f64,
    busy: f64,
    slack: f64,
}

impl Pipeline {
    fn run(&mut self, model: &Model, engine: &Started, step: &Step, now: f64) {
        let mut time =
            step.follows.and_then(|index| self.in_flight.get(index)).map_or(now, |end| end.max(now));
        // A prompt is read in only one of the steps that it stands for.
        let further = (step.times - 1) as f64;
        let plain = (step.times > 1).then(|| Step { chunks: Vec::new(), ..step.clone() });
        self.latest_step = 0.0;
        for (stage, free_at) in engine.stages.iter().zip(&mut self.free_at) {
            let first = model.stage(engine, stage, step);
            let other = plain.as_ref().map_or(first, |plain| model.stage(engine, stage, plain));
            let seconds = first.seconds + further * other.seconds;
            time = time.max(*free_at) + seconds;
            *free_at = time;
            self.latest_step += other.seconds;
            self.busy += seconds;
            self.slack += first.slack + further * other.slack;
        }
        self.in_flight.push_back(time);
    }

    /// How many more steps like the latest would be over, with some to spare, by the time given.
    fn steps_until(&self, time: f64, now: f64) -> u64 {
        (((time - self.in_flight.back().unwrap_or(&now)) / self.latest_step) as u64).saturating_sub(2).max(1)
    }
}

impl Server<'_> {
    /// Gives `None` if the scheduler leaves a request unanswered.
    pub fn run<S: Scheduler>(
        &self,
        benchmark: &Benchmark,
        scheduler: &mut S,
    ) -> Result<Option<Load>, S::Error> {
        let (model, constants) = (self.model.for_serving(), &self.model.constants.serving);
        let reading = constants.request + constants.prompt_token * benchmark.lengths.prompt_tokens as f64;
        let mut clients = Clients::new(benchmark, reading);
        let mut pipeline = Pipeline { free_at: vec![0.0; self.engine.stages.len()], ..Pipeline::default() };
        let (mut now, mut has_step_ended, mut most_running) = (0.0, false, 0);
        let (mut arrived, mut answered, mut most_open) = (0, 0, 0);
        scheduler.begin(benchmark.lengths)?;
        clients.send(now);
        while answered < benchmark.requests {
            let arrivals = clients.lives[arrived..].partition_point(|life| life.arrived <= now);
            arrived += arrivals;
            most_open = most_open.max(arrived as u64 - answered);
            let next = clients.lives.get(arrived).map_or(f64::INFINITY, |life| life.arrived);
            let turn = Turn { arrivals, has_step_ended, quiet_steps: pipeline.steps_until(next, now) };
            let turned = scheduler.take(turn)?;

            turned.began.iter().for_each(|number| clients.lives[*number].began = now + constants.delivery);
            turned.ended.iter().for_each(|number| clients.lives[*number].ended = now + constants.delivery);
            answered += turned.ended.len() as u64;
            clients.free_users = clients.free_users.saturating_add(turned.ended.len() as u64);
            clients.send(now + constants.delivery);
            most_running = most_running.max(turned.running);

            if let Some(step) = &turned.step {
                pipeline.run(&model, self.engine, step, now);
            }
            let may_schedule_more =
                turned.step.is_some() && pipeline.in_flight.len() < self.engine.steps_in_flight;
            let end = if may_schedule_more { None } else { pipeline.in_flight.pop_front() };
            has_step_ended = end.is_some();
            now = match (end, clients.lives.get(arrived)) {
                _ if may_schedule_more || answered == benchmark.requests => now,
                (Some(end), _) => end,
                (None, Some(next)) => next.arrived,
                (None, None) => return Ok(None),
            };
        }
        let users = benchmark.users.unwrap_or(most_open);
        let load = self.figures(benchmark, &clients.lives, pipeline.slack / pipeline.busy);
        Ok(Some(Load { users, most_running: Some(most_running), ..load }))
    }

    /// `slack` is the share by which slow links would lengthen the steps.
    fn figures(&self, benchmark: &Benchmark, lives: &[Life], slack: f64) -> Load {
        let least = if self.model.is_scaled() { Spread::SCALED } else { OF_EACH_TOKEN };
        let quantiles = |spread: Spread, of: &dyn Fn(&Life) -> f64| {
            let mut all = Vec::from_iter(lives.iter().map(of));
            all.sort_by(f64::total_cmp);
            let (low, high) = (spread.low.min(least.low), spread.high.max(least.high).max(1.0 + slack));
            [0.5, 0.99].map(|share| {
                let place = share * (all.len() - 1) as f64;
                let (below, above) = (all[place as usize], all[place.ceil() as usize]);
                Estimate { seconds: 1.0, low, high }.times(below + (above - below) * place.fract())
            })
        };
        let new_tokens = benchmark.lengths.new_tokens;
        let [first_token, first_p99] = quantiles(OF_THE_FIRST, &|life| life.began - life.sent);
        let further = (new_tokens - 1).max(1) as f64;
        let [per_token, per_p99] = quantiles(OF_EACH_TOKEN, &|life| (life.ended - life.began) / further);
        let duration = lives.iter().map(|life| life.ended).fold(0.0, f64::max);
        Load {
            requests: Some(benchmark.requests),
            rate: benchmark.rate,
            first_token,
            first_token_p99: Some(first_p99),
            per_token,
            per_token_p99: Some(per_p99),
            request: quantiles(OF_EACH_TOKEN, &|life| life.ended - life.sent)[0],
            tokens_per_s: (benchmark.requests * new_tokens) as f64 / duration,
            ..Load::default()
        }
    }
}
