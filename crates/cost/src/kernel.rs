//! All that the virtual clock needs to know of a kernel.

use vramscope_protocol::work::{Pattern, Work};
use vramscope_report::KernelKind;

use crate::{Collective, Group, KernelTime, Model, Route, Spread, host};

/// What a card's streams share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Engine {
    Multiprocessors,
    ToCard,
    FromCard,
    Links,
}

#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub name: &'static str,
    pub kind: KernelKind,
    pub engine: Option<Engine>,
    pub time: KernelTime,
    pub is_lower_bound: bool,
    /// Whether it is a product in a dtype for which the card has no tensor cores.
    pub is_emulated: bool,
    /// Whether it is a convolution of a kind that often misses its range.
    pub is_irregular: bool,
    /// The share of the multiprocessors that it takes while it runs on another engine.
    pub share_of_card: f64,
    /// What the host spends on it, beyond what it does on any operator.
    pub host_seconds: f64,
}

impl Kernel {
    fn new(name: &'static str, kind: KernelKind, engine: Option<Engine>, time: KernelTime) -> Self {
        Self {
            name,
            kind,
            engine,
            time,
            is_lower_bound: false,
            is_emulated: false,
            is_irregular: false,
            share_of_card: 0.0,
            host_seconds: 0.0,
        }
    }

    pub fn is_arithmetic(&self) -> bool {
        matches!(self.kind, KernelKind::Matmul | KernelKind::Attention | KernelKind::Convolution)
    }

    /// The same, for a kernel that may do far more than its work says.
    pub fn at_least(self) -> Self {
        let kind = if self.is_arithmetic() || self.kind == KernelKind::Triton {
            self.kind
        } else {
            KernelKind::Other
        };
        Self {
            kind,
            time: KernelTime { spread: Spread::AT_LEAST, ..self.time },
            is_lower_bound: true,
            ..self
        }
    }
}

impl Model<'_> {
    /// One kernel that does `work` so many times over.
    pub fn kernel(&self, name: &'static str, work: &Work, times: u32) -> Kernel {
        let kind = match work {
            Work::Matmul(_) => KernelKind::Matmul,
            Work::Attention(_) => KernelKind::Attention,
            Work::Convolution(_) => KernelKind::Convolution,
            Work::Traffic(traffic) => match traffic.pattern {
                Pattern::Fused => KernelKind::Triton,
                Pattern::Contiguous | Pattern::Strided | Pattern::Transposed => KernelKind::Elementwise,
                Pattern::Indexed => KernelKind::Indexing,
                Pattern::Lists => KernelKind::Optimizer,
                _ => KernelKind::Reduction,
            },
            Work::AllReduce { .. } => KernelKind::Collective,
            Work::HostOptimizer { .. } => KernelKind::HostOptimizer,
            Work::Spin { .. } => KernelKind::Other,
        };
        let engine = match work {
            Work::AllReduce { .. } => Some(Engine::Links),
            Work::Spin { .. } | Work::HostOptimizer { .. } => None,
            _ => Some(Engine::Multiprocessors),
        };
        let is_emulated = matches!(work, Work::Matmul(matmul) if self.is_emulated(matmul));
        let is_irregular = matches!(work, Work::Convolution(it) if self.is_irregular(it));
        let kernel = Kernel::new(name, kind, engine, self.time(work).repeated(times.into()));
        Kernel { is_emulated, is_irregular, host_seconds: host::preparation(work), ..kernel }
    }

    pub fn transfer(&self, route: Route, engine: Engine, bytes: u64) -> Kernel {
        let name = if route == Route::Managed { "paging" } else { "memcpy" };
        Kernel::new(name, KernelKind::Copy, Some(engine), self.copy(route, bytes))
    }

    /// A group of NCCL's calls, each with its bytes, is one kernel. It has the latency only once.
    pub fn group(&self, name: &'static str, group: Group, calls: &[(Collective, u64)]) -> Kernel {
        let mut time = self.collective(Collective::Chain, self.consecutive(1), 0);
        let latency = time.seconds;
        for &(collective, bytes) in calls {
            let each = self.collective(collective, group, bytes);
            time.seconds += each.seconds - latency;
            time.peak_memory += each.peak_memory;
            time.spread = each.spread;
        }
        let is_pair = calls.iter().all(|(collective, _)| matches!(collective, Collective::Pair { .. }));
        let share_of_card = if is_pair { 0.0 } else { self.constants.links.multiprocessors };
        Kernel { share_of_card, ..Kernel::new(name, KernelKind::Collective, Some(Engine::Links), time) }
    }
}
