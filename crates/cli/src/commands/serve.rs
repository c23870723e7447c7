use std::{cmp::Ordering, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{ArgAction, Args, builder::NonEmptyStringValueParser};
use itertools::Itertools;
use vramscope_plan::{Demand, EngineFlags, Serve};
use vramscope_report::{Assumption, Limits, Report, Run, Serving};

use crate::{
    flags::{CardFlags, GuardFlags, PriceFlag, PythonFlag, values},
    outputs::Outputs,
    progress,
    status::{Status, bad_input},
};

const MAX_REQUESTS: u64 = 100_000;

/// How many users does this card hold, how fast, and at what cost? Starts your own vLLM, with no weights and no GPU
#[derive(Args)]
#[command(
    after_help = "Example: vramscope serve Qwen/Qwen3-8B --gpu l40s --length 8k -- --kv-cache-dtype fp8"
)]
pub struct Arguments {
    /// A Hub id, a model's folder, or a config file
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    model: String,

    /// Any flags of `vllm serve`. They override --length and --count
    #[arg(last = true, value_name = "VLLM_FLAGS")]
    engine_flags: Vec<String>,

    /// The most tokens of one request, with its prompt and its answer [default: just those, or the model's longest]
    #[arg(long, value_name = "N", value_parser = values::count)]
    length: Option<u64>,

    /// Exit with status 0 only if every verdict is `fits`
    #[arg(long)]
    strict: bool,

    /// If it does not start, do not look for changes that do
    #[arg(long)]
    no_suggestions: bool,

    #[command(flatten)]
    python: PythonFlag,
    #[command(flatten)]
    benchmark: BenchmarkFlags,
    #[command(flatten)]
    price: PriceFlag,
    #[command(flatten)]
    card: CardFlags,
    #[command(flatten)]
    guard: GuardFlags,
    #[command(flatten)]
    outputs: Outputs,
}

#[derive(Args)]
#[command(next_help_heading = "Benchmark")]
struct BenchmarkFlags {
    /// The tokens of each prompt [default: all that --length leaves]
    #[arg(long, value_name = "N", value_parser = values::count)]
    prompt_tokens: Option<u64>,

    /// The tokens of each answer [default: 256]
    #[arg(long, value_name = "N", value_parser = values::count)]
    new_tokens: Option<u64>,

    /// How many of a prompt's tokens all requests share
    #[arg(long, value_name = "N", value_parser = values::count)]
    prefix_tokens: Option<u64>,

    /// The users, who start together and send again when answered [default: from one to all that it holds]
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set, value_parser = requests)]
    users: Vec<u64>,

    /// The requests of all users together [default: 2 to 5 for each, or 500 with --rate]
    #[arg(long, value_name = "N", value_parser = requests)]
    requests: Option<u64>,

    /// Requests a second, at random times. One --users then limits how many are open
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set, value_parser = rate)]
    rate: Vec<f64>,

    /// Find the most users whose median wait for the first token is within this, such as 500ms
    #[arg(long, value_name = "TIME", value_parser = values::seconds)]
    max_first_token: Option<Duration>,

    /// The same for each further token, such as 30ms
    #[arg(long, value_name = "TIME", value_parser = values::seconds)]
    max_per_token: Option<Duration>,
}

fn requests(text: &str) -> Result<u64, String> {
    let count = values::count(text)?;
    (count <= MAX_REQUESTS).then_some(count).ok_or(format!("a benchmark has at most {MAX_REQUESTS}"))
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.trim().parse().ok().filter(|rate| (1e-3..=1e6).contains(rate));
    rate.ok_or("expected requests a second from 0.001 to 1000000, such as 4 or 0.5")
}

impl BenchmarkFlags {
    fn demand(self) -> Result<Demand> {
        let Self { prompt_tokens, new_tokens, users, requests, rate: rates, .. } = self;
        if !rates.is_empty() && users.len() > 1 {
            return Err(bad_input(
                "with --rate, --users limits the open requests. Give it one number, or drop it",
            ));
        } else if rates.is_empty() && requests.is_some() && users.iter().max() > requests.as_ref() {
            return Err(bad_input(
                "each user sends a request at the start. Raise --requests, or lower --users",
            ));
        }
        let [first_token, per_token] =
            [self.max_first_token, self.max_per_token].map(|it| Some(it?.as_secs_f64()));
        let limits = first_token.or(per_token).map(|_| Limits { first_token, per_token });
        let prefix_tokens = self.prefix_tokens.unwrap_or(0);
        Ok(Demand { prompt_tokens, new_tokens, prefix_tokens, users, requests, rates, limits })
    }
}

impl Arguments {
    pub fn run(self) -> Result<Status> {
        let mut report = Report::new();
        let (gpus, demand) = (self.card.resolve_some(&mut report.assumed)?, self.benchmark.demand()?);
        let length = self.length.or(demand.length());
        let counts = self.card.counts().into_iter().map(Some).pad_using(1, |_| None);
        let layouts: Vec<_> =
            counts.map(|count| EngineFlags::new(count, length, self.engine_flags.clone())).try_collect()?;
        let cards = layouts[0].cards()?;
        if layouts.iter().dedup().count() < layouts.len() {
            return Err(bad_input(
                "vLLM's flags fix the number of cards. Drop -tp, or give --count one number",
            ));
        } else if let Some(asked) = self.card.counts().first().filter(|asked| **asked != cards) {
            let reason = format!("vLLM's flags override your {asked}");
            report.assumed.push(Assumption::new("--count", cards, &reason));
        }
        if let (None, Some(length)) = (self.length, length) {
            report.assumed.push(Assumption::new("--length", length, "just a prompt and its answer"));
        }
        // vLLM takes a while to start. Its own flags may still change the length.
        if let Some(length) = length.filter(|_| self.engine_flags.is_empty()) {
            demand.lengths(length)?;
        }
        let (prices, is_ranked) = (self.price.resolve(&gpus)?, demand.limits.is_some());
        let prices = if is_ranked { prices.for_ranking(&gpus)? } else { prices };
        let model = PathBuf::from(&self.model);
        self.outputs.check(&[vec![model.join("config.json"), model], self.card.inputs()].concat())?;

        Serve {
            python: self.python.path_with("vllm"),
            model: self.model,
            servers: gpus.into_iter().cartesian_product(layouts).collect(),
            demand,
            suggest: !self.no_suggestions,
            guard: self.guard.files(),
            network: self.guard.network(),
        }
        .run(&mut report, &mut progress::bar())?;
        report.interrupted = vramscope_launch::was_interrupted();
        prices.apply(&mut report, cards);
        if is_ranked {
            let rank = |run: &Run| run.server().and_then(Serving::rank).unwrap_or((f64::INFINITY, 0.0));
            report.runs.sort_by(|one, other| rank(one).partial_cmp(&rank(other)).unwrap_or(Ordering::Equal));
        }
        self.outputs.deliver(&report, false)?;
        let serves_none =
            report.runs.first().and_then(Run::server).is_some_and(|it| it.users_within_limits == Some(0));
        Ok(match Status::of_dry_runs(&report, self.strict) {
            Status::Done if serves_none => Status::OutOfMemory,
            status => status,
        })
    }
}
