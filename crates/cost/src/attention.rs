//! Fused attention.

use vramscope_protocol::work::{Attention, Backend, Precision};

use crate::{KernelTime, Model, constants, overlapped, width};

/// The backward pass has five matrix products, and the forward pass two.
const BACKWARD_PRODUCTS: f64 = 2.5;
/// It reads all that the forward pass read and wrote, and writes a gradient for most of that.
const BACKWARD_BYTES: f64 = 2.5;

impl Model<'_> {
    pub(crate) fn attention(&self, attention: &Attention) -> KernelTime {
        let (shared, backend) = (&self.constants.attention, self.backend(attention.backend));
        let Attention { batch, heads, kv_heads, queries, head_size, value_size, .. } = *attention;
        let [batch, heads, kv_heads, queries] = [batch, heads, kv_heads, queries].map(|size| size as f64);
        let (dimensions, seen) = ((head_size + value_size) as f64, keys_seen(attention));

        let half = self.rates.flops(Precision::Half);
        let mut rate = half.peak.min(half.reached * backend.share);
        rate = backend.per_cycle.map_or(rate, |most| rate.min(most * self.rates.cycles()));
        if matches!(attention.precision, Precision::Float32 | Precision::Tf32) {
            rate /= shared.float32;
        }
        let rows = batch * heads * queries;
        let mut useful = 2.0 * rows * seen * dimensions;
        let changes = if attention.changes_scores { backend.changes } else { 0.0 };
        let per_score = 2.0 * rows * (seen + backend.tile) / rate;
        let mut compute = per_score * (dimensions + backend.softmax);
        let keys_read = (attention.keys as f64).min(seen + queries);
        let mut bytes = (rows + batch * kv_heads * keys_read) * dimensions * width(attention.precision);
        if attention.is_backward {
            useful *= BACKWARD_PRODUCTS;
            compute *= BACKWARD_PRODUCTS / backend.backward;
            bytes *= BACKWARD_BYTES;
        }
        compute += per_score * changes;
        let memory = bytes / (self.rates.bandwidth * shared.bandwidth);
        let seconds = shared.latency + overlapped(compute, memory, shared.overlap);
        self.on_card(seconds, useful / self.rates.flops(attention.precision).peak, bytes)
    }

    /// Only Hopper and the large Blackwell chips have the instructions that make other kernels faster.
    fn backend(&self, backend: Backend) -> constants::Backend {
        let all = &self.constants.attention;
        match (backend, self.rates.capability.0) {
            (Backend::Efficient, _) => all.efficient,
            (Backend::Cudnn, 9 | 10) => all.cudnn,
            (Backend::Fastest, 9 | 10) => all.fastest,
            // A server's kernel pays more to start a row, on any card.
            (Backend::Fastest, _) => constants::Backend { tile: all.fastest.tile, ..all.flash },
            _ => all.flash,
        }
    }
}

/// How many keys a query sees, on average. Under a causal mask the last query sees them all.
fn keys_seen(attention: &Attention) -> f64 {
    let (keys, queries) = (attention.keys as f64, attention.queries.clamp(1, attention.keys.max(1)) as f64);
    let most = attention.window.map_or(keys, |window| keys.min(window as f64));
    if !attention.is_causal {
        return most;
    }
    let short = (most - (keys - queries)).max(0.0);
    most - short * (short - 1.0).max(0.0) / (2.0 * queries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_seen_are_those_that_the_mask_leaves() {
        for (queries, keys, window) in [(8, 8, None), (1, 9, None), (3, 9, Some(8)), (16, 16, Some(4))] {
            let attention = Attention { queries, keys, is_causal: true, window, ..Attention::default() };
            let seen: u64 =
                (keys - queries + 1..=keys).map(|before| before.min(window.unwrap_or(keys))).sum();
            assert_eq!(keys_seen(&attention), seen as f64 / queries as f64, "{attention:?}");
        }
    }
}
