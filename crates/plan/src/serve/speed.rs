//! Which benchmarks a running engine is put through, and the most users that it serves within limits.

use std::collections::BTreeMap;

use vramscope_cost::{
    Model,
    serving::{Benchmark, Scheduler, Server},
};
use vramscope_gpus::VirtualGpu;
use vramscope_launch::{Error, Line, Result};
use vramscope_protocol::{
    serving::{Lengths, Started, Turn, Turned},
    worker::{Reply, Request},
};
use vramscope_report::{Limits, Load, Speed};

/// The numbers of users that are timed unasked, up to half of those that there is room for. The most is timed too.
const USERS: [u64; 5] = [1, 8, 32, 128, 512];
const NEW_TOKENS: u64 = 256;
/// Each user sends so many requests, so that the first burst does not decide the medians.
pub const REQUESTS_EACH: u64 = 5;
/// Many users send fewer, so that there are no more than this, but each sends two at least.
const MOST_REQUESTS: u64 = 1280;
/// An open stream has so many.
const REQUESTS_AT_A_RATE: u64 = 500;

/// What the user says of the requests. Whatever is left out gets a default from the engine.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub prompt_tokens: Option<u64>,
    pub new_tokens: Option<u64>,
    pub prefix_tokens: u64,
    pub users: Vec<u64>,
    pub requests: Option<u64>,
    pub rates: Vec<f64>,
    pub limits: Option<Limits>,
}

impl Demand {
    /// The length that its requests need, if it gives their prompts.
    pub fn length(&self) -> Option<u64> {
        Some(self.prompt_tokens? + self.new_tokens.unwrap_or(NEW_TOKENS))
    }

    /// The lengths of its requests, on an engine that takes up to `length` tokens.
    pub fn lengths(&self, length: u64) -> Result<Lengths> {
        let room = self.prompt_tokens.map_or(length / 2, |prompt| length.saturating_sub(prompt));
        let new_tokens = self.new_tokens.unwrap_or(NEW_TOKENS.min(room).max(1));
        let prompt_tokens = self.prompt_tokens.unwrap_or(length.saturating_sub(new_tokens));
        Err(Error::Input(if prompt_tokens == 0 {
            format!("{new_tokens} new tokens leave no room for a prompt in {length}. Lower --new-tokens")
        } else if prompt_tokens + new_tokens > length {
            format!(
                "{prompt_tokens} tokens and {new_tokens} new ones do not fit in a length of {length}. Raise --length"
            )
        } else if self.prefix_tokens > prompt_tokens {
            format!(
                "the prefix is part of the prompt, which has {prompt_tokens} tokens. Lower --prefix-tokens"
            )
        } else {
            return Ok(Lengths { prompt_tokens, new_tokens, prefix_tokens: self.prefix_tokens });
        }))
    }
}

/// vLLM's scheduler, in the worker.
struct Remote<'a>(&'a mut Line);

impl Scheduler for Remote<'_> {
    type Error = Error;

    fn begin(&mut self, lengths: Lengths) -> Result<()> {
        self.0.send(&Request::Benchmark(lengths))
    }

    fn take(&mut self, turn: Turn) -> Result<Turned> {
        self.0.send(&Request::Turn(turn))?;
        match self.0.receive()? {
            Reply::Turned(turned) => Ok(turned),
            other => Err(self.0.unexpected(&other)),
        }
    }
}

/// The speed, and the users within the limits if there are any.
pub fn estimate(
    demand: &Demand,
    engine: &Started,
    gpu: VirtualGpu,
    line: &mut Line,
) -> Result<(Speed, Option<u64>)> {
    let (lengths, model) = (demand.lengths(engine.length)?, Model::in_cluster(gpu.card, gpu.cluster));
    line.send(&Request::CountUsers { length: lengths.prompt_tokens + lengths.new_tokens })?;
    let room = match line.receive()? {
        Reply::Users { count } => count.clamp(1, engine.max_sequences),
        other => return Err(line.unexpected(&other)),
    };
    let server = Server { model: &model, engine };
    let mut run = |users: Option<u64>, rate: Option<f64>| {
        let usual = users
            .filter(|_| rate.is_none())
            .map_or(REQUESTS_AT_A_RATE, |users| (users * REQUESTS_EACH).min(MOST_REQUESTS).max(2 * users));
        let requests = demand.requests.unwrap_or(usual).max(users.filter(|_| rate.is_none()).unwrap_or(1));
        let load = server.run(&Benchmark { lengths, users, requests, rate }, &mut Remote(line))?;
        load.ok_or_else(|| line.internal_error("vLLM's scheduler left a request unanswered"))
    };

    let mut by_users = BTreeMap::new();
    let unasked = USERS.into_iter().filter(|users| 2 * users <= room).chain([room]);
    let asked = if demand.users.is_empty() { unasked.collect() } else { demand.users.clone() };
    let mut loads = Vec::new();
    for rate in &demand.rates {
        loads.push(run(demand.users.first().copied(), Some(*rate))?);
    }
    for users in asked.into_iter().filter(|_| demand.rates.is_empty()) {
        by_users.insert(users, run(Some(users), None)?);
    }
    // A shared prefix leaves room for more than the cache was counted to hold.
    let most = if lengths.prefix_tokens > 0 { engine.max_sequences } else { room };
    let within = |limits| most_within(limits, most, &mut by_users, |users| run(Some(users), None));
    let users_within_limits = demand.limits.map(within).transpose()?;
    loads.extend(by_users.into_values());

    let has_unpriced_layers = engine.stages.iter().any(|stage| stage.has_unpriced_layers);
    let speed = Speed {
        prompt_tokens: lengths.prompt_tokens,
        new_tokens: lengths.new_tokens,
        prefix_tokens: lengths.prefix_tokens,
        loads,
        limits: demand.limits,
        scaled: model.is_scaled(),
        left_out: Vec::from_iter(
            has_unpriced_layers.then(|| "the arithmetic of recurrent and other unusual layers".into()),
        ),
        cost_per_hour: None,
    };
    Ok((speed, users_within_limits))
}

/// Bisects between the loads that are known, and adds the answer's load to them.
fn most_within(
    limits: Limits,
    most: u64,
    known: &mut BTreeMap<u64, Load>,
    mut run: impl FnMut(u64) -> Result<Load>,
) -> Result<u64> {
    let mut best = known.values().rfind(|load| load.users <= most && limits.allow(load)).copied();
    let mut low = best.map_or(0, |load| load.users);
    let mut high = known.range(low + 1..).next().map_or(most + 1, |(users, _)| *users.min(&(most + 1)));
    while high - low > 1 {
        let load = run(low.midpoint(high))?;
        if limits.allow(&load) {
            (low, best) = (load.users, Some(load));
        } else {
            high = load.users;
            // With none within the limits, one user is what came nearest.
            known.extend((high == 1).then_some((1, load)));
        }
    }
    known.extend(best.map(|load| (low, load)));
    Ok(low)
}
