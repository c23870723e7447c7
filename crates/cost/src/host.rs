//! Work that a step leaves to the CPU.

use vramscope_protocol::work::Work;

use crate::{KernelTime, Spread};

/// A call of cuBLAS, one of cuDNN, and each tensor of an optimizer's list. They are fitted to small steps on a Xeon of
/// the fourth generation.
const CUBLAS_SECONDS: f64 = 16e-6;
const CUDNN_SECONDS: f64 = 24e-6;
const LISTED_SECONDS: f64 = 2e-6;

/// Adam's seconds for a parameter on two Xeon 8168s: DeepSpeed's kernel, and PyTorch's loop of operators. They
/// are from table 4 of ZeRO-Offload (Ren and others, 2021).
const FUSED: f64 = 0.22e-9;
const LOOPED: f64 = 1.39e-9;
/// It is bound by the host's memory, and machines differ.
const SPREAD: Spread = Spread::both_ways(3.0);

/// The time to describe `work` to its kernel.
pub fn preparation(work: &Work) -> f64 {
    match work {
        Work::Matmul(_) => CUBLAS_SECONDS,
        Work::Attention(_) | Work::Convolution(_) => CUDNN_SECONDS,
        Work::Traffic(traffic) => LISTED_SECONDS * traffic.listed as f64,
        _ => 0.0,
    }
}

pub fn optimizer(parameters: u64, is_fused: bool) -> KernelTime {
    let seconds = parameters as f64 * if is_fused { FUSED } else { LOOPED };
    KernelTime { seconds, spread: SPREAD, peak_compute: 0.0, peak_memory: 0.0 }
}
