//! A scheduler like vLLM's, for the fit and the tests, which need thousands of benchmarks and no Python.

use std::{collections::VecDeque, convert::Infallible};

use vramscope_cost::serving::Scheduler;
use vramscope_protocol::serving::{Lengths, Started, Step, Turn, Turned};

#[derive(Clone, Copy)]
struct Request {
    number: usize,
    /// Its tokens in the cache, and those that it has been given or will be by the steps in flight.
    cached: u64,
    answered: u64,
}

/// First come, first served, within a budget of tokens. A full cache sends the newest request back.
pub struct InOrder<'a> {
    engine: &'a Started,
    cache_tokens: u64,
    lengths: Lengths,
    arrived: usize,
    waiting: VecDeque<Request>,
    running: Vec<Request>,
    /// The requests that each step in flight will begin and end.
    in_flight: VecDeque<(Vec<usize>, Vec<usize>)>,
    only_decodes: bool,
}

impl<'a> InOrder<'a> {
    pub fn new(engine: &'a Started, cache_tokens: u64) -> Self {
        let (lengths, waiting, running, in_flight) = Default::default();
        Self { engine, cache_tokens, lengths, arrived: 0, waiting, running, in_flight, only_decodes: false }
    }

    fn free(&self) -> u64 {
        self.cache_tokens.saturating_sub(self.running.iter().map(|each| each.cached).sum())
    }

    fn schedule(&mut self, most_steps: u64) -> Option<Step> {
        let Lengths { prompt_tokens, new_tokens, .. } = self.lengths;
        let mut may_admit = true;
        while self.free() < self.running.len() as u64 {
            self.waiting.push_front(Request { cached: 0, ..self.running.pop()? });
            may_admit = false;
        }
        let (mut free, mut budget) = (self.free(), self.engine.max_batched_tokens);
        let left = self.running.iter().map(|each| (new_tokens - each.answered).saturating_sub(2)).min();
        let times = left.map_or(1, |left| left.min(free / self.running.len() as u64).clamp(1, most_steps));
        let (mut step, mut began) = (Step { times, ..Step::default() }, Vec::new());
        for index in 0.. {
            if index == self.running.len() {
                let has_room = |next: &&Request| prompt_tokens + next.answered <= free;
                let is_open = may_admit && budget > 0 && (index as u64) < self.engine.max_sequences;
                let Some(next) = self.waiting.front().filter(has_room).filter(|_| is_open) else { break };
                self.running.push(*next);
                self.waiting.pop_front();
            }
            let request = &mut self.running[index];
            let wanted = prompt_tokens + request.answered - request.cached;
            let tokens = wanted.min(budget).min(free);
            if tokens == 0 || request.answered == new_tokens {
                continue;
            } else if wanted == 1 {
                step.decoding.push(request.cached + times.div_ceil(2));
            } else {
                step.chunks.push((tokens, request.cached + tokens));
            }
            began.extend((tokens == wanted && request.answered == 0).then_some(request.number));
            request.cached += tokens * times;
            request.answered += times * u64::from(tokens == wanted);
            (free, budget) = (free - tokens, budget - tokens);
        }
        self.only_decodes = step.chunks.is_empty() && step.decoding.len() == self.running.len();
        if step.chunks.is_empty() && step.decoding.is_empty() {
            return None;
        }
        let is_new = |number: &usize| self.in_flight.iter().all(|(_, ended)| !ended.contains(number));
        let done = self.running.iter().filter(|each| each.answered == new_tokens);
        let ended = done.map(|each| each.number).filter(is_new).collect();
        self.in_flight.push_back((began, ended));
        Some(step)
    }
}

impl Scheduler for InOrder<'_> {
    type Error = Infallible;

    fn begin(&mut self, lengths: Lengths) -> Result<(), Infallible> {
        *self = Self { lengths, ..Self::new(self.engine, self.cache_tokens) };
        Ok(())
    }

    fn take(&mut self, turn: Turn) -> Result<Turned, Infallible> {
        let numbers = self.arrived..self.arrived + turn.arrivals;
        self.arrived = numbers.end;
        self.waiting.extend(numbers.map(|number| Request { number, cached: 0, answered: 0 }));
        let (began, ended) =
            turn.has_step_ended.then(|| self.in_flight.pop_front()).flatten().unwrap_or_default();
        self.running.retain(|each| !ended.contains(&each.number));
        self.waiting.retain(|each| !ended.contains(&each.number));
        let is_quiet = self.only_decodes && turn.arrivals == 0 && ended.is_empty();
        let step = self.schedule(if is_quiet { turn.quiet_steps } else { 1 });
        Ok(Turned { began, ended, step, running: self.running.len() as u64 })
    }
}
