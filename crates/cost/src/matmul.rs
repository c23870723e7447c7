//! Matrix products.

use vramscope_protocol::work::{Matmul, Precision, Traffic};

use crate::{KernelTime, Model, Spread, constants::Curve, overlapped, rates::Flops, round_up, width};

/// The side of the smallest tile that is used much.
const TILE: f64 = 64.0;
/// On the CUDA cores, for a matrix as narrow as LoRA's.
const NARROW_TILE: f64 = 32.0;
/// Operations in a cycle of a multiprocessor, when rows that are not aligned have to be read an element at a
/// time, as with GPT-2's vocabulary of 50,257. Loads of two elements double it, and longer ones add no more.
const UNALIGNED_PER_CYCLE: f64 = 500.0;

impl Model<'_> {
    pub(crate) fn matmul(&self, matmul: &Matmul) -> KernelTime {
        self.matmul_in_tiles(matmul, TILE, 1.0)
    }

    /// For a kernel whose tiles have so many `rows`, and whose arithmetic takes `slowdown` times as long as cuBLAS's.
    pub(crate) fn matmul_in_tiles(&self, matmul: &Matmul, rows: f64, slowdown: f64) -> KernelTime {
        if matmul.is_serial {
            let each = self.matmul(&Matmul { batch: 1, is_serial: false, ..*matmul });
            // The weights stay in the cache.
            return KernelTime { peak_memory: each.peak_memory, ..each.repeated(matmul.batch as f64) };
        }
        if matmul.precision == Precision::Fp4 {
            // Tensor cores take the two values in a byte at the rate of one.
            let (k, weight_bits) = (matmul.k.div_ceil(2), matmul.weight_bits.map(|bits| 2.0 * bits));
            let in_bytes = Matmul { precision: Precision::Byte, k, weight_bits, ..*matmul };
            return self.matmul_in_tiles(&in_bytes, rows, slowdown);
        }
        let [batch, m, n, k] = [matmul.batch, matmul.m, matmul.n, matmul.k].map(|size| size as f64);
        let (mut flops, width) = (self.rates.flops(matmul.precision), width(matmul.precision));
        if let Some(elements) = matmul.short_loads.filter(|_| flops.on_tensor_cores) {
            let per_cycle = UNALIGNED_PER_CYCLE * f64::from(elements.clamp(1, 2));
            // Such a kernel draws too little power to slow the clock.
            flops = Flops {
                reached: flops.reached.min(per_cycle * self.rates.cycles()),
                sustained: 1.0,
                ..flops
            };
        }
        let weight_width = matmul.weight_bits.map_or(width, |bits| bits / 8.0);
        if matmul.is_unpacked_first {
            return self.unpacked_first(matmul, batch * k * n * (weight_width + width));
        }
        let output_width = width.max(2.0);
        let bytes = batch * (m * k * width + k * n * weight_width + m * n * output_width);

        let curve = self.curve(flops);
        let is_narrow = |size| size <= NARROW_TILE && !flops.on_tensor_cores;
        let in_tiles = |size, tile| round_up(size, if is_narrow(size) { NARROW_TILE } else { tile });
        let outputs = batch * in_tiles(m, rows) * in_tiles(n, TILE);
        // With few outputs, cuBLAS splits each sum among the multiprocessors.
        let idle = self.idle_outputs(flops).min(outputs);
        // A product with a vector has a kernel of its own, with no tiles.
        let compute =
            if m == 1.0 || n == 1.0 { 0.0 } else { slowdown * self.tiled(outputs + idle, k, flops) };
        let memory = bytes / (self.rates.bandwidth * curve.bandwidth);
        let seconds = curve.latency + overlapped(compute, memory, curve.overlap);
        let time = self.on_card(seconds, 2.0 * batch * m * n * k / flops.peak, bytes);
        KernelTime { spread: if self.is_emulated(matmul) { Spread::SCALED } else { time.spread }, ..time }
    }

    pub(crate) fn is_emulated(&self, matmul: &Matmul) -> bool {
        matmul.precision == Precision::Bfloat16 && !self.rates.flops(matmul.precision).on_tensor_cores
    }

    fn unpacked_first(&self, matmul: &Matmul, bytes: f64) -> KernelTime {
        let unpacking = self.traffic(&Traffic { bytes: bytes as u64, ..Traffic::default() });
        let product = self.matmul(&Matmul { weight_bits: None, is_unpacked_first: false, ..*matmul });
        let peak_memory = unpacking.peak_memory + product.peak_memory;
        KernelTime { seconds: unpacking.seconds + product.seconds, peak_memory, ..product }
    }

    pub(crate) fn curve(&self, flops: Flops) -> &Curve {
        if flops.on_tensor_cores { &self.constants.tensor_cores } else { &self.constants.cuda_cores }
    }

    /// The outputs that the multiprocessors could have made while the last wave of tiles ends.
    pub(crate) fn idle_outputs(&self, flops: Flops) -> f64 {
        self.curve(flops).tail * self.rates.multiprocessors * TILE * TILE
    }

    /// The arithmetic for so many outputs, each a sum of `k` products.
    pub(crate) fn tiled(&self, outputs: f64, k: f64, flops: Flops) -> f64 {
        outputs * (2.0 * k / flops.reached + self.curve(flops).store / self.rates.cycles()) / flops.sustained
    }
}
