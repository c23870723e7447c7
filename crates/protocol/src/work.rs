//! What a kernel does, in the terms that decide its time. The agent describes each operator so.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
pub enum Work {
    Matmul(Matmul),
    Attention(Attention),
    Convolution(Convolution),
    Traffic(Traffic),
    /// One that does not go through NCCL.
    AllReduce {
        ranks: u64,
        bytes: u64,
    },
    /// An offloaded optimizer's step, for the parameters of all the ranks of a machine.
    HostOptimizer {
        parameters: u64,
        is_fused: bool,
    },
    /// A kernel that only waits, as `torch.cuda._sleep` does.
    Spin {
        cycles: u64,
    },
}

/// `batch` products of an `m` × `k` matrix with a `k` × `n` one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Matmul {
    pub batch: u64,
    pub m: u64,
    pub n: u64,
    pub k: u64,
    pub precision: Precision,
    /// If a row may start off a multiple of 16 bytes, which the fast kernels need: the elements in one load.
    pub short_loads: Option<u8>,
    /// The size of an element of the second matrix, with its share of any scales, if that matrix is quantized.
    pub weight_bits: Option<f64>,
    /// Whether a kernel first writes that matrix out in `precision`, and the product reads it from there.
    #[serde(default)]
    pub is_unpacked_first: bool,
    /// Whether each product waits for the one before, as in a recurrent layer.
    #[serde(default)]
    pub is_serial: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Attention {
    pub backend: Backend,
    pub precision: Precision,
    pub batch: u64,
    pub heads: u64,
    pub kv_heads: u64,
    /// In each sequence.
    pub queries: u64,
    pub keys: u64,
    pub head_size: u64,
    pub value_size: u64,
    pub is_causal: bool,
    #[serde(default)]
    pub is_backward: bool,
    /// The most keys that a query sees.
    pub window: Option<u64>,
    /// Whether it adds a tensor to the scores, or drops some out.
    #[serde(default)]
    pub changes_scores: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Convolution {
    pub precision: Precision,
    /// The positions in the whole batch.
    pub input_pixels: u64,
    pub output_pixels: u64,
    pub input_channels: u64,
    pub output_channels: u64,
    pub groups: u64,
    /// The positions in one filter.
    pub taps: u64,
    pub is_channels_last: bool,
    /// A forward pass finds the output. A backward pass finds the gradient of the input, of the weight, or of both.
    /// A transposed convolution swaps the input and the output.
    pub finds_output: bool,
    pub finds_input: bool,
    pub finds_weight: bool,
}

/// A kernel that does little but read and write memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Traffic {
    pub pattern: Pattern,
    /// Of its inputs and outputs, each counted once.
    pub bytes: u64,
    /// In its largest tensor.
    pub elements: u64,
    /// The parts of that tensor that each go to one block of threads, if there are such.
    #[serde(default)]
    pub rows: u64,
    /// The length of its lists of tensors, if it has such.
    #[serde(default)]
    pub listed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    Float64,
    Float32,
    Tf32,
    #[default]
    Half,
    Bfloat16,
    /// FP8.
    Byte,
    Int8,
    /// Of a matrix product only.
    Fp4,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    /// FlashAttention 2, which is PyTorch's own.
    #[default]
    Flash,
    Efficient,
    Cudnn,
    /// The fastest kernel for the card, as a server picks it: FlashAttention 3 on Hopper.
    Fastest,
}

/// How a kernel goes through memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    /// Tensors of one dtype and layout, which are read several elements at a time.
    #[default]
    Contiguous,
    /// It broadcasts, casts, concatenates or permutes, and so finds each element's place on its own.
    Strided,
    /// It reads along one dimension and writes along another.
    Transposed,
    Indexed,
    Reduction,
    /// Over rows that stay on the chip.
    Softmax,
    /// Over rows so long that they are read three times, as a vocabulary is.
    LongSoftmax,
    /// Of rows that stay on the chip, as in a layer norm.
    Normalization,
    NormalizationBackward,
    /// It gathers statistics in one pass and applies them in another, as batch and group norms do.
    Statistics,
    StatisticsBackward,
    /// The same in cuDNN's batch norm, which has no kernels for bfloat16.
    CudnnStatistics,
    CudnnStatisticsBackward,
    /// Pooling and resampling.
    Window,
    /// It interpolates, or searches for the windows that cover each element.
    Irregular,
    Sort,
    /// Over lists of contiguous tensors, as an optimizer goes.
    Lists,
    /// Written in Triton, by Inductor or by hand.
    Fused,
}
