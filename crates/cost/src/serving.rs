//! Turns the times of single steps into what each user of a busy server sees.
//!
//! Each user sends the next request as soon as the last one ends, and they are evenly spread in time. A prompt is
//! read in steps that also decode for everyone else, and so share one reading of the weights.

use vramscope_protocol::worker::{Decoding, Served};
use vramscope_report::{Estimate, Load};

/// The range allows for the API server and the scheduler, which no clock sees: this much for each request, and for
/// each user in each step. Like the next, they are just enough for the published times in `docs/accuracy.md`.
const SERVER_PER_REQUEST: f64 = 5e-3;
const SERVER_PER_USER: f64 = 0.15e-3;
/// vLLM's own kernels can be faster than those in the tables.
const LEAST_SHARE: f64 = 0.85;

/// What a user sees at each load that was timed. `budget` is the most tokens in one step.
pub fn loads(served: &Served, budget: u64) -> Vec<Load> {
    let Some(alone) = served.decoding.first() else { return Vec::new() };
    let load = |&Decoding { users, step }: &Decoding| {
        let at = |end: fn(Estimate) -> f64| {
            let steps = Steps { prefill: end(served.prefill), alone: end(alone.step), loaded: end(step) };
            steps.as_seen(served, users, budget)
        };
        let [likely, low, high] = [at(|time| time.seconds), at(|time| time.low), at(|time| time.high)];
        let server = Seen::new(served, SERVER_PER_REQUEST, users as f64 * SERVER_PER_USER);
        let range = |pick: fn(Seen) -> f64| {
            let seconds = pick(likely);
            let (low, high) = (pick(low).min(LEAST_SHARE * seconds), pick(high).max(seconds) + pick(server));
            Estimate { seconds, low, high }
        };
        let request = range(|seen| seen.request);
        Load {
            users,
            first_token: range(|seen| seen.first_token),
            per_token: range(|seen| seen.per_token),
            request,
            tokens_per_s: (users * served.new_tokens) as f64 / request.seconds,
            cost_per_million_tokens: None,
        }
    };
    served.decoding.iter().map(load).collect()
}

/// The seconds to read one whole prompt, to decode for one user, and to decode for all.
struct Steps {
    prefill: f64,
    alone: f64,
    loaded: f64,
}

#[derive(Clone, Copy)]
struct Seen {
    first_token: f64,
    per_token: f64,
    request: f64,
}

impl Seen {
    fn new(served: &Served, first_token: f64, per_token: f64) -> Self {
        Self { first_token, per_token, request: first_token + (served.new_tokens - 1) as f64 * per_token }
    }
}

impl Steps {
    fn as_seen(&self, served: &Served, users: u64, budget: u64) -> Seen {
        let (chunks, decoded) =
            (served.prompt_tokens.div_ceil(budget) as f64, (served.new_tokens - 1) as f64);
        if users == 1 {
            return Seen::new(served, self.prefill, self.loaded);
        }
        let (users, prompt) = (users as f64, served.prompt_tokens as f64);
        // In the life of one request, every user has one prompt read. If those do not fit in its own steps, it
        // has to wait for more.
        let steps = (chunks + decoded).max(users * prompt / budget as f64);
        let added = (self.prefill - chunks.min(steps / users) * self.alone).max(0.0);
        let per_token = self.loaded + (users - 1.0) * added / (steps - chunks).max(1.0);
        // It also waits for the step that is under way.
        let waiting = self.loaded + (steps - chunks - decoded) * per_token;
        Seen::new(served, waiting + chunks * self.loaded + added, per_token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn served(new_tokens: u64, users: u64) -> Vec<Load> {
        let exactly = |seconds| Estimate { seconds, low: seconds, high: seconds };
        let decoding =
            [(1, 0.01), (users, 0.02)].map(|(users, step)| Decoding { users, step: exactly(step) });
        let served = Served {
            requests: 0,
            prompt_tokens: 1000,
            new_tokens,
            prefill: exactly(0.11),
            decoding: decoding.into(),
            has_unpriced_layers: false,
        };
        loads(&served, 1000)
    }

    #[test]
    fn the_prompts_of_others_slow_each_token() {
        let [alone, busy] = &served(101, 11)[..] else { panic!() };
        assert_eq!((alone.first_token.seconds, alone.per_token.seconds), (0.11, 0.01));
        assert!((busy.per_token.seconds - 0.03).abs() < 1e-9, "{busy:?}");
        assert!((busy.first_token.seconds - 0.14).abs() < 1e-9, "{busy:?}");
    }

    #[test]
    fn the_range_allows_for_the_server_and_widens_with_the_load() {
        let [alone, busy] = &served(101, 11)[..] else { panic!() };
        let above = |time: Estimate| time.high - time.seconds;
        assert!(alone.per_token.low < 0.009 && above(alone.first_token) > 0.004, "{alone:?}");
        assert!(above(busy.per_token) > 10.0 * above(alone.per_token), "{busy:?}");
    }

    #[test]
    fn no_more_requests_end_than_prompts_can_be_read() {
        let busy = served(2, 500)[1];
        let requests_per_s = busy.tokens_per_s / 2.0;
        assert!(requests_per_s < 1.0 / 0.11 && requests_per_s > 0.99 / 0.12, "{busy:?}");
    }
}
