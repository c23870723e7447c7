//! The time of one step of a server, from the layers that it goes through.

use vramscope_protocol::{
    serving::{Heads, Products, Stage, Started, Step},
    work::{Attention, Matmul, Precision},
};

use crate::{Collective, Model, Route};

/// The rows of the smallest tile in the kernels for experts and for packed weights.
const SMALL_TILE: f64 = 16.0;
/// The queries of a tile in FlashAttention 2's kernel for a paged cache.
const FLASH_TILE: u64 = 64;
/// What sampling reads and writes for each logit.
const BYTES_PER_LOGIT: f64 = 20.0;

/// Seconds, and how many more the links would take at the slow end of their range.
#[derive(Clone, Copy, Default)]
pub struct StageTime {
    pub seconds: f64,
    pub slack: f64,
}

impl Model<'_> {
    /// Weights and keys are only read, which comes nearer to the datasheet's bandwidth than a copy does.
    pub(super) fn for_serving(&self) -> Self {
        let mut model = self.clone();
        model.rates.bandwidth = self.rates.peak_bandwidth * self.constants.serving.reading;
        model
    }

    /// For one of the steps that `step` stands for.
    pub(super) fn stage(&self, engine: &Started, stage: &Stage, step: &Step) -> StageTime {
        let constants = &self.constants.serving;
        let requests = (step.decoding.len() + step.chunks.len()) as u64;
        let tokens = step.decoding.len() as u64 + step.chunks.iter().map(|(read, _)| read).sum::<u64>();

        let products = stage.products.iter().map(|it| it.count as f64 * self.products(it, tokens));
        let attention = stage.attention.iter().map(|it| it.count as f64 * self.heads(it, step));
        let logits = stage.head.map_or(0, |head| requests * head.n * engine.tensor_parallel);
        let head = stage.head.map_or(0.0, |head| self.in_a_graph(&Matmul { m: requests, ..head }));
        let bytes = BYTES_PER_LOGIT * logits as f64 + (2 * requests * stage.state) as f64;
        let links = self.links(engine, stage, tokens, logits);
        let card =
            products.chain(attention).sum::<f64>() + head + bytes / self.rates.bandwidth + links.seconds;

        let launches = if step.chunks.is_empty() && tokens <= engine.full_graphs_up_to {
            0.0
        } else if tokens <= engine.piecewise_graphs_up_to {
            constants.piece * stage.layers as f64
        } else {
            let each =
                |it: &Products| if it.picked.is_some() { constants.launch_experts } else { constants.launch };
            stage.products.iter().map(|it| it.count as f64 * each(it)).sum()
        };
        let engine_time =
            (constants.step + constants.sequence * requests as f64) / engine.stages.len() as f64;
        StageTime { seconds: card.max(launches) + engine_time, ..links }
    }

    /// One layer's product, with the small kernels between it and the next: norms, activations and routing.
    fn products(&self, products: &Products, tokens: u64) -> f64 {
        let (constants, each) = (&self.constants.serving, products.each);
        let (batch, rows, small) = match products.picked {
            None => (1.0, tokens as f64, constants.small_kernels),
            Some(share) => {
                // An expert that no token picks does not read its weights. Tokens tend to pick alike.
                let choices = 1.0 + (tokens as f64 - 1.0) * constants.variety;
                let touched = each.batch as f64 * (1.0 - (1.0 - share).powf(choices));
                (touched.max(1.0), tokens as f64 * share * each.batch as f64, constants.routing)
            }
        };
        let whole = batch.round();
        let product = Matmul { batch: whole as u64, m: (rows / batch).ceil() as u64, ..each };
        let is_narrowed = matches!(each.precision, Precision::Byte | Precision::Int8 | Precision::Fp4);
        let small = small + f64::from(u8::from(is_narrowed)) * constants.small_kernels;
        let moved = constants.traffic * rows * (each.n + each.k) as f64;
        self.in_a_graph(&product) * batch / whole + small + moved / self.rates.bandwidth
    }

    fn in_a_graph(&self, product: &Matmul) -> f64 {
        let constants = &self.constants.serving;
        let is_packed =
            product.precision == Precision::Half && product.weight_bits.is_some_and(|bits| bits < 12.0);
        let slowdown = match (product.batch > 1, is_packed) {
            (true, _) => constants.grouping,
            (_, true) => constants.unpacking,
            _ => 1.0,
        };
        self.matmul_in_tiles(product, SMALL_TILE, slowdown).seconds
    }

    fn heads(&self, heads: &Heads, step: &Step) -> f64 {
        let visible =
            |queries: u64, keys: u64| heads.chunk.map_or(keys, |chunk| (keys - queries) % chunk + queries);
        let time = |work: Attention| self.attention(&work).seconds - self.constants.attention.latency;
        let prompts = step.chunks.iter().map(|&(queries, keys)| {
            time(Attention { batch: 1, queries, keys: visible(queries, keys), ..heads.for_prompts })
        });
        let (batch, window) = (step.decoding.len() as u64, heads.for_decoding.window.unwrap_or(u64::MAX));
        let keys: u64 = step.decoding.iter().map(|keys| visible(1, *keys).min(window)).sum();
        // Beside a prompt, FlashAttention 2 gives each head of a decoding request a whole tile.
        let is_flash_2 =
            !matches!(self.rates.capability.0, 9 | 10) && heads.for_decoding == heads.for_prompts;
        let queries = if is_flash_2 && !step.chunks.is_empty() { FLASH_TILE } else { 1 };
        let work = Attention { batch, queries, is_causal: false, ..heads.for_decoding };
        let decoding = keys.checked_div(batch).map(|keys| time(Attention { keys, ..work }));
        self.constants.serving.attention + prompts.chain(decoding).sum::<f64>()
    }

    /// Two sums for each layer and the gathering of the logits, and then the way to the next stage.
    fn links(&self, engine: &Started, stage: &Stage, tokens: u64, logits: u64) -> StageTime {
        let (group, bytes) = (self.consecutive(engine.tensor_parallel), 2 * tokens * stage.width);
        let mut sum = self.collective(Collective::AllReduce, group, bytes);
        // vLLM has kernels of its own for cards that all reach each other.
        if group.machines == 1 && (self.rates.nvlink.is_some() || group.ranks == 2) {
            let latency = self.collective(Collective::AllReduce, group, 0).seconds;
            sum.seconds += self.constants.serving.all_reduce - latency;
        }
        let is_split = f64::from(u8::from(group.ranks > 1));
        let parts = [
            (is_split * (2 * stage.layers + 1) as f64, sum),
            (is_split, self.collective(Collective::Ring, group, 2 * logits)),
            (f64::from(u8::from(stage.head.is_none())), self.copy(Route::BetweenCards, 2 * bytes)),
        ];
        parts.into_iter().fold(StageTime::default(), |all, (count, time)| StageTime {
            seconds: all.seconds + count * time.seconds,
            slack: all.slack + count * time.seconds * (time.spread.high - 1.0),
        })
    }
}
