//! Kernels that are bound by memory.

use vramscope_protocol::work::{Pattern, Traffic};

use crate::{KernelTime, Model};

impl Model<'_> {
    /// A kernel that takes its elements one at a time runs out of instructions before it runs out of bandwidth,
    /// so it is no faster in 16 bits than in 32.
    pub(crate) fn traffic(&self, traffic: &Traffic) -> KernelTime {
        let constants = &self.constants.traffic;
        let (slowdown, is_one_at_a_time) = match traffic.pattern {
            Pattern::Contiguous | Pattern::Reduction | Pattern::Lists | Pattern::Fused => (1.0, false),
            Pattern::Strided | Pattern::Indexed => (constants.strided, true),
            Pattern::Softmax => (constants.softmax, true),
            // Three reads and a write, in place of one read and a write.
            Pattern::LongSoftmax => (2.0, false),
            Pattern::Normalization => (constants.normalization, false),
            Pattern::Window => (constants.window, true),
        };
        let bytes = traffic.bytes as f64;
        let elements = if is_one_at_a_time { traffic.elements as f64 } else { 0.0 };
        let instructions = elements / (constants.per_cycle * self.rates.cycles());
        self.on_card(
            constants.latency + instructions.max(slowdown * bytes / self.rates.bandwidth),
            0.0,
            bytes,
        )
    }
}
