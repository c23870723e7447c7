//! Work that a step leaves to the CPU.

use crate::{KernelTime, Spread};

/// Adam's seconds for a parameter on two Xeon 8168s: DeepSpeed's kernel, and PyTorch's loop of operators. They
/// are from table 4 of ZeRO-Offload (Ren and others, 2021).
const FUSED: f64 = 0.22e-9;
const LOOPED: f64 = 1.39e-9;
/// It is bound by the host's memory, and machines differ.
const SPREAD: Spread = Spread::both_ways(3.0);

pub fn optimizer(parameters: u64, is_fused: bool) -> KernelTime {
    let seconds = parameters as f64 * if is_fused { FUSED } else { LOOPED };
    KernelTime { seconds, spread: SPREAD, peak_compute: 0.0, peak_memory: 0.0 }
}
