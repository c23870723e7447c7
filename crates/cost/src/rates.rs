//! What a card can do in a second: by its datasheet, and in practice.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Deserialize;
use vramscope_gpus::{CARDS, Card};
use vramscope_protocol::work::Precision;

use crate::Constants;

const TERA: f64 = 1e12;
const GIGA: f64 = 1e9;
/// What a copy from pinned memory reaches of the link's rate, after the packets' headers.
const HOST_COPY_SHARE: f64 = 0.8;
/// Before Ampere, bfloat16 is widened on the CUDA cores. It reaches this much of float32's rate: about a half on a
/// T4 (jax-ml/jax#21212), and 0.69 on a V100 (lablup/mlxcel#1654).
const EMULATED_SHARE: f64 = 0.6;

/// Dense TFLOP/s, with sums in float32, as PyTorch has them.
#[derive(Deserialize)]
struct Datasheet {
    float32: f64,
    half: f64,
    /// The entry of the constants that says how much of that is reached.
    chip: String,
    /// Whether that entry was fitted to this card's 16-bit kernels.
    #[serde(default)]
    has_table: bool,
}

static DATASHEETS: LazyLock<BTreeMap<String, Datasheet>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../datasheets.json")).expect("it is tested"));

/// Operations in a second.
#[derive(Clone, Copy)]
pub struct Flops {
    pub peak: f64,
    pub reached: f64,
    pub on_tensor_cores: bool,
}

pub struct Rates {
    pub is_scaled: bool,
    pub capability: (u8, u8),
    pub multiprocessors: f64,
    /// In hertz, at its highest.
    pub clock: f64,
    float32: Flops,
    half: Flops,
    byte: Flops,
    /// All in bytes a second, and in one direction.
    pub peak_bandwidth: f64,
    pub bandwidth: f64,
    pub pcie: f64,
    pub host_copy: f64,
    pub nvlink: Option<f64>,
    /// The card's own port to other machines, in NVIDIA's reference system of its generation.
    pub network: f64,
}

impl Rates {
    pub fn of(card: &Card, constants: &Constants) -> Self {
        let listed = most_like(card);
        let (sheet, multiprocessors) = (&DATASHEETS[&listed.id], f64::from(card.multiprocessors));
        let (chip, size) =
            (constants.chips[&sheet.chip], multiprocessors / f64::from(listed.multiprocessors));
        let flops = |tera: f64, share: f64, measured: Option<f64>, on_tensor_cores| {
            let peak = tera * TERA * size;
            let reached = measured.map_or(peak * share, |tera| tera * TERA);
            Flops { peak: peak.max(reached), reached, on_tensor_cores }
        };
        let measured = card.rates;
        let float32 = flops(sheet.float32, chip.float32, measured.map(|rates| rates.float32_tflops), false);
        let half = flops(sheet.half, chip.half, measured.map(|rates| rates.half_tflops), true);
        let byte =
            Flops { peak: 2.0 * half.peak, reached: 2.0 * half.reached * chip.byte / chip.half, ..half };

        let peak_bandwidth = bandwidth(card).or(bandwidth(listed).map(|rate| rate * size)).unwrap_or(TERA);
        let (pcie, nvlink, network) = match card.capability.0 {
            ..=7 => (16.0, 150.0, 6.25),
            8 => (32.0, 300.0, 25.0),
            9 => (64.0, 450.0, 50.0),
            _ => (64.0, 900.0, 50.0),
        };
        let lanes = if listed.capability < (8, 6) { 64.0 } else { 128.0 };
        Self {
            is_scaled: measured.is_none() && !(sheet.has_table && listed.name == card.name),
            capability: card.capability,
            multiprocessors,
            clock: float32.peak / (2.0 * lanes * multiprocessors),
            float32,
            half: if card.capability.0 < 7 { float32 } else { half },
            byte,
            peak_bandwidth,
            bandwidth: measured.map_or(peak_bandwidth * chip.memory, |rates| rates.memory_gb_per_s * GIGA),
            pcie: pcie * GIGA,
            host_copy: measured.map_or(pcie * HOST_COPY_SHARE, |rates| rates.host_gb_per_s) * GIGA,
            nvlink: card.nvlink.then_some(nvlink * GIGA),
            network: network * GIGA,
        }
    }

    pub fn flops(&self, precision: Precision) -> Flops {
        let part = |flops: Flops, part: f64| Flops {
            peak: flops.peak * part,
            reached: flops.reached * part,
            ..flops
        };
        match (precision, self.capability) {
            (Precision::Float64, (8 | 9, 0)) | (Precision::Float32, _) => self.float32,
            (Precision::Float64, (..=7 | 10, 0)) => part(self.float32, 0.5),
            (Precision::Float64, _) => part(self.float32, 1.0 / 64.0),
            (Precision::Tf32, (..=7, _)) => self.float32,
            (Precision::Tf32, _) => part(self.half, 0.5),
            (Precision::Bfloat16, (..=7, _)) => {
                Flops { reached: self.float32.reached * EMULATED_SHARE, ..self.float32 }
            }
            (Precision::Half | Precision::Bfloat16, _) => self.half,
            // Before Turing, int8 has only the CUDA cores' instruction for four products at once.
            (Precision::Byte, capability) if capability < (7, 5) => part(self.float32, 4.0),
            (Precision::Byte, _) => self.byte,
            (Precision::Fp4, _) => part(self.byte, 2.0),
        }
    }

    /// The cycles of all the multiprocessors in a second.
    pub fn cycles(&self) -> f64 {
        self.multiprocessors * self.clock
    }
}

/// Memory moves data twice in each cycle of its clock.
fn bandwidth(card: &Card) -> Option<f64> {
    Some(2.0 * f64::from(card.memory_clock_mhz?) * 1e6 * f64::from(card.memory_bus_bits?) / 8.0)
}

/// The listed card of this name, or else the nearest. GeForce cards have half the tensor rate of their kin.
fn most_like(card: &Card) -> &'static Card {
    let distance = |other: &&Card| {
        (
            other.name != card.name,
            other.capability.0.abs_diff(card.capability.0),
            other.capability.1.abs_diff(card.capability.1),
            other.name.contains("GeForce") != card.name.contains("GeForce"),
            other.multiprocessors.abs_diff(card.multiprocessors),
        )
    };
    CARDS.iter().min_by_key(distance).expect("there are cards")
}
