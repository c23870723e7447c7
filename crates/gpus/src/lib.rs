//! The cards that the virtual GPU can be.

mod cluster;
mod file;
mod lookup;
pub mod overheads;
mod virtual_gpu;

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use vramscope_report::{Bytes, Caveat, CaveatKind};

pub use cluster::Cluster;
pub use file::FileError;
pub use lookup::{LookupError, find};
pub use virtual_gpu::VirtualGpu;

/// Capacities are readings from public logs. They vary by some 100 MiB with the driver, so low ones stand here.
pub static CARDS: LazyLock<Vec<Card>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../cards.json")).expect("cards.json is tested"));

/// An entry of `cards.json`, or a user's card file. `docs/gpus.md` describes the fields to users.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Card {
    #[serde(default)]
    pub schema: file::Schema,
    /// The value of `--gpu` that selects it.
    #[serde(default)]
    pub id: String,
    /// As `torch.cuda.get_device_name` gives it.
    pub name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    #[serde(serialize_with = "file::write_capability", deserialize_with = "file::capability")]
    pub capability: (u8, u8),
    pub multiprocessors: u16,
    /// What CUDA reports, which is less than `nvidia-smi` shows.
    #[serde(deserialize_with = "file::size")]
    pub capacity: Bytes,
    /// What a process held outside PyTorch's allocator, once a model had run.
    #[serde(rename = "context", default, deserialize_with = "file::optional_size")]
    pub context_reading: Option<Bytes>,
    #[serde(default, deserialize_with = "file::optional_size")]
    pub l2: Option<Bytes>,
    pub memory_clock_mhz: Option<u16>,
    pub memory_bus_bits: Option<u16>,
    /// Whether several such cards are normally joined by NVLink.
    #[serde(default)]
    pub nvlink: bool,
    /// Each way. With none, it is that of the card's generation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nvlink_gb_per_s: Option<f64>,
    /// The same for its link to the host, which is usually PCIe.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_link_gb_per_s: Option<f64>,
    /// If it is held below the power that it is built for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub power_limit_watts: Option<f64>,
    /// What `gpus --measure` read. Without them, times are estimated from a datasheet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rates: Option<Rates>,
    /// Whether the reading was taken for this card by its size alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unconfirmed: bool,
    /// Where the capacity was read.
    #[serde(default)]
    pub source: String,
}

/// What large kernels reach on a card.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rates {
    pub float32_tflops: f64,
    pub half_tflops: f64,
    /// With none, it is that of float16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bfloat16_tflops: Option<f64>,
    pub memory_gb_per_s: f64,
    /// Of a copy from pinned memory.
    pub host_gb_per_s: f64,
}

/// The limits of one multiprocessor. PyTorch reads them to choose kernels and their scratch space.
pub struct Limits {
    pub threads: u32,
    pub blocks: u32,
    pub shared_memory: u32,
    /// The part of `shared_memory` that the system keeps from each block.
    pub reserved_shared_memory: u32,
}

impl Card {
    /// From the table of compute capabilities in NVIDIA's CUDA C++ Programming Guide.
    pub fn limits(&self) -> Limits {
        let (threads, blocks, shared_kib) = match self.capability {
            (5, 0) | (6, 0) => (2048, 32, 64),
            (..=6, _) | (7, 0) => (2048, 32, 96),
            (7, _) => (1024, 16, 64),
            (8, 0) => (2048, 32, 164),
            (8, 6) => (1536, 16, 100),
            (8, 7) => (1536, 16, 164),
            (9 | 10, _) => (2048, 32, 228),
            _ => (1536, 24, 100),
        };
        let reserved_shared_memory = if self.capability.0 >= 8 { 1024 } else { 0 };
        Limits { threads, blocks, shared_memory: shared_kib << 10, reserved_shared_memory }
    }

    /// An estimate of the CUDA context once a model has run: a reading from such a card, if there is one.
    pub fn context(&self) -> Bytes {
        let resident_threads = u32::from(self.multiprocessors) * self.limits().threads;
        self.context_reading.unwrap_or(context_by_size(resident_threads))
    }

    /// The room to leave for what is only estimated. A small context is no surer than a large one: other
    /// libraries, eager loading of kernels and the driver's version each add to it.
    pub fn margin(&self) -> Bytes {
        self.context().max(Bytes::mib(512))
    }

    /// What a report on this card has to say of the card itself.
    pub fn caveat(&self) -> Option<Caveat> {
        let message = format!(
            "The figures of the {} are unconfirmed: its capacity, compute capability and multiprocessors were \
             not read together from such a card. On one, `vramscope gpus --measure FILE` reads them.",
            self.name
        );
        self.unconfirmed.then(|| Caveat::new(CaveatKind::Environment, message))
    }

    /// A guess at `nvlink` for a card that is not listed: the large chips have it, unless they sit in a slot.
    pub fn likely_has_nvlink(&self) -> bool {
        let name = self.name.to_uppercase();
        let is_large_chip = matches!(self.capability, (6..=9, 0) | (10, _));
        is_large_chip && !["PCIE", "NVL", "MIG"].iter().any(|word| name.contains(word))
    }

    /// Whether it has tensor cores for bfloat16. Earlier cards emulate it, several times slower.
    pub fn has_bfloat16(&self) -> bool {
        self.capability.0 >= 8
    }

    /// Whether torch gives such a card this name.
    fn is_called(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }
}

/// The context of a real card, by its name and the threads that it can hold at once.
pub fn context_of(name: &str, resident_threads: u32) -> Bytes {
    CARDS.iter().find(|card| card.is_called(name)).map_or(context_by_size(resident_threads), Card::context)
}

/// The driver sets aside a stack for every thread that the card can hold at once, so the context follows
/// the card's size. The line is fitted to the table's readings: 30 MiB, and 2.3 KiB for each thread.
fn context_by_size(resident_threads: u32) -> Bytes {
    Bytes::mib(30 + (u64::from(resident_threads) * 23).div_ceil(10 << 10))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rule_for_the_context_is_within_12_percent_of_every_reading() {
        for card in CARDS.iter() {
            let by_rule = Card { context_reading: None, ..card.clone() }.context();
            assert!((by_rule.share_of(card.context()) - 1.0).abs() < 0.12, "{}: {by_rule}", card.id);
        }
    }

    #[test]
    fn the_guess_at_nvlink_is_right_for_every_listed_card() {
        for card in CARDS.iter() {
            assert_eq!(card.likely_has_nvlink(), card.nvlink, "{}", card.id);
        }
    }

    #[test]
    fn a_real_card_gets_its_reading_or_else_the_rule() {
        assert_eq!(context_of("Tesla T4", 40 * 1024), Bytes::mib(137));
        assert_eq!(context_of("NVIDIA GeForce RTX 3090 Ti", 84 * 1536), Bytes::mib(320));
    }
}
