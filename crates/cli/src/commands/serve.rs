use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, builder::NonEmptyStringValueParser};
use vramscope_plan::{EngineFlags, Serve};
use vramscope_report::{Assumption, Report};

use crate::{
    flags::{CardFlags, GuardFlags, PriceFlag, PythonFlag, values},
    outputs::Outputs,
    progress,
    status::Status,
};

/// How many users does this card hold? Starts your own vLLM, with no weights and no GPU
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

    /// The most tokens of one request, with its prompt and its answer [default: the model's longest]
    #[arg(long, value_name = "N", value_parser = values::count)]
    length: Option<u64>,

    /// How many of those are the answer, for the speed [default: 256]
    #[arg(long, value_name = "N", value_parser = values::count)]
    new_tokens: Option<u64>,

    /// Exit with status 0 only if every verdict is `fits`
    #[arg(long)]
    strict: bool,

    /// If it does not start, do not look for changes that do
    #[arg(long)]
    no_suggestions: bool,

    #[command(flatten)]
    python: PythonFlag,
    #[command(flatten)]
    price: PriceFlag,
    #[command(flatten)]
    card: CardFlags,
    #[command(flatten)]
    guard: GuardFlags,
    #[command(flatten)]
    outputs: Outputs,
}

impl Arguments {
    pub fn run(self) -> Result<Status> {
        let mut report = Report::new();
        let gpus = self.card.resolve_some(&mut report.assumed)?;
        let flags = EngineFlags::new(self.card.count()?, self.length, self.engine_flags)?;
        let cards = flags.cards()?;
        if let Some(asked) = self.card.count()?.filter(|asked| *asked != cards) {
            let reason = format!("vLLM's flags override your {asked}");
            report.assumed.push(Assumption::new("--count", cards, &reason));
        }
        let prices = self.price.resolve(&gpus)?;
        let model = PathBuf::from(&self.model);
        self.outputs.check(&[vec![model.join("config.json"), model], self.card.inputs()].concat())?;

        let (python, suggest) = (self.python.path_with("vllm"), !self.no_suggestions);
        Serve {
            python,
            model: self.model,
            gpus,
            flags,
            new_tokens: self.new_tokens,
            suggest,
            guard: self.guard.files(),
            network: self.guard.network(),
        }
        .run(&mut report, &mut progress::bar())?;
        report.interrupted = vramscope_launch::was_interrupted();
        prices.apply(&mut report, cards);
        self.outputs.deliver(&report, false)?;
        Ok(Status::of_dry_runs(&report, self.strict))
    }
}
