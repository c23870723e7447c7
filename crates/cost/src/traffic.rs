//! Kernels that are bound by memory.

use vramscope_protocol::work::Traffic;

use crate::{KernelTime, Model};

impl Model<'_> {
    /// A kernel that takes its elements one at a time runs out of instructions before it runs out of bandwidth,
    /// so it is no faster in 16 bits than in 32. One that gives each row to a block also waits for that row.
    pub(crate) fn traffic(&self, traffic: &Traffic) -> KernelTime {
        let constants = &self.constants.traffic;
        let access = constants.patterns[&traffic.pattern];
        let [bytes, elements, rows] = [traffic.bytes, traffic.elements, traffic.rows].map(|n| n as f64);
        let memory = access.slowdown * bytes / self.rates.bandwidth;
        let instructions = (access.element * elements + access.row * rows) / self.rates.cycles();
        let one_row = if rows > 0.0 { access.serial * elements / rows / self.rates.clock } else { 0.0 };
        self.on_card(constants.latency + memory.max(instructions) + one_row, 0.0, bytes)
    }
}
