//! The changes that may make work fit, from the least intrusive to the most.

use std::env;

use vramscope_report::{Mode, Strategy};

use super::server::Cell;
use crate::{Job, job::Resolved, stage::ALLOCATOR_VARIABLES};

const EXPANDABLE: &str = "expandable_segments:True";
/// Beside that, this setting keeps large free blocks from being used.
const SPLIT: &str = "max_split_size_mb";
const LORA_RANK: u64 = 16;
/// The most cards that are suggested.
const MAX_CARDS: u32 = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    ExpandableSegments,
    Sdpa,
    Checkpointing,
    Batch(u64),
    Optimizer(&'static str),
    HalfPrecision,
    Lora,
    Quantize(&'static str),
    Cards(u32, Strategy),
}

/// The job's own, or else those of the environment.
fn allocator_settings(job: &Job) -> String {
    let inherited = || ALLOCATOR_VARIABLES.iter().find_map(|name| env::var(name).ok());
    job.alloc_conf.clone().or_else(inherited).unwrap_or_default()
}

impl Change {
    /// Makes the change, and gives the flags that make it.
    pub fn apply(self, Cell { job, shape, .. }: &mut Cell) -> Vec<String> {
        let set = |field: &mut Option<String>, flag: &str, value: &str| {
            *field = Some(value.into());
            vec![flag.into(), value.into()]
        };
        let techniques = &mut job.techniques;
        match self {
            Self::ExpandableSegments => {
                let before = allocator_settings(job);
                let goes =
                    |setting: &str| ["expandable_segments", SPLIT].iter().any(|it| setting.contains(it));
                let others = before.split(',').filter(|each| !each.is_empty() && !goes(each));
                set(
                    &mut job.alloc_conf,
                    "--alloc-conf",
                    &others.chain([EXPANDABLE]).collect::<Vec<_>>().join(","),
                )
            }
            Self::Sdpa => set(&mut job.attention, "--attention", "sdpa"),
            Self::Checkpointing => {
                techniques.checkpointing = true;
                vec!["--checkpointing".into()]
            }
            Self::Batch(batch) => {
                let mut flags = vec!["--batch".into(), batch.to_string()];
                if job.mode == Mode::Train {
                    let passes = (techniques.accumulate.unwrap_or(1) * shape.batch).div_ceil(batch);
                    flags.extend(["--accumulate".into(), techniques.accumulate.insert(passes).to_string()]);
                }
                shape.batch = batch;
                flags
            }
            Self::Optimizer(name) => set(&mut techniques.optimizer, "--optimizer", name),
            Self::HalfPrecision => set(&mut job.dtype, "--dtype", "bfloat16"),
            Self::Lora => vec!["--lora".into(), techniques.lora.insert(LORA_RANK).to_string()],
            Self::Quantize(kind) => set(&mut techniques.quantize, "--quantize", kind),
            Self::Cards(count, strategy) => {
                (job.cards, techniques.strategy) = (count, Some(strategy));
                ["--count", &count.to_string(), "--strategy", strategy.name()].map(String::from).into()
            }
        }
    }

    /// The optional package that it needs.
    pub fn package(self) -> Option<&'static str> {
        match self {
            Self::Lora => Some("peft"),
            Self::Optimizer("adamw-8bit") | Self::Quantize(_) => Some("bitsandbytes"),
            Self::Cards(_, Strategy::Split) => Some("accelerate"),
            _ => None,
        }
    }

    pub fn price(self) -> &'static str {
        match self {
            Self::ExpandableSegments | Self::Sdpa | Self::Optimizer("adamw-fused") => "the same results",
            Self::Checkpointing => "a second forward pass",
            Self::Batch(_) => "less at a time",
            Self::Optimizer("adamw-8bit") => "coarser optimizer state",
            Self::Optimizer(_) => "another optimizer",
            Self::HalfPrecision | Self::Quantize(_) => "coarser weights",
            Self::Lora => "only adapters learn",
            Self::Cards(..) => "more cards",
        }
    }
}

/// Sets of changes around one idea, each stronger than the one before. The first that fits is suggested.
pub type Ladder = Vec<Vec<Change>>;

pub fn ladders(Cell { job, shape, gpu, .. }: &Cell, resolved: &Resolved) -> Vec<Ladder> {
    let (techniques, trains) = (&job.techniques, job.mode == Mode::Train);
    let when = |holds: bool, changes: &[Change]| if holds { vec![changes.to_vec()] } else { Vec::new() };

    let checkpointing =
        (trains && resolved.has_checkpointing && !techniques.checkpointing).then_some(Change::Checkpointing);
    let smallest_batch = (shape.batch > 1).then_some(Change::Batch(1));
    let helped = |ideas: Ladder| -> Ladder {
        let helpers = [[None, None], [checkpointing, None], [checkpointing, smallest_batch]];
        let rungs = |idea: Vec<Change>| {
            helpers.map(|help| idea.iter().copied().chain(help.into_iter().flatten()).collect())
        };
        let mut ladder: Ladder = ideas.into_iter().flat_map(rungs).collect();
        ladder.dedup();
        ladder
    };

    let halves: Vec<_> = (1..=shape.batch.ilog2()).map(|times| Change::Batch(shape.batch >> times)).collect();
    let with_checkpointing =
        checkpointing.iter().flat_map(|&also| halves.iter().map(move |&half| vec![half, also]));
    let batches = halves.iter().map(|&half| vec![half]).chain(with_checkpointing).collect();

    let optimizers = ["adamw", "adamw-fused", "adamw-8bit", "adafactor"];
    let current = techniques.optimizer.as_deref().unwrap_or("adamw");
    let lighter = optimizers.into_iter().skip_while(|name| *name != current).skip(1).filter(|_| trains);

    let needs_adapters = trains && techniques.lora.is_none();
    let kinds: &[_] = match techniques.quantize.as_deref() {
        None if !trains => &["int8", "nf4"],
        None | Some("int8") => &["nf4"],
        Some(_) => &[],
    };
    let quantized = kinds.iter().map(|kind| {
        needs_adapters.then_some(Change::Lora).into_iter().chain([Change::Quantize(kind)]).collect()
    });

    let strategy = if trains && techniques.quantize.is_none() { Strategy::Fsdp } else { Strategy::Split };
    let fewest = if techniques.strategy == Some(strategy) { job.cards + 1 } else { job.cards.max(2) };
    let counts = (1..=MAX_CARDS.ilog2()).map(|power| 1 << power).filter(|count| *count >= fewest);

    let settings = allocator_settings(job);
    let has_bfloat16 = gpu.card.capability.0 >= 8;
    vec![
        when(!settings.contains(EXPANDABLE) || settings.contains(SPLIT), &[Change::ExpandableSegments]),
        when(job.attention.as_deref() == Some("eager"), &[Change::Sdpa]),
        checkpointing.into_iter().map(|change| vec![change]).collect(),
        batches,
        helped(lighter.map(|name| vec![Change::Optimizer(name)]).collect()),
        helped(when(resolved.dtype == "float32" && has_bfloat16, &[Change::HalfPrecision])),
        helped(when(needs_adapters, &[Change::Lora])),
        helped(quantized.collect()),
        helped(counts.map(|count| vec![Change::Cards(count, strategy)]).collect()),
    ]
}
