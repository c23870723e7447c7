//! The host: what it is, and what its processes hold.

use std::{fs, io};

use sysinfo::{CpuRefreshKind, System};
use vramscope_report::{Bytes, Machine};

/// The figures of the host's RAM.
pub(crate) fn ram() -> System {
    let mut system = System::new();
    system.refresh_memory();
    system
}

pub fn machine() -> Machine {
    let mut system = ram();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|brand| !brand.is_empty());
    Machine {
        cpu: brand.unwrap_or("CPU").into(),
        cores: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
        memory: Bytes(system.total_memory()),
        system: System::kernel_long_version(),
    }
}

/// Whether less than a twentieth of the machine's RAM is left.
pub fn is_short_of_ram() -> bool {
    let system = ram();
    system.available_memory() < system.total_memory() / 20
}

/// The most RAM that any process under this one has held, of those that have ended.
pub fn peak_of_children() -> Bytes {
    // SAFETY: zeros are a valid `rusage`, and the call only fills it in.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    Bytes((usage.ru_maxrss as u64) << 10)
}

/// The RAM that this process holds.
pub struct Resident {
    pub now: Bytes,
    /// Since it began.
    pub peak: Bytes,
}

pub fn resident() -> io::Result<Resident> {
    let status = fs::read("/proc/self/status")?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| {
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.trim_end_matches("kB").trim().parse().ok());
        kib.map(|kib: u64| Bytes(kib << 10))
    };
    let now =
        field("VmRSS:").ok_or(io::Error::other("the system does not say how much RAM this process holds"))?;
    Ok(Resident { now, peak: field("VmHWM:").unwrap_or(now) })
}

/// The command line of a process, if it is alive and can be seen from here.
pub fn command(pid: u32) -> Option<String> {
    let words = fs::read(format!("/proc/{pid}/cmdline")).ok().filter(|words| !words.is_empty())?;
    Some(String::from_utf8_lossy(&words).replace('\0', " ").trim_end().into())
}
