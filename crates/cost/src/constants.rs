//! The form of `constants.json`. Times are seconds.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::{Deserialize, Serialize};
use vramscope_protocol::work::Pattern;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Constants {
    pub(crate) chips: BTreeMap<String, Chip>,
    pub(crate) tensor_cores: Curve,
    pub(crate) cuda_cores: Curve,
    pub(crate) attention: Attention,
    pub(crate) convolution: Convolution,
    pub(crate) traffic: Traffic,
    pub(crate) links: Links,
    pub(crate) serving: Serving,
}

impl Constants {
    pub fn fitted() -> &'static Self {
        static FITTED: LazyLock<Constants> = LazyLock::new(|| {
            serde_json::from_str(include_str!("../constants.json")).expect("constants.json is tested")
        });
        &FITTED
    }
}

/// The shares of the datasheet's rates that large kernels reach. Power limits most of them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Chip {
    pub float32: f64,
    pub half: f64,
    pub byte: f64,
    pub memory: f64,
    /// Its clock in matrix products under a steady load, which draw the most power, over that in the tables.
    pub sustained: f64,
}

/// How far a matrix product falls short of a large one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Curve {
    pub latency: f64,
    pub overlap: f64,
    /// Its share of a contiguous kernel's bandwidth.
    pub bandwidth: f64,
    /// The cycles of a multiprocessor that go into storing each output, however short its sum.
    pub store: f64,
    /// The part of a wave of tiles that is lost as the multiprocessors run out of work.
    pub tail: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Attention {
    pub latency: f64,
    pub overlap: f64,
    pub bandwidth: f64,
    /// The time in float32, over that in 16 bits. The efficient kernel does each product three times in TF32.
    pub float32: f64,
    pub flash: Backend,
    pub efficient: Backend,
    pub cudnn: Backend,
    pub fastest: Backend,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Backend {
    /// Of a large matrix product's rate.
    pub share: f64,
    /// The most operations in a cycle of a multiprocessor, for a kernel with Ampere's instructions.
    pub per_cycle: Option<f64>,
    /// The softmax costs as much as this many more dimensions of a head.
    pub softmax: f64,
    /// So does a mask or dropout.
    pub changes: f64,
    /// Starting a row and masking its last tile cost as much as this many more keys.
    pub tile: f64,
    /// The rate of the backward pass, over that of the forward pass.
    pub backward: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Convolution {
    /// Tensor cores need channels last. This is the cost of changing the layout, over that of a plain copy.
    pub transpose: f64,
    pub transpose_latency: f64,
    /// The most operations in a cycle of a multiprocessor for a weight's gradient in TF32, on Hopper. Its own
    /// instructions cannot read TF32 operands that are transposed.
    pub tf32_weight_per_cycle: f64,
    pub output: Pass,
    pub input: Pass,
    pub weight: Pass,
}

/// The kernels that find one operand of a convolution, or its gradient.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Pass {
    pub latency: f64,
    /// The rate, over that of a matrix product of the same size.
    pub tensor_cores: f64,
    pub cuda_cores: f64,
    pub bandwidth: f64,
    /// On tensor cores, reading fewer channels takes as long as reading this many.
    pub fewest_channels: f64,
    /// The bytes of the image that a multiprocessor gathers in a cycle.
    pub gathered: f64,
    pub depthwise_bandwidth: f64,
    /// Multiplications in a cycle of a multiprocessor, with channels last and with channels first.
    pub depthwise_last: f64,
    pub depthwise_first: f64,
    /// With channels first, finding an element's place costs as much as this many more multiplications.
    pub depthwise_place: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub latency: f64,
    pub patterns: BTreeMap<Pattern, Access>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Access {
    /// The time of its bytes, over that in a contiguous kernel.
    pub slowdown: f64,
    /// The cycles of a multiprocessor for each element, and for each row.
    pub element: f64,
    pub row: f64,
    /// The cycles that a block takes for each element of its row.
    pub serial: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Links {
    /// Of a collective, and of each of its steps from one rank to the next.
    pub latency: f64,
    pub hop: f64,
    /// The shares of each link's rate that NCCL reaches.
    pub nvlink: f64,
    pub pcie: f64,
    pub network: f64,
    pub network_latency: f64,
    /// Of a ring's step from one machine to the next.
    pub network_hop: f64,
    /// The share of the card that a collective takes from the kernels beside it.
    pub multiprocessors: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Serving {
    /// The share of the datasheet's bandwidth that a kernel reaches if it only reads.
    pub reading: f64,
    /// In a graph: the small kernels that go with a product, with a product of experts, and with attention.
    pub small_kernels: f64,
    pub routing: f64,
    pub attention: f64,
    /// The bytes that they move for each element of a product's input and output.
    pub traffic: f64,
    /// The time of the arithmetic for packed weights and for experts, over that of a plain product.
    pub unpacking: f64,
    pub grouping: f64,
    /// A further token touches as many new experts as this share of a token that picks at random.
    pub variety: f64,
    /// The latency of vLLM's own all-reduce, as on 2 to 8 H100s. It is not fitted.
    pub all_reduce: f64,
    /// The host's time to launch a layer in piecewise graphs. With none, that of a product and of a product of experts.
    pub piece: f64,
    pub launch: f64,
    pub launch_experts: f64,
    /// The engine's time that no kernel hides, for a step and for each request in it.
    pub step: f64,
    pub sequence: f64,
    /// The API server's time to read a request and each token of its prompt, and to deliver a token.
    pub request: f64,
    pub prompt_token: f64,
    pub delivery: f64,
}
