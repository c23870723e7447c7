//! A model and the work to do with it: what is asked, and what the worker makes of it.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use vramscope_report::{Assumption, Caveat, CaveatKind, Mode, Model, Report, Strategy, Techniques, Workload};

use crate::error::{Error, Result};

/// What the user asked for. `None` leaves a choice to the model's config.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Job {
    /// A Hub id, a folder or a config file.
    pub model: String,
    pub mode: Mode,
    pub task: Option<String>,
    pub dtype: Option<String>,
    pub attention: Option<String>,
    pub new_tokens: Option<u64>,
    pub image_size: Option<u64>,
    #[serde(flatten)]
    pub techniques: Techniques,
    /// How many cards share the work.
    pub cards: u32,
    /// A value for `PYTORCH_CUDA_ALLOC_CONF`.
    pub alloc_conf: Option<String>,
    pub memory_fraction: Option<f64>,
    pub trust_remote_code: bool,
    pub compile: bool,
}

impl Job {
    /// Why this cannot be run, with the fix.
    pub fn conflict(&self) -> Option<String> {
        let Techniques { optimizer, checkpointing, accumulate, lora, quantize, strategy, .. } =
            &self.techniques;
        let (trains, shards) = (self.mode == Mode::Train, *strategy == Some(Strategy::Fsdp));
        let for_training = [
            ("--optimizer", optimizer.is_some()),
            ("--checkpointing", *checkpointing),
            ("--accumulate", accumulate.is_some()),
        ];
        if let Some((flag, _)) = for_training.iter().find(|(_, is_given)| *is_given && !trains) {
            return Some(format!("{flag} is for training. Add --mode train"));
        }
        let conflicts = [
            (
                trains && quantize.is_some() && lora.is_none(),
                "quantized weights cannot be trained. Add --lora 16",
            ),
            (
                shards && quantize.is_some(),
                "quantized weights are not sharded here. Use --strategy ddp or split",
            ),
            (
                shards && matches!(optimizer.as_deref(), Some("adamw-8bit" | "adafactor")),
                "this optimizer takes no sharded weights. Use --optimizer adamw, or --strategy ddp",
            ),
            (
                *strategy == Some(Strategy::Split) && self.cards > vramscope_gpus::VirtualGpu::MAX_COUNT,
                "one process has at most 16 cards. Lower --count, or use --strategy fsdp",
            ),
        ];
        conflicts.into_iter().find_map(|(holds, message)| holds.then(|| message.into()))
    }

    /// Whether one process stands for a job of several ranks.
    pub(crate) fn has_ranks(&self) -> bool {
        matches!(self.techniques.strategy, Some(Strategy::Ddp | Strategy::Fsdp))
    }
}

/// The size of the input. A model of images alone has no length.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Shape {
    pub batch: u64,
    pub length: Option<u64>,
}

/// The batches and the lengths that the user gave. An empty list leaves the choice to us.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    pub batches: Vec<u64>,
    pub lengths: Vec<u64>,
}

impl Sizes {
    /// Repeats are dropped.
    pub fn new(batches: impl IntoIterator<Item = u64>, lengths: impl IntoIterator<Item = u64>) -> Self {
        fn unique(values: impl IntoIterator<Item = u64>) -> Vec<u64> {
            let mut seen = HashSet::new();
            values.into_iter().filter(|value| seen.insert(*value)).collect()
        }
        Self { batches: unique(batches), lengths: unique(lengths) }
    }
}

/// The job with every choice made.
#[derive(Debug, Default, Deserialize)]
pub struct Resolved {
    class: String,
    pub parameters: u64,
    /// The parameters that `--quantize` would shrink.
    pub quantizable: u64,
    task: String,
    pub dtype: String,
    attention: String,
    pub has_text: bool,
    pub has_checkpointing: bool,
    image_size: Option<u64>,
    /// The tokens that an image adds to each sequence.
    image_tokens: u64,
    /// The longest sequence that the model was made for.
    positions: Option<i64>,
    /// The longest that can run at all, if positions are looked up in a table.
    longest: Option<u64>,
    /// The optional packages that are not installed.
    pub missing: Vec<String>,
    assumed: Vec<Assumption>,
    caveats: Vec<String>,
}

impl Resolved {
    pub fn describe(&self, job: &Job, report: &mut Report) {
        report.model =
            Some(Model { name: job.model.clone(), class: self.class.clone(), parameters: self.parameters });
        let optimizer =
            job.techniques.optimizer.clone().or((job.mode == Mode::Train).then(|| "adamw".into()));
        report.workload = Some(Workload {
            mode: job.mode,
            task: self.task.clone(),
            dtype: self.dtype.clone(),
            attention: self.attention.clone(),
            new_tokens: job.new_tokens,
            image_size: self.image_size,
            techniques: Techniques { optimizer, ..job.techniques.clone() },
            memory_fraction: job.memory_fraction,
            trust_remote_code: job.trust_remote_code,
            compile: job.compile,
        });
        report.assumed.extend(self.assumed.iter().cloned());
        report.assumed.sort_by_key(|assumption| !assumption.name.starts_with("--"));
    }

    /// Every pair of a batch and a length, with `defaults` for a list that was not given.
    pub fn shapes(
        &self,
        job: &Job,
        given: &Sizes,
        defaults: Sizes,
        report: &mut Report,
    ) -> Result<Vec<Shape>> {
        if !self.has_text && !given.lengths.is_empty() {
            return Err(Error::Input(format!(
                "{} takes images and no text. Use --image-size, and not --length",
                self.class
            )));
        }
        let mut choose = |flag, given: &[u64], mut default: Vec<u64>| {
            if !given.is_empty() {
                return given.to_vec();
            }
            default.dedup();
            let list: Vec<_> = default.iter().map(u64::to_string).collect();
            report.assumed.push(Assumption::new(flag, list.join(","), "the default"));
            default
        };
        let batches = choose("--batch", &given.batches, defaults.batches);
        let longest = self.longest_input(job).unwrap_or(u64::MAX);
        let within_reach = defaults.lengths.into_iter().map(|length| length.min(longest)).collect();
        let lengths = match self.has_text {
            true => choose("--length", &given.lengths, within_reach).into_iter().map(Some).collect(),
            false => vec![None],
        };
        Ok(lengths
            .into_iter()
            .flat_map(|length| batches.iter().map(move |&batch| Shape { batch, length }))
            .collect())
    }

    /// The tokens that a sequence has beyond its `--length`.
    fn added_tokens(&self, job: &Job) -> u64 {
        self.image_tokens + job.new_tokens.filter(|_| self.task != "seq2seq").unwrap_or(0)
    }

    /// The highest `--length` that the model's table of positions allows.
    pub fn longest_input(&self, job: &Job) -> Option<u64> {
        Some(self.longest?.saturating_sub(self.added_tokens(job)).max(1))
    }

    /// The caveats about the model, for a cell of this length.
    pub fn caveats(&self, job: &Job, length: Option<u64>) -> impl Iterator<Item = Caveat> {
        let tokens = length.map_or(0, |length| length + self.added_tokens(job));
        let made_for = self.longest.or(self.positions.and_then(|positions| positions.try_into().ok()));
        let too_long = made_for.filter(|positions| (1..tokens).contains(positions)).map(|positions| {
            format!("The model was made for {positions} tokens, and this is {tokens}. A real run may fail.")
        });
        self.caveats.iter().cloned().chain(too_long).map(|message| Caveat::new(CaveatKind::Model, message))
    }
}
