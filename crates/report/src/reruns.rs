//! What differs between the dry runs of one program.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{Bytes, Verdict};

/// Which placeholders a run gave for the values that no kernel computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Leaning {
    /// Floats are 1.0, and masks are full.
    #[default]
    Usual,
    /// Floats are high and fall, as a loss does.
    High,
    /// Floats are low and rise, as a score does.
    Low,
    /// Masks are nearly empty.
    Sparse,
}

impl Leaning {
    pub fn is_usual(&self) -> bool {
        *self == Self::Usual
    }
}

/// A kind of placeholder that decided something, and that another leaning changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Guess {
    /// A float on the host, such as a loss.
    Float,
    /// The result of comparing floats on the card, which may be single ones.
    Comparison,
    /// Whether a mask selects anything, or everything, or how much.
    MaskTest,
    /// What a mask selects, taken at its largest.
    Selection,
    /// The same, where it came out as nothing.
    EmptySelection,
}

/// How a program ended with one leaning.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extreme {
    pub placeholders: Leaning,
    pub verdict: Verdict,
    /// If it ran out of memory, that on a card with no limit.
    pub peak_allocated: Option<Bytes>,
}

/// A change that can be tried on a program without editing it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cure {
    ExpandableSegments,
    FusedAttention,
    NoGrad,
}

impl Cure {
    /// What the user would change.
    pub fn in_words(self) -> &'static str {
        match self {
            Self::ExpandableSegments => "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            Self::FusedAttention => "SDPA's fused backends",
            Self::NoGrad => "torch.no_grad()",
        }
    }
}
