//! What a card says about itself.

use std::{ffi::c_int, mem};

use vramscope_gpus::VirtualGpu;

use crate::{config, error::Result, probe};

// Nominal figures. They feed estimates of speed, and decide no allocation.
const CLOCK_KHZ: c_int = 1_500_000;
const BUS_BITS: c_int = 512;
const L2_BYTES: c_int = 32 << 20;

/// `cudaDeviceProp`. `OLD` is 1 for CUDA 12, and 0 for CUDA 13, which dropped the fields of that length.
#[repr(C)]
pub struct Properties<const OLD: usize> {
    name: [u8; 256],
    uuid: [u8; 16],
    luid: [u32; 3],
    total_memory: u64,
    shared_memory_per_block: usize,
    registers_per_block: c_int,
    warp_size: c_int,
    pitch: usize,
    threads_per_block: c_int,
    block_size: [c_int; 3],
    grid_size: [c_int; 3],
    clock: [c_int; OLD],
    constant_memory: usize,
    capability: [c_int; 2],
    texture_alignments: [usize; 2],
    overlap: [c_int; OLD],
    multiprocessors: c_int,
    kernel_timeout: [c_int; OLD],
    integrated: c_int,
    can_map_host_memory: c_int,
    compute_mode: [c_int; OLD],
    linear_texture_size: [c_int; OLD],
    texture_and_surface_sizes: [c_int; 39],
    surface_alignment: usize,
    concurrent_kernels: c_int,
    ecc: c_int,
    pci_bus: c_int,
    pci_device_domain_and_tcc: [c_int; 3],
    copy_engines: c_int,
    unified_addressing: c_int,
    memory_clock: [c_int; OLD],
    bus_width: c_int,
    l2_size: c_int,
    persisting_l2_size: c_int,
    threads_per_multiprocessor: c_int,
    priorities_and_l1_caches: [c_int; 3],
    shared_memory_per_multiprocessor: usize,
    registers_per_multiprocessor: c_int,
    managed_memory: c_int,
    board_and_atomics: [c_int; 3],
    precision_ratio: [c_int; OLD],
    pageable_access: c_int,
    concurrent_managed_access: c_int,
    preemption: c_int,
    host_pointer_for_registered_memory: c_int,
    cooperative_launch: c_int,
    cooperative_multi_device_launch: [c_int; OLD],
    shared_memory_per_block_opt_in: usize,
    host_page_tables: [c_int; 2],
    blocks_per_multiprocessor: c_int,
    access_policy_window: c_int,
    reserved_shared_memory: usize,
    host_register: c_int,
    interoperation: [c_int; 10],
    cluster_launch: c_int,
    rest: [c_int; 64],
}

impl<const OLD: usize> Properties<OLD> {
    pub fn of(ordinal: c_int) -> Result<Self> {
        let (index, gpu) = (config::card(ordinal)?, config::gpu()?);
        let (card, limits) = (gpu.card, gpu.card.limits());
        let mut name = [0; 256];
        name[..card.name.len()].copy_from_slice(card.name.as_bytes());
        Ok(Self {
            name,
            uuid: VirtualGpu::uuid(index),
            total_memory: gpu.capacity.0,
            shared_memory_per_block: 48 << 10,
            registers_per_block: 65_536,
            warp_size: 32,
            pitch: c_int::MAX as usize,
            threads_per_block: 1024,
            block_size: [1024, 1024, 64],
            grid_size: [c_int::MAX, 65_535, 65_535],
            clock: [CLOCK_KHZ; OLD],
            constant_memory: 64 << 10,
            capability: [card.capability.0.into(), card.capability.1.into()],
            texture_alignments: [512, 32],
            overlap: [1; OLD],
            multiprocessors: card.multiprocessors.into(),
            can_map_host_memory: 1,
            surface_alignment: 512,
            concurrent_kernels: 1,
            pci_bus: config::pci_bus(index) as c_int,
            copy_engines: 2,
            unified_addressing: 1,
            memory_clock: [CLOCK_KHZ; OLD],
            bus_width: BUS_BITS,
            l2_size: L2_BYTES,
            threads_per_multiprocessor: limits.threads as c_int,
            priorities_and_l1_caches: [1; 3],
            shared_memory_per_multiprocessor: limits.shared_memory as usize,
            registers_per_multiprocessor: 65_536,
            managed_memory: 1,
            precision_ratio: [2; OLD],
            concurrent_managed_access: 1,
            preemption: 1,
            host_pointer_for_registered_memory: 1,
            cooperative_launch: 1,
            shared_memory_per_block_opt_in: (limits.shared_memory - limits.reserved_shared_memory) as usize,
            blocks_per_multiprocessor: limits.blocks as c_int,
            reserved_shared_memory: limits.reserved_shared_memory as usize,
            host_register: 1,
            cluster_launch: (card.capability.0 >= 9).into(),
            // SAFETY: every field is an integer or an array of them.
            ..unsafe { mem::zeroed() }
        })
    }
}

/// A `cudaDeviceAttr`. The driver's `CUdevice_attribute` has the same numbers.
pub fn attribute(attribute: c_int, ordinal: c_int) -> Result<c_int> {
    let card = Properties::<1>::of(ordinal)?;
    Ok(match attribute {
        1 => card.threads_per_block,
        2..=4 => card.block_size[attribute as usize - 2],
        5..=7 => card.grid_size[attribute as usize - 5],
        8 => card.shared_memory_per_block as c_int,
        9 => card.constant_memory as c_int,
        10 => card.warp_size,
        11 => card.pitch as c_int,
        12 => card.registers_per_block,
        13 => card.clock[0],
        14 => card.texture_alignments[0] as c_int,
        16 => card.multiprocessors,
        33 => card.pci_bus,
        36 => card.memory_clock[0],
        37 => card.bus_width,
        38 => card.l2_size,
        39 => card.threads_per_multiprocessor,
        40 => card.copy_engines,
        75 | 76 => card.capability[attribute as usize - 75],
        81 => card.shared_memory_per_multiprocessor as c_int,
        82 => card.registers_per_multiprocessor,
        87 => card.precision_ratio[0],
        97 => card.shared_memory_per_block_opt_in as c_int,
        106 => card.blocks_per_multiprocessor,
        111 => card.reserved_shared_memory as c_int,
        120 => card.cluster_launch,
        // The features that it has, as above; 102 is virtual memory management.
        15 | 19 | 31 | 41 | 78..=80 | 83 | 89..=91 | 95 | 99 | 102 => 1,
        // Those that it lacks, such as memory pools, RDMA and multicast; and the rest of its PCI address.
        17 | 18 | 20 | 32 | 34 | 35 | 50 | 84..=86 | 88 | 92..=94 | 96 | 98 | 100.. => 0,
        _ => return probe::uncovered(&format!("the device attribute {attribute}")).map(|()| 0),
    })
}

/// How many blocks of a kernel a multiprocessor runs at once, if registers are no limit.
pub fn occupancy(threads: c_int, shared_memory: usize) -> Result<c_int> {
    let limits = config::gpu()?.card.limits();
    let by_threads = limits.threads / threads.max(1) as u32;
    let by_memory =
        limits.shared_memory as usize / (shared_memory + limits.reserved_shared_memory as usize).max(1);
    Ok(limits.blocks.min(by_threads).min(by_memory as u32).max(1) as c_int)
}

/// The architecture of the code in PyTorch's wheels that the card runs. CUB refuses any other.
pub fn architecture() -> Result<c_int> {
    Ok(match config::gpu()?.card.capability {
        (7, _) => 75,
        (8, 9) => 86,
        (major, minor) => c_int::from(major) * 10 + c_int::from(minor),
    })
}
