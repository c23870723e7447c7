//! A layout's time and memory by formula. A guess chooses what is run, and is never shown.

use vramscope_cost::{Collective, Group, KernelTime, Model};
use vramscope_protocol::{
    job::{Decoder, Job, Product, Resolved, Trainer},
    work::{Attention, Matmul, Precision, Traffic, Work},
};
use vramscope_report::Strategy;

use crate::fit::{bounds, pool::Cell};

/// How long Python takes to launch the forward pass of a layer.
const HOST_SECONDS_PER_LAYER: f64 = 0.7e-3;
/// The bytes that norms, activations and residuals move for each element that a product reads or writes.
const TRAFFIC_PER_ELEMENT: f64 = 7.0;
/// What AdamW and clipping read and write for each parameter.
const OPTIMIZER_TRAFFIC: f64 = 40.0;
/// For each logit, transformers' loss holds at least this many bytes at once.
const BYTES_PER_LOGIT: f64 = 10.0;
/// The bytes that a layer keeps for each element of the residual stream, and for each between its products.
const KEPT_BY_NORMS: f64 = 16.0;
const KEPT_INSIDE: f64 = 2.5;
/// The share of those that any model is taken to keep.
const SURE_ACTIVATIONS: f64 = 0.9;

#[derive(Clone, Copy)]
pub struct Guess {
    /// Of a step.
    pub seconds: f64,
    /// The same with every collective at the slow end of its range.
    pub slow_seconds: f64,
    /// Less than a card will need.
    pub bytes: f64,
}

pub fn of(cell: &Cell, resolved: &Resolved, decoder: &Decoder, model: &Model) -> Guess {
    let size = |degree: Option<u32>| u64::from(degree.unwrap_or(1));
    let Cell { job, shape, .. } = cell;
    let (tensor, context) = (size(job.mesh.tensor_parallel), size(job.mesh.context_parallel));
    let length = shape.length.unwrap_or(1);
    let pass = Pass { job, decoder, model, tensor, context, batch: shape.batch, length };
    let trained = if job.lora.is_some() { 0.0 } else { resolved.parameters as f64 };
    let step = |at: fn(KernelTime) -> f64| pass.step(resolved.parameters as f64, trained, at);

    let state = bounds::model(job, resolved).0 as f64;
    // With one pass, activations are freed as the gradients are made.
    let absent = if job.accumulate.is_none() { 4.0 * trained / pass.shares() } else { 0.0 };
    let passing = pass.activations() + pass.gathered(resolved.parameters as f64);
    Guess {
        seconds: step(|time| time.seconds),
        slow_seconds: step(|time| time.seconds * time.spread.high),
        bytes: state + (SURE_ACTIVATIONS * passing - absent).max(0.0),
    }
}

/// A forward and a backward pass on one card.
struct Pass<'a> {
    job: &'a Job,
    decoder: &'a Decoder,
    model: &'a Model<'a>,
    tensor: u64,
    context: u64,
    batch: u64,
    length: u64,
}

impl Pass<'_> {
    fn tokens(&self) -> u64 {
        self.batch * self.length / self.context
    }

    fn copies(&self) -> u64 {
        let is_whole = self.job.strategy == Some(Strategy::Ddp);
        if is_whole { self.job.cards } else { self.job.mesh.replicas.unwrap_or(1) }.into()
    }

    /// Among how many cards each copy of the model is divided.
    fn shares(&self) -> f64 {
        (u64::from(self.job.cards) / self.copies()) as f64
    }

    /// How many times the layers run forward.
    fn forwards(&self) -> f64 {
        1.0 + f64::from(u8::from(self.job.checkpointing))
    }

    /// What this card's products read and write in all the layers.
    fn elements(&self) -> f64 {
        let in_layers = self.decoder.products.iter().filter(|product| !product.is_head);
        let each: u64 = in_layers.map(|product| product.count * (product.inputs + product.outputs)).sum();
        (each * self.tokens() / self.tensor) as f64
    }

    fn logits(&self) -> f64 {
        let is_fused = self.job.liger || self.job.trainer == Some(Trainer::Trl);
        if is_fused { 0.0 } else { (self.tokens() * self.decoder.vocabulary) as f64 }
    }

    fn activations(&self) -> f64 {
        let Decoder { layers, width, .. } = *self.decoder;
        let residual = (layers * self.tokens() * width) as f64;
        let in_layers = self.decoder.products.iter().filter(|product| !product.is_head);
        let inner: u64 = in_layers.map(|it| it.count * (it.inputs + it.outputs).saturating_sub(width)).sum();
        let all = KEPT_BY_NORMS * residual + KEPT_INSIDE * (inner * self.tokens() / self.tensor) as f64;
        let loss = BYTES_PER_LOGIT * self.logits();
        if self.job.checkpointing { 2.0 * residual + loss.max(all / layers as f64) } else { all + loss }
    }

    /// The embedding, the head and one layer, which FSDP holds whole in 16 bits.
    fn gathered(&self, parameters: f64) -> f64 {
        let Decoder { layers, width, vocabulary, .. } = *self.decoder;
        let whole = (2 * vocabulary * width) as f64 + parameters / layers as f64;
        if self.job.strategy == Some(Strategy::Fsdp) { 2.0 * whole / self.tensor as f64 } else { 0.0 }
    }

    fn traffic(&self, bytes: f64) -> f64 {
        let (bytes, elements) = (bytes as u64, bytes as u64 / 4);
        self.model.time(&Work::Traffic(Traffic { bytes, elements, ..Traffic::default() })).seconds
    }

    fn kernels(&self) -> f64 {
        let (decoder, forwards) = (self.decoder, self.forwards());
        let backwards = if self.job.lora.is_some() { 1.0 } else { 2.0 };
        let product = |&Product { inputs: k, outputs, count, is_head }: &Product| {
            let (m, n) = (self.tokens(), outputs.div_ceil(self.tensor));
            let matmul = Matmul { batch: 1, m, n, k, ..Matmul::default() };
            let times = backwards + if is_head { 1.0 } else { forwards };
            times * count as f64 * self.model.time(&Work::Matmul(matmul)).seconds
        };
        let attention = |is_backward| {
            let heads = decoder.width.div_ceil(128 * self.tensor);
            let work = Attention {
                precision: Precision::Half,
                batch: self.batch,
                heads,
                kv_heads: heads,
                queries: self.length,
                keys: self.length,
                head_size: 128,
                value_size: 128,
                is_causal: true,
                is_backward,
                ..Attention::default()
            };
            self.model.time(&Work::Attention(work)).seconds / self.context as f64
        };
        let moved = TRAFFIC_PER_ELEMENT * (forwards + 2.0) * self.elements() / 2.0 + 40.0 * self.logits();
        let attention = decoder.layers as f64 * (forwards * attention(false) + attention(true));
        decoder.products.iter().map(product).sum::<f64>() + attention + self.traffic(moved)
    }

    fn step(&self, parameters: f64, trained: f64, at: fn(KernelTime) -> f64) -> f64 {
        let (model, layers) = (self.model, self.decoder.layers as f64);
        // One collective for each layer, among ranks that are `stride` apart.
        let by_layer = |collective, ranks: u64, stride: u64, bytes: f64| {
            let machines = model.consecutive(ranks * stride).machines.min(ranks);
            let time = model.collective(collective, Group { ranks, machines }, (bytes / layers) as u64);
            if ranks > 1 && bytes > 0.0 { layers * at(time) } else { 0.0 }
        };
        let shares = self.shares() as u64;
        let shard = |count: f64| {
            by_layer(Collective::Ring, shares / self.tensor, self.tensor, 2.0 * count / self.tensor as f64)
        };
        let gradients = by_layer(Collective::AllReduce, self.copies(), shares, 4.0 * trained / self.shares());
        let outputs = 2.0 * layers * (self.tokens() * self.decoder.width) as f64;
        let sums = (2.0 * self.forwards() + 2.0) * by_layer(Collective::AllReduce, self.tensor, 1, outputs);

        let host = HOST_SECONDS_PER_LAYER * layers * (self.forwards() + 1.0) * self.tensor.min(2) as f64;
        // FSDP casts the weights and copies them out, and autocast casts them.
        let casts = self.traffic(12.0 * trained / self.tensor as f64);
        let work = (self.kernels() + casts + sums).max(host);
        let passes = self.job.accumulate.unwrap_or(1) as f64;
        let all = if self.job.strategy == Some(Strategy::Fsdp) {
            passes * beside(work, 2.0 * shard(parameters) + shard(trained) + gradients)
        } else {
            (passes - 0.5) * work + beside(0.5 * work, gradients)
        };
        all + self.traffic(OPTIMIZER_TRAFFIC * trained / self.shares())
    }
}

/// Collectives hide behind kernels, and slow them somewhat.
fn beside(kernels: f64, collectives: f64) -> f64 {
    kernels.max(collectives) + 0.15 * kernels.min(collectives)
}
