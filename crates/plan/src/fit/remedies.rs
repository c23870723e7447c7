//! The changes that may make work fit, from the least intrusive to the most.

use std::env;

use itertools::Itertools;
use vramscope_protocol::{
    job::{Choice, Job, Offload, Optimizer, Quantization, Resolved, Technique},
    variables,
};
use vramscope_report::Strategy;

use super::pool::Cell;

pub const EXPANDABLE: &str = "expandable_segments:True";
/// With expandable segments, this setting keeps large free blocks from being used.
const SPLIT: &str = "max_split_size_mb";
const LORA_RANK: u64 = 16;
/// The most cards that are suggested.
const MAX_CARDS: u32 = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    ExpandableSegments,
    Sdpa,
    Liger,
    VaeSlicing,
    VaeTiling,
    Offload(Offload),
    Checkpointing,
    Batch(u64),
    Optimizer(Optimizer),
    HalfPrecision,
    Lora,
    Quantize(Quantization),
    Cards(u32, Strategy),
}

/// The job's own, or else those of the environment.
pub fn allocator_settings(job: &Job) -> String {
    let inherited = || variables::ALLOCATOR.iter().find_map(|name| env::var(name).ok());
    job.alloc_conf.clone().or_else(inherited).unwrap_or_default()
}

impl Change {
    /// Makes the change, and gives the flags that make it.
    pub fn apply(self, Cell { job, shape, .. }: &mut Cell) -> Vec<String> {
        let set = |field: &mut Option<String>, flag: &str, value: &str| {
            *field = Some(value.into());
            vec![flag.into(), value.into()]
        };
        let switch_on = |field: &mut bool, flag: &str| {
            *field = true;
            vec![flag.into()]
        };
        match self {
            Self::ExpandableSegments => {
                let before = allocator_settings(job);
                let is_replaced =
                    |setting: &str| ["expandable_segments", SPLIT].iter().any(|it| setting.contains(it));
                let others = before.split(',').filter(|each| !each.is_empty() && !is_replaced(each));
                set(&mut job.alloc_conf, "--alloc-conf", &others.chain([EXPANDABLE]).join(","))
            }
            Self::Sdpa => set(&mut job.attention, "--attention", "sdpa"),
            Self::Liger => switch_on(&mut job.liger, "--liger"),
            Self::VaeSlicing => switch_on(&mut job.vae_slicing, "--vae-slicing"),
            Self::VaeTiling => switch_on(&mut job.vae_tiling, "--vae-tiling"),
            Self::Offload(kind) => vec!["--offload".into(), job.offload.insert(kind).name().into()],
            Self::Checkpointing => switch_on(&mut job.checkpointing, "--checkpointing"),
            Self::Batch(batch) => {
                let mut flags = vec!["--batch".into(), batch.to_string()];
                if job.trains() {
                    let passes = (job.accumulate.unwrap_or(1) * shape.batch).div_ceil(batch);
                    flags.extend(["--accumulate".into(), job.accumulate.insert(passes).to_string()]);
                }
                shape.batch = batch;
                flags
            }
            Self::Optimizer(name) => vec!["--optimizer".into(), job.optimizer.insert(name).name().into()],
            Self::HalfPrecision => set(&mut job.dtype, "--dtype", "bfloat16"),
            Self::Lora => vec!["--lora".into(), job.lora.insert(LORA_RANK).to_string()],
            Self::Quantize(kind) => vec!["--quantize".into(), job.quantize.insert(kind).name().into()],
            Self::Cards(count, strategy) => {
                (job.cards, job.strategy) = (count, Some(strategy));
                ["--count", &count.to_string(), "--strategy", strategy.name()].map(String::from).into()
            }
        }
    }

    /// What it costs, in a few words. With none, the results are the same.
    pub fn trade_off(self) -> Option<&'static str> {
        Some(match self {
            Self::ExpandableSegments
            | Self::Sdpa
            | Self::Liger
            | Self::VaeSlicing
            | Self::Optimizer(Optimizer::AdamwFused) => return None,
            Self::VaeTiling => "tiles are blended",
            Self::Offload(Offload::Model) => "models wait in RAM",
            Self::Offload(Offload::Sequential) => "layers wait in RAM, which is slow",
            Self::Checkpointing => "a second forward pass",
            Self::Batch(_) => "less at a time",
            Self::Optimizer(Optimizer::Adamw8bit) => "coarser optimizer state",
            Self::Optimizer(_) => "another optimizer",
            Self::HalfPrecision | Self::Quantize(_) => "coarser weights",
            Self::Lora => "only adapters learn",
            Self::Cards(..) => "more cards",
        })
    }
}

/// One idea, as sets of changes that are each stronger than the one before. The first that fits is suggested.
pub type Idea = Vec<Vec<Change>>;

pub fn ideas(Cell { job, shape, gpu }: &Cell, resolved: &Resolved) -> Vec<Idea> {
    let trains = job.trains();
    let takes = |technique| resolved.techniques.contains(&technique);
    let when = |holds: bool, changes: &[Change]| if holds { vec![changes.to_vec()] } else { Vec::new() };

    let checkpointing =
        (trains && takes(Technique::Checkpointing) && !job.checkpointing).then_some(Change::Checkpointing);
    let slices = takes(Technique::VaeSlicing) && !job.vae_slicing && shape.batch > 1;
    let tiling = (takes(Technique::VaeTiling) && !job.vae_tiling).then_some(Change::VaeTiling);
    let fewer_activations = checkpointing.or(tiling);
    let smallest_batch = (shape.batch > 1).then_some(Change::Batch(1));
    // Each set alone, then with checkpointing or tiling, and then with the smallest batch too.
    let with_extras = |sets: Idea| -> Idea {
        let extras = [[None, None], [fewer_activations, None], [fewer_activations, smallest_batch]];
        let variants = |set: Vec<Change>| {
            extras.map(|extra| set.iter().copied().chain(extra.into_iter().flatten()).collect())
        };
        sets.into_iter().flat_map(variants).dedup().collect()
    };

    let halves: Vec<_> = (1..=shape.batch.ilog2()).map(|times| Change::Batch(shape.batch >> times)).collect();
    // All the sets alone, and only then with checkpointing.
    let with_checkpointing = |sets: Idea| -> Idea {
        let both =
            checkpointing.iter().flat_map(|&also| sets.iter().map(move |set| [set, &[also][..]].concat()));
        sets.iter().cloned().chain(both).collect()
    };
    let batches = with_checkpointing(halves.iter().map(|&half| vec![half]).collect());

    // SGD is lighter still, but is no replacement for Adam.
    let current = resolved.optimizer.unwrap_or(Optimizer::Sgd);
    let lighter = Optimizer::ALL.iter().copied().filter(|other| current < *other && *other != Optimizer::Sgd);

    let needs_adapters = trains && job.lora.is_none();
    // From the mildest. int8 is too slow to train through, and FP8 saves no more than it.
    let kinds = [
        (Quantization::Int8, !trains),
        (Quantization::Nf4, true),
        (Quantization::Nf4Experts, resolved.weights.experts > 0),
    ];
    let tried = kinds.iter().position(|(kind, _)| job.quantize == Some(*kind)).map_or(0, |index| index + 1);
    let kinds = kinds[tried..].iter().filter(|(_, suits)| *suits && takes(Technique::Quantize));
    let quantized = kinds.map(|&(kind, _)| {
        needs_adapters.then_some(Change::Lora).into_iter().chain([Change::Quantize(kind)]).collect()
    });

    let offloads = Offload::ALL.iter().copied().filter(|kind| job.offload < Some(*kind));
    let offloads = offloads.filter(|_| takes(Technique::Offload) && !trains);

    let can_shard =
        job.quantize.is_none_or(|kind| kind == Quantization::Nf4) && resolved.quantization.is_none();
    let strategy = if trains && can_shard { Strategy::Fsdp } else { Strategy::Split };
    let fewest = if job.strategy == Some(strategy) { job.cards + 1 } else { job.cards.max(2) };
    let counts = (1..=MAX_CARDS.ilog2()).map(|power| 1 << power).filter(|count| *count >= fewest);
    let counts = counts.filter(|count| takes(Technique::Cards) && count % job.mesh.cards() == 0);

    let settings = allocator_settings(job);
    // Master weights are float32 whatever the dtype.
    let can_halve = resolved.dtype == "float32" && !(job.has_master_weights() && needs_adapters);
    vec![
        when(!settings.contains(EXPANDABLE) || settings.contains(SPLIT), &[Change::ExpandableSegments]),
        when(job.attention.as_deref() == Some("eager"), &[Change::Sdpa]),
        with_checkpointing(when(trains && takes(Technique::Liger) && !job.liger, &[Change::Liger])),
        when(slices, &[Change::VaeSlicing]),
        fewer_activations.into_iter().map(|change| vec![change]).collect(),
        with_extras(offloads.map(|kind| vec![Change::Offload(kind)]).collect()),
        batches,
        with_extras(lighter.map(|name| vec![Change::Optimizer(name)]).collect()),
        with_extras(when(can_halve && gpu.card.has_bfloat16(), &[Change::HalfPrecision])),
        with_extras(when(needs_adapters, &[Change::Lora])),
        with_extras(quantized.collect()),
        with_extras(counts.map(|count| vec![Change::Cards(count, strategy)]).collect()),
    ]
}
