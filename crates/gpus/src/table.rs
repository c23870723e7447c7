use vramscope_report::Bytes;

use crate::Card;

/// Capacities are readings from public logs. They vary by some 100 MiB with the driver, and the
/// lowest reading stands here.
#[rustfmt::skip]
pub static CARDS: [Card; 14] = [
    //   id           name                       capability SMs  MiB
    card("t4",        "Tesla T4",                (7, 5),    40,  14_930),
    card("v100-16gb", "Tesla V100-SXM2-16GB",    (7, 0),    80,  16_130),
    card("a10g",      "NVIDIA A10G",             (8, 6),    80,  22_587),
    card("l4",        "NVIDIA L4",               (8, 9),    58,  22_491),
    card("l40s",      "NVIDIA L40S",             (8, 9),    142, 45_589),
    card("a100-40gb", "NVIDIA A100-SXM4-40GB",   (8, 0),    108, 40_339),
    card("a100-80gb", "NVIDIA A100-SXM4-80GB",   (8, 0),    108, 81_050),
    card("h100",      "NVIDIA H100 80GB HBM3",   (9, 0),    132, 81_079),
    card("h200",      "NVIDIA H200",             (9, 0),    132, 143_156),
    card("b200",      "NVIDIA B200",             (10, 0),   148, 182_631),
    card("rtx-3060",  "NVIDIA GeForce RTX 3060", (8, 6),    28,  11_931),
    card("rtx-3090",  "NVIDIA GeForce RTX 3090", (8, 6),    82,  24_259),
    card("rtx-4090",  "NVIDIA GeForce RTX 4090", (8, 9),    128, 24_080),
    card("rtx-5090",  "NVIDIA GeForce RTX 5090", (12, 0),   170, 32_117),
];

const fn card(
    id: &'static str,
    name: &'static str,
    capability: (u8, u8),
    multiprocessors: u16,
    mib: u64,
) -> Card {
    Card { id, name, capability, multiprocessors, capacity: Bytes::mib(mib) }
}
