use std::path::PathBuf;

use anyhow::Result;
use clap::{
    ArgAction, Args,
    builder::{NonEmptyStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser},
};
use vramscope_report::{Assumption, Mode};
use vramscope_runner::Job;

use crate::status::bad_input;

const NEW_TOKENS: u64 = 128;
const MAX_COUNT: u64 = 1 << 24;
const MAX_CELLS: usize = 1000;
const BY_DEFAULT: &str = "the default";

#[derive(Args)]
pub struct WorkloadFlags {
    /// A Hub id, a model's folder or a config file
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    model: String,

    /// The work to do [default: forward]
    #[arg(long, value_parser = mode())]
    mode: Option<Mode>,

    /// Batch sizes, such as 1,8
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set, value_parser = count)]
    batch: Vec<u64>,

    /// Lengths in tokens, such as 512,2k; k is 1024
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = ArgAction::Set, value_parser = count)]
    length: Vec<u64>,

    /// The tokens to generate after the prompt [default: 128]
    #[arg(long, value_name = "N", value_parser = count)]
    new_tokens: Option<u64>,

    /// The type of the weights [default: the config's]
    #[arg(long, value_parser = dtype())]
    dtype: Option<String>,

    /// sdpa, eager, or another that transformers knows [default: its own choice]
    #[arg(long, value_name = "NAME")]
    attention: Option<String>,

    /// The kind of model [default: from the config]
    #[arg(long, value_parser = ["causal", "embedding", "masked", "seq2seq"])]
    task: Option<String>,

    /// Limit PyTorch to this share of the card, as set_per_process_memory_fraction does
    #[arg(long, value_name = "SHARE", value_parser = fraction)]
    memory_fraction: Option<f64>,

    /// Run the model through torch.compile
    #[arg(long)]
    compile: bool,

    /// Run the code that comes with the model
    #[arg(long)]
    trust_remote_code: bool,
}

impl WorkloadFlags {
    pub fn job(&self, assumed: &mut Vec<Assumption>) -> Result<Job> {
        let mode = self.mode.unwrap_or_else(|| {
            assumed.push(Assumption::new("--mode", Mode::Forward.name(), "no gradients, all logits"));
            Mode::Forward
        });
        let new_tokens = match (mode, self.new_tokens) {
            (Mode::Generate, None) => {
                assumed.push(Assumption::new("--new-tokens", NEW_TOKENS, BY_DEFAULT));
                Some(NEW_TOKENS)
            }
            (Mode::Generate, given) | (_, given @ None) => given,
            (_, Some(_)) => return Err(bad_input("--new-tokens is for generating. Add --mode generate")),
        };
        Ok(Job {
            model: self.model.clone(),
            mode,
            task: self.task.clone(),
            dtype: self.dtype.clone(),
            attention: self.attention.clone(),
            new_tokens,
            memory_fraction: self.memory_fraction,
            trust_remote_code: self.trust_remote_code,
            compile: self.compile,
        })
    }

    /// The batches and the lengths, without repeats.
    pub fn sweep(&self, defaults: [&[u64]; 2], assumed: &mut Vec<Assumption>) -> Result<[Vec<u64>; 2]> {
        let mut resolve = |flag, given: &[u64], default: &[u64]| {
            if given.is_empty() {
                let list: Vec<_> = default.iter().map(u64::to_string).collect();
                assumed.push(Assumption::new(flag, list.join(","), BY_DEFAULT));
                return default.to_vec();
            }
            let is_first = |(index, value): &(usize, u64)| !given[..*index].contains(value);
            given.iter().copied().enumerate().filter(is_first).map(|(_, value)| value).collect()
        };
        let lists =
            [resolve("--batch", &self.batch, defaults[0]), resolve("--length", &self.length, defaults[1])];
        if lists[0].len() * lists[1].len() > MAX_CELLS {
            return Err(bad_input(format!(
                "a sweep has at most {MAX_CELLS} cells. Give fewer batches or lengths"
            )));
        }
        Ok(lists)
    }

    /// The files that the model may be read from.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let model = PathBuf::from(&self.model);
        vec![model.join("config.json"), model]
    }
}

fn mode() -> impl TypedValueParser<Value = Mode> {
    let named = |name: String| Mode::ALL.into_iter().find(|mode| mode.name() == name).unwrap_or_default();
    PossibleValuesParser::new(Mode::ALL.map(Mode::name)).map(named)
}

fn dtype() -> impl TypedValueParser<Value = String> {
    const NAMES: [[&str; 3]; 3] =
        [["float32", "fp32", "float"], ["float16", "fp16", "half"], ["bfloat16", "bf16", "bfloat"]];
    let values = NAMES.map(|[name, aliases @ ..]| PossibleValue::new(name).aliases(aliases));
    let canonical =
        |given: String| NAMES.iter().find(|names| names.contains(&&*given)).map_or(given, |n| n[0].into());
    PossibleValuesParser::new(values).map(canonical)
}

fn count(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let number = digits.parse::<u64>().ok().and_then(|number| number.checked_mul(unit));
    let expected = || format!("expected a whole number from 1 to {MAX_COUNT}, such as 512 or 2k");
    number.filter(|number| (1..=MAX_COUNT).contains(number)).ok_or_else(expected)
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0);
    share.ok_or("expected a number above 0 and at most 1, such as 0.9")
}
