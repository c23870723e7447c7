//! What a card can do in a second: by its datasheet, and in practice.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Deserialize;
use vramscope_gpus::{CARDS, Card, Cluster, overheads::CARDS_IN_A_MACHINE};
use vramscope_protocol::work::Precision;

use crate::Constants;

const TERA: f64 = 1e12;
const GIGA: f64 = 1e9;
/// What a copy from pinned memory reaches of the link's rate, after the packets' headers.
const HOST_COPY_SHARE: f64 = 0.8;
/// Before Ampere, bfloat16 is widened on the CUDA cores. It reaches this much of float32's rate: about a half on a
/// T4 (jax-ml/jax#21212), and 0.69 on a V100 (lablup/mlxcel#1654).
const EMULATED_SHARE: f64 = 0.6;
/// Power goes with the clock and the square of the voltage, which falls more slowly than the clock does.
const CLOCK_BY_POWER: f64 = 0.5;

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
    /// The power that it is built for.
    watts: f64,
    /// TOP/s, if they are not twice the 16-bit rate.
    int8: Option<f64>,
    /// In NVIDIA's own system, if it is not that of the card's generation: Gbit/s, and the cards on one NVLink.
    network: Option<f64>,
    cards_per_machine: Option<u32>,
}

static DATASHEETS: LazyLock<BTreeMap<String, Datasheet>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../datasheets.json")).expect("it is tested"));

/// Operations in a second.
#[derive(Clone, Copy)]
pub struct Flops {
    pub peak: f64,
    pub reached: f64,
    pub on_tensor_cores: bool,
    /// The share of `reached` that it keeps through large products.
    pub sustained: f64,
}

impl Flops {
    fn times(self, factor: f64) -> Self {
        Self { peak: self.peak * factor, reached: self.reached * factor, ..self }
    }
}

#[derive(Clone)]
pub struct Rates {
    pub is_scaled: bool,
    pub capability: (u8, u8),
    pub multiprocessors: f64,
    /// In hertz.
    pub clock: f64,
    float32: Flops,
    half: Flops,
    bfloat16: Flops,
    byte: Flops,
    int8: Flops,
    /// All in bytes a second, and in one direction.
    pub peak_bandwidth: f64,
    pub bandwidth: f64,
    pub pcie: f64,
    pub host_copy: f64,
    pub nvlink: Option<f64>,
    /// The card's own port to other machines.
    pub network: f64,
    pub cards_per_machine: u32,
}

impl Rates {
    /// The tables time short bursts. A card that `is_under_load` runs at the clock that its power allows.
    pub fn of(card: &Card, constants: &Constants, cluster: Cluster, is_under_load: bool) -> Self {
        let listed = most_like(card);
        let (sheet, multiprocessors) = (&DATASHEETS[&listed.id], f64::from(card.multiprocessors));
        let (chip, size) =
            (constants.chips[&sheet.chip], multiprocessors / f64::from(listed.multiprocessors));
        let flops = |tera: f64, share: f64, measured: Option<f64>, on_tensor_cores| {
            let peak = tera * TERA * size;
            let reached = measured.map_or(peak * share, |tera| tera * TERA);
            let slows = is_under_load && on_tensor_cores && measured.is_none();
            let sustained = if slows { chip.sustained } else { 1.0 };
            Flops { peak: peak.max(reached), reached, on_tensor_cores, sustained }
        };
        let measured = card.rates;
        let power = card.power_limit_watts.map_or(1.0, |limit| (limit / sheet.watts).min(1.0));
        let limited = power.powf(CLOCK_BY_POWER);
        let float32 =
            flops(sheet.float32, chip.float32 * limited, measured.map(|it| it.float32_tflops), false);
        let half = flops(sheet.half, chip.half * limited, measured.map(|it| it.half_tflops), true);
        let bfloat16 = measured
            .and_then(|it| it.bfloat16_tflops)
            .map_or(half, |it| flops(sheet.half, 0.0, Some(it), true));
        // The tables' 8-bit products are far from the peak already, and no published step shows them slowing.
        let byte = Flops {
            peak: 2.0 * half.peak,
            reached: 2.0 * half.reached * chip.byte / chip.half,
            sustained: 1.0,
            ..half
        };
        let int8 = byte.times(sheet.int8.map_or(1.0, |tera| tera / (2.0 * sheet.half)));

        let peak_bandwidth = bandwidth(card).or(bandwidth(listed).map(|rate| rate * size)).unwrap_or(TERA);
        let (pcie, nvlink, network) = match card.capability.0 {
            ..=7 => (16.0, 150.0, 6.25),
            8 => (32.0, 300.0, 25.0),
            9 => (64.0, 450.0, 50.0),
            _ => (64.0, 900.0, 50.0),
        };
        let pcie = card.host_link_gb_per_s.unwrap_or(pcie);
        let lanes = if listed.capability < (8, 6) { 64.0 } else { 128.0 };
        Self {
            is_scaled: measured.is_none() && !(sheet.has_table && listed.name == card.name),
            capability: card.capability,
            multiprocessors,
            clock: limited * float32.peak / (2.0 * lanes * multiprocessors),
            float32,
            half: if card.capability.0 < 7 { float32 } else { half },
            bfloat16,
            byte,
            int8,
            peak_bandwidth,
            bandwidth: measured.map_or(peak_bandwidth * chip.memory, |rates| rates.memory_gb_per_s * GIGA),
            pcie: pcie * GIGA,
            host_copy: measured.map_or(pcie * HOST_COPY_SHARE, |rates| rates.host_gb_per_s) * GIGA,
            nvlink: card.nvlink.then_some(card.nvlink_gb_per_s.unwrap_or(nvlink) * GIGA),
            network: cluster.network_gbits.or(sheet.network).map_or(network, |gigabits| gigabits / 8.0)
                * GIGA,
            cards_per_machine: cluster
                .cards_per_machine
                .or(sheet.cards_per_machine)
                .or(cluster.launched)
                .unwrap_or(CARDS_IN_A_MACHINE),
        }
    }

    pub fn flops(&self, precision: Precision) -> Flops {
        match (precision, self.capability) {
            (Precision::Float64, (8 | 9, 0)) | (Precision::Float32, _) => self.float32,
            (Precision::Float64, (..=7 | 10, 0)) => self.float32.times(0.5),
            (Precision::Float64, _) => self.float32.times(1.0 / 64.0),
            (Precision::Tf32, (..=7, _)) => self.float32,
            (Precision::Tf32, _) => self.half.times(0.5),
            (Precision::Bfloat16, (..=7, _)) => {
                Flops { reached: self.float32.reached * EMULATED_SHARE, ..self.float32 }
            }
            (Precision::Half, _) => self.half,
            (Precision::Bfloat16, _) => self.bfloat16,
            // Before Turing, int8 has only the CUDA cores' instruction for four products at once.
            (Precision::Byte | Precision::Int8, capability) if capability < (7, 5) => self.float32.times(4.0),
            (Precision::Byte, _) => self.byte,
            (Precision::Int8, _) => self.int8,
            (Precision::Fp4, _) => self.byte.times(2.0),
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
