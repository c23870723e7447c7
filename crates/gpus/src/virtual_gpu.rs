use std::{cell::Cell, env};

use vramscope_protocol::variables;
use vramscope_report::{Bytes, Gpu};

use crate::{CARDS, Card, Cluster};

/// The cards of a virtual machine. It reaches the virtual GPU in the environment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VirtualGpu {
    pub card: &'static Card,
    pub capacity: Bytes,
    pub count: u32,
    /// Whether they grant more memory than they have, while still reporting their capacity.
    pub is_unlimited: bool,
    pub cluster: Cluster,
}

impl VirtualGpu {
    /// The most cards in one machine.
    pub const MAX_COUNT: u32 = 16;
    /// The largest capacity that leaves room in the address space.
    pub const MAX_CAPACITY: Bytes = Bytes::gib(8192);

    /// One such card.
    pub fn new(card: &'static Card, capacity: Bytes) -> Self {
        Self { card, capacity, count: 1, is_unlimited: false, cluster: Cluster::default() }
    }

    pub fn without_limit(self) -> Self {
        Self { is_unlimited: true, ..self }
    }

    /// The listed card that is most like a real one: the one of its name, or else the nearest in compute capability.
    pub fn like(name: &str, capability: (u8, u8), capacity: Bytes) -> Self {
        let distance = |card: &&Card| {
            let (major, minor) = card.capability;
            (!card.is_called(name), major.abs_diff(capability.0), minor.abs_diff(capability.1))
        };
        Self::new(CARDS.iter().min_by_key(distance).unwrap_or(&CARDS[0]), capacity)
    }

    pub fn to_env(self) -> [(&'static str, String); 6] {
        [
            (variables::GPU, self.card.id.clone()),
            (variables::CARD, self.card.to_json()),
            (variables::CAPACITY, self.capacity.0.to_string()),
            (variables::COUNT, self.count.to_string()),
            (variables::UNLIMITED, self.is_unlimited.to_string()),
            (variables::CLUSTER, serde_json::to_string(&self.cluster).expect("it has only numbers")),
        ]
    }

    pub fn from_env() -> Option<Self> {
        Some(Self {
            card: card_from_env()?,
            capacity: env::var(variables::CAPACITY).ok()?.parse().ok()?,
            count: env::var(variables::COUNT).ok()?.parse().ok()?,
            is_unlimited: env::var_os(variables::UNLIMITED).is_some_and(|value| value == "true"),
            cluster: serde_json::from_str(&env::var(variables::CLUSTER).unwrap_or_default())
                .unwrap_or_default(),
        })
    }

    /// The UUID of a card. It is the same in every process and every run.
    pub fn uuid(index: u32) -> [u8; 16] {
        let mut uuid = *b"\0\0\0\0vramscopevgp";
        uuid[..4].copy_from_slice(&(index + 1).to_le_bytes());
        uuid
    }

    /// The UUID as NVML and `CUDA_VISIBLE_DEVICES` spell it.
    pub fn uuid_text(index: u32) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(Self::uuid(index)));
        format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }

    /// The cards that a value of `CUDA_VISIBLE_DEVICES` selects, in its order.
    ///
    /// As in CUDA, the list ends at the first entry that names no card.
    pub fn visible(self, list: &str) -> Vec<u32> {
        let card = |entry: &str| match entry.parse() {
            Ok(index) => (index < self.count).then_some(index),
            Err(_) => {
                (0..self.count).find(|&index| entry.len() > 4 && Self::uuid_text(index).starts_with(entry))
            }
        };
        list.split(',').map(str::trim).map_while(card).collect()
    }

    pub fn describe(self) -> Gpu {
        let name = if self.capacity == self.card.capacity {
            self.card.name.clone()
        } else {
            format!("card like the {}", self.card.name)
        };
        Gpu { id: Some(self.card.id.clone()), name, capacity: self.capacity, count: self.count }
    }
}

/// NVML asks on every call, so the last answer is kept: each new one stays in memory for good. It is kept
/// for each thread, because a lock could be held across a fork.
fn card_from_env() -> Option<&'static Card> {
    thread_local!(static LAST: Cell<Option<(&'static str, &'static Card)>> = const { Cell::new(None) });
    let json = env::var(variables::CARD).ok()?;
    if LAST.get().is_none_or(|(last, _)| last != json) {
        let card = serde_json::from_str::<Card>(&json).ok()?.leak();
        LAST.set(Some((json.leak(), card)));
    }
    LAST.get().map(|(_, card)| card)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_visible_list_reorders_and_ends_at_a_bad_entry() {
        let gpu = VirtualGpu { count: 3, ..VirtualGpu::new(&CARDS[0], Bytes::gib(1)) };
        assert_eq!(gpu.visible("2, 0"), [2, 0]);
        assert_eq!(gpu.visible("1,7,0"), [1]);
        assert_eq!(gpu.visible(&VirtualGpu::uuid_text(1)[..12]), [1]);
        assert!(gpu.visible("").is_empty() && gpu.visible("-1").is_empty());
    }
}
