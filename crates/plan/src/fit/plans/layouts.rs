//! The ways to train on some cards, and the flags of `fit` for each.

use itertools::{Itertools, iproduct};
use vramscope_gpus::overheads::CARDS_IN_A_MACHINE;
use vramscope_protocol::job::{Choice, Job, Resolved, Technique};
use vramscope_report::{Goal, Layout, Mesh, Strategy};

use crate::{fit::pool::Cell, job::conflict, sizes::Shape};

/// The most cards that are tried unasked.
const MAX_CARDS: u32 = 1024;
/// A sequence is not cut into shorter parts than this.
const SHORTEST_PART: u64 = 1024;

fn cards_per_machine(cell: &Cell) -> u32 {
    cell.gpu.cluster.cards_per_machine.unwrap_or(CARDS_IN_A_MACHINE)
}

/// What can be rented: part of a machine, or whole ones.
pub fn usual_counts(base: &Cell) -> Vec<u32> {
    let machine = cards_per_machine(base);
    let parts = [1, 2, 4].into_iter().filter(|count| *count < machine);
    parts.chain((machine..=MAX_CARDS.max(machine)).step_by(machine as usize)).collect()
}

/// Each way in which so many cards take a step of just the global batch.
pub fn all(base: &Cell, cards: u32, goal: Goal, resolved: &Resolved) -> Vec<Cell> {
    let takes = |technique| resolved.techniques.contains(&technique);
    let checkpointing = [base.job.checkpointing, takes(Technique::Checkpointing)].into_iter().dedup();
    let mut cells = Vec::new();
    for ((strategy, mesh), checkpointing) in iproduct!(meshes(base, cards, goal, resolved), checkpointing) {
        let job = Job { cards, strategy, mesh, checkpointing, ..base.job.clone() };
        if conflict(&job).is_some() || !goal.global_batch.is_multiple_of(u64::from(job.batches_at_once())) {
            continue;
        }
        let each = goal.global_batch / u64::from(job.batches_at_once());
        cells.extend((1..=each).filter(|batch| each.is_multiple_of(*batch)).map(|batch| Cell {
            job: Job { accumulate: Some(each / batch).filter(|passes| *passes > 1), ..job.clone() },
            shape: Shape { batch, length: Some(goal.length) },
            gpu: base.gpu,
        }));
    }
    cells
}

fn meshes(base: &Cell, cards: u32, goal: Goal, resolved: &Resolved) -> Vec<(Option<Strategy>, Mesh)> {
    if cards == 1 {
        return vec![(None, Mesh::default())];
    }
    let machine = cards_per_machine(base);
    let sizes = |technique| {
        (1..=cards.ilog2()).map(|power| 1 << power).filter(move |_| resolved.techniques.contains(&technique))
    };
    let kv_heads = resolved.decoder.as_ref().map_or(1, |decoder| decoder.kv_heads);
    let tensor = sizes(Technique::TensorParallel)
        .filter(|size| machine.is_multiple_of(*size) && kv_heads.is_multiple_of(u64::from(*size)))
        .map(|size| Mesh { tensor_parallel: Some(size), ..Mesh::default() });
    // Each card gets two pieces of a sequence, to balance a causal mask.
    let context = sizes(Technique::ContextParallel)
        .filter(|size| {
            goal.length.is_multiple_of(u64::from(2 * size)) && goal.length / u64::from(*size) >= SHORTEST_PART
        })
        .map(|size| Mesh { context_parallel: Some(size), ..Mesh::default() });
    // Replicas keep FSDP's gathers off the network, so each has whole machines.
    let replicas = (2..=cards / machine).filter(|count| cards.is_multiple_of(count * machine)).map(Some);
    let sharded = iproduct!(
        [Mesh::default()].into_iter().chain(tensor).chain(context),
        [None].into_iter().chain(replicas)
    )
    .map(|(mesh, replicas)| (Some(Strategy::Fsdp), Mesh { replicas, ..mesh }));
    [(Some(Strategy::Ddp), Mesh::default())].into_iter().chain(sharded).collect()
}

pub fn describe(Cell { job, shape, .. }: &Cell) -> Layout {
    let Job { strategy, mesh, checkpointing, .. } = *job;
    Layout { strategy, mesh, batch: shape.batch, accumulate: job.accumulate.unwrap_or(1), checkpointing }
}

pub fn flags(Cell { job, shape, gpu }: &Cell) -> Vec<String> {
    fn text(value: Option<impl ToString>) -> Option<String> {
        value.map(|value| value.to_string())
    }
    let valued = [
        ("gpu", Some(gpu.card.id.clone())),
        ("capacity", (gpu.capacity != gpu.card.capacity).then(|| format!("{}B", gpu.capacity.0))),
        ("count", text(Some(job.cards).filter(|cards| *cards > 1))),
        ("cards-per-machine", text(gpu.cluster.cards_per_machine)),
        ("network", text(gpu.cluster.network_gbits)),
        ("strategy", text(job.strategy.map(Strategy::name))),
        ("mode", Some("train".into())),
        ("trainer", text(job.trainer.map(Choice::name))),
        ("length", text(shape.length)),
        ("batch", text(Some(shape.batch))),
        ("accumulate", text(job.accumulate)),
        ("revision", job.revision.clone()),
        ("task", job.task.clone()),
        ("dtype", job.dtype.clone()),
        ("attention", job.attention.clone()),
        ("optimizer", text(job.optimizer.map(Choice::name))),
        ("amp", text(job.amp.map(Choice::name))),
        ("lora", text(job.lora)),
        ("lora-targets", Some(job.lora_targets.join(",")).filter(|targets| !targets.is_empty())),
        ("quantize", text(job.quantize.map(Choice::name))),
        ("alloc-conf", job.alloc_conf.clone()),
    ];
    let switches = [
        ("checkpointing", job.checkpointing),
        ("liger", job.liger),
        ("compile", job.compile),
        ("trust-remote-code", job.trust_remote_code),
    ];
    let mesh = job.mesh.flags().map(|(name, size)| (name, Some(size.to_string())));
    let valued =
        valued.into_iter().chain(mesh).filter_map(|(name, value)| Some([format!("--{name}"), value?]));
    let switches = switches.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| format!("--{name}"));
    valued.flatten().chain(switches).collect()
}
