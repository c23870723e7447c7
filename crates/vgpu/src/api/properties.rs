//! The properties and attributes of a device.

use std::{ffi::c_int, mem};

use vramscope_gpus::VirtualGpu;
use vramscope_report::Bytes;

use crate::{config, constants::*, error::Result, probe};

/// A nominal figure. It feeds estimates of speed, and decides no allocation.
const CLOCK_KHZ: c_int = 1_500_000;

// For a card file that leaves them out.
const MEMORY_CLOCK_MHZ: u16 = 1500;
const BUS_BITS: u16 = 512;
const L2: Bytes = Bytes::mib(32);

// Limits that every supported card has.
pub const MAX_THREADS_PER_BLOCK: c_int = 1024;
pub const SHARED_MEMORY_PER_BLOCK: usize = 48 << 10;
const REGISTERS_PER_MULTIPROCESSOR: c_int = 65_536;

/// What every kernel reports. It is low enough never to limit occupancy.
pub const REGISTERS_PER_THREAD: c_int = 32;

pub type Cuda12Properties = Properties<1>;
pub type Cuda13Properties = Properties<0>;

/// `cudaDeviceProp`, with its field names in snake case. The fields that CUDA 13 removed are arrays of length
/// `OLD`, which is 1 for CUDA 12 and 0 for CUDA 13.
#[repr(C)]
pub struct Properties<const OLD: usize> {
    name: [u8; 256],
    uuid: [u8; 16],
    luid: [u8; 8],
    luid_device_node_mask: u32,
    total_global_mem: u64,
    shared_mem_per_block: usize,
    regs_per_block: c_int,
    warp_size: c_int,
    mem_pitch: usize,
    max_threads_per_block: c_int,
    max_threads_dim: [c_int; 3],
    max_grid_size: [c_int; 3],
    clock_rate: [c_int; OLD],
    total_const_mem: usize,
    major: c_int,
    minor: c_int,
    texture_alignment: usize,
    texture_pitch_alignment: usize,
    device_overlap: [c_int; OLD],
    multi_processor_count: c_int,
    kernel_exec_timeout_enabled: [c_int; OLD],
    integrated: c_int,
    can_map_host_memory: c_int,
    compute_mode: [c_int; OLD],
    max_texture_1d: c_int,
    max_texture_1d_mipmap: c_int,
    max_texture_1d_linear: [c_int; OLD],
    /// From `maxTexture2D` to `maxSurfaceCubemapLayered`.
    texture_and_surface_limits: [c_int; 37],
    surface_alignment: usize,
    concurrent_kernels: c_int,
    ecc_enabled: c_int,
    pci_bus_id: c_int,
    pci_device_id: c_int,
    pci_domain_id: c_int,
    tcc_driver: c_int,
    async_engine_count: c_int,
    unified_addressing: c_int,
    memory_clock_rate: [c_int; OLD],
    memory_bus_width: c_int,
    l2_cache_size: c_int,
    persisting_l2_cache_max_size: c_int,
    max_threads_per_multi_processor: c_int,
    stream_priorities_supported: c_int,
    global_l1_cache_supported: c_int,
    local_l1_cache_supported: c_int,
    shared_mem_per_multiprocessor: usize,
    regs_per_multiprocessor: c_int,
    managed_memory: c_int,
    is_multi_gpu_board: c_int,
    multi_gpu_board_group_id: c_int,
    host_native_atomic_supported: c_int,
    single_to_double_precision_perf_ratio: [c_int; OLD],
    pageable_memory_access: c_int,
    concurrent_managed_access: c_int,
    compute_preemption_supported: c_int,
    can_use_host_pointer_for_registered_mem: c_int,
    cooperative_launch: c_int,
    cooperative_multi_device_launch: [c_int; OLD],
    shared_mem_per_block_optin: usize,
    pageable_memory_access_uses_host_page_tables: c_int,
    direct_managed_mem_access_from_host: c_int,
    max_blocks_per_multi_processor: c_int,
    access_policy_max_window_size: c_int,
    reserved_shared_mem_per_block: usize,
    host_register_supported: c_int,
    /// From `sparseCudaArraySupported` to `ipcEventSupported`.
    missing_features: [c_int; 10],
    cluster_launch: c_int,
    /// From `unifiedFunctionPointers` to the end of `reserved`.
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
            total_global_mem: gpu.capacity.0,
            shared_mem_per_block: SHARED_MEMORY_PER_BLOCK,
            regs_per_block: REGISTERS_PER_MULTIPROCESSOR,
            warp_size: 32,
            mem_pitch: c_int::MAX as usize,
            max_threads_per_block: MAX_THREADS_PER_BLOCK,
            max_threads_dim: [1024, 1024, 64],
            max_grid_size: [c_int::MAX, 65_535, 65_535],
            clock_rate: [CLOCK_KHZ; OLD],
            total_const_mem: 64 << 10,
            major: card.capability.0.into(),
            minor: card.capability.1.into(),
            texture_alignment: 512,
            texture_pitch_alignment: 32,
            device_overlap: [1; OLD],
            multi_processor_count: card.multiprocessors.into(),
            can_map_host_memory: 1,
            surface_alignment: 512,
            concurrent_kernels: 1,
            pci_bus_id: config::pci_bus(index) as c_int,
            async_engine_count: 2,
            unified_addressing: 1,
            memory_clock_rate: [1000 * c_int::from(card.memory_clock_mhz.unwrap_or(MEMORY_CLOCK_MHZ)); OLD],
            memory_bus_width: card.memory_bus_bits.unwrap_or(BUS_BITS).into(),
            l2_cache_size: card.l2.unwrap_or(L2).0 as c_int,
            max_threads_per_multi_processor: limits.threads as c_int,
            stream_priorities_supported: 1,
            global_l1_cache_supported: 1,
            local_l1_cache_supported: 1,
            shared_mem_per_multiprocessor: limits.shared_memory as usize,
            regs_per_multiprocessor: REGISTERS_PER_MULTIPROCESSOR,
            managed_memory: 1,
            single_to_double_precision_perf_ratio: [2; OLD],
            concurrent_managed_access: 1,
            compute_preemption_supported: 1,
            can_use_host_pointer_for_registered_mem: 1,
            cooperative_launch: 1,
            shared_mem_per_block_optin: (limits.shared_memory - limits.reserved_shared_memory) as usize,
            max_blocks_per_multi_processor: limits.blocks as c_int,
            reserved_shared_mem_per_block: limits.reserved_shared_memory as usize,
            host_register_supported: 1,
            cluster_launch: (card.capability.0 >= 9).into(),
            // SAFETY: every field is an integer or an array of them.
            ..unsafe { mem::zeroed() }
        })
    }
}

/// The value of a `CUdevice_attribute`, or of the `cudaDeviceAttr` that has the same number.
pub fn attribute(attribute: c_int, ordinal: c_int) -> Result<c_int> {
    let card = Cuda12Properties::of(ordinal)?;
    Ok(match attribute {
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK => card.max_threads_per_block,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X => card.max_threads_dim[0],
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y => card.max_threads_dim[1],
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z => card.max_threads_dim[2],
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X => card.max_grid_size[0],
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y => card.max_grid_size[1],
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z => card.max_grid_size[2],
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK => card.shared_mem_per_block as c_int,
        CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY => card.total_const_mem as c_int,
        CU_DEVICE_ATTRIBUTE_WARP_SIZE => card.warp_size,
        CU_DEVICE_ATTRIBUTE_MAX_PITCH => card.mem_pitch as c_int,
        CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK => card.regs_per_block,
        CU_DEVICE_ATTRIBUTE_CLOCK_RATE => card.clock_rate[0],
        CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT => card.texture_alignment as c_int,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => card.multi_processor_count,
        CU_DEVICE_ATTRIBUTE_PCI_BUS_ID => card.pci_bus_id,
        CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE => card.memory_clock_rate[0],
        CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH => card.memory_bus_width,
        CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => card.l2_cache_size,
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR => card.max_threads_per_multi_processor,
        CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT => card.async_engine_count,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => card.major,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => card.minor,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => {
            card.shared_mem_per_multiprocessor as c_int
        }
        CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR => card.regs_per_multiprocessor,
        CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO => {
            card.single_to_double_precision_perf_ratio[0]
        }
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => card.shared_mem_per_block_optin as c_int,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR => card.max_blocks_per_multi_processor,
        CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK => card.reserved_shared_mem_per_block as c_int,
        CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH => card.cluster_launch,
        CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED => config::gpu()?.card.has_multicast().into(),
        CU_DEVICE_ATTRIBUTE_GPU_OVERLAP
        | CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY
        | CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS
        | CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING
        | CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_GLOBAL_L1_CACHE_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_LOCAL_L1_CACHE_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY
        | CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
        | CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        | CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH
        | CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED => 1,
        CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID => card.pci_domain_id,
        // The limits of textures and surfaces.
        CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_WIDTH..CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS
        | CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LAYERED_WIDTH..CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        | CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_MIPMAPPED_WIDTH
        | ..=0 => return probe::unsupported(&format!("the device attribute {attribute}")).map(|()| 0),
        // Nearly all the rest are features that the virtual GPU lacks: ECC, memory pools, RDMA, fabrics.
        _ => 0,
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
        // Those for Arm have nothing before 8.0, and no 8.6.
        (..=8, _) if cfg!(target_arch = "aarch64") => 80,
        (..=7, _) => 75,
        (8, ..6) => 80,
        (8, _) => 86,
        (9, _) => 90,
        (10 | 11, _) => 100,
        (12.., _) => 120,
    })
}
