//! The host: what it is, and what its processes hold.

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use vramscope_report::{Bytes, Machine};

pub fn machine() -> Machine {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram()));
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|brand| !brand.is_empty());
    Machine {
        cpu: brand.unwrap_or("CPU").into(),
        cores: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
        memory: Bytes(system.total_memory()),
        system: System::kernel_long_version(),
    }
}
