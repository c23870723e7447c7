//! What a report is about.

use vramscope_report::{Comparison, Mode, Report, Strategy, Workload};

use crate::{
    blocks::serving,
    text::{command, count, thousands},
};

/// A line or two on what was run or read.
pub fn lines(report: &Report) -> Vec<String> {
    if let Some(Comparison { before, after, .. }) = &report.diff {
        return vec![format!("before: {before}"), format!("after:  {after}")];
    }
    if serving::is_subject(report) {
        return serving::subject(report);
    }
    if let (Some(model), Some(workload)) = (&report.model, &report.workload) {
        let size = count(model.parameters);
        let revision = model.revision.as_ref().map_or(String::new(), |revision| format!(" at {revision}"));
        let format = model.quantization.as_ref().map_or(String::new(), |format| format!(" in {format}"));
        let what = format!("{}{revision}: {}, {size} parameters{format}", model.name, model.class);
        return vec![what, work(report, workload)];
    }
    let command = command(&report.program);
    let mut files = report.runs.iter().filter(|run| run.what_if.is_none());
    let only = files.next().filter(|_| files.next().is_none());
    let line = match only.and_then(|run| run.steps).filter(|_| report.search.is_none()) {
        _ if command.is_empty() => only.and_then(|run| run.file.clone()),
        Some(1) => Some(format!("{command}  (1 optimizer step)")),
        Some(steps) => Some(format!("{command}  ({steps} optimizer steps)")),
        None => Some(command),
    };
    line.into_iter().collect()
}

fn work(report: &Report, workload: &Workload) -> String {
    let mut work = vec![workload.mode.name().to_owned()];
    let (batch, length) = match (&report.maxima[..], &report.runs[..]) {
        _ if report.search.is_some() => (None, None),
        ([only], _) => (only.batch, only.length),
        ([], [only]) => (only.batch, only.length),
        _ => (None, None),
    };
    work.extend(batch.map(|batch| format!("batch {batch}")));
    work.extend(length.map(|length| format!("length {length}")));
    work.extend(report.search.as_ref().and_then(|search| search.goal).map(|goal| {
        let (tokens, steps) = (count(goal.tokens), thousands(goal.steps()));
        format!("{tokens} tokens in {steps} steps of {} × {}", goal.global_batch, goal.length)
    }));
    work.extend(workload.media.phrases());
    work.extend(workload.inference_steps.map(|steps| format!("{steps} steps")));
    work.extend(workload.new_tokens.map(|tokens| format!("{tokens} new tokens")));
    work.extend([workload.dtype.clone(), format!("{} attention", workload.attention)]);
    let techniques = &workload.techniques;
    work.extend(techniques.optimizer.clone());
    work.extend(techniques.amp.as_ref().map(|dtype| format!("{dtype} mixed precision")));
    work.extend(precision(workload).map(String::from));
    work.extend(techniques.accumulate.map(|passes| format!("{passes} passes a step")));
    work.extend(techniques.lora.map(|rank| match &techniques.lora_targets[..] {
        [] => format!("LoRA of rank {rank}"),
        targets => format!("LoRA of rank {rank} on {}", targets.join(" and ")),
    }));
    work.extend(techniques.quantize.as_ref().map(|kind| format!("{kind} weights")));
    work.extend(techniques.offload.as_ref().map(|kind| format!("{kind} offload")));
    work.extend(techniques.strategy.map(|strategy| strategy.name().into()));
    work.extend(techniques.mesh.flags().map(|(name, size)| format!("{} {size}", name.replace('-', " "))));
    work.extend(
        techniques.trainer.as_ref().map(|name| if name == "trl" { "SFTTrainer" } else { "Trainer" }.into()),
    );
    work.extend(workload.memory_fraction.map(|fraction| format!("memory fraction {fraction}")));
    let method = report.method.clone().unwrap_or_default();
    let switches = [
        (techniques.checkpointing, "checkpointing"),
        (techniques.liger, "Liger's loss"),
        (techniques.vae_tiling, "VAE tiling"),
        (techniques.vae_slicing, "VAE slicing"),
        (workload.compile, "compiled"),
        (method.tf32, "TF32"),
        (method.random_weights, "random weights"),
        (method.text.is_some(), "real text"),
    ];
    work.extend(switches.into_iter().filter(|(is_on, _)| *is_on).map(|(_, name)| name.into()));
    work.join(", ")
}

/// What the dtype and the mixed precision leave unsaid.
fn precision(workload: &Workload) -> Option<&'static str> {
    let is_sharded = workload.mode == Mode::Train && workload.techniques.strategy == Some(Strategy::Fsdp);
    if workload.master_weights {
        Some("float32 master weights")
    } else if workload.float32_activations {
        Some("float32 activations")
    } else {
        (is_sharded && workload.dtype != "float32").then_some("no master weights")
    }
}
