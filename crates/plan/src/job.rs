//! Which jobs can be run, at which sizes, and how they are written in a report.

use itertools::{Itertools, iproduct};
use vramscope_gpus::VirtualGpu;
use vramscope_judge::caveat_of;
use vramscope_launch::{Error, Result};
use vramscope_protocol::job::{Amp, Axis, Choice, Job, Optimizer, Quantization, Resolved, Trainer};
use vramscope_report::{Assumption, Caveat, CaveatKind, Model, Report, Strategy, Techniques, Workload};

use crate::sizes::{Shape, Sizes};

/// Why a job cannot be run, with the fix.
pub fn conflict(job: &Job) -> Option<String> {
    let (trains, shards) = (job.trains(), job.strategy == Some(Strategy::Fsdp));
    let for_training = [
        ("--optimizer", job.optimizer.is_some()),
        ("--checkpointing", job.checkpointing),
        ("--accumulate", job.accumulate.is_some()),
        ("--liger", job.liger),
        ("--context-parallel", job.mesh.context_parallel.is_some()),
        ("--replicas", job.mesh.replicas.is_some()),
        ("--trainer", job.trainer.is_some()),
    ];
    if let Some((flag, _)) = for_training.iter().find(|(_, is_given)| *is_given && !trains) {
        return Some(format!("{flag} is for training. Add --mode train"));
    }
    let message = if trains && job.quantize.is_some() && job.lora.is_none() {
        "quantized weights cannot be trained. Add --lora 16"
    } else if job.lora.is_none() && !job.lora_targets.is_empty() {
        "--lora-targets needs a rank. Add --lora 16"
    } else if trains && job.offload.is_some() {
        "--offload is for generating. Drop it, or use --mode generate"
    } else if shards && job.quantize.is_some_and(|kind| kind != Quantization::Nf4) {
        "FSDP cannot shard these weights. Use --quantize nf4, or --strategy ddp"
    } else if shards && matches!(job.optimizer, Some(Optimizer::Adamw8bit | Optimizer::Adafactor)) {
        "this optimizer takes no sharded weights. Use --optimizer adamw, or --strategy ddp"
    } else if job.strategy == Some(Strategy::Split) && job.cards > VirtualGpu::MAX_COUNT {
        "one process has at most 16 cards. Lower --count, or use --strategy fsdp"
    } else {
        return conflict_with_mesh(job).or(conflict_with_trainer(job).map(Into::into));
    };
    Some(message.into())
}

fn conflict_with_mesh(job: &Job) -> Option<String> {
    let (mesh, cards) = (job.mesh, job.cards);
    let given = mesh.flags().map(|(name, size)| format!("--{name} {size}")).join(" with ");
    Some(if mesh.is_plain() {
        return None;
    } else if cards % mesh.cards() != 0 {
        format!("{given} needs a multiple of {} cards, and there are {cards}. Change --count", mesh.cards())
    } else if job.strategy != Some(Strategy::Fsdp) {
        format!("{given} goes beside FSDP. Drop --strategy")
    } else if mesh.replicas == Some(cards) {
        format!("{given} leaves nothing to shard. Raise --count, or use --strategy ddp")
    } else if mesh.tensor_parallel.is_some() && mesh.context_parallel.is_some() {
        "transformers takes no context parallelism beside tensor parallelism. Drop one".into()
    } else if mesh.tensor_parallel.is_some() && job.quantize.is_some() {
        "transformers cannot split these weights' products. Drop --quantize or --tensor-parallel".into()
    } else {
        return None;
    })
}

fn conflict_with_trainer(job: &Job) -> Option<&'static str> {
    let trainer = job.trainer?;
    if job.strategy == Some(Strategy::Split) {
        Some("a trainer has a process for each card. Use --strategy ddp or fsdp")
    } else if matches!(job.quantize, Some(Quantization::Fp8 | Quantization::Nf4Experts)) {
        Some("a trainer takes --quantize nf4 or int8. Use one of those")
    } else if trainer == Trainer::Trl && job.liger {
        Some("TRL has a loss of its own that never holds all the logits. Drop --liger")
    } else {
        None
    }
}

/// A job whose model the worker has built.
pub struct Prepared<'a> {
    pub job: &'a Job,
    pub resolved: Resolved,
}

impl Prepared<'_> {
    pub fn describe(&self, report: &mut Report) {
        let Self { job, resolved } = self;
        report.model = Some(Model {
            name: job.model.clone(),
            class: resolved.class_name.clone(),
            parameters: resolved.parameters,
            quantization: resolved.quantization.clone(),
            revision: job.revision.clone(),
        });
        report.workload = Some(Workload {
            mode: resolved.mode,
            task: resolved.task.clone(),
            dtype: resolved.dtype.clone(),
            master_weights: job.has_master_weights(),
            float32_activations: resolved.float32_activations,
            attention: resolved.attention.clone(),
            new_tokens: resolved.new_tokens,
            inference_steps: resolved.inference_steps,
            media: resolved.media,
            techniques: Techniques {
                optimizer: resolved.optimizer.map(|choice| choice.name().into()),
                amp: resolved.amp.map(|choice| choice.name().into()),
                checkpointing: job.checkpointing,
                accumulate: job.accumulate,
                lora: job.lora,
                lora_targets: job.lora_targets.clone(),
                quantize: job.quantize.map(|choice| choice.name().into()),
                strategy: job.strategy,
                mesh: job.mesh,
                trainer: job.trainer.map(|choice| choice.name().into()),
                liger: job.liger,
                offload: job.offload.map(|choice| choice.name().into()),
                vae_tiling: job.vae_tiling,
                vae_slicing: job.vae_slicing,
            },
            memory_fraction: job.memory_fraction,
            trust_remote_code: job.trust_remote_code,
            compile: job.compile,
        });
        report.assumed.extend(resolved.assumed.iter().cloned());
        if job.trainer.is_some() && job.amp.is_none() {
            let amp = resolved.amp.map_or("off", Amp::name);
            report.assumed.push(Assumption::new("--amp", amp, "as trainers are usually run"));
        }
        sort_assumptions(report);
    }

    /// Refuses a size that the model's input does not have.
    pub fn check(&self, axis: Axis, flag: &str) -> Result<()> {
        let Resolved { class_name, scales, .. } = &self.resolved;
        if self.resolved.scale(axis).is_some() {
            return Ok(());
        }
        let flags = scales.iter().map(|scale| scale.axis.flag()).chain(["--batch".into()]).join(" and ");
        Err(Error::Input(format!(
            "{flag} does not apply to {class_name}. The size of its input is set by {flags}"
        )))
    }

    /// Every pair of a batch and a length, with `defaults` for a list that was not given.
    pub fn shapes(&self, given: &Sizes, defaults: Sizes, report: &mut Report) -> Result<Vec<Shape>> {
        for &axis in Axis::ALL.iter().filter(|axis| given.given(**axis) > 0) {
            self.check(axis, &axis.flag())?;
        }
        let mut choose = |flag, given: &[u64], mut default: Vec<u64>| {
            if !given.is_empty() {
                return given.to_vec();
            }
            default.dedup();
            report.assumed.push(Assumption::new(flag, default.iter().join(","), "the default"));
            default
        };
        let batches = choose("--batch", &given.batches, defaults.batches);
        let lengths = match self.resolved.scale(Axis::Length) {
            Some(scale) => {
                let within_reach = defaults.lengths.into_iter().map(|n| n.min(scale.most.unwrap_or(n)));
                choose("--length", &given.lengths, within_reach.collect()).into_iter().map(Some).collect()
            }
            None => vec![None],
        };
        sort_assumptions(report);
        Ok(iproduct!(lengths, batches).map(|(length, batch)| Shape { batch, length }).collect())
    }

    /// The caveats about the model, for a cell of this length.
    pub fn caveats(&self, length: Option<u64>) -> impl Iterator<Item = Caveat> {
        let Resolved { added_tokens, positions, facts, .. } = &self.resolved;
        let tokens = length.map_or(0, |length| length + added_tokens);
        let made_for = positions.and_then(|positions| u64::try_from(positions).ok());
        let too_long = made_for.filter(|positions| (1..tokens).contains(positions)).map(|positions| {
            format!("The model was made for {positions} tokens, and this is {tokens}. A real run may fail.")
        });
        facts.iter().map(caveat_of).chain(too_long.map(|message| Caveat::new(CaveatKind::Model, message)))
    }
}

/// The work first, and then the flags.
fn sort_assumptions(report: &mut Report) {
    let rank = |name: &str| match name {
        "--mode" | "--new-tokens" => 0,
        "--batch" | "--length" => 1,
        _ => 3 - u8::from(name.starts_with("--")),
    };
    report.assumed.sort_by_key(|each| rank(&each.name));
}
