//! The cards that the virtual GPU can stand in for.

mod lookup;
mod table;
mod virtual_gpu;

use vramscope_report::Bytes;

pub use lookup::{LookupError, find};
pub use table::CARDS;
pub use virtual_gpu::VirtualGpu;

#[derive(Debug, PartialEq)]
pub struct Card {
    pub id: &'static str,
    /// As `torch.cuda.get_device_name` gives it.
    pub name: &'static str,
    pub capability: (u8, u8),
    pub multiprocessors: u16,
    /// What CUDA reports, which is less than `nvidia-smi` shows.
    pub capacity: Bytes,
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
            (7, 0) => (2048, 32, 96),
            (7, _) => (1024, 16, 64),
            (8, 0) => (2048, 32, 164),
            (8, 6) => (1536, 16, 100),
            (9 | 10, _) => (2048, 32, 228),
            _ => (1536, 24, 100),
        };
        let reserved_shared_memory = if self.capability.0 >= 8 { 1024 } else { 0 };
        Limits { threads, blocks, shared_memory: shared_kib << 10, reserved_shared_memory }
    }

    pub fn context(&self) -> Bytes {
        context_for(self.capability.0)
    }
}

/// An estimate of the CUDA context once a model has run, by the major compute capability.
///
/// These are readings from an A100, an H100 and a B200; docs/accuracy.md has the sources.
pub fn context_for(major: u8) -> Bytes {
    Bytes::mib(match major {
        ..=8 => 508,
        9 => 676,
        10.. => 717,
    })
}
