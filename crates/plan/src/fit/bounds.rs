//! Sizes that a cell is sure to need. They only spare runs that cannot fit, and are never shown.

use vramscope_protocol::job::{Job, Optimizer, Quantization, Resolved, Weights};
use vramscope_report::{Bytes, Run, Strategy};

use super::{pool::Cell, recipe, remedies::Change};

/// What a card has for tensors.
pub fn room(cell: &Cell) -> Bytes {
    cell.gpu.capacity.saturating_sub(cell.gpu.card.context())
}

/// The weights, gradients and optimizer state on each card.
pub fn model(job: &Job, resolved: &Resolved) -> Bytes {
    if job.offload.is_some() {
        return Bytes::ZERO;
    }
    let job = &recipe::with_defaults(job);
    let Weights { plain, quantizable, experts, packed } = resolved.weights;
    let takes_experts = matches!(job.quantize, Some(Quantization::Fp8 | Quantization::Nf4Experts));
    let (all, quantizable) = (plain as f64, (quantizable + if takes_experts { experts } else { 0 }) as f64);
    // Adapters may change the default dtype from float32 to the config's.
    let is_wide = match &job.dtype {
        Some(dtype) => dtype == "float32",
        None => resolved.dtype == "float32" && job.lora.is_none(),
    };
    let is_trained = job.trains() && job.lora.is_none();
    let width = if is_wide || (is_trained && job.has_master_weights()) { 4.0 } else { 2.0 };
    let weights = match job.quantize {
        Some(Quantization::Nf4 | Quantization::Nf4Experts) => (all - quantizable) * width + quantizable / 2.0,
        Some(Quantization::Int8 | Quantization::Fp8) => (all - quantizable) * width + quantizable,
        None => all * width,
    };
    let gradients_and_state = match job.optimizer.or(resolved.optimizer).filter(|_| is_trained) {
        None => 0.0,
        Some(Optimizer::Adamw) => 4.0 * weights,
        Some(Optimizer::AdamwFused) => 3.0 * weights,
        Some(Optimizer::Adamw8bit) => weights + 2.0 * all,
        Some(Optimizer::Adafactor | Optimizer::Sgd) => weights,
    };
    let copies = if job.strategy == Some(Strategy::Ddp) { job.cards } else { job.mesh.replicas.unwrap_or(1) };
    let shares = job.cards / copies;
    Bytes(((weights + packed.0 as f64 + gradients_and_state) / f64::from(shares)) as u64)
}

/// The least peak of a run that changes only the batch or the allocator of `base`, scaled from the peak of `run`.
pub fn from_peak(changes: &[Change], base: &Cell, run: &Run) -> Bytes {
    let peak = run.boundless.as_ref().and_then(|device| Some((device.peak().0 as f64, device.at_peak?)));
    let again = match (changes, peak.filter(|_| base.job.offload.is_none())) {
        ([Change::ExpandableSegments], Some((peak, _))) => peak,
        ([Change::Batch(batch)], Some((peak, split))) => {
            let fixed = (split.parameters + split.gradients + split.optimizer).0 as f64;
            fixed + (peak - fixed) * *batch as f64 / base.shape.batch as f64
        }
        _ => 0.0,
    };
    Bytes((0.95 * again) as u64)
}
